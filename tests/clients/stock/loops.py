"""A tool loop in each Python client, with nothing set but the base URL and the key.

It prints the clients' names. Then, for each base URL that it reads, it runs all the loops at once and
prints their answers. It stays alive between them because the imports take most of the time.
"""

import asyncio
import json
import sys

import agents
import litellm
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL, KEY = "mimo-v2.6", "my-key"


def weather(city: str) -> str:
    """Return the weather in a city."""
    return "sunny"


async def run_langchain(url, question, **settings):
    agent = create_agent(ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, **settings), [weather])
    return (await agent.ainvoke({"messages": [question]}))["messages"][-1].text


async def run_agents_sdk(url, question, api, stream=False, **settings):
    model = api(MODEL, AsyncOpenAI(base_url=url, api_key=KEY))
    agent = agents.Agent("Forecaster", model=model, tools=[agents.function_tool(weather)])
    if not stream:
        return (await agents.Runner.run(agent, question, **settings)).final_output
    run = agents.Runner.run_streamed(agent, question, **settings)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def run_pydantic_ai(url, question, api):
    model = api(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    return (await pydantic_ai.Agent(model, tools=[weather]).run(question)).output


async def run_litellm(url, question, provider):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    base = url.removesuffix("/v1") if provider == "anthropic" else url
    messages = [{"role": "user", "content": question}]
    while True:
        response = await litellm.acompletion(
            f"{provider}/{MODEL}", messages, tools=tools, api_base=base, api_key=KEY
        )
        messages.append(message := response.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


CHAT, RESPONSES = agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel
LOOPS = {
    "langchain-chat": (run_langchain, {}),
    "langchain-chat-streamed": (run_langchain, {"streaming": True}),
    "langchain-responses": (run_langchain, {"use_responses_api": True}),
    "agents-chat": (run_agents_sdk, {"api": CHAT}),
    "agents-chat-streamed": (run_agents_sdk, {"api": CHAT, "stream": True}),
    "agents-responses": (run_agents_sdk, {"api": RESPONSES}),
    "agents-responses-chained": (
        run_agents_sdk,
        {"api": RESPONSES, "stream": True, "auto_previous_response_id": True},
    ),
    "pydantic-chat": (run_pydantic_ai, {"api": OpenAIChatModel}),
    "pydantic-responses": (run_pydantic_ai, {"api": OpenAIResponsesModel}),
    "litellm-openai": (run_litellm, {"provider": "openai"}),
    "litellm-vllm": (run_litellm, {"provider": "hosted_vllm"}),
    "litellm-anthropic": (run_litellm, {"provider": "anthropic"}),
}


async def main(report):
    print(json.dumps(list(LOOPS)), file=report, flush=True)
    while url := (await asyncio.to_thread(sys.stdin.readline)).strip():
        loops = (loop(url, f"Weather in [{name}]?", **settings) for name, (loop, settings) in LOOPS.items())
        answers = await asyncio.gather(*loops, return_exceptions=True)
        print(json.dumps(dict(zip(LOOPS, answers, strict=True)), default=repr), file=report, flush=True)


if __name__ == "__main__":
    # The libraries print too, and must not mix with the answers.
    report, sys.stdout = sys.stdout, sys.stderr
    asyncio.run(main(report))
