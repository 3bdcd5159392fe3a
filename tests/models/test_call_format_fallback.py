"""Tests that a tool-call format that fails its round-trip check is replaced, or that tools are rejected."""

import pytest

from tests.models.test_tool_declaration import CALLS, EACH, LOOP, NAME, UNREADABLE, build_template
from tests.support.checkpoints import GLM, QWEN, get_checkpoint, write_checkpoint
from tests.support.conversations import TOOLS
from tests.support.public_templates import read_public_template
from tests.support.turns import encode_chat_prompt, make_chat_body, run_turn
from turnwright.checkpoint import load_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.errors import RequestError

NO_CALL_TOKENS = "<|im_end|> <|im_start|>"
PYTHON_EXAMPLE = "Respond in the format [first(key=value, other=value...), second(keys)] only."
PYTHON_CALLS = """[read-file(path='a <b> & "c"\\nd', limit=3), edit(force=True)]"""
JSON_CALLS = (
    '[{"name": "read-file", "arguments": {"path": "a <b> & \\"c\\"\\nd", "limit": 3}}, '
    '{"name": "edit", "arguments": {"force": true}}]'
)
GLM_CALLS = (
    '<tool_call>read-file<arg_key>path</arg_key><arg_value>a <b> & "c"\nd</arg_value><arg_key>limit</arg_key>'
    "<arg_value>3</arg_value></tool_call><tool_call>edit<arg_key>force</arg_key><arg_value>true</arg_value>"
    "</tool_call>"
)
# Each case has the template, the special tokens, and the model's output for CALLS.
FALLBACKS = {
    "python list, past strings unquoted": (
        build_template(
            told=PYTHON_EXAMPLE,
            written=f"{NAME}({EACH}{{{{ k }}}}={{{{ v }}}}, {{% endfor %}}), ",
            section=("[", "]"),
        ),
        QWEN,
        PYTHON_CALLS,
    ),
    "prefixed list, past arguments as a Python dict": (
        build_template(
            told='Write functools[{"name": [its name], "arguments": [as JSON]}, ...] to call.',
            written=f'{{"name": "{NAME}", "arguments": {{{{ c.function.arguments }}}} }},',
        ),
        QWEN,
        f"functools{JSON_CALLS}",
    ),
    "known tags in the prompt": (
        build_template(
            told="Use <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>."
        ),
        QWEN,
        GLM_CALLS,
    ),
    "known start token in the prompt": (
        build_template(told="Respond with <|tool_call|> followed by a JSON list."),
        f"{NO_CALL_TOKENS} <|tool_call|>",
        f"<|tool_call|>{JSON_CALLS}",
    ),
    "known tokens in the vocabulary": (
        build_template(),
        f"{NO_CALL_TOKENS} <|tool_call_start|> <|tool_call_end|>",
        f"<|tool_call_start|>{PYTHON_CALLS}<|tool_call_end|>",
    ),
}
REJECTED = UNREADABLE | {
    "known tags around an unknown format": build_template(
        told="So: <tool_call>name<k>a</k><v>1</v></tool_call>"
    ),
    "known tags, refuted by past calls": UNREADABLE["writes Python"].replace("Tools:", "Use <tool_call>:"),
}


def load_model(directory, source_text, special_tokens=QWEN, **options):
    return LoadedModel(
        load_checkpoint(str(write_checkpoint(directory, source_text, special_tokens, **options)))
    )


@pytest.mark.parametrize("case", FALLBACKS)
def test_generic_family_parses_and_renders_fallback_call_format(tmp_path, case):
    source_text, special_tokens, output = FALLBACKS[case]
    model = load_model(tmp_path, source_text, special_tokens)
    assert model.warnings == ()
    assert model.format.startup_info["unchecked"].startswith("calls")
    result = run_turn(model, make_chat_body(*TOOLS), output)
    assert (result.content, result.calls, result.faults) == ("", CALLS, [])
    assert output in model.vocabulary.decode(
        encode_chat_prompt(model, make_chat_body(*TOOLS, messages=LOOP)).ids.tolist()
    )


@pytest.mark.parametrize("answer", ["[1] See [the docs](a.md).", "[a, b]", "Try [x for x in edit(y)] here."])
def test_python_list_format_keeps_bracketed_text_as_content(tmp_path, answer):
    model = load_model(tmp_path, FALLBACKS["python list, past strings unquoted"][0])
    result = run_turn(model, make_chat_body(*TOOLS), answer)
    assert (result.content, result.calls, len(result.recorded_requests)) == (answer, [], 1)


@pytest.mark.parametrize("case", REJECTED)
def test_request_with_tools_is_rejected_if_no_call_format_passes(tmp_path, case):
    model = load_model(tmp_path, REJECTED[case])
    for tool_choice in ("auto", "required"):
        with pytest.raises(RequestError, match="`tools` is not supported") as raised:
            run_turn(model, make_chat_body(*TOOLS, tool_choice=tool_choice), "Hi")
        assert raised.value.param == "tools"
    with pytest.raises(RequestError, match="`tools` is not supported"):
        model.create_parse_only_turn(encode_chat_prompt(model, make_chat_body(*TOOLS)))
    assert run_turn(model, make_chat_body(), "Hi").content == "Hi"
    assert run_turn(model, make_chat_body(*TOOLS, tool_choice="none"), "Hi").content == "Hi"


def test_request_with_tools_is_rejected_with_mismatched_family():
    with pytest.raises(RequestError, match="as the family qwen3"):
        run_turn(LoadedModel(get_checkpoint("qwen3-coder"), "qwen3"), make_chat_body(*TOOLS), "Hi")


@pytest.mark.parametrize("model_type", [None, "glm4_moe"])
@pytest.mark.parametrize(("name", "gap"), [("GLM-4.6", "\n"), ("GLM-4.7-Flash", "")])
def test_glm_template_with_short_plain_tags_parses_tool_call(tmp_path, name, gap, model_type):
    renamed = (
        read_public_template(name)
        .replace("tool_call>", "c>")
        .replace("arg_key>", "k>")
        .replace("arg_value>", "v>")
    )
    model = load_model(tmp_path, renamed, GLM, config={"model_type": model_type})
    assert model.warnings == ()
    output = f"{gap}<c>read-file{gap}<k>path</k>{gap}<v>a\nb</v>{gap}</c><|observation|>"
    result = run_turn(model, make_chat_body(*TOOLS, enable_thinking=False), output)
    assert (result.content, result.calls, result.faults) == ("", [("read-file", {"path": "a\nb"})], [])
