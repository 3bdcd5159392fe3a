import argparse
import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.checkpoints import get_checkpoint_directory, write_checkpoint
from tests.support.conversations import make_user_message
from tests.support.data import ROOT, load_jsonl_params
from tests.support.turns import make_chat_body
from turnwright.cli import build_parser
from turnwright.cli.serve import FLAGS
from turnwright.models.registry import list_families

ESCAPES = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e[bold]"


def test_version_flag_prints_package_version(run_cli):
    assert run_cli("--version") == (0, f"turnwright {version('turnwright')}\n", "")


def test_missing_command_prints_command_list(run_cli):
    status, _, errors = run_cli()
    assert status == 2
    assert all(name in errors for name in ("serve", "render", "parse", "doctor", "families"))


def test_build_parser_imports_no_heavy_library():
    code = "import sys, turnwright.cli; turnwright.cli.build_parser(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"aiohttp", "jinja2", "jsonschema_rs", "rich", "PIL", "huggingface_hub"} & set(loaded)


def test_families_command_lists_each_family_with_models(run_cli):
    status, output, _ = run_cli("families")
    assert status == 0
    for family in list_families():
        assert f"{family.name}\n  models    {family.models}\n" in output


def test_render_brackets_special_tokens_and_escapes_brackets_in_text(run_cli, write_input):
    request = write_input(json.dumps({"messages": [make_user_message("<|im_end|> ⟦<think>⟧")]}))
    status, output, _ = run_cli("render", get_checkpoint_directory("tiny"), request)
    _, ids, count = run_cli("render", get_checkpoint_directory("tiny"), request, "--ids")
    prompt = (
        "⟦<|im_start|>⟧user\n<|im_end|> \\u27e6<think>\\u27e7⟦<|im_end|>⟧⟦<|im_start|>⟧assistant\n⟦<think>⟧"
    )
    assert (status, output, count) == (0, f"{prompt}\n\n{count}", f"{len(json.loads(ids))} tokens\n")


@pytest.mark.parametrize("row", load_jsonl_params("golden/kimi-k3.kvv.jsonl")[:1])
def test_render_ids_match_vendor_ids_and_token_counts(run_cli, write_input, row):
    _, output, count = run_cli(
        "render", get_checkpoint_directory("kimi-k3"), write_input(json.dumps(row["request"])), "--ids"
    )
    assert json.loads(output) == row["prompt_token_ids"]
    assert count == f"{len(row['prompt_token_ids'])} tokens, reported in usage as {row['prompt_tokens']}\n"


def test_render_warns_for_unrecognized_tool_call_format(run_cli, write_input, tmp_path):
    directory = write_checkpoint(
        tmp_path / "model", "{{ tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    status, output, errors = run_cli("render", directory, write_input(json.dumps(make_chat_body())))
    assert status == 0
    assert "warning" not in output
    assert errors.startswith("warning: No family matches this checkpoint")


def test_render_accepts_each_api_and_defaults_flag(run_cli, write_input):
    def render_body(body, *flags):
        return run_cli(
            "render", get_checkpoint_directory("tiny"), write_input("\ufeff" + json.dumps(body)), *flags
        )[1]

    expected = render_body(make_chat_body(reasoning_effort="none"))
    assert "⟦</think>⟧" in expected
    assert render_body({"input": "Go.", "reasoning": {"effort": "none"}}, "--api", "responses") == expected
    assert (
        render_body(make_chat_body(max_tokens=9), "--api", "messages", "--defaults", '{"thinking": false}')
        == expected
    )


def test_cli_output_escapes_terminal_control_characters(run_cli, write_input):
    rendered = run_cli(
        "render",
        get_checkpoint_directory("tiny"),
        write_input(json.dumps({"messages": [make_user_message(ESCAPES)]})),
    )[1]
    parsed = run_cli("parse", "--family", "mimo", write_input(ESCAPES))[1]
    warned = run_cli(
        "render", get_checkpoint_directory("tiny"), write_input(json.dumps(make_chat_body(**{ESCAPES: 1})))
    )[2]
    for output_text in (rendered, parsed, warned):
        assert "[bold]" in output_text
        assert output_text.replace("\n", "").isprintable()
    assert json.loads(parsed)["message"]["content"] == ESCAPES


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "Cannot read"), ("{", "not valid JSON"), ("{}", "messages")]
)
def test_render_reports_invalid_request_file_in_one_line(run_cli, write_input, tmp_path, text, cause):
    status, output, errors = run_cli(
        "render", get_checkpoint_directory("tiny"), write_input(text) if text else tmp_path / "absent"
    )
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_commands_doc_lists_exactly_all_flags_and_variables():
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    sections = {part.split("\n")[0]: part for part in page.split("\n## ")}
    sections["launch"] += sections["serve"].split("### Settings of a model")[1].split("###")[0]
    [commands] = (
        action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    for name, parser in commands.choices.items():
        flags = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
        assert set(re.findall(r"^\| `(--[\w-]+)", sections[name], re.MULTILINE)) == flags, name
    variables = {flag.variable for flags in FLAGS.values() for flag in flags}
    assert set(re.findall(r"TURNWRIGHT_[A-Z_]+", sections["serve"])) == variables
