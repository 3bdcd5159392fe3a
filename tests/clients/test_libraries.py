"""Tests of the OpenAI and Anthropic SDKs against a running server with a scripted engine."""

import json
from functools import cache

import anthropic
import openai
import pytest

from tests.clients.sessions import FAMILIES, KEY, ScriptedSession, build_outputs, read_documented_snippet
from tests.support.fake_engines import WaitStep
from tests.support.scripted import LENGTH, ScriptedEngine
from tests.support.serving import serve_in_thread
from tests.support.turns import get_model, make_tool

FUNCTIONS = [
    make_tool("view", path="string")["function"],
    make_tool("write", path="string", text="string", mode="integer")["function"],
]
WRITE = ("write", {"text": '    print("é")\n' * 120, "path": "a.py", "mode": 420})
STEPS = [[("view", {"path": "a.py"}), WRITE], [("view", {"path": "a.py"})]]
TASK = {"role": "user", "content": "Fix a.py."}
NOTE = {"role": "system", "content": "900 tokens left"}


@cache
def get_openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


@cache
def get_anthropic_client(url):
    return anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)


def run_chat_turn(url, history, stream):
    """Send `history`, append the response and its tool results to it, and return the text and tool calls."""
    completions = get_openai_client(url).chat.completions
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    request = {"model": "any", "messages": history, "tools": tools}
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        message = state.get_final_completion().choices[0].message
    else:
        message = completions.create(**request).choices[0].message
    calls = message.tool_calls or []
    history += [message, *({"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls)]
    return message.content, [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def run_messages_turn(url, history, stream):
    messages = get_anthropic_client(url).messages
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
    request = {"model": "any", "messages": history, "tools": tools}
    if stream:
        with messages.stream(**request, max_tokens=4096) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**request, max_tokens=4096)
    assert messages.count_tokens(**request).input_tokens == message.usage.input_tokens
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return message.content[1].text, [(call.name, call.input) for call in calls]


def run_responses_turn(url, history, stream):
    responses = get_openai_client(url).responses
    request = {
        "model": "any",
        "input": history,
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
    }
    if stream:
        with responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = responses.create(**request)
    calls = [item for item in response.output if item.type == "function_call"]
    history += response.output
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    return response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tool_loop_renders_identical_prompts_through_each_api(family, stream):
    served, script, prompts = get_model(family), build_outputs(family, STEPS), []
    for turn in (run_chat_turn, run_messages_turn, run_responses_turn):
        engine = ScriptedSession(family, served.vocabulary, script, "view")
        history = [TASK]
        with serve_in_thread(served, engine, api_key=KEY) as url:
            for calls in STEPS:
                assert turn(url, history, stream) == ("Working.", calls)
                history.append(NOTE)
            assert turn(url, history, stream) == ("All done.", [])
        engine.assert_prompts_extend_prefix()
        assert engine.turns[1].text.startswith(engine.turns[0].text + script[0])
        prompts.append([asked.ids for asked in engine.turns])
    assert prompts[0] == prompts[1] == prompts[2]


def serve_tiny_model(script, **engine):
    return serve_in_thread(
        get_model("tiny"),
        ScriptedEngine(get_model("tiny").vocabulary, script, **engine),
        heartbeat_interval=0.02,
    )


def test_documented_sdk_example_runs(capsys):
    with serve_tiny_model("Hm.</think>Hi") as url:
        exec(read_documented_snippet("The official libraries", url), {})
    assert capsys.readouterr().out.splitlines()[-3:] == ["Hi"] * 3


def test_sdks_ignore_heartbeats():
    with serve_tiny_model(
        lambda _: [WaitStep(0.08), "a", WaitStep(0.08), "</think>b", WaitStep(0.08), "c"]
    ) as url:
        for turn in (run_chat_turn, run_messages_turn, run_responses_turn):
            assert turn(url, [TASK], stream=True) == ("bc", [])


def test_prefill_continues_until_stop_sequence():
    with serve_tiny_model(" upon a time. END more") as url:
        history = [TASK, {"role": "assistant", "content": "Once"}]
        message = get_anthropic_client(url).messages.create(
            model="any", messages=history, max_tokens=99, stop_sequences=["END"]
        )
    assert [block.text for block in message.content] == [" upon a time. "]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")


def test_custom_tool_call_streams_raw_text():
    patch = '*** Begin\n+"quoted" \\n\n' * 80
    with serve_tiny_model(build_outputs("mimo-v2.6", [[("patch", {"input": patch})]])[0]) as url:
        tools = [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
        events = list(
            get_openai_client(url).responses.create(model="any", input="Go.", tools=tools, stream=True)
        )
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 1
    assert "".join(deltas) == events[-1].response.output[-1].input == patch


def test_tool_call_truncated_by_max_tokens_is_not_completed():
    truncated = "Hm.</think><tool_call><function=write><parameter=text>" + "line\n" * 400
    with serve_tiny_model(lambda _: [truncated, LENGTH]) as url:
        tools = [{"name": "write", "input_schema": FUNCTIONS[1]["parameters"]}]
        request = {"model": "any", "messages": [TASK], "tools": tools, "max_tokens": 4096}
        events = list(get_anthropic_client(url).messages.create(**request, stream=True))
        assert [event.index for event in events if event.type == "content_block_start"] == [0, 1]
        assert [event.index for event in events if event.type == "content_block_stop"] == [0]
        assert events[-2].delta.stop_reason == "max_tokens"

        tools = [{"type": "function", **FUNCTIONS[1]}]
        events = list(
            get_openai_client(url).responses.create(model="any", input="Go.", tools=tools, stream=True)
        )
        assert [event.item.type for event in events if event.type == "response.output_item.done"] == [
            "reasoning"
        ]
        assert events[-1].type == "response.incomplete"


def test_context_overflow_uses_api_specific_error_format():
    long = [{"role": "user", "content": "word " * 100}]
    with serve_tiny_model("unused", context=256) as url:
        with pytest.raises(openai.BadRequestError) as raised:
            get_openai_client(url).chat.completions.create(model="any", messages=long, stream=True)
        assert raised.value.code == "context_length_exceeded"

        messages = get_anthropic_client(url).messages
        tokens = messages.count_tokens(model="any", messages=long).input_tokens
        with pytest.raises(
            anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 256 maximum"
        ):
            messages.create(model="any", messages=long, max_tokens=9, stream=True)

        *_, last = get_openai_client(url).responses.create(model="any", input=long, stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_cached_tokens_use_api_specific_usage_fields():
    with serve_tiny_model("ab</think>cde", cached_tokens=16) as url:
        chat = get_openai_client(url).chat.completions.create(model="any", messages=[TASK]).usage
        responses = get_openai_client(url).responses.create(model="any", input=[TASK]).usage
        with get_anthropic_client(url).messages.stream(model="any", messages=[TASK], max_tokens=99) as events:
            messages = events.get_final_message().usage
    assert chat.prompt_tokens == responses.input_tokens == messages.input_tokens + 16
    cached = chat.prompt_tokens_details.cached_tokens
    assert cached == responses.input_tokens_details.cached_tokens == messages.cache_read_input_tokens == 16
    assert chat.completion_tokens == responses.output_tokens == messages.output_tokens
    reasoning = chat.completion_tokens_details.reasoning_tokens
    assert 0 < reasoning == responses.output_tokens_details.reasoning_tokens < chat.completion_tokens
