"""Tests of `--engine chat=URL` against a fake endpoint over a real socket."""

import base64
import io
import itertools
import json

import anthropic
import openai
import pytest
from PIL import Image

from tests.backends.recorder import wait_until
from tests.server.helpers import BODIES, CHAT, MESSAGES, RESPONSES, RUN, TOOLS, join_content, parse_chunks
from tests.support.checkpoints import get_checkpoint_directory
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.fake_chat import FakeChatEndpoint, RawHttpResponse, ScriptedCompletion
from tests.turn.chat.helpers import format_tool_call
from turnwright.backends.factory import BackendFactory
from turnwright.backends.model_config import ModelConfig
from turnwright.captures.chat_turn import read_chat_capture, replay_chat_capture
from turnwright.protocol import chat_completions as chat
from turnwright.protocol.chat_completions.writer import build_assistant_message
from turnwright.protocol.options import read_defaults
from turnwright.turn.chat.attempt import ChatAttempt
from turnwright.types.errors import SetupError
from turnwright.types.settings import TurnSettings

LEAKED_CALL = ScriptedCompletion(f"<think>Look.</think>On it.\n{format_tool_call(cmd='ls')}")
MISSING_ARGUMENT = ScriptedCompletion(calls=[("run", "{}")])
VALID_CALL = ScriptedCompletion(calls=[("run", '{"cmd": "ls"}')])
STEP = [
    make_user_message(),
    make_assistant_message(reasoning="zebra", calls=[make_tool_call("a", "run", {"cmd": "ls"})]),
    make_tool_result("a"),
]


def make_rejecting_responder(word, message):
    return lambda body: (
        RawHttpResponse(400, {"error": {"message": message}})
        if word in json.dumps(body)
        else ScriptedCompletion("Hi")
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_openai_sdk_receives_leaked_tool_call_on_chat_and_responses(start_chat_server, stream):
    server = await start_chat_server(LEAKED_CALL)
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        asked = {
            "model": "large",
            "messages": [make_user_message()],
            "tools": [{**RUN, "function": RUN["function"] | {"strict": True}}],
        }
        given = {"model": "large", "input": "Go.", "tools": [TOOLS[RESPONSES]]}
        if stream:
            async with client.chat.completions.stream(**asked) as events:
                completion = await events.get_final_completion()
            async with client.responses.stream(**given) as events:
                response = await events.get_final_response()
        else:
            completion = await client.chat.completions.create(**asked)
            response = await client.responses.create(**given)
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content, completion.model) == ("Look.", "On it.", "large")
    assert message.tool_calls[0].function.arguments == response.output[-1].arguments == '{"cmd": "ls"}'
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert [heard.body["model"] for heard in server.engine.recorded_requests] == ["large", "large"]


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropic_sdk_completes_tool_loop(start_chat_server, stream):
    server = await start_chat_server(MISSING_ARGUMENT, LEAKED_CALL, ScriptedCompletion("Two files."))
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as client:

        async def create_message(messages):
            asked = {"model": "small", "max_tokens": 500, "system": "Be brief.", "tools": [TOOLS[MESSAGES]]}
            if not stream:
                return await client.messages.create(messages=messages, **asked)
            async with client.messages.stream(messages=messages, **asked) as events:
                return await events.get_final_message()

        first = await create_message([make_user_message()])
        use = first.content[-1]
        answer = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "a b"}],
        }
        second = await create_message(
            [make_user_message(), {"role": "assistant", "content": first.content}, answer]
        )
    assert (use.input, first.usage.input_tokens, first.usage.output_tokens) == (
        {"cmd": "ls"},
        100,
        40,
    )
    assert (second.content[0].text, second.stop_reason) == ("Two files.", "end_turn")
    system, _, assistant_entry, outcome = server.engine.recorded_requests[-1].body["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert assistant_entry["tool_calls"][0]["id"] == use.id
    assert outcome == {"role": "tool", "content": "a b", "tool_call_id": use.id}


@pytest.mark.parametrize("path", BODIES)
async def test_unknown_fields_are_forwarded_without_client_api_key(start_chat_server, path):
    server = await start_chat_server(
        config={"engine_api_key": "theirs"}, endpoint={"api_key": "theirs"}, api_key="client-key"
    )
    server.client.headers.update({"x-api-key": "client-key", "Authorization": "Bearer client-key"})
    assert (await server.post_request(path, mirostat=2, provider={"order": ["a"]}, top_k=5)).status == 200
    [heard] = server.engine.recorded_requests
    assert heard.body.items() >= {"mirostat": 2, "provider": {"order": ["a"]}, "top_k": 5}.items()
    assert "client-key" not in f"{heard.headers}{heard.data}"
    assert "input" not in heard.body


async def test_chat_messages_keep_extra_fields_and_invalid_arguments_are_wrapped(start_chat_server):
    server = await start_chat_server()
    marked = {
        "role": "developer",
        "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "a"}}],
    }
    invalid_call = {
        "id": "a",
        "type": "function",
        "function": {"name": "run", "arguments": '{"cmd'},
        "extra": 1,
    }
    await server.post_request(
        messages=[marked, {"role": "assistant", "tool_calls": [invalid_call]}, make_tool_result("a")]
    )
    first, second, _ = server.engine.recorded_requests[0].body["messages"]
    assert first == marked
    wrapped = r'{"invalid_arguments": "{\"cmd"}'
    assert second["tool_calls"] == [invalid_call | {"function": {"name": "run", "arguments": wrapped}}]


@pytest.mark.parametrize(
    ("delta", "sent_back"),
    [
        ({"reasoning_content": "Hm."}, {"reasoning_content": "zebra"}),
        ({"reasoning": "Hm."}, {"reasoning": "zebra"}),
        (
            {"reasoning": "Hm.", "reasoning_content": "Hm."},
            {"reasoning": "zebra", "reasoning_content": "zebra"},
        ),
        ({"reasoning_text": "Hm."}, {"reasoning_text": "zebra"}),
        ({"thinking": "Hm."}, {"thinking": "zebra"}),
        ({"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}, {"reasoning": "zebra"}),
        (
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "zebra"}]}]},
        ),
    ],
)
async def test_reasoning_field_name_is_detected_and_reused_in_history(start_chat_server, delta, sent_back):
    server = await start_chat_server(ScriptedCompletion(deltas=[delta, {"content": "Hi"}]))
    for _ in range(2):
        message = (await server.post_json(messages=STEP))["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "Hi")
    unknown, known = (
        {key: value for key, value in heard.body["messages"][1].items() if "zebra" in str(value)}
        for heard in server.engine.recorded_requests
    )
    assert (unknown, known) == ({"reasoning_content": "zebra", "reasoning": "zebra"}, sent_back)


@pytest.mark.parametrize(
    ("path", "fields", "word", "message"),
    [
        (CHAT, {"messages": STEP}, "reasoning_content", "property 'reasoning_content' is unsupported"),
        (CHAT, {}, "stream_options", "Extra inputs are not permitted: stream_options"),
        (MESSAGES, {}, '"max_tokens', "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "template_kwargs", "Unknown: chat_template_kwargs"),
        (
            RESPONSES,
            {"reasoning": {"effort": "high"}},
            "reasoning_effort",
            '"smol" does not support thinking',
        ),
    ],
)
async def test_rejected_injected_field_is_omitted_from_later_requests(
    start_chat_server, path, fields, word, message
):
    server = await start_chat_server(make_rejecting_responder(word, message))
    assert [(await server.post_request(path, **fields)).status for _ in range(2)] == [200, 200]
    assert len(server.engine.recorded_requests) == 3


async def test_max_tokens_over_context_is_retried_with_remaining_tokens(start_chat_server):
    too_large = "'max_tokens' is too large: 32000. This model's maximum context length is 32768 tokens."
    server = await start_chat_server(make_rejecting_responder("32000", too_large))
    assert (await server.post_request(MESSAGES, max_tokens=32000)).status == 200


async def test_images_and_late_system_message_are_converted_for_endpoint(start_chat_server):
    server, picture = await start_chat_server(), io.BytesIO()
    Image.new("RGB", (2, 2)).save(picture, "PNG")
    data = base64.b64encode(picture.getvalue()).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    detailed = part | {"image_url": part["image_url"] | {"detail": "low"}}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    await server.post_request(messages=[make_user_message([detailed])])
    await server.post_request(
        MESSAGES, messages=[make_user_message([block]), {"role": "system", "content": "Hurry."}]
    )
    assert [heard.body["messages"] for heard in server.engine.recorded_requests] == [
        [make_user_message([detailed])],
        [make_user_message([part]), make_user_message("Hurry.")],
    ]


async def test_responses_request_does_not_forward_chat_fields(start_chat_server):
    server = await start_chat_server()
    await server.post_request(RESPONSES, messages=[make_user_message("zebra")], grammar="zebra")
    assert b"zebra" not in server.engine.recorded_requests[0].data


async def test_rejected_client_field_returns_endpoint_error(start_chat_server):
    server = await start_chat_server(make_rejecting_responder("mirostat", "Unknown field: mirostat"))
    response = await server.post_request(mirostat=2)
    assert response.status == 400
    assert "Unknown field: mirostat" in await response.text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_endpoint_error_is_converted_to_client_format_with_retry_after(start_chat_server, path, stream):
    error = {"error": {"message": "Slow down, sk-theirs.", "code": "insufficient_quota"}}
    server = await start_chat_server(
        RawHttpResponse(429, error, {"Retry-After": "17"}),
        config={"engine_api_key": "sk-theirs"},
        heartbeat_interval=600,
    )
    response = await server.post_request(path, stream=stream)
    body = await response.json()
    assert (response.status, response.headers["Retry-After"]) == (429, "17")
    assert (body["error"]["type"], body["error"]["code"]) == ("rate_limit_error", "insufficient_quota")
    assert body["error"]["message"].endswith("Slow down, ***.")
    assert ("type" in body) == (path == MESSAGES)


@pytest.mark.parametrize(
    ("reply", "status", "words"),
    [
        (RawHttpResponse(404, {"error": "model 'x' not found"}), 404, "model 'x' not found"),
        (
            RawHttpResponse(400, {"error": {"message": "exceeds the available context size"}}),
            400,
            "prompt is too long",
        ),
        (RawHttpResponse(502, b"<html>Bad gateway</html>"), 502, "returned HTTP 502"),
        (RawHttpResponse(302, b"", {"Location": "/v1/elsewhere"}), 502, "Check the URL"),
        (RawHttpResponse(200, {"status": "ok"}), 502, "not a chat completion"),
        (
            ScriptedCompletion(deltas=[{"error": {"message": "Out of memory", "code": 500}}]),
            500,
            "Out of memory",
        ),
        (ScriptedCompletion(deltas=[{"content": 7}]), 502, "not a chat completion"),
        (ScriptedCompletion(finish=None), 503, "ended without a finish reason"),
    ],
)
async def test_endpoint_failure_returns_status_and_cause(start_chat_server, reply, status, words):
    response = await (await start_chat_server(reply)).post_request(MESSAGES)
    assert response.status == status
    assert words in (await response.json())["error"]["message"]


async def test_endpoint_tool_parser_error_triggers_retry(start_chat_server):
    server = await start_chat_server(
        RawHttpResponse(500, {"error": {"message": "error parsing tool call: raw='{'"}}), VALID_CALL
    )
    assert (await server.post_json(tools=[RUN]))["choices"][0]["finish_reason"] == "tool_calls"


async def test_non_streaming_endpoint_response_is_parsed(start_chat_server):
    server = await start_chat_server(
        RawHttpResponse(
            200,
            ScriptedCompletion(
                "Hi", calls=[*VALID_CALL.calls, ("run", '{"cmd": "pwd"')]
            ).build_completion_body(),
        )
    )
    message = (await server.post_json(tools=[RUN]))["choices"][0]["message"]
    assert [one["function"]["arguments"] for one in message["tool_calls"]] == [
        '{"cmd": "ls"}',
        '{"cmd": "pwd"}',
    ]


async def test_endpoint_timeout_returns_504_and_outage_returns_503(start_chat_server):
    server = await start_chat_server(
        ScriptedCompletion(deltas=[3600]), config={"settings": TurnSettings(first_token_timeout=0.05)}
    )
    assert (await server.post_request()).status == 504
    await server.engine.stop()
    assert ((await server.post_request()).status, (await server.client.get("/ready")).status) == (
        503,
        503,
    )


async def test_between_tokens_timeout_resets_on_token_but_not_on_empty_chunk(start_chat_server):
    steady = ScriptedCompletion(deltas=[{"content": "a"}, 0.1] * 15)
    idling = ScriptedCompletion("a", deltas=itertools.cycle([{}, 0.1]))
    server = await start_chat_server(
        steady, idling, config={"settings": TurnSettings(between_tokens_timeout=1)}
    )
    assert (await (await server.post_request()).json())["choices"][0]["message"]["content"] == "a" * 15
    assert (await server.post_request()).status == 504


async def test_stream_left_open_after_finish_reason_completes(start_chat_server, monkeypatch):
    monkeypatch.setattr(ChatAttempt, "wind_down_timeout", 0.05)
    server = await start_chat_server(
        ScriptedCompletion("Hello", deltas=[{"choices": [{"finish_reason": "stop"}]}, 3600])
    )
    [choice] = (await (await server.post_request()).json())["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello", "stop")


async def test_client_disconnect_cancels_upstream_request(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("Hello", deltas=[3600]))
    (await server.post_request(stream=True)).close()
    await wait_until(lambda: server.engine.disconnect_count == 1)


async def test_implicit_reasoning_start_is_learned_and_applied_to_streams(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("Add them.\n</think>\n\n7"))
    assert (await server.post_json())["choices"][0]["message"]["content"] == "7"
    assert join_content(await (await server.post_request(stream=True)).read()) == "7"


async def test_multiple_choices_get_logprobs_distinct_seeds_and_defaults(start_chat_server):
    scored = {"delta": {"content": "Hi"}, "logprobs": {"content": [{"token": "Hi", "logprob": -0.5}]}}
    settings = TurnSettings(defaults=read_defaults('{"temperature": 0.3, "max_tokens": 99}'))
    server = await start_chat_server(
        ScriptedCompletion(deltas=[{"choices": [scored]}]), config={"settings": settings}
    )
    stream = await (await server.post_request(n=2, seed=5, logprobs=True, stream=True)).read()
    scores = [
        one["logprobs"] for chunk in parse_chunks(stream) for one in chunk["choices"] if one["logprobs"]
    ]
    assert [score["content"][0]["logprob"] for score in scores] == [-0.5, -0.5]
    asked = {
        (one.body["seed"], one.body["temperature"], one.body["max_tokens"])
        for one in server.engine.recorded_requests
    }
    assert asked == {(5, 0.3, 99), (6, 0.3, 99)}


async def test_endpoint_models_are_listed_and_limit_metric_labels(start_chat_server):
    server = await start_chat_server()
    assert [card["id"] for card in (await (await server.client.get("/v1/models")).json())["data"]] == [
        "small",
        "large",
    ]
    for name in ("small", "zebra"):
        await server.post_request(model=name)
    exposition = await (await server.client.get("/metrics")).text()
    assert 'model="small"' in exposition
    assert 'model="other"' in exposition
    assert "zebra" not in exposition
    assert (await server.post_json(f"{MESSAGES}/count_tokens", messages=[make_user_message("word " * 80)]))[
        "input_tokens"
    ] == 101
    assert (await server.post_request("/tokenize", prompt="a")).status == 404


@pytest.mark.parametrize(
    ("model", "listed", "asked_for"),
    [("large", ["small", "large"], "large"), ("org/name", ["own"], "own"), ("{tiny}", ["own"], "own")],
)
async def test_configured_model_serves_any_requested_name(start_chat_server, model, listed, asked_for):
    server = await start_chat_server(
        config={"model": model.format(tiny=get_checkpoint_directory("tiny"))}, endpoint={"models": listed}
    )
    await server.post_request(model="claude-opus")
    assert server.engine.recorded_requests[0].body["model"] == asked_for


@pytest.mark.parametrize(
    ("given", "prefix"),
    [("", "/v1"), ("/v1/", "/v1"), ("/v1/chat/completions", "/v1"), ("/api/paas/v4", "/api/paas/v4")],
)
@pytest.mark.parametrize("kind", ["chat=", ""])
async def test_base_url_variants_resolve_to_chat_completions_path(start_chat_server, kind, given, prefix):
    if kind or "chat" not in given:
        server = await start_chat_server(engine=f"{kind}{{url}}{given}", endpoint={"prefix": prefix})
        assert (await server.post_request()).status == 200
        assert server.engine.recorded_requests[0].path == f"{prefix}/chat/completions"


async def test_startup_info_reports_chat_fallback_and_missing_features():
    async with FakeChatEndpoint(api_key="k") as fake:
        backend = await BackendFactory(
            ModelConfig(model="medium", engine=fake.url, engine_api_key="k")
        ).open_backend()
        await backend.close()
        with pytest.raises(SetupError, match="--engine-api-key"):
            await BackendFactory(ModelConfig(engine=f"chat={fake.url}")).open_backend()
    summary = backend.get_startup_info()
    assert "without token ids" in summary.fields["lost"]
    assert "no token route" in summary.warnings[0]
    assert "does not list medium" in summary.warnings[1]


async def test_endpoint_client_uses_proxy_environment_variables(start_chat_server, monkeypatch):
    async with FakeChatEndpoint(ScriptedCompletion("By proxy")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "unused.invalid")
        server = await start_chat_server()
        assert (await server.post_json())["choices"][0]["message"]["content"] == "By proxy"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert (await (await start_chat_server()).post_json())["choices"][0]["message"]["content"] == "Hello"


async def test_chat_capture_replays_without_endpoint(start_chat_server, tmp_path):
    server = await start_chat_server(MISSING_ARGUMENT, LEAKED_CALL, capture=tmp_path)
    await server.post_request(tools=[RUN], mirostat=2)
    await wait_until(lambda: list(tmp_path.glob("*.json")))
    [file] = tmp_path.iterdir()
    capture = read_chat_capture(file.read_text())
    events = replay_chat_capture(capture, chat.CHAT.read_known_fields(capture.request).request)
    assert build_assistant_message(events)["tool_calls"][0]["function"]["arguments"] == '{"cmd": "ls"}'
    assert events[-1].faults == capture.faults
