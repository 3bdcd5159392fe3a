"""Tests that a template with tool support declares tools itself, and that only missing parts are added."""

from dataclasses import replace

import pytest

from tests.models.test_parity import ENCODED
from tests.support.checkpoints import NAMES, QWEN, get_checkpoint, write_checkpoint
from tests.support.conversations import (
    TOOLS,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.data import ROOT
from tests.support.outputs import FORMS, OutputBuilder
from tests.support.prompts import (
    build_model_format,
    decode_segments,
    render_chat_request,
    render_prompt_text,
    render_with_transformers,
)
from tests.support.turns import make_chat_body, run_turn
from turnwright.checkpoint import load_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.tool_call_text import convert_calls_to_text

# Each is the start of a row in the docs' table of first prompts.
DEPARTURES = {
    "smollm2": "A template without tool support",
    "deepseek-v3.1": "DeepSeek V3.1",
    "kimi-k2.6": "Kimi K2.5 and K2.6",
    **dict.fromkeys(("tiny", "mimo-v2.5", "mimo-v2.6"), "MiMo"),
}
SPECIAL_TOKENS = f"{QWEN} <call> </call>"
CALLS = [("read-file", {"path": 'a <b> & "c"\nd', "limit": 3}), ("edit", {"force": True})]
LOOP = [
    make_user_message("Go"),
    make_assistant_message(
        "Sure.", calls=[make_tool_call(str(n), *tool_call) for n, tool_call in enumerate(CALLS)]
    ),
]
LOOP += [make_tool_result("0", "FOUND"), make_tool_result("1", "DONE")]
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
EACH = "{% for k, v in c.function.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
USUAL = f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>'


def build_template(*, told="", written="", section=("", ""), result="{{ m.content }}", tools="tools"):
    calls = "{% for c in m.tool_calls %}" + written + "{% endfor %}"
    return (
        f"{{% if {tools} %}}<|im_start|>Tools: {{{{ {tools} | tojson }}}} {told}<|im_end|>{{% endif %}}"
        "{% for m in messages %}<|im_start|>{{ m.role }}:"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{section[0]}{calls}{section[1]}{{% endif %}}"
        "<|im_end|>{% endfor %}<|im_start|>assistant:"
    )


READABLE = {
    "writes JSON": build_template(written=USUAL),
    "writes a section": build_template(
        written=f"<call>{NAME} {JSON}</call>", section=("<calls>", "</calls>")
    ),
    "writes tags": build_template(
        written=f"<call>{NAME}{EACH}<k>{{{{ k }}}}</k><v>{VALUE}</v>{{% endfor %}}</call>"
    ),
    "names the usual tags": build_template(told="Put each call between <tool_call> and </tool_call>."),
    "shows an example": build_template(told='So: <call>{"name": <its name>, "parameters": {"a": 1}}</call>'),
    "shows a bare example": build_template(told='Reply with {"name": the name, "parameters": the values}.'),
    "tells an array": build_template(told='<call>[{"name": "f", "arguments": {}}]</call>'),
    "drops results": build_template(written=USUAL, result=""),
    "raises on results": build_template(written=USUAL, result="{{ raise_exception('No such role') }}"),
    "drops both": build_template(told='<call>\n{"name": ..., "arguments": ...}\n</call>', result=""),
    "writes an id": build_template(written=f"<call>{NAME} {JSON} {{{{ c.id }}}}</call>"),
    "needs tools": "{% for tool in tools %}{% endfor %}" + build_template(written=USUAL),
}
UNREADABLE = {
    "tells nothing": build_template(),
    "writes Python": build_template(written=f"<call>{NAME}({EACH}{{{{ k }}}}={VALUE},{{% endfor %}})"),
    "escapes values": build_template(
        written=f"<call>{NAME}{EACH}<k>{{{{ k }}}}</k><v>{{{{ v | e }}}}</v>{{% endfor %}}</call>"
    ),
}
KINDS = READABLE | UNREADABLE


@pytest.fixture
def load(tmp_path):
    return lambda source: load_checkpoint(str(write_checkpoint(tmp_path, source, SPECIAL_TOKENS)))


def render_messages(loaded, messages, **fields):
    body = {"messages": messages, "tools": TOOLS, **fields}
    return decode_segments(
        loaded.vocabulary, render_chat_request(None, body, build_model_format(loaded)).pieces
    )


@pytest.mark.parametrize("name", [name for name in (*NAMES, "smollm3") if name not in ("kimi-k3", *ENCODED)])
def test_first_prompt_matches_transformers_or_difference_is_documented(name):
    is_same = render_prompt_text(
        name, {"messages": [make_user_message()], "tools": TOOLS}
    ) == render_with_transformers(name, [make_user_message()], TOOLS)
    assert is_same == (name not in DEPARTURES)
    assert is_same or f"\n| {DEPARTURES[name]} |" in (ROOT / "docs/families/templates.md").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_unknown_template_first_prompt_matches_transformers(load, kind):
    loaded = load(KINDS[kind])
    assert render_messages(loaded, [make_user_message()]) == render_with_transformers(
        loaded, [make_user_message()], TOOLS
    )
    assert ["tools are rejected" in warning for warning in build_model_format(loaded).warnings] == [True] * (
        kind in UNREADABLE
    )


@pytest.mark.parametrize("kind", KINDS)
def test_unknown_template_prompt_contains_each_part_of_tool_turn_once(load, kind):
    loaded = load(KINDS[kind])
    first, second = render_messages(loaded, LOOP[:1]), render_messages(loaded, LOOP)
    assert second.startswith(first)
    added = second.removeprefix(first)
    assert [added.count(word) for word in ("Sure.", "read-file", "force", "FOUND", "DONE")] == [1] * 5


@pytest.mark.parametrize("kind", READABLE)
def test_history_tool_calls_are_rendered_in_parsed_format(load, kind):
    loaded = load(READABLE[kind])
    history = [LOOP[0], LOOP[1] | {"content": ""}, *LOOP[2:]]
    turn = (
        render_messages(loaded, history)
        .removeprefix(render_messages(loaded, LOOP[:1]))
        .partition("<|im_end|>")[0]
    )
    turn_result = run_turn(LoadedModel(loaded), make_chat_body(*TOOLS), turn)
    assert (turn_result.content, turn_result.calls, turn_result.faults) == ("", CALLS, [])


@pytest.mark.parametrize("name", [name for name in FORMS if name != "gpt-oss"])
def test_tool_calls_rendered_as_text_match_family_syntax(name):
    builder = OutputBuilder(name)
    messages = read_request({"messages": [make_user_message(), LOOP[1] | {"content": ""}]}).messages
    _, written = convert_calls_to_text(messages, builder.syntax, str, with_reasoning=False)
    assert (written.text, written.calls) == (builder.build_calls_text(*CALLS), ())


def test_requested_family_renders_tool_calls_that_template_drops():
    prompt = LoadedModel(get_checkpoint("smollm3"), "qwen3").encode_prompt(
        read_request({"messages": LOOP, "tools": TOOLS})
    )
    assert '{"name": "edit", "arguments": {"force": true}}' in get_checkpoint("smollm3").vocabulary.decode(
        prompt.ids.tolist()
    )


def test_history_tool_call_rendered_as_text_cannot_inject_special_tokens(load):
    loaded = load(READABLE["drops both"])

    def render_special_ids(text):
        messages = [
            make_user_message(),
            make_assistant_message(text, text, [make_tool_call("a", text, {text: text})]),
            make_tool_result("a", text),
        ]
        return [
            p
            for p in render_chat_request(None, {"messages": messages}, build_model_format(loaded)).pieces
            if isinstance(p, int)
        ]

    assert render_special_ids(SPECIAL_TOKENS) == render_special_ids("harmless")


def test_template_with_xml_tools_variable_declares_tools(load):
    loaded = load(build_template(written=USUAL, tools="xml_tools"))
    assert render_messages(loaded, [make_user_message()]) == render_with_transformers(
        loaded, [make_user_message()], xml_tools=TOOLS
    )


def test_tool_template_that_requires_tools_is_used(load):
    loaded = replace(load(build_template(tools="none")), tool_template=READABLE["needs tools"])
    assert render_messages(loaded, [make_user_message()]).startswith("<|im_start|>Tools: [")


@pytest.mark.parametrize("thinking", [True, False])
def test_smollm3_next_prompt_extends_previous_output(thinking):
    loaded = get_checkpoint("smollm3")
    reasoning_block = "<think>\nLook it up.\n</think>\n\n" if thinking else ""
    output = reasoning_block + '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    history = [
        make_user_message(),
        make_assistant_message("", "Look it up.", [make_tool_call("a", "now", {})]),
        make_tool_result("a", "Noon"),
    ]
    raw = [make_user_message(), make_assistant_message(output), make_tool_result("a", "Noon")]
    second = render_messages(loaded, history, enable_thinking=thinking)
    assert second == render_with_transformers(loaded, raw, TOOLS, enable_thinking=thinking)
    assert second.startswith(
        render_messages(loaded, [make_user_message()], enable_thinking=thinking) + output + "<|im_end|>"
    )
    assert not build_model_format(loaded).warnings


@pytest.mark.parametrize("switch", [True, False])
@pytest.mark.parametrize(("word", "reasoning"), [("/think", "Hm."), ("/no_think", "")])
def test_smollm3_thinking_directive_in_system_message_leaves_no_markup_in_content(switch, word, reasoning):
    body = {"messages": [make_system_message(word), make_user_message()], "enable_thinking": switch}
    turn_result = run_turn(
        LoadedModel(get_checkpoint("smollm3")),
        body,
        f"<think>\n{reasoning}\n</think>\n\nHi" if reasoning else "Hi",
    )
    assert (turn_result.reasoning, turn_result.content) == (reasoning, "Hi")
