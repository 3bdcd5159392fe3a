"""Tests of when the round-trip check runs, and that it never passes without evidence."""

from dataclasses import replace

import pytest

from tests.models.test_tool_declaration import EACH, NAME, USUAL, build_template
from tests.support.checkpoints import get_checkpoint, write_checkpoint
from tests.support.public_templates import get_public_checkpoint, read_public_template
from turnwright import Block, Family, template_format
from turnwright.checkpoint import load_checkpoint
from turnwright.models import registry as families
from turnwright.models.detection.round_trip import check_round_trip
from turnwright.models.families import qwen3
from turnwright.models.registry import resolve_family_and_format
from turnwright.types.settings import TurnSettings


def build_checkpoint(directory, source, *special_tokens):
    return load_checkpoint(str(write_checkpoint(directory, source, *special_tokens)))


def get_round_trip_failures(directory, source, syntax=qwen3.SYNTAX):
    test_checkpoint = build_checkpoint(directory, source)
    checked = check_round_trip(test_checkpoint, template_format(test_checkpoint, syntax))
    return {failure.part: failure.reason for failure in checked.round_trip_failures}


def test_round_trip_check_runs_for_format_with_warning(tmp_path, monkeypatch):
    def build_format(test_checkpoint, settings):
        return replace(template_format(test_checkpoint, qwen3.SYNTAX), warnings=("It is slow.",))

    family = Family(name="slow", models="", fit=build_format, knows_template=lambda source: True)
    monkeypatch.setattr(families, "load_plugins", lambda: (family,))
    test_checkpoint = build_checkpoint(
        tmp_path, build_template(written=USUAL.replace("tool_call>", "action>"))
    )
    family_warning, check_warning = resolve_family_and_format(test_checkpoint, "slow", TurnSettings())[
        1
    ].warnings
    assert family_warning == "It is slow."
    assert "0 of 1 tool calls were parsed" in check_warning


def test_template_with_foreign_tokenizer_emits_only_tokenizer_warning(tmp_path):
    test_checkpoint = build_checkpoint(tmp_path, read_public_template("Qwen-Qwen3-0.6B"), "</s> <s>")
    family, model_format = resolve_family_and_format(test_checkpoint, None, TurnSettings())
    [warning] = model_format.warnings
    assert (family.name, model_format.round_trip_failures) == (
        "qwen3",
        (),
    )
    assert "missing from the tokenizer" in warning


def test_round_trip_check_runs_for_mismatched_requested_family():
    model_format = resolve_family_and_format(get_checkpoint("qwen3-coder"), "qwen3", TurnSettings())[1]
    assert [failure.part for failure in model_format.round_trip_failures] == ["calls"]
    assert "looks like qwen-xml, not qwen3" in model_format.warnings[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen3", ""), ("deepseek-v3.1", "reasoning ("), ("smollm2", "calls (")],
)
def test_round_trip_check_reports_unrendered_part_as_unchecked(name, expected):
    unchecked = resolve_family_and_format(get_checkpoint(name), None, TurnSettings())[1].startup_info.get(
        "unchecked", ""
    )
    assert unchecked[: len(expected) or None] == expected


def test_round_trip_check_reports_whitespace_as_unchecked_if_template_trims_values(tmp_path):
    value = "{{ v | trim if v is string else v | tojson }}"
    written = f"<call>{NAME}{EACH}<k>{{{{ k }}}}</k><v>{value}</v>{{% endfor %}}</call>"
    model_format = resolve_family_and_format(
        build_checkpoint(tmp_path, build_template(written=written)), None, TurnSettings()
    )[1]
    assert model_format.round_trip_failures == ()
    assert model_format.startup_info["unchecked"].startswith("whitespace around a value")


def test_round_trip_check_fails_if_assistant_header_is_not_found(tmp_path):
    header = "<|im_start|>{{ m.role }}:"
    assert get_round_trip_failures(tmp_path / "usual", build_template(written=USUAL)) == {}
    # The header is detected from turns other than this one.
    other = "{{ '<|im_start|>both:' if m.content and m.tool_calls else '<|im_start|>' + m.role + ':' }}"
    [reason] = get_round_trip_failures(
        tmp_path / "odd", build_template(written=USUAL).replace(header, other)
    ).values()
    assert "an answer and a call" in reason
    assert "cannot be found" in reason


def test_round_trip_check_fails_if_template_omits_content(tmp_path):
    without_content = build_template(written=USUAL).replace(
        "{{ m.content }}", "{{ m.content if m.role != 'assistant' }}"
    )
    assert "renders no answer in history" in get_round_trip_failures(tmp_path, without_content)["answer"]


@pytest.mark.parametrize("kept", [":1", "-1:"])
def test_round_trip_check_expects_only_rendered_tool_calls(tmp_path, kept):
    sliced_template = build_template(written=USUAL).replace("c in m.tool_calls", f"c in m.tool_calls[{kept}]")
    assert get_round_trip_failures(tmp_path, sliced_template) == {}


def test_round_trip_check_covers_tool_call_if_content_is_rendered_as_reasoning(tmp_path):
    given = replace(get_public_checkpoint("openai-gpt-oss-120b"), has_template_override=True)
    assert resolve_family_and_format(given, None, TurnSettings())[1].round_trip_failures == ()

    syntax = replace(qwen3.SYNTAX, reasoning=Block("<think>", "</think>"))
    reasoning_markup = "{{ '<think>' + m.content + '</think>' if m.tool_calls and m.content else m.content }}"
    wrong_marker = USUAL.replace("<tool_call>", "{{ '<action>' if m.content else '<tool_call>' }}")
    reasoning_template = build_template(written=wrong_marker).replace(
        "{% else %}{{ m.content }}", "{% else %}" + reasoning_markup
    )
    assert "an answer and a call" in get_round_trip_failures(tmp_path, reasoning_template, syntax)["calls"]
