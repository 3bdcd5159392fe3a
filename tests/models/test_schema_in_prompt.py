"""Tests that the prompt contains the `response_format` schema, in the vendor's format or a fallback note."""

import json

import pytest

from tests.support.checkpoints import FAMILY_OF, NAMES, get_checkpoint, write_checkpoint
from tests.support.conversations import TOOLS, make_system_message, make_user_message
from turnwright.checkpoint import load_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.types.settings import TurnSettings

SCHEMA = {"type": "object", "properties": {"zebré": {"type": "string"}}}
OWN_FORM = ("deepseek-v3.2", "deepseek-v4", "deepseek-v4.1", "gpt-oss", "kimi-k3")
FIXED_COUNTS = ("kimi-k2", "mimo")


def encode_schema_prompt(loaded, messages=None, switch=None, schema=SCHEMA, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "animal", "schema": schema}}
    request = read_request(
        {"messages": messages or [make_user_message()], "response_format": response_format, **fields}
    )
    return (
        LoadedModel(loaded, settings=TurnSettings(schema_in_prompt=switch))
        .encode_prompt(request)
        .ids.tolist()
    )


def render_schema_prompt(loaded, *arguments, **fields):
    return loaded.vocabulary.decode(encode_schema_prompt(loaded, *arguments, **fields))


@pytest.mark.parametrize("name", [*NAMES, "smollm3"])
def test_schema_in_prompt_setting_applies_if_vendor_has_no_format(name):
    family = FAMILY_OF.get(name)
    counts = [
        render_schema_prompt(get_checkpoint(name), switch=switch).count("zebré")
        for switch in (True, None, False)
    ]
    assert counts == [1, family not in FIXED_COUNTS, family in OWN_FORM]


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "deepseek-v4.1-flash", "kimi-k2.6"])
def test_response_schema_cannot_inject_special_tokens(name):
    loaded = get_checkpoint(name)
    ids = set(loaded.vocabulary.special_token_ids.values())

    def render_special_ids(description):
        return [
            id
            for id in encode_schema_prompt(loaded, switch=True, schema={"description": description})
            if id in ids
        ]

    assert render_special_ids("".join(loaded.vocabulary.special_token_ids)) == render_special_ids("harmless")


@pytest.mark.parametrize(
    ("messages", "tools", "before"),
    [
        ([make_user_message()], None, "<|end|><|start|>developer<|message|>"),
        (
            [make_system_message("Rules"), make_user_message()],
            None,
            "<|start|>developer<|message|># Instructions\n\nRules\n\n",
        ),
        ([make_system_message("Rules"), make_user_message()], TOOLS, "} // namespace functions\n\n"),
    ],
)
def test_gpt_oss_renders_schema_at_end_of_developer_message(messages, tools, before):
    section = '# Response Formats\n\n## animal\n\n{"type":"object","properties":{"zebré":{"type":"string"}}}'
    assert f"{before}{section}<|end|><|start|>user" in render_schema_prompt(
        get_checkpoint("gpt-oss"), messages, tools=tools
    )


@pytest.mark.parametrize("variable", ["response_format", "response_format.json_schema.schema"])
def test_unknown_template_renders_schema_with_response_format_variable(tmp_path, variable):
    source = f"{{% if response_format %}}Shape: {{{{ {variable} | tojson }}}}{{% endif %}}"
    source += "|{{ messages[0].content }}"
    loaded = load_checkpoint(str(write_checkpoint(tmp_path, source)))
    assert (
        render_schema_prompt(loaded, [make_user_message("Go")])
        == f"Shape: {json.dumps(SCHEMA, ensure_ascii=False)}|Go"
    )
