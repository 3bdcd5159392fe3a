"""Tests of syntax detection from each kind of evidence, and of round-trip check failures."""

import dataclasses
import runpy
import tomllib

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from tests.models.test_tool_declaration import CALLS, EACH, NAME, USUAL, VALUE, build_template
from tests.support.checkpoints import QWEN, get_checkpoint, get_checkpoint_directory, write_checkpoint
from tests.support.conversations import (
    TOOLS,
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.outputs import OutputBuilder
from tests.support.prompts import render_with_transformers
from tests.support.public_templates import DERIVED, build_guessed_checkpoint, read_public_template
from tests.support.resume_scripts import script_error_then_fix
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from turnwright.checkpoint import load_checkpoint
from turnwright.cli import main
from turnwright.models.loaded_model import LoadedModel
from turnwright.models.plugin_generator import generate_plugin_files
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import RequestError
from turnwright.types.settings import TurnSettings

NOW = ("now", {})
# The response templates built into `transformers`, by the first model type of each.
RESPONSE_TEMPLATES = {types[0]: described for types, described in _RESPONSE_TEMPLATE_FALLBACKS.items()}


def render_model_prompt(loaded_model, messages=None, **fields):
    ids = loaded_model.encode_prompt(
        read_request({"messages": messages or [make_user_message()], **fields})
    ).ids.tolist()
    return loaded_model.vocabulary.decode(ids)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3-coder", "mimo-v2.6", "kimi-k2.6", "minimax-m2", "minimax-m3"]
)
def test_detected_markers_match_built_in_family(name):
    def get_markers(syntax):
        blocks = (syntax.reasoning, syntax.section, syntax.call)
        return [b and (b.open.strip(), b.close.strip()) for b in blocks], syntax.call.arguments[0]

    derived = LoadedModel(get_checkpoint(name), "generic").format
    # Its template renders a tool call's id, and only the K2 family builds that id from the tool name.
    if name == "kimi-k2.6":
        assert [failure.part for failure in derived.round_trip_failures] == ["calls"]
    else:
        assert get_markers(derived.syntax) == get_markers(get_model(name).format.syntax)


@pytest.mark.parametrize("model_type", [None, "qwen3"])
def test_qwen_template_with_other_call_markers_falls_back_to_generic(tmp_path, model_type):
    changed = read_public_template("Qwen-Qwen3-0.6B").replace("tool_call>", "action>")
    directory = write_checkpoint(tmp_path, changed, config={"model_type": model_type})
    loaded_model = LoadedModel(load_checkpoint(str(directory)))
    assert (loaded_model.family.name, loaded_model.warnings) == ("generic", ())
    assert loaded_model.format.startup_info["rejected"].startswith("qwen3, since")
    output = '<think>\nHm.\n</think>\n\n<action>\n{"name": "now", "arguments": {}}\n</action>'
    assert run_turn(loaded_model, make_chat_body(*TOOLS), output).message == ("Hm.", "", [NOW], "tool_calls")

    [warning] = LoadedModel(loaded_model.checkpoint, "qwen3").warnings
    assert "round-trip check for the family qwen3" in warning
    assert "tools are rejected" in warning


def test_format_that_alters_values_is_rejected_with_value_in_warning(tmp_path):
    escaping = VALUE.replace("v if", "v | replace('<', '&lt;') if")
    written = f"<call>{NAME}{EACH}<k>{{{{ k }}}}</k><v>{escaping}</v>{{% endfor %}}</call>"
    loaded_model = LoadedModel(
        load_checkpoint(str(write_checkpoint(tmp_path, build_template(written=written))))
    )
    [warning] = loaded_model.warnings
    assert "a < b" in warning
    assert "a &lt; b" in warning
    assert "tools are rejected" in warning
    with pytest.raises(RequestError, match="a &lt; b"):
        run_turn(loaded_model, make_chat_body(*TOOLS), "<call>read-file<k>path</k><v>a &lt; b</v></call>")


def load_with_response_template(tmp_path, response_template, special_tokens=QWEN):
    loaded = load_checkpoint(str(write_checkpoint(tmp_path, build_template(), special_tokens)))
    config = loaded.tokenizer_config | {"response_template": response_template}
    return LoadedModel(dataclasses.replace(loaded, tokenizer_config=config))


@pytest.mark.parametrize(
    ("model_type", "like"), [("qwen2", "qwen3"), ("qwen3_5", "qwen3.5"), ("gemma4", "gemma-4")]
)
def test_detection_uses_response_template_if_chat_template_has_no_markers(tmp_path, model_type, like):
    special_tokens = f'{QWEN} <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>'
    loaded_model, builder = (
        load_with_response_template(tmp_path, RESPONSE_TEMPLATES[model_type], special_tokens),
        OutputBuilder(like),
    )
    assert (loaded_model.warnings, loaded_model.format.startup_info["calls"]) == (
        (),
        "derived from response_template",
    )
    block = builder.syntax.reasoning
    turn_result = run_turn(
        loaded_model,
        make_chat_body(*TOOLS),
        f"{block.open}Hm.{block.close}{builder.build_calls_text(*CALLS)}",
    )
    assert (turn_result.reasoning.strip(), turn_result.content, turn_result.calls, turn_result.faults) == (
        "Hm.",
        "",
        CALLS,
        [],
    )
    assert ("<|tool_response>" in loaded_model.format.syntax.stops) == (model_type == "gemma4")


def test_response_template_with_python_call_list_parses_tool_calls(tmp_path):
    field = {"open": "<tool_call>", "close": "</tool_call>", "content": "python-call-list"}
    loaded_model = load_with_response_template(
        tmp_path, {"start_anchor": "assistant:", "fields": {"tool_calls": field}}
    )
    turn_result = run_turn(
        loaded_model, make_chat_body(*TOOLS), "<tool_call>[now(), edit(force=True)]</tool_call>"
    )
    assert turn_result.calls == [NOW, CALLS[1]]


@pytest.mark.parametrize(
    "response_template",
    ["text", [], {"fields": 3}, {"fields": {"tool_calls": {"open_pattern": "(a|b)+", "content": "json"}}}],
)
def test_unusable_response_template_is_ignored(tmp_path, response_template):
    [warning] = load_with_response_template(tmp_path, response_template).warnings
    assert "no parsable tool-call format" in warning


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("tencent-Hy3", {"reasoning_effort": "high"}, {"reasoning_effort": "no_think"}),
        ("ByteDance-Seed-OSS", {}, {"thinking_budget": 0}),
        ("Cohere2MoE", {}, {"reasoning_effort": "none"}),
        ("google-gemma-4-31B-it", {"enable_thinking": True}, {"enable_thinking": False}),
        ("openbmb-MiniCPM5-1B", {"enable_thinking": True}, {"enable_thinking": False}),
    ],
)
def test_enable_thinking_maps_to_template_specific_variable(name, on, off):
    loaded_model = get_model(f"public/{name}")
    for enabled, variables in ((True, on), (False, off), (None, {})):
        expected = render_with_transformers(loaded_model.checkpoint, [make_user_message()], **variables)
        assert render_model_prompt(loaded_model, enable_thinking=enabled) == expected


def test_detection_finds_reasoning_markers_that_template_only_strips(tmp_path):
    stripping = build_template().replace("m.content", "m.content.split('<|channel>')[0]") + "{# <channel|> #}"
    loaded_model = LoadedModel(build_guessed_checkpoint(tmp_path, stripping))
    turn_result = run_turn(loaded_model, make_chat_body(), "<|channel>thought\nHm.<channel|>Hi")
    assert (turn_result.reasoning, turn_result.content) == ("Hm.", "Hi")


def test_detection_excludes_template_indentation_from_markers(tmp_path):
    indented = build_template(written=USUAL).replace(
        "<|im_start|>{{ m.role }}", "{{ ' ' * m.content | length }}<|im_start|>{{ m.role }}"
    )
    model_format = LoadedModel(build_guessed_checkpoint(tmp_path, indented)).format
    assert (model_format.round_trip_failures, model_format.syntax.content, model_format.syntax.section) == (
        (),
        None,
        None,
    )


def test_effort_level_with_different_start_marker_is_not_used():
    loaded_model = get_model("public/IFM-K2-Horizon")
    assert render_model_prompt(loaded_model, reasoning_effort="low").endswith("<ifm|think>\n")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Weigh it.[/THINK]Sure.[TOOL_CALLS]now"),
        ("IFM-K2-Horizon", "<ifm|think>\nWeigh it.</ifm|think>Sure."),
        ("google-gemma-4-31B-it", "<|channel>thought\nWeigh it.\n<channel|>"),
    ],
)
def test_history_reasoning_is_rendered_in_template_specific_format(name, written):
    turn = make_assistant_message("Sure.", "Weigh it.", [make_tool_call("callid001", *NOW)])
    messages = [
        make_user_message(),
        make_assistant_message("Hi"),
        make_user_message(),
        turn,
        make_tool_result("callid001"),
    ]
    assert written in render_model_prompt(get_model(f"public/{name}"), messages, tools=TOOLS)


def test_fallback_tool_declaration_uses_template_call_format():
    declared = render_model_prompt(get_model("public/deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"), tools=TOOLS)
    assert '<｜tool▁sep｜>tool_name\n```json\n{"key": "value"}\n```' in declared


@pytest.mark.parametrize("text", ["a < b", "", "x]]", "<![CDATA[ y", "One line of a <file>.\n" * 90])
def test_parser_unwraps_cdata_value(text):
    loaded_model, body = (
        get_model("public/openbmb-MiniCPM5-1B"),
        make_chat_body(make_tool("write", text="string")),
    )
    output_text = f'<function name="write"><param name="text"><![CDATA[{text}]]></param></function>'
    turn_result = run_turn(loaded_model, body, output_text)
    assert (turn_result.calls, turn_result.faults) == ([("write", {"text": text})], [])
    turn_result = run_turn(
        loaded_model,
        body,
        script_error_then_fix(output_text.replace("]]></", "</"), output_text),
        grammar=False,
    )
    assert (turn_result.calls, len(turn_result.recorded_requests)) == ([("write", {"text": text})], 2)


@pytest.mark.parametrize(
    ("written", "read"), [("['a, b', 'true', None]", ["a, b", "true", None]), ("['a' 'b']", None)]
)
def test_parser_reads_python_list_literal_without_evaluating_expressions(written, read):
    output = (
        f"<seed:tool_call>\n<function=f>\n<parameter=v>{written}</parameter>\n</function>\n</seed:tool_call>"
    )
    turn_result = run_turn(
        get_model("public/ByteDance-Seed-OSS", resume="off"),
        make_chat_body(make_tool("f", v="array")),
        output,
    )
    assert turn_result.calls == [("f", {"v": read})] if read else turn_result.calls != [("f", {"v": ["ab"]})]


def test_gemma_4_parses_reasoning_and_tool_call_on_real_vocabulary():
    output = "<|channel>thought\nI should read.<channel|>"
    output += '<|tool_call>call:read-file{path:<|"|>a.py<|"|>}<tool_call|>'
    turn_result = run_turn(
        get_model("gemma-4"), make_chat_body(*TOOLS, reasoning_effort="high"), output + "<|tool_response>"
    )
    assert (turn_result.message, turn_result.faults) == (
        ("I should read.", "", [("read-file", {"path": "a.py"})], "tool_calls"),
        [],
    )


@pytest.mark.parametrize("lead", ["", "<|python_tag|>"])
def test_llama_3_parses_tool_call_on_real_vocabulary(lead):
    output = lead + '{"name": "read-file", "parameters": {"path": "a.py"}}<|eom_id|>'
    turn_result = run_turn(get_model("llama-3"), make_chat_body(*TOOLS), output)
    assert (turn_result.content, turn_result.calls) == ("", [("read-file", {"path": "a.py"})])


@pytest.mark.parametrize("name", [*DERIVED, "minimax-m3"])
def test_generated_plugin_matches_checkpoint_and_reproduces_syntax(tmp_path, name):
    loaded_model = get_model(name)
    files = generate_plugin_files(
        loaded_model.format.syntax, 'an org/A "Model" 1.5', loaded_model.checkpoint.template
    )
    (tmp_path / "module.py").write_text(files["turnwright_a_model_1_5.py"], encoding="utf-8")
    family = runpy.run_path(str(tmp_path / "module.py"))["FAMILY"]
    assert family.knows_template(loaded_model.checkpoint.template)
    assert family.fit(loaded_model.checkpoint, TurnSettings()).syntax == loaded_model.format.syntax
    entries = tomllib.loads(files["pyproject.toml"])["project"]["entry-points"]["turnwright.families"]
    assert entries == {"a-model-1-5": "turnwright_a_model_1_5:FAMILY"}


def test_families_command_prints_format_and_does_not_overwrite_plugin(tmp_path, capsys):
    directory = build_guessed_checkpoint(
        tmp_path / "gemma", read_public_template("google-gemma-4-31B-it")
    ).directory
    command = ["families", str(directory), "--plug-in", str(tmp_path / "new")]
    assert main(command) == 0
    output = capsys.readouterr().out
    assert "  call      '<|tool_call>call:{name}' ... '<tool_call|>'\n" in output
    assert "read back exactly" in output
    assert "pip install --editable" in output
    (module := tmp_path / "new" / "turnwright_gemma.py").write_text("edited")
    assert main(command) != 0
    assert "may hold your edits" in capsys.readouterr().err
    assert module.read_text() == "edited"
    assert (
        main(["families", str(get_checkpoint_directory("smollm2")), "--plug-in", str(tmp_path / "other")])
        != 0
    )
