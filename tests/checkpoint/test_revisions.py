"""Tests for `--revision`, an offline cache populated by commit, and gated models, using a mock hub."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests.doctor.http_server import serve_http
from tests.support.checkpoints import get_checkpoint_directory, write_checkpoint
from tests.support.gguf_files import write_header
from tests.support.hub import FakeHub
from tests.support.serving import build_clean_environment
from turnwright.cli import main

OLD, NEW = "0a" * 20, "1b" * 20
COMMITS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
GATED_MESSAGE = "Access to model org/gated is restricted. Visit its page to ask for access."
REQUEST = '{"messages": [{"role": "user", "content": "Hi"}]}'


class TwoCommitHub(FakeHub):
    """A mock hub in which every repository has the same two commits, each stored in its own directory."""

    def __call__(self, handler, body):
        path = unquote(urlsplit(handler.path).path)
        route_match = re.fullmatch(
            r"(?:/api/models)?/org/(\w+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?", path
        )
        if not route_match:
            return 404, b""
        name, route, revision, file = route_match.groups()
        if name == "gated":
            return 403, b"", ("X-Error-Code", "GatedRepo"), ("X-Error-Message", GATED_MESSAGE)
        if not (commit := COMMITS.get(revision or "main")):
            return 404, b"", ("X-Error-Code", "RevisionNotFound"), ("X-Error-Message", "Invalid rev id")
        directory = self.root / commit
        files = {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*.*")}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "tree":
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files]
            return 200, json.dumps(entries).encode()
        if route != "resolve":
            return 200, {"id": f"org/{name}", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        headers = ("X-Repo-Commit", commit), ("ETag", ids[file]), ("Content-Length", len(files[file]))
        return 200, b"" if handler.command == "HEAD" else files[file], *headers


@pytest.fixture
def hub(tmp_path):
    hub = TwoCommitHub(tmp_path / "commits", tmp_path / "home")
    for commit, word in ((OLD, "old"), (NEW, "new")):
        directory = write_checkpoint(hub.root / commit, word + " {{ messages[0].content }}")
        write_header(directory / "m-Q8_0.gguf", directory)
    with serve_http(hub) as hub.url:
        yield hub


def run_render_command(hub, *flags, model="org/model", offline=False):
    result = hub.run_turnwright_cli("render", model, "-", *flags, input=REQUEST, offline=offline)
    return result.stdout.partition("\n")[0] if result.returncode == 0 else result.stderr


def test_downloaded_revision_is_available_offline(hub):
    assert run_render_command(hub, "--revision", "v1") == "old Hi"
    assert run_render_command(hub) == "new Hi"
    assert run_render_command(hub, "--revision", "v1", offline=True) == "old Hi"
    assert "its revision v9 from the hub failed (404: Invalid rev id)" in run_render_command(
        hub, "--revision", "v9"
    )


def test_cache_without_refs_loads_offline(hub):
    snapshots = hub.home / "hub/models--org--model/snapshots"
    shutil.copytree(hub.root / OLD, snapshots / OLD, ignore=shutil.ignore_patterns("*.gguf"))
    assert run_render_command(hub, offline=True) == "old Hi"
    assert "downloading its revision" in run_render_command(hub, "--revision", NEW, offline=True)
    assert run_render_command(hub, "--revision", NEW) == "new Hi"
    assert f"Set --revision to the engine's commit: {OLD}, {NEW}." in run_render_command(hub, offline=True)
    assert run_render_command(hub, "--revision", OLD, offline=True) == "old Hi"
    assert run_render_command(hub, "--revision", NEW[:7], offline=True) == "new Hi"


def test_template_in_tokenizer_compat_directory_is_downloaded(hub):
    template = hub.root / NEW / "chat_template.jinja"
    (template.parent / "tokenizer-compat").mkdir()
    template.move_into(template.parent / "tokenizer-compat")
    assert run_render_command(hub) == "new Hi"


def test_huge_timeout_variables_do_not_break_download(hub):
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), str(10**12))
    result = subprocess.run(
        [sys.executable, "-m", "turnwright", "render", "org/model", "-"],
        env=build_clean_environment(**hub.environment | timeouts),
        input=REQUEST,
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("new Hi"), result.stderr


def test_revision_selects_gguf_commit(hub):
    model = "org/model:Q8_0"
    assert run_render_command(hub, "--revision", "v1", model=model) == "old Hi"
    assert run_render_command(hub, model=model) == "new Hi"
    assert run_render_command(hub, "--revision", OLD, model=model, offline=True) == "old Hi"
    assert "downloading its revision v1" in run_render_command(
        hub, "--revision", "v1", model=model, offline=True
    )


def test_gated_model_error_includes_hub_message(hub):
    [line] = run_render_command(hub, model="org/gated").splitlines()
    assert f"(403: {GATED_MESSAGE[:-1]})" in line
    assert "HF_TOKEN" in line


@pytest.mark.parametrize(
    "command",
    [
        "serve org/model --port 0",
        "parse - --checkpoint org/model",
        "doctor org/model",
        "doctor {url} --checkpoint org/model",
    ],
)
def test_every_model_command_passes_revision_to_hub(hub, command):
    result = hub.run_turnwright_cli(*command.format(url=hub.url).split(), "--revision", "v9", input="Hi")
    assert result.returncode == 2
    assert "its revision v9" in result.stderr


def test_model_class_passes_revision_to_hub(hub):
    script = "import turnwright; model = turnwright.Model('org/model', revision='v1')\n"
    script += f"print(model.decode(model.render({REQUEST}).ids))"
    environment = build_clean_environment(**hub.environment)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "old Hi\n", result.stderr


def test_revision_with_local_path_is_rejected(capsys):
    assert main(["doctor", str(get_checkpoint_directory("tiny")), "--revision", "v1"]) == 2
    assert "--revision requires a hub id" in capsys.readouterr().err
