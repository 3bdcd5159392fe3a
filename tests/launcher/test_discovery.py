"""`launch` without a model, against mock engines whose ports replace the default ones."""

import io
import json
from contextlib import ExitStack

import pytest

from tests.doctor.http_server import serve_http
from turnwright.cli import main
from turnwright.launcher import discovery

OLLAMA = {
    "/v1/models": {
        "data": [{"id": name} for name in ("qwen:9b", "big:480b-cloud", "nomic-embed-text:latest")]
    },
    "/api/version": {"version": "0.24.0"},
    "/api/generate": {"done": True},
    "/api/ps": {"models": [{"name": "qwen:9b", "context_length": 4096}]},
}
LM_STUDIO = {
    "/v1/models": {"data": [{"id": "loaded"}, {"id": "unloaded"}]},
    "/api/v0/models": {
        "data": [
            {"id": "loaded", "max_context_length": 262_144, "loaded_context_length": 32_768},
            {"id": "unloaded", "max_context_length": 262_144},
        ]
    },
}
TURNWRIGHT = {"/v1/models": {"data": [{"id": "served", "owned_by": "turnwright"}]}}


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def print_config(monkeypatch, capsys):
    """Run `launch pi --print-config` with mock `engines`, each a mapping from a path to its response."""

    def run_print_config(engines, *flags, stdin=None):
        ports = {}
        with ExitStack() as stack:
            for name, routes in engines.items():

                def build_response(handler, _, routes=routes):
                    return (200, routes[handler.path]) if handler.path in routes else (404, b"")

                ports[name] = int(stack.enter_context(serve_http(build_response)).rpartition(":")[2])
            monkeypatch.setattr(discovery, "DEFAULT_PORTS", ports)
            monkeypatch.setattr("sys.stdin", stdin or io.StringIO())
            # The log's handlers are global, and would outlive this test.
            monkeypatch.setattr("turnwright.server.logs.logging.basicConfig", lambda **_: None)
            return main(["launch", "pi", "--print-config", *flags]), *capsys.readouterr()

    return run_print_config


def test_menu_selects_model_and_config_has_its_loaded_context(print_config):
    status, stdout, stderr = print_config(
        {"Ollama": OLLAMA, "LM Studio": LM_STUDIO}, stdin=FakeTerminal("9\n2\n")
    )
    assert status == 0
    assert "1. qwen:9b at http://127.0.0.1:" in stderr
    provider = json.loads(stdout)["providers"]["turnwright"]
    assert provider["baseUrl"] == "http://127.0.0.1:8000/v1"
    assert [(model["id"], model["contextWindow"]) for model in provider["models"]] == [("loaded", 32_768)]


@pytest.mark.parametrize(
    ("engines", "flags", "stdin", "message"),
    [
        ({"vLLM": TURNWRIGHT, "llama-server": {}}, (), None, "No engine with a model responds"),
        ({"Ollama": OLLAMA}, (), None, "OLLAMA_CONTEXT_LENGTH=8192"),
        ({"Ollama": OLLAMA}, ("--max-model-len", "65536"), None, "The context is 4096 tokens"),
        ({"LM Studio": LM_STUDIO}, (), None, "\n  turnwright launch pi unloaded --engine http://127.0.0.1:"),
        ({"LM Studio": LM_STUDIO}, (), FakeTerminal("2\n"), "does not state the context length of unloaded"),
        ({"LM Studio": LM_STUDIO}, (), FakeTerminal(""), "No model was chosen"),
    ],
)
def test_launch_without_usable_model_names_cause(print_config, engines, flags, stdin, message):
    status, stdout, stderr = print_config(engines, *flags, stdin=stdin)
    assert status == 2
    assert stdout == ""
    assert message in stderr


def test_model_argument_selects_among_engine_models(print_config):
    with serve_http(lambda handler, _: (200, LM_STUDIO.get(handler.path, {"error": "No route."}))) as url:
        status, stdout, _ = print_config({}, "loaded", "--engine", url)
    assert status == 0
    assert json.loads(stdout)["providers"]["turnwright"]["models"][0]["id"] == "loaded"


def test_discovered_engine_gets_no_key_from_environment(print_config, monkeypatch):
    authorizations = set()

    def build_response(handler, _):
        authorizations.add(handler.headers.get("Authorization"))
        return 200, LM_STUDIO.get(handler.path, {})

    monkeypatch.setenv("TURNWRIGHT_ENGINE_API_KEY", "hosted-key")
    with serve_http(build_response) as url:
        monkeypatch.setattr("turnwright.cli.launch._choose_engine", lambda _: (url, "loaded"))
        status, _, _ = print_config({})
    assert status == 0
    assert authorizations == {None}
