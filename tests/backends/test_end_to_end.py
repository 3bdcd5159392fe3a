"""End-to-end tests from the OpenAI client through the server to real engines and routers."""

import json
from contextlib import ExitStack, contextmanager

import jsonschema_rs
import openai
import pytest

from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import DisconnectStep, FakeEngine, WaitStep
from tests.support.real_engines import get_vllm_url
from tests.support.routers import ROUTERS, run_router
from tests.support.serving import serve_in_thread
from turnwright.backends.token.connect import connect_engine
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.settings import TurnSettings

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}


@contextmanager
def open_chat_client(spec, name="smollm2"):
    model = LoadedModel(get_checkpoint(name), settings=TurnSettings(engine_wait_timeout=120))
    with (
        serve_in_thread(model, lambda: connect_engine(spec, model.checkpoint)) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):

        def send_message(text, history=(), **options):
            messages = [*history, {"role": "user", "content": text}]
            return client.chat.completions.create(model="any", messages=messages, temperature=0, **options)

        yield send_message


def get_chunk_text(chunk):
    return "".join(choice.delta.content or "" for choice in chunk.choices)


@pytest.fixture(params=["llamacpp", "vllm"])
def real_url(request):
    return get_vllm_url() if request.param == "vllm" else request.getfixturevalue("llama_server").url


def test_streaming_and_non_streaming_content_are_equal(real_url):
    # max_tokens ends the output before the first near-tie, which the engine's cache could flip.
    question = "What is the capital of France?"
    with open_chat_client(real_url) as ask:
        (non_streaming,) = ask(question, max_tokens=6).choices
        streamed = "".join(map(get_chunk_text, ask(question, max_tokens=6, stream=True)))
    assert "Paris" in non_streaming.message.content
    assert streamed == non_streaming.message.content


def test_required_tool_call_matches_schema(real_url):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]
    with open_chat_client(real_url) as ask:
        response = ask("How warm is Paris?", tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = response.choices[0].message.tool_calls
    assert call.function.name == "weather"
    jsonschema_rs.validate(WEATHER, json.loads(call.function.arguments))
    assert "turnwright" not in response.model_extra, "the grammar alone should have been enough"


def test_stream_resumes_after_llama_server_restart(llama_server):
    question, limit = "Count from 1 to 50, with commas between the numbers.", 40
    with open_chat_client(llama_server.url) as ask:
        expected = ask(question, max_tokens=limit).choices[0].message.content
        stream = ask(question, max_tokens=limit, stream=True, stream_options={"include_usage": True})
        chunks = []
        while sum(1 for chunk in chunks if get_chunk_text(chunk)) < 5:
            chunks.append(next(stream))
        llama_server.kill()
        llama_server.start()
        chunks += stream
    assert "".join(map(get_chunk_text, chunks)) == expected
    assert chunks[-1].usage.completion_tokens == limit
    (faults_json,) = {json.dumps(chunk.turnwright) for chunk in chunks if "turnwright" in chunk.model_extra}
    assert "engine" in faults_json


@pytest.mark.parametrize("name", ROUTERS)
def test_router_pins_conversation_and_resumes_to_one_replica(name):
    vocabulary = get_checkpoint("tiny").vocabulary

    def generate_output(asked):
        resumed = vocabulary.decode(asked.ids).endswith("Half")
        return " and half." if resumed else ["Thinking.</think>Half", WaitStep(0.02), DisconnectStep()]

    with ExitStack() as stack:
        replicas = [
            stack.enter_context(FakeEngine(ROUTERS[name][0], vocabulary, generate_output)) for _ in range(2)
        ]
        url = stack.enter_context(run_router(name, [replica.url for replica in replicas]))
        ask = stack.enter_context(open_chat_client(url, "tiny"))
        for number in range(16):
            question, answer = f"Conversation {number}.", {"role": "assistant", "content": "Half and half."}
            assert ask(question).choices[0].message.content.endswith(answer["content"])
            ask("Go on.", [{"role": "user", "content": question}, answer])

    prompts = [[vocabulary.decode(asked.ids) for asked in replica.recorded_requests] for replica in replicas]
    assert all(prompts), "both replicas should have had work"
    for number in range(16):
        fewer, more = sorted(sum(f"Conversation {number}." in one for one in seen) for seen in prompts)
        assert (fewer, more >= 4) == (0, True)
