"""Tests of `serve --config` and `--startup-wait`."""

import urllib.error
import urllib.request

import pytest

from tests.cli.test_serve import parse_serve_arguments
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.data import ROOT
from tests.support.fake_engines import FakeEngine
from tests.support.real_engines import find_free_port
from tests.support.serving import run_serve_command

ENGINE = 'engine = "chat=http://127.0.0.1:1"\n'
SAMPLE = """
port = 9000
max-resumes = 5
engine-api-key = "${SHARED_KEY}"
cors_origins = ["http://localhost:5173"]
capture = "captures"

[models.kimi]
checkpoint = "moonshotai/Kimi-K2.6"
engine = "vllm=http://127.0.0.1:8001"
aliases = ["big"]
default = true
defaults = { temperature = 0.6 }

[models."qwen3.5:9b"]
engine = "chat=http://127.0.0.1:11434"
engine-api-key = ""
max-resumes = 1
repair = false
"""


@pytest.fixture
def write_config(tmp_path):
    def write_file(text):
        (tmp_path / "models.toml").write_bytes(text.encode())
        return str(tmp_path / "models.toml")

    return write_file


@pytest.mark.parametrize("saved", [SAMPLE, "\ufeff" + SAMPLE.replace("\n", "\r\n")])
def test_top_level_keys_are_defaults_for_each_model(write_config, monkeypatch, tmp_path, saved):
    monkeypatch.setenv("SHARED_KEY", "sk-1")
    worker_config = parse_serve_arguments("--config", write_config(saved))
    kimi, qwen = worker_config.models
    assert (worker_config.port, worker_config.options.cors_origins) == (9000, ("http://localhost:5173",))
    assert worker_config.options.capture == tmp_path / "captures"
    assert (kimi.served_model_name, kimi.model, kimi.aliases) == ("kimi", "moonshotai/Kimi-K2.6", ("big",))
    assert (kimi.is_default, kimi.engine_api_key, kimi.settings.max_resumes) == (True, "sk-1", 5)
    assert (qwen.is_default, qwen.engine_api_key, qwen.settings.max_resumes) == (False, None, 1)
    assert (kimi.settings.defaults.sampling.temperature, qwen.settings.repair) == (0.6, False)
    assert (qwen.served_model_name, qwen.model) == ("qwen3.5:9b", None)


def test_flag_or_variable_overrides_top_level_key_but_not_model_key(write_config, monkeypatch):
    monkeypatch.setenv("SHARED_KEY", "sk-1")
    monkeypatch.setenv("TURNWRIGHT_MAX_RESUMES", "7")
    worker_config = parse_serve_arguments("--config", write_config(SAMPLE), "--port", "8000")
    assert (worker_config.port, [model.settings.max_resumes for model in worker_config.models]) == (
        8000,
        [7, 1],
    )


def test_documented_config_parses_and_dollar_sign_can_be_escaped(write_config, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "sk-1")
    example = (ROOT / "docs/deployment.md").read_text("utf-8").split("```toml")[1].split("```")[0]
    assert [
        model.served_model_name for model in parse_serve_arguments("--config", write_config(example)).models
    ] == [
        "kimi",
        "qwen3:8b",
        "embed",
    ]
    assert (
        parse_serve_arguments("--config", write_config('api-key = "a$b$${c}"')).options.api_key == "a$b${c}"
    )


def test_config_without_models_equals_flags(write_config):
    assert parse_serve_arguments(
        "--config", write_config(f"{ENGINE}observe = true")
    ) == parse_serve_arguments("--engine", ENGINE[10:-2], "--observe")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# Nothing yet", "has no settings"),
        ("port = ", "not valid TOML"),
        ("prot = 1", "prot is not a setting. Did you mean port?"),
        ("port = 70000", "port is not valid. It must be an integer"),
        ("port = true", "port is not valid"),
        ('api-key = ""', "api-key is not valid"),
        ('api-key = "${NO_SUCH_KEY}"', "api-key names the variable NO_SUCH_KEY"),
        ('api-key = "$GATEWAY_KEY"', "api-key has a variable that would not be expanded"),
        ('api-key = "${GATEWAY_KEY:?required}"', "api-key has a variable that would not be expanded"),
        ('api-key = "%GATEWAY_KEY%"', "api-key is not valid"),
        ('api-key = "none"', "api-key is not valid"),
        ('store = "redis://:$PASSWORD@127.0.0.1:1"', "store has a variable that would not be expanded"),
        ('store = "none"', "store is not valid. It must be off"),
        ("store = true", "store is not valid"),
        ('store = ":memory:"', "store is not valid"),
        ('store = "localhost:6379"', "store is not valid"),
        ('capture = "False"', "capture is not valid. It must be off"),
        ("[api-keys]", "api-keys must be a table"),
        ('api-keys = ["a"]', "api-keys must be a table"),
        ('[api-keys]\na = ""', "api-keys.a is not valid"),
        ('[api-keys]\na = "$KEY"', "api-keys.a has a variable"),
        ('[api-keys]\n"" = "k"', 'api-keys."" must be a name'),
        ('[api-keys]\na = "k"\nb = "k"', "api-keys.b has the same key as api-keys.a"),
        ('api-key = "k"\n[api-keys]\na = "k"', "api-keys.a has the same key as api-key"),
        (f'[api-keys]\na = "k"\n{ENGINE}', "api-keys.engine is the name of a setting"),
        (f'{ENGINE}observe = true\n[api-keys]\na = "k"', "api-keys cannot be used with `observe`"),
        (
            f'engine-api-key = "k"\n[models.a]\n{ENGINE}[models.b]\nengine = "chat=http://127.0.0.1:2"',
            "would be sent to the different servers of models.a and models.b",
        ),
        ("api-key = 5", "api-key must be a string"),
        ("defaults = { temprature = 1 }", "defaults"),
        ("[models]", "models must hold a table"),
        (f"[[models]]\n{ENGINE}", "models must hold a table"),
        (f"[model.a]\n{ENGINE}", "[models.NAME]"),
        ("[models.a]", "models.a needs an engine"),
        ('[models.a]\nengin = "x"', "models.a.engin is not a setting. Did you mean engine?"),
        ('[models.a]\nengine = "ollama=http://127.0.0.1:1"', "models.a: Unknown engine kind"),
        (f"[models.a]\n{ENGINE}port = 1", "models.a.port is a server-level setting"),
        (f"[models.a]\n{ENGINE}aliases = [1]", "models.a.aliases must be a list"),
        (f'[models.a]\n{ENGINE}family = "nope"', "models.a: There is no family"),
        (f"[models.a]\n{ENGINE}defaults = {{ top_p = 7 }}", "models.a.defaults"),
        (f'[models.a]\n{ENGINE}model = "x"\ncheckpoint = "y"', "models.a.checkpoint duplicates another key"),
        (f"[models.qwen3.5]\n{ENGINE}", '[models."qwen3.5"]'),
        (f'[models.a]\n{ENGINE}[models.b]\n{ENGINE}aliases = ["a"]', 'models.b has the name "a"'),
        (f"[models.a]\n{ENGINE}default = true\n[models.b]\n{ENGINE}default = true", "models.b.default"),
    ],
)
def test_invalid_config_error_is_one_line_with_key_path(run_cli, write_config, text, words):
    status, _, errors = run_cli(
        "serve", "--config", write_config(text), *([] if "port" in text[:4] else ["--port", "0"])
    )
    assert status == 2
    assert errors.count("\n") == 1
    assert words in errors


@pytest.mark.parametrize(
    ("variable", "value"),
    [("API_KEY", ""), ("API_KEY", "$KEY"), ("ENGINE_API_KEY", "${KEY}"), ("STORE", "none"), ("CAPTURE", "0")],
)
def test_invalid_variable_is_rejected_by_name(run_cli, monkeypatch, variable, value):
    monkeypatch.setenv(f"TURNWRIGHT_{variable}", value)
    status, _, errors = run_cli("serve")
    assert status == 2
    assert f"from TURNWRIGHT_{variable} is not valid" in errors


def test_shared_engine_key_is_accepted_for_models_of_one_server(write_config, monkeypatch):
    monkeypatch.setenv("TURNWRIGHT_ENGINE_API_KEY", "sk-1")
    text = f'[models.a]\n{ENGINE}[models.b]\nengine = "http://127.0.0.1:1/v1"'
    assert [
        model.engine_api_key for model in parse_serve_arguments("--config", write_config(text)).models
    ] == ["sk-1", "sk-1"]


def test_paths_that_resemble_switches_are_accepted_with_directory_prefix(write_config, tmp_path):
    options = parse_serve_arguments("--config", write_config('store = "./none"\ncapture = "OFF"')).options
    assert (options.store.location, options.capture) == (tmp_path / "none", None)


def test_repeated_engine_flag_prints_warning(run_cli):
    errors = run_cli("serve", "--engine", "chat=http://127.0.0.1:1", "--engine", "nokind=x", "--port", "0")[2]
    assert "Only the last --engine" in errors
    assert "--config" in errors


def get_status(url):
    try:
        return urllib.request.urlopen(url, timeout=60).status
    except urllib.error.HTTPError as error:
        return error.code


def test_startup_wait_listens_before_engine_is_ready():
    with FakeEngine("vllm", get_checkpoint("tiny").vocabulary, lambda _: "Hi") as engine:
        engine.kill()
        with run_serve_command(
            get_checkpoint_directory("tiny"), "--engine", engine.spec, "--startup-wait", 600
        ) as served:
            assert [get_status(f"{served.url}/{path}") for path in ("health", "ready")] == [200, 503]
            engine.start()
            served.wait_for_output("family")
            assert get_status(f"{served.url}/ready") == 200


@pytest.mark.parametrize(("seconds", "status"), [(0.1, 2), (600, 0)])
def test_startup_wait_ends_on_timeout_or_sigterm(seconds, status):
    with run_serve_command(
        "--engine", f"chat=http://127.0.0.1:{find_free_port()}", "--startup-wait", seconds
    ) as served:
        if not status:
            served.process.terminate()
        assert served.process.wait(120) == status
        assert ("timed out after 0.1 s. Cannot reach" in served.read_process_output()) == bool(status)
