"""Tests of vLLM's extra request fields and tokenization routes."""

import dataclasses

import pytest

from tests.server.helpers import (
    CHAT,
    K2_CALL,
    MESSAGES,
    RESPONSES,
    RUN,
    WITHOUT_THEN_WITH_CMD,
    format_run_call,
    parse_chunks,
)
from tests.support.fake_chat import ScriptedCompletion
from tests.support.grammars import COMPILERS
from tests.support.scripted import encode_output_text, script_outputs
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.errors import EngineError


def list_fault_kinds(body):
    return [fault["kind"] for fault in body["turnwright"]["faults"]]


async def test_ignore_eos_generates_until_max_tokens(start_server):
    server = await start_server(f"Hm.</think>A<|im_end|>B{format_run_call('ls')}")
    body = await server.post_json(ignore_eos=True, max_tokens=200)
    [choice], [asked] = body["choices"], server.engine.recorded_requests
    assert (choice["finish_reason"], body["usage"]["completion_tokens"]) == ("length", 200)
    assert choice["message"]["content"].startswith("AB")
    assert "tool_calls" not in choice["message"]
    assert (asked.job.ignore_eos, asked.job.stop_ids) == (True, ())


async def test_min_tokens_and_priority_are_forwarded_if_engine_supports_them(start_server):
    server = await start_server(engine={"takes_priority": True})
    assert "turnwright" not in await server.post_json(min_tokens=4, priority=-2)
    assert (
        server.engine.recorded_requests[0].job.min_tokens,
        server.engine.recorded_requests[0].job.priority,
    ) == (4, -2)
    server = await start_server(engine={"unsupported": frozenset({"min_tokens"})})
    assert list_fault_kinds(await server.post_json(priority=1)) == ["ignored-field"]
    assert (await server.post_json(min_tokens=4))["error"]["param"] == "min_tokens"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ignore_eos": True, "tools": [RUN]}, "ignore_eos"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"min_tokens": 9, "guided_choice": ["a"]}, "min_tokens"),
        ({"stop_token_ids": ["1"]}, "stop_token_ids"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a(?=b)"}, "structured_outputs"),
        ({"guided_regex": "a)|(b"}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs"),
    ],
)
async def test_invalid_vllm_field_is_rejected_with_param_name(start_server, fields, param):
    assert (await (await start_server()).post_json(**fields))["error"]["param"] == param


def test_stop_token_id_ends_content_and_is_excluded():
    tiny = get_model("tiny")
    turn = run_turn(
        tiny,
        make_chat_body(stop_token_ids=encode_output_text(tiny.vocabulary, "!")),
        "Hm.</think>Yes! And much more.",
    )
    assert turn.message == ("Hm.", "Yes", [], "stop")


def test_stop_token_id_inside_tool_call_is_truncation_without_repair():
    k2 = get_model("kimi-k2.6")
    [stop] = encode_output_text(k2.vocabulary, ",")
    script = [f'Hm.</think>{K2_CALL}{{"cmd": "rm -r build"', stop, ' "dry_run": true}']
    turn = run_turn(k2, make_chat_body(RUN, stop_token_ids=[stop]), lambda asked: script)
    assert (turn.calls, turn.finish.reason, turn.faults) == ([], "length", [("truncation", "withheld")])


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"structured_outputs": {"choice": ["yes", 'say "no"']}}, 'say "no"', "maybe"),
        ({"guided_choice": ["yes", "no"]}, "no", "nope"),
        ({"structured_outputs": {"regex": r"\d{3}-\w+|none"}}, "123-ab", "none at all"),
        ({"guided_regex": r'^"[^"]*"\n\$$'}, '"a\\"\n$', '"a"'),
        ({"guided_json": '{"type": "array"}'}, "[]", "{}"),
        ({"structured_outputs": {"json": {"type": "array"}}}, "[]", "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}", "[]"),
    ],
)
def test_structured_output_is_constrained_and_validated(compiler, fields, good, bad):
    tiny = get_model("tiny")
    turn = run_turn(tiny, make_chat_body(**fields), script_outputs(f"Hm.</think>{bad}", f"Hm.</think>{good}"))
    assert (turn.content, turn.faults) == (good, [("response-format", "resumed")])
    matcher = compiler(turn.recorded_requests[0].job.rule, tiny.vocabulary, tiny.stop_ids)
    accepted = [
        matcher.accepts_ids(encode_output_text(tiny.vocabulary, f"Hm.</think>{text}")) for text in (good, bad)
    ]
    assert accepted == [True, False]


def test_guided_choice_does_not_change_prompt():
    assert (
        run_turn(get_model("kimi-k3"), make_chat_body(guided_choice=["a"]), "a").recorded_requests[0].ids
        == run_turn(get_model("kimi-k3"), make_chat_body(), "a").recorded_requests[0].ids
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_return_token_ids_extends_prompt_with_logprobs_and_injected_indices(start_server, stream):
    server = await start_server(script_outputs(*WITHOUT_THEN_WITH_CMD), engine={"grammar": False})
    tools = [make_tool("run", strict=True, cmd="string")]
    response = await server.post_request(tools=tools, return_token_ids=True, logprobs=True, stream=stream)
    parts = parse_chunks(await response.read()) if stream else [await response.json()]
    [choice] = [one for part in parts for one in part["choices"] if "token_ids" in one]
    ids, injected_indices, (first, last) = (
        choice["token_ids"],
        choice["written_token_indices"],
        server.engine.recorded_requests,
    )
    assert parts[0]["prompt_token_ids"] == first.ids
    assert get_model("tiny").vocabulary.decode(ids) == f"{WITHOUT_THEN_WITH_CMD[1]}<|im_end|>"
    assert first.ids + ids[: injected_indices[-1] + 1] == last.ids
    assert get_model("tiny").vocabulary.decode(ids[index] for index in injected_indices) == "><parameter=cmd>"
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == [0.0 if index in injected_indices else -0.5 for index in range(len(ids))]


async def test_chat_mode_forwards_supported_vllm_fields_and_rejects_others(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("yes"))
    fields = {
        "ignore_eos": True,
        "min_tokens": 1,
        "priority": 2,
        "stop_token_ids": [5],
        "repeat_penalty": 1.1,
    }
    fields["structured_outputs"] = {"choice": ["yes"]}
    assert "turnwright" not in await server.post_json(**fields)
    assert fields.items() <= server.engine.recorded_requests[-1].body.items()
    assert (await server.post_json(return_token_ids=True))["error"]["param"] == "return_token_ids"
    assert (await server.post_json(stop_token_ids=[5], tools=[RUN]))["error"]["param"] == "stop_token_ids"


@pytest.mark.parametrize("name", ["tiny", "kimi-k3"])
async def test_tokenize_with_add_generation_prompt_false_omits_it(start_server, name):
    server = await start_server(served=get_model(name))
    with_generation_prompt = await server.post_json("/tokenize", **make_chat_body(), return_token_strs=True)
    without_generation_prompt = await server.post_json(
        "/tokenize", **make_chat_body(), add_generation_prompt=False
    )
    assert (
        without_generation_prompt["tokens"]
        == with_generation_prompt["tokens"][: without_generation_prompt["count"]]
    )
    texts = [
        "".join(part)
        for part in (
            with_generation_prompt["token_strs"][: without_generation_prompt["count"]],
            with_generation_prompt["token_strs"],
        )
    ]
    assert "Go." in texts[0]
    assert "assistant" in texts[1].removeprefix(texts[0])


async def test_tokenize_parses_special_tokens_and_adds_bos_only_on_request(start_server):
    server, tiny = await start_server(), get_model("tiny")
    assert (await server.post_json("/tokenize", prompt="<|im_end|>", parse_special=True))["count"] == 1
    assert (await server.post_json("/tokenize", prompt="", add_special_tokens=True))["tokens"] == []
    config = {"bos_token": "<|im_end|>", "add_bos_token": True}
    server = await start_server(
        served=LoadedModel(dataclasses.replace(tiny.checkpoint, tokenizer_config=config))
    )
    assert (await server.post_json("/tokenize", prompt=""))["tokens"] == []
    added = await server.post_json("/tokenize", prompt="", add_special_tokens=True)
    assert added["tokens"] == [tiny.vocabulary.special_token_ids["<|im_end|>"]]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_engine_rejection_sets_x_should_retry_false(start_server, path):
    response = await (await start_server(lambda asked: [EngineError("rejected", "No.")])).post_request(path)
    assert (response.status, response.headers["x-should-retry"]) == (502, "false")
