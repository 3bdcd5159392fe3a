import json
import re

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.protocol.helpers import assert_rejected
from tests.support.data import ROOT, get_data_path
from turnwright.protocol import limits
from turnwright.protocol.body import decode_body
from turnwright.protocol.chat_completions import CHAT, read_request
from turnwright.protocol.chat_completions.known_fields import (
    IGNORED_FIELDS,
    REJECTED_FIELDS,
    SUPPORTED_FIELDS,
)
from turnwright.protocol.chat_completions.vllm_fields import ENGINE_FIELDS
from turnwright.types.request import (
    Image,
    Message,
    Request,
    ResponseFormat,
    Sampling,
    ThinkingConfig,
    ToolCall,
    ToolChoice,
)

HELLO = {"role": "user", "content": "Hello"}
RUN = {"type": "function", "function": {"name": "run"}}


def read_with_fields(**fields):
    return read_request({"messages": [HELLO]} | fields)


def read_last_message(**message):
    return read_with_fields(messages=[HELLO, message]).messages[-1]


@pytest.mark.parametrize("directory", ["golden", "kvv"])
def test_read_request_accepts_all_reference_requests(directory):
    lines = [
        line for path in get_data_path(directory).glob("*.jsonl") for line in path.read_bytes().splitlines()
    ]
    assert lines
    for line in lines:
        body = decode_body(line)["request"]
        request = read_request(body)
        assert len(request.messages) == len(body["messages"])
        assert json.dumps([tool.declaration for tool in request.tools]) == json.dumps(body.get("tools", []))


def test_read_request_treats_null_as_absent():
    nulls = dict.fromkeys(["never_heard_of", *SUPPORTED_FIELDS, *IGNORED_FIELDS, *REJECTED_FIELDS])
    message = dict.fromkeys(["name", "tools", "tool_calls", "partial", "reasoning"]) | HELLO
    exchange = CHAT.read(nulls | {"messages": [message]})
    assert (exchange.request, exchange.stream) == (Request((Message("user", ("Hello",)),)), False)


def test_known_fields_cover_all_openai_client_parameters():
    assert set(CompletionCreateParamsStreaming.__annotations__) <= SUPPORTED_FIELDS | IGNORED_FIELDS | set(
        REJECTED_FIELDS
    )


def test_api_docs_list_all_known_fields():
    page = (ROOT / "docs/api.md").read_text()
    for heading, fields in (("**Ignored**", IGNORED_FIELDS), ("**Rejected**", REJECTED_FIELDS)):
        paragraph = page.split(heading)[1].split("\n\n")[0]
        assert set(re.findall(r"`(\w+)`", paragraph)) == set(fields)
    assert set(re.findall(r"`(\w+)[`.]", page)) >= SUPPORTED_FIELDS | ENGINE_FIELDS


def test_ignored_fields_and_noop_values_leave_request_unchanged():
    noop_values = {key: value for key, (value, _) in REJECTED_FIELDS.items()}
    assert read_with_fields(**dict.fromkeys(IGNORED_FIELDS, "anything"), **noop_values) == read_with_fields()


@pytest.mark.parametrize("key", REJECTED_FIELDS)
def test_unsupported_field_is_rejected_by_name(key):
    assert assert_rejected(read_request, {"messages": [HELLO], key: "something"}).param == key


def test_unknown_field_error_suggests_closest_match():
    error = assert_rejected(CHAT.reject_unknown_fields, {"messages": [HELLO], "temprature": 0})
    assert str(error) == "`temprature` is not a known field. Did you mean `temperature`?"


def test_read_request_parses_sampling_and_limit_fields():
    sampling = {"temperature": 0, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.05, "seed": 0}
    sampling |= {"presence_penalty": -1, "frequency_penalty": 2}
    request = read_with_fields(
        **sampling,
        top_k=-1,
        logit_bias={"17": -100},
        max_tokens=9,
        max_completion_tokens=100.0,
        stop=["END", ""],
        n=3,
        logprobs=True,
        parallel_tool_calls=False,
        cache_salt="tenant",
        prompt_cache_key="talk",
    )
    assert request == Request(
        read_with_fields().messages,
        sampling=Sampling(**sampling, top_k=0, logit_bias={17: -100}),
        max_tokens=100,
        stop=("END",),
        choices=3,
        top_logprobs=0,
        parallel_calls=False,
        cache_salt="tenant",
        cache_key="talk",
    )
    assert read_with_fields(stop="END").stop == ("END",)
    assert 0 < read_with_fields(top_p=0).sampling.top_p < 1e-5


ON, OFF = {"type": "enabled"}, {"type": "disabled"}


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"thinking": ON}, ThinkingConfig(True)),
        ({"thinking": False}, ThinkingConfig(False)),
        ({"thinking": {"type": "adaptive"}}, ThinkingConfig()),
        ({"enable_thinking": False}, ThinkingConfig(False)),
        ({"think": False}, ThinkingConfig(False)),
        ({"reasoning": {"enabled": False}}, ThinkingConfig(False)),
        ({"reasoning": {"effort": "none"}}, ThinkingConfig(False)),
        ({"reasoning_effort": "none"}, ThinkingConfig(False)),
        ({"reasoning_effort": "XHigh"}, ThinkingConfig(effort="xhigh")),
        ({"thinking": ON, "reasoning_effort": "none"}, ThinkingConfig(True)),
        ({"thinking": OFF, "reasoning_effort": "low"}, ThinkingConfig(False, "low")),
        ({"thinking": OFF, "chat_template_kwargs": {"thinking": True}}, ThinkingConfig(True)),
        ({"thinking": ON, "chat_template_kwargs": {"enable_thinking": False}}, ThinkingConfig(False)),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "max"}, ThinkingConfig(effort="low")),
        (
            {"thinking": {"effort": "low"}, "chat_template_kwargs": {"thinking_effort": "max"}},
            ThinkingConfig(effort="max"),
        ),
        ({"thinking": {"keep": "all"}}, ThinkingConfig(keep=True)),
        ({"thinking": OFF | {"keep": "all"}}, ThinkingConfig(False)),
        (
            {"thinking": {"keep": "all"}, "chat_template_kwargs": {"preserve_thinking": False}},
            ThinkingConfig(keep=False),
        ),
        ({"thinking": ON | {"budget_tokens": 64}}, ThinkingConfig(True, budget=64)),
        ({"thinking_token_budget": 0}, ThinkingConfig(budget=0)),
        ({"thinking_budget": 64}, ThinkingConfig(budget=64)),
        ({"thinking_budget": -1}, ThinkingConfig(budget=limits.MAX_TOKENS)),
        ({"reasoning": {"max_tokens": 64}}, ThinkingConfig(budget=64)),
    ],
)
def test_read_request_resolves_thinking_aliases(fields, thinking):
    request = read_with_fields(**fields)
    assert (request.thinking, request.template_arguments) == (thinking, {})


def test_read_request_forwards_other_template_arguments():
    assert read_with_fields(chat_template_kwargs={"thinking": True, "style": "terse"}).template_arguments == {
        "style": "terse"
    }


def test_read_request_parses_message_roles_and_parts():
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert read_last_message(role="user", content=parts, name="ann") == Message(
        "user", ("a", Image("data:,")), "ann"
    )
    assert read_last_message(role="developer", content="Be brief").role == "system"
    assert read_last_message(role="tool", content=None, tool_call_id="c") == Message("tool", call_id="c")
    assert read_last_message(role="system", tools=[RUN]).tools[0].name == "run"
    assert read_last_message(role="user", content="", tools=[]) == Message("user")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "r"},
        {"reasoning_content": "r", "reasoning": "x"},
        {"reasoning_content": "", "reasoning": "r"},
    ],
)
def test_history_reasoning_accepts_both_field_names(fields):
    assert read_last_message(role="assistant", **fields).reasoning == "r"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"cmd": "l', '{"cmd": "l'), ({"z": "é", "a": 1}, '{"z": "é", "a": 1}'), (None, ""), ([1], "[1]")],
)
def test_history_tool_call_accepts_invalid_arguments(arguments, text):
    calls = [{"id": "c", "function": {"name": "run", "arguments": arguments}}]
    assert read_last_message(role="assistant", tool_calls=calls).calls == (ToolCall("c", "run", text),)


def test_partial_flag_applies_only_to_last_message():
    started = {"role": "assistant", "content": "Once", "partial": True}
    assert [message.partial for message in read_with_fields(messages=[started, HELLO, started]).messages] == [
        False,
        False,
        True,
    ]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert read_with_fields(messages=[HELLO, started | {"partial": None}], **flags).messages[-1].partial


def test_tool_declaration_preserves_key_order_and_drops_nulls():
    schema = {"type": "object", "default": None}
    function = {"parameters": schema, "description": None, "strict": True, "name": "run"}
    (tool,) = read_with_fields(
        tools=[{"function": function, "type": "function", "cache_control": {"type": "ephemeral"}}]
    ).tools
    expected = {"function": {"parameters": schema, "strict": True, "name": "run"}, "type": "function"}
    assert json.dumps(tool.declaration) == json.dumps(expected)
    assert (tool.parameters, tool.strict) == (schema, True)


def test_read_request_parses_tool_choice():
    assert read_with_fields(tool_choice="none").tool_choice == ToolChoice("none")
    assert read_with_fields(tools=[RUN], tool_choice=RUN).tool_choice == ToolChoice("required", "run")
    declaring = [HELLO, {"role": "system", "tools": [RUN]}]
    assert read_with_fields(messages=declaring, tool_choice="required").tool_choice == ToolChoice("required")


def build_schema_format(**wrapper):
    return {"response_format": {"type": "json_schema", "json_schema": wrapper}}


def test_read_request_parses_response_format():
    assert read_with_fields(response_format={"type": "text"}).response_format is None
    assert read_with_fields(response_format={"type": "json_object"}).response_format == ResponseFormat(
        "json_object"
    )
    assert read_with_fields(**build_schema_format(name="n", schema={})).response_format == ResponseFormat(
        "json_schema", {}, "n"
    )
    inline = {"type": "json_object", "schema": {"required": ["a"]}}
    assert read_with_fields(response_format=inline).response_format.schema == {"required": ["a"]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [HELLO] * (limits.MAX_ARRAY_ENTRIES + 1)}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": [{"role": "system", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [HELLO | {"tools": [RUN]}]}, "messages[0].tools"),
        ({"messages": [HELLO | {"partial": True}]}, "messages[0].partial"),
        ({"messages": [{"role": "system", "tools": RUN}]}, "messages[0].tools"),
        ({"messages": [{"role": "system", "tools": [None]}]}, "messages[0].tools[0]"),
        ({"tools": [{"function": {"name": "run"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "run"}]}, "tools[0].function.name"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "parameters": []}}]},
            "tools[0].function.parameters",
        ),
        ({"tools": [RUN] * (limits.MAX_TOOLS + 1)}, "tools"),
        (
            {
                "tools": [
                    {"type": "function", "function": {"name": "a", "parameters": {"title": "x" * 10**6}}}
                ]
                * 9
            },
            "tools",
        ),
        ({"tool_choice": "bogus"}, "tool_choice"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "walk"}}, "tools": [RUN]}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (build_schema_format(name="n"), "response_format.json_schema.schema"),
        (build_schema_format(schema={}, strict="yes"), "response_format.json_schema.strict"),
        ({"temperature": "0.5"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": limits.MAX_CHOICES + 1}, "n"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs.enable_thinking"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"stream": "true"}, "stream"),
    ],
)
def test_invalid_field_error_has_field_path(fields, param):
    assert assert_rejected(CHAT.read, {"messages": [HELLO]} | fields).param == param
