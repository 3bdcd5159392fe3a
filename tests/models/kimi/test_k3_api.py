"""Tests of K3's request validation and token counts, over HTTP."""

import base64
import io
import json
from contextlib import contextmanager

import anthropic
import openai
import pytest
from PIL import Image

from tests.models.kimi.samples import (
    USER,
    make_function_tool,
    make_tool_call_message,
    make_tool_declaration_message,
)
from tests.support.checkpoints import get_checkpoint
from tests.support.conversations import make_tool_result
from tests.support.data import load_jsonl_params
from tests.support.scripted import ScriptedEngine
from tests.support.serving import serve_in_thread
from tests.support.turns import get_model
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.options import read_defaults
from turnwright.types.errors import SetupError
from turnwright.types.settings import TurnSettings

CALLS = '<|open|>tools<|sep|><|open|>call tool="{}" index="1"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
# The verifier also skips this case: its expected count omits an empty reasoning block that the others
# include.
EXCLUDED_CASE = "tokenization_groundtruth"
CONSTANTS = [
    row
    for name in ("cases", "cases.partial", "k3_features")
    for row in load_jsonl_params(f"kvv/{name}.jsonl")
    if row.id != EXCLUDED_CASE
]


def make_script(content="OK", calls=""):
    def generate_output(request):
        reasoning = (
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>" if request.text.endswith("think<|sep|>") else ""
        )
        return f"{reasoning}{content}<|close|>response<|sep|>{calls}<|close|>message<|sep|>"

    return generate_output


class K3ApiClient:
    def __init__(self, url, engine):
        self.url, self.engine = url, engine
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def create_k3_completion(self, messages=(USER,), stream=False, **fields):
        return self.client.chat.completions.create(
            model="kimi-k3", messages=list(messages), stream=stream, extra_body=fields
        )


@contextmanager
def serve_k3(**settings):
    k3 = get_model("kimi-k3", **settings)
    engine = ScriptedEngine(k3.vocabulary, make_script())
    with serve_in_thread(k3, engine) as url:
        yield K3ApiClient(url, engine)


@pytest.fixture(scope="module")
def server():
    with serve_k3() as api:
        yield api


@pytest.fixture
def api(server):
    server.engine.recorded_requests.clear()
    server.engine.script = make_script()
    return server


@pytest.mark.parametrize("row", CONSTANTS)
def test_k3_reports_vendor_prompt_token_count_without_stream_options(api, row):
    # Only prompt tokens are compared, so one output token is enough.
    request = row["request"] | {"max_tokens": 1}
    api.engine.script = "."
    streamed = [
        chunk.usage.prompt_tokens for chunk in api.create_k3_completion(**request, stream=True) if chunk.usage
    ]
    assert (
        streamed
        == [api.create_k3_completion(**request).usage.prompt_tokens]
        == [row["expected_prompt_tokens"]]
    )


def test_k3_bills_generation_prompt_only_with_prefill(api):
    billed = api.create_k3_completion().usage.prompt_tokens
    assert len(api.engine.recorded_requests[0].ids) == billed + 3
    completion = api.create_k3_completion([USER, {"role": "assistant", "content": "Well, ", "partial": True}])
    assert len(api.engine.recorded_requests[1].ids) == completion.usage.prompt_tokens
    assert completion.choices[0].message.content == "OK"


def test_k3_image_is_billed_at_vendor_size_and_sent_as_one_pad_token(api):
    Image.new("1", (1536, 1024)).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    with_image, without = (
        api.create_k3_completion([{"role": "user", "content": content}]).usage.prompt_tokens
        for content in ([{"type": "image_url", "image_url": {"url": url}}], "")
    )
    assert with_image - without == 2045
    assert (
        api.engine.recorded_requests[0].text.count("<|media_pad|>")
        == len(api.engine.recorded_requests[0].job.images)
        == 1
    )


def make_schema_fields(**fields):
    return {"response_format": {"type": "json_schema", "json_schema": fields}}


def make_second_tool_fields(entry):
    return {"messages": [USER, make_tool_declaration_message(make_function_tool("good"), entry)]}


NAME = "messages[1].tools[1].function.name"
VIOLATIONS = [
    *(({"temperature": value}, "temperature") for value in (-0.1, 1.1, 2)),
    *(({"top_p": value}, "top_p") for value in (0.8, 0.96)),
    ({"presence_penalty": 0.5}, "presence_penalty"),
    ({"frequency_penalty": -0.5}, "frequency_penalty"),
    ({"n": 2}, "n"),
    ({"thinking": {"type": "sometimes"}}, "thinking.type"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "required", "tools": []}, "tool_choice"),
    ({"tool_choice": "bogus", "tools": [make_function_tool("f")]}, "tool_choice"),
    (
        {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [make_function_tool("f")]},
        "tool_choice",
    ),
    ({"messages": [USER | {"tools": [make_function_tool("f")]}]}, "messages[0].tools"),
    (
        {"messages": [USER, {"role": "assistant", "content": "", "tools": [make_function_tool("f")]}]},
        "messages[1].tools",
    ),
    (
        {"messages": [USER, make_tool_declaration_message(make_function_tool("f"), content="Text")]},
        "messages[1].content",
    ),
    ({"messages": [USER, {"role": "system", "tools": {"type": "function"}}]}, "messages[1].tools"),
    *(
        (make_second_tool_fields(make_function_tool(name)), NAME)
        for name in ("1a", "-a", "a@b", "a.b", "é", "a\n", "", "a" * 257, "good")
    ),
    (make_second_tool_fields(None), "messages[1].tools[1]"),
    (make_second_tool_fields({"function": {"name": "f"}}), "messages[1].tools[1].type"),
    (make_second_tool_fields({"type": "bogus", "function": {"name": "f"}}), "messages[1].tools[1].type"),
    (make_second_tool_fields({"type": "function"}), "messages[1].tools[1].function"),
    (make_second_tool_fields({"type": "function", "function": {}}), NAME),
    (make_second_tool_fields(make_function_tool("f")) | {"tools": [make_function_tool("f")]}, NAME),
    (
        {
            "messages": [
                make_tool_declaration_message(make_function_tool("f")),
                make_tool_declaration_message(make_function_tool("g"), make_function_tool("f")),
                USER,
            ]
        },
        NAME,
    ),
    (
        {"messages": [USER, make_tool_call_message(("a", "f", "{}")), {"role": "tool", "content": "ok"}]},
        "messages[2].tool_call_id",
    ),
    (
        {"messages": [USER, make_tool_call_message(("a", "f", "{}")), make_tool_result("")]},
        "messages[2].tool_call_id",
    ),
    ({"response_format": {"type": "bogus"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (make_schema_fields(schema={}), "response_format.json_schema.name"),
    (make_schema_fields(name="", schema={}), "response_format.json_schema.name"),
    (make_schema_fields(name="a"), "response_format.json_schema.schema"),
    (make_schema_fields(name="a", schema="x"), "response_format.json_schema.schema"),
    (make_schema_fields(name="a", schema={}, strict="yes"), "response_format.json_schema.strict"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "named"), VIOLATIONS, ids=[named for _, named in VIOLATIONS])
def test_k3_invalid_request_is_rejected_with_field_name_before_generation(api, fields, named, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        api.create_k3_completion(**fields, stream=stream)
    assert raised.value.param.startswith(named)
    assert named in raised.value.body["message"]
    assert not api.engine.recorded_requests


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "top_p": 1.0, "presence_penalty": 0, "frequency_penalty": 0.0, "n": 1},
        {"temperature": None, "top_p": None, "n": None},
        {"tool_choice": "none"},
        {"tool_choice": "auto", "tools": []},
        {
            "messages": [
                USER | {"tools": None},
                USER | {"tools": []},
                make_tool_declaration_message(content="Text"),
            ]
        },
        {
            "messages": [
                USER,
                make_tool_declaration_message(make_function_tool("_" + "a-1" * 85), content=None),
            ]
        },
        {
            "messages": [
                USER,
                make_tool_call_message(("a", "f", "[1]"), ("b", "f", '{"cmd": "l')),
                make_tool_result("a"),
                make_tool_result("b"),
            ]
        },
        {"thinking": {"type": "disabled", "keep": "none", "effort": "high"}},
    ],
)
def test_k3_valid_request_is_served_with_vendor_top_p(api, fields):
    assert api.create_k3_completion(**fields).choices[0].message.content == "OK"
    assert api.engine.recorded_requests[0].job.sampler.top_p == 0.95


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "max"),
        *(({"reasoning_effort": word}, "low") for word in ("minimal", "low")),
        *(({"reasoning_effort": word}, "high") for word in ("medium", "high")),
        *(({"reasoning_effort": word}, "max") for word in ("xhigh", "max")),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "none", "thinking": {"type": "enabled"}}, "max"),
        ({"reasoning_effort": "max", "thinking": {"effort": "low"}}, "low"),
        ({"reasoning_effort": "max", "thinking": {"type": "disabled"}}, None),
        ({"thinking": {"effort": "low"}, "chat_template_kwargs": {"thinking_effort": "high"}}, "high"),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"thinking": False}}, None),
    ],
)
def test_k3_thinking_setting_controls_prompt_and_parser(api, fields, effort):
    message = api.create_k3_completion(**fields).choices[0].message
    prompt = api.engine.recorded_requests[0].text
    assert f"thinking_effort={effort}" in prompt if effort else "thinking_effort" not in prompt
    assert (getattr(message, "reasoning_content", None), message.content) == ("Hm." if effort else None, "OK")


def test_k3_tool_choice_none_withholds_tool_call(api):
    api.engine.script = make_script(calls=CALLS.format("f"))
    [choice] = api.create_k3_completion(tools=[make_function_tool("f")], tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("OK", None, "stop")


def test_k3_named_tool_choice_accepts_message_level_tool(api):
    api.engine.script = make_script("", CALLS.format("late"))
    named = {"type": "function", "function": {"name": "late"}}
    [choice] = api.create_k3_completion(
        [USER, make_tool_declaration_message(make_function_tool("late"))],
        tools=[make_function_tool("f")],
        tool_choice=named,
    ).choices
    assert (choice.message.tool_calls[0].function.name, choice.finish_reason) == ("late", "tool_calls")
    assert api.engine.recorded_requests[0].job.rule is not None


def test_k3_tool_name_with_escaped_characters_round_trips(api):
    api.engine.script = make_script("", CALLS.format("a<&amp;&quot;b"))
    [choice] = api.create_k3_completion(tools=[make_function_tool('a<&"b')], tool_choice="required").choices
    assert choice.message.tool_calls[0].function.name == 'a<&"b'


def test_k3_sampling_policy_off_disables_only_sampling_validation():
    with serve_k3(sampling_policy=False) as api:
        completion = api.create_k3_completion(
            temperature=1.5, top_p=1.0, presence_penalty=0.5, frequency_penalty=0.5, n=2
        )
        sampler = api.engine.recorded_requests[0].job.sampler
        assert len(completion.choices) == 2
        assert (sampler.temperature, sampler.top_p) == (1.5, 1.0)
        assert (sampler.presence_penalty, sampler.frequency_penalty) == (0.5, 0.5)
        with pytest.raises(openai.BadRequestError):
            api.create_k3_completion(**make_second_tool_fields(make_function_tool("1a")))


def test_k3_defaults_violating_sampling_policy_raise_setup_error():
    defaults = read_defaults('{"top_p": 0.9}')
    with pytest.raises(SetupError, match=r"--defaults.*top_p.*--sampling-policy off"):
        LoadedModel(get_checkpoint("kimi-k3"), settings=TurnSettings(defaults=defaults))
    unrestricted = LoadedModel(
        get_checkpoint("kimi-k3"), settings=TurnSettings(defaults=defaults, sampling_policy=False)
    )
    assert unrestricted.defaults.sampling.top_p == 0.9


def test_k3_accepts_messages_and_responses_api_requests(api):
    api.engine.script = make_script('{"n":1}')
    output = {"type": "json_schema", "schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    message = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0).messages.create(
        model="any",
        max_tokens=100,
        messages=[USER],
        tools=[{"name": "mcp__a.b__c", "input_schema": {"type": "object"}}],
        extra_body={
            "temperature": 1,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "medium", "format": output},
        },
    )
    response = api.client.responses.create(
        model="any", input="Hi", reasoning={"effort": "xhigh"}, text={"format": output | {"name": "n"}}
    )
    assert json.loads(message.content[-1].text) == json.loads(response.output_text) == {"n": 1}
