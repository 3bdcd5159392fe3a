"""Tests over HTTP that the grammar makes a schema-unaware model generate valid tool calls."""

import json

import jsonschema_rs
import openai
import pytest

from conformance.fake_kimi_model import FakeKimiModel
from tests.models.kimi.samples import USER, make_function_tool
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import FakeEngine
from tests.support.serving import serve_in_thread
from tests.support.turns import get_model
from turnwright.backends.token.connect import connect_engine

VALUES = [
    {"type": "string", "minLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}<$"},
    {"type": "integer", "minimum": 17, "maximum": 19},
    {"enum": ['a"b', 2.5, None]},
    {"type": "array", "minItems": 2, "items": {"anyOf": [{"type": "boolean"}, {"type": "string"}]}},
]


@pytest.fixture(scope="module")
def client():
    k3 = get_checkpoint("kimi-k3")
    with (
        FakeEngine("vllm", k3.vocabulary, FakeKimiModel(k3.vocabulary)) as engine,
        serve_in_thread(get_model("kimi-k3"), lambda: connect_engine(engine.spec, k3)) as url,
    ):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("value", VALUES, ids=json.dumps)
def test_k3_grammar_constrains_random_model_to_valid_arguments(client, value, thinking):
    schema = {"type": "object", "properties": {"v": value}, "required": ["v"], "additionalProperties": False}
    completion = client.chat.completions.create(
        model="kimi-k3",
        messages=[USER],
        tools=[make_function_tool('a<&"b', schema, strict=True)],
        tool_choice="required",
        extra_body={"chat_template_kwargs": {"thinking": thinking}},
    )
    [choice] = completion.choices
    # A random string may contain markup, which is regenerated. Nothing else needs a resume.
    faults = completion.model_extra.get("turnwright", {}).get("faults", [])
    assert {fault["kind"] for fault in faults if fault["action"] == "resumed"} <= {"marker-in-value"}
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        assert call.function.name == 'a<&"b'
        jsonschema_rs.validate(schema, json.loads(call.function.arguments))
