"""Tests of doctor's checkpoint checks and of `--fix`, which writes a corrected copy."""

import json

import pytest

from tests.support.checkpoints import get_checkpoint_directory
from tests.support.data import get_data_path
from tests.support.real_vocabularies import REAL_TEMPLATES
from turnwright.cli import main
from turnwright.doctor.checkpoint_checks import CHECKS
from turnwright.doctor.checkpoint_report import check_checkpoint, fix_checkpoint
from turnwright.doctor.conversations import build_tool_turn, build_user_message
from turnwright.doctor.stock_template import StockTemplate
from turnwright.types.errors import SetupError

# A valid template, with tags that no real model uses.
TEMPLATE = """\
{{ tools | tojson }}
{%- for message in messages %}({{ message.role }})
{%- set thought = message.reasoning_content or message.reasoning or '' %}
{%- if message.role == 'assistant' %}<muse>{{ thought }}</muse>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}(assistant)
{{- '<muse></muse>' if enable_thinking is false else '<muse>' }}
{%- endif %}
"""
FAULT_PATCHES = {
    "reasoning-state.template": ("else '<muse>'", "else ''"),
    "thinking-switch.template": ("'<muse></muse>' if", "'off<muse>' if"),
    "reasoning-replay.reasoning_content": ("message.reasoning_content or ", ""),
    "reasoning-replay.reasoning": (" or message.reasoning or", " or"),
    "tool-choice.tools-declared": ("{{ tools | tojson }}", ""),
    "call-ids.past-calls": ("message.tool_calls or []", "[]"),
    "call-ids.parallel-calls": ("message.tool_calls or []", "(message.tool_calls or [])[:1]"),
    "value-fidelity.template": ("arguments | tojson", "arguments | tojson | e"),
    "prefix-drift.tool-loop": (
        "{{- message.content }}",
        "{{- message.content }}{{ loop.revindex0 > 1 or '' if message.tool_calls }}",
    ),
    "prefix-drift.system-note": ("in messages %}", "in messages if message.role != 'system' %}"),
    "output-budget.generation-config": ("", ""),
}
FIXABLE = ("reasoning-", "output-budget", "prefix-drift.system-note")
UNFIXABLE = {"deepseek-v3.1": ["tool-choice.tools-declared"], "gpt-oss": ["call-ids.parallel-calls"]}


def write_checkpoint(directory, template=TEMPLATE, **config):
    directory.mkdir()
    (directory / "chat_template.jinja").write_text(template)
    (directory / "generation_config.json").write_text(json.dumps({"top_p": 0.9} | config))
    return directory


def list_failed_checks(directory):
    return [finding.id for finding in check_checkpoint(str(directory)).failures]


def apply_fix(source, directory):
    fix_checkpoint(check_checkpoint(str(source)), directory)
    return directory


def test_checkpoint_checks_pass_on_valid_template(tmp_path):
    checks = check_checkpoint(str(write_checkpoint(tmp_path / "model", max_new_tokens=131072))).checks
    assert {finding.id: finding.status for finding in checks} == dict.fromkeys(FAULT_PATCHES, "pass")


@pytest.mark.parametrize("check_id", [check.id for check in CHECKS])
def test_checkpoint_check_detects_injected_fault_and_fix_removes_fixable_ones(check_id, tmp_path):
    config = {"max_new_tokens": 512} if check_id.startswith("output-budget") else {}
    source = write_checkpoint(tmp_path / "model", TEMPLATE.replace(*FAULT_PATCHES[check_id]), **config)
    assert list_failed_checks(source) == [check_id]
    assert list_failed_checks(apply_fix(source, tmp_path / "fixed")) == (
        [] if check_id.startswith(FIXABLE) else [check_id]
    )
    assert json.loads((tmp_path / "fixed/generation_config.json").read_text()) == {"top_p": 0.9}


def test_stock_mimo_template_fails_three_kinds_and_passes_after_fix(tmp_path, capsys):
    source = get_data_path("checkpoints/mimo-v2.6")
    assert main(["doctor", str(source), "--json", "--fix", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    kinds = {
        check["id"].split(".")[0] for check in json.loads(printed.out)["checks"] if check["status"] == "fail"
    }
    assert kinds == {"reasoning-state", "reasoning-replay", "output-budget"}
    assert f"--chat-template {tmp_path}/chat_template.jinja --generation-config {tmp_path}" in printed.err
    assert main(["doctor", str(tmp_path)]) == 0
    stock, corrected = (
        StockTemplate((f / "chat_template.jinja").read_text(), {}) for f in (source, tmp_path)
    )
    history, off = stock.build_tool_loop(reasoning_content="Look."), {"enable_thinking": False}
    assert corrected.render(stock.build_tool_loop(reasoning="Look.")) == stock.render(history) + "<think>"
    assert corrected.render(history, off) == stock.render(history, off)
    assert corrected.render(history, add_generation_prompt=False) == stock.render(
        history, add_generation_prompt=False
    )


@pytest.mark.parametrize("name", [*REAL_TEMPLATES, "kimi-k2.6", "mimo-v2.6"])
def test_fix_on_vendor_template_leaves_only_unfixable_failures(name, tmp_path):
    source = get_checkpoint_directory(name)
    assert list_failed_checks(apply_fix(source, tmp_path)) == UNFIXABLE.get(name, [])
    stock, corrected = (
        StockTemplate((f / "chat_template.jinja").read_text(), {}) for f in (source, tmp_path)
    )
    for messages in (
        [build_user_message("Hi")],
        stock.build_tool_loop(reasoning_content="Look.", thinking="Look."),
    ):
        before, after = stock.render(messages), corrected.render(messages)
        assert after.startswith(before)
        assert after[len(before) :].strip() in ("", "<think>")


def test_fix_on_smollm3_renders_history_tool_calls_in_declared_format(tmp_path):
    source = get_checkpoint_directory("smollm3")
    assert list_failed_checks(source) == ["call-ids.past-calls", "prefix-drift.system-note"]
    assert list_failed_checks(apply_fix(source, tmp_path)) == []
    corrected = StockTemplate((tmp_path / "chat_template.jinja").read_text(), {})
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    for arguments in ({"city": "Paris"}, '{"city": "Paris"}'):
        assert f"assistant\n{call}<|im_end|>" in corrected.render(
            [build_user_message("Hi"), *build_tool_turn(arguments)]
        )


def test_history_tool_call_check_does_not_fail_on_template_without_tools():
    assert "call-ids.past-calls" not in list_failed_checks(get_checkpoint_directory("smollm2"))


def test_checkpoint_without_template_runs_only_config_check():
    checks = check_checkpoint(str(get_data_path("checkpoints/kimi-k3"))).checks
    assert [(finding.kind, finding.status) for finding in checks if finding.status != "skipped"] == [
        ("output-budget", "pass")
    ]


@pytest.mark.parametrize("cap", [2048.0, "2048"])
def test_output_budget_check_detects_float_and_string_limits(cap, tmp_path):
    assert list_failed_checks(write_checkpoint(tmp_path / "model", max_new_tokens=cap)) == [
        "output-budget.generation-config"
    ]


def test_template_with_bom_and_crlf_is_checked_and_fixed(tmp_path):
    source = write_checkpoint(
        tmp_path / "model", TEMPLATE.replace(*FAULT_PATCHES["reasoning-state.template"])
    )
    template = source / "chat_template.jinja"
    template.write_bytes(b"\xef\xbb\xbf" + template.read_bytes().replace(b"\n", b"\r\n"))
    assert list_failed_checks(source) == ["reasoning-state.template"]
    assert list_failed_checks(apply_fix(source, tmp_path / "fixed")) == []


def test_fix_never_modifies_source_checkpoint(tmp_path):
    source = write_checkpoint(tmp_path / "model", max_new_tokens=512)
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    (tmp_path / "alias").symlink_to(source)
    for directory in (source, source / "fixed", tmp_path / "alias"):
        with pytest.raises(SetupError, match="never changes the checkpoint"):
            apply_fix(source, directory)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/generation_config.json").symlink_to(source / "generation_config.json")
    assert list_failed_checks(apply_fix(source, tmp_path / "links")) == []
    assert {path.name: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize("template", ["{% if %}", "{{ ''.__class__.__mro__[1].__subclasses__() }}"])
def test_doctor_with_invalid_template_exits_with_error(template, tmp_path, capsys):
    assert main(["doctor", str(write_checkpoint(tmp_path / "model", template))]) == 2
    assert "The chat template fails" in capsys.readouterr().err
