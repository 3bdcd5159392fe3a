"""Tests that install the example plugin as a user would, and use it through the CLI."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.conversations import TOOLS, make_user_message
from tests.support.data import ROOT

EXAMPLE = ROOT / "examples" / "family-plugin"
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments }}[/CALL]"
    "{% endfor %}[END]{% endfor %}[assistant]{{ '[THINK]' if enable_thinking is not false }}"
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target"]
    subprocess.run([sys.executable, "-m", *install, directory, EXAMPLE], check=True)
    return directory


def run_turnwright(site, *arguments):
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "turnwright", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_families_command_lists_plugin(site):
    assert run_turnwright(site, "families").stdout.split()[:4] == ["acme", "models", "Acme", "1"]


def test_parse_command_selects_plugin_and_parses_tool_call(site, tmp_path):
    directory = write_checkpoint(tmp_path / "model", TEMPLATE, "[END] [THINK] [/THINK] [CALL] [ARGS] [/CALL]")
    (tmp_path / "request.json").write_text(json.dumps({"messages": [make_user_message()], "tools": TOOLS}))
    (tmp_path / "output.txt").write_text('Read it.[/THINK][CALL]read-file[ARGS]{"path": "a.py"[/CALL][END]')
    options = ["--checkpoint", directory, "--tools", tmp_path / "request.json"]
    message = json.loads(run_turnwright(site, "parse", tmp_path / "output.txt", *options).stdout)["message"]
    assert message["reasoning_content"] == "Read it."
    assert message["tool_calls"][0]["function"] == {"name": "read-file", "arguments": '{"path": "a.py"}'}


@pytest.mark.parametrize(
    ("target", "cause"), [("absent_module:FAMILY", "cannot be loaded"), ("json:dumps", "is not a Family")]
)
def test_unloadable_plugin_reports_one_line_error(tmp_path, target, cause):
    record = tmp_path / "broken_family-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: broken-family\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[turnwright.families]\nbroken = {target}\n")
    process = run_turnwright(tmp_path, "families")
    [line] = process.stderr.splitlines()
    assert process.returncode != 0
    assert cause in line
    assert "uninstall broken-family" in line


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("(Json(),)", "Json()", "call.arguments must be a tuple"),
        ("(Json(),)", "(Json,)", "call.arguments must be a tuple"),
        ('("acme",)', '("acme")', "model_types must be a tuple"),
        ('("[END]",)', '("[END]")', "stops must be a tuple"),
        ("{name}", "", "must contain {name}"),
        ('Block("[THINK]"', '("[THINK]"', "each a Block"),
        ("checkpoint, settings:", "checkpoint:", "positional argument"),
        ('("[END]",)', '("[STOP]",)', "warning: None of the `stops`"),
    ],
)
def test_invalid_plugin_field_reports_one_line_error(site, tmp_path, right, wrong, cause):
    edited = shutil.copytree(site, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    (edited / "turnwright_acme.py").write_text(
        (site / "turnwright_acme.py").read_text().replace(right, wrong)
    )
    directory = write_checkpoint(tmp_path / "model", TEMPLATE, "[END] [THINK] [/THINK] [CALL] [ARGS] [/CALL]")
    (tmp_path / "request.json").write_text(json.dumps({"messages": [make_user_message()]}))
    [line] = run_turnwright(edited, "render", directory, tmp_path / "request.json").stderr.splitlines()
    assert cause in line


def test_plugin_docs_contain_example_source():
    source = (EXAMPLE / "turnwright_acme.py").read_text()
    assert source[source.index("from turnwright") :] in (ROOT / "docs/families/adding.md").read_text()
