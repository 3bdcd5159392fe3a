import socket
import subprocess
import sys

import msgspec
import pytest

from tests.support.checkpoints import get_checkpoint_directory
from tests.support.serving import build_clean_environment
from turnwright.backends.model_config import ModelConfig
from turnwright.cli import build_parser
from turnwright.cli.serve import FLAGS, read_worker_config
from turnwright.server.options import ServerOptions

EVERY_FLAG = {flag.name: flag for flags in FLAGS.values() for flag in flags}
del EVERY_FLAG["--config"]  # it has tests of its own
NON_DEFAULT_VALUES = {
    "--defaults": '{"top_k": 7}',
    "--effort-hint": "on",
    "--log-level": "error",
    "--observe": "on",
    "--cors-origins": "*",
    "--otlp-traces-endpoint": "http://127.0.0.1:4318",
}
ONLY_IN_A_CONFIG = {
    ("models", "aliases"),
    ("models", "is_default"),
    ("models", "key"),
    ("options", "tenant_keys"),
}


def get_non_default_value(flag):
    """Return a valid value for `flag` that differs from its default."""
    return NON_DEFAULT_VALUES.get(flag.name) or (
        flag.kind.metavar.split("|")[-1] if "|" in flag.kind.metavar else "7"
    )


def parse_serve_arguments(*arguments):
    return read_worker_config(build_parser().parse_args(["serve", *arguments]))


def flatten_config(value, path=()):
    if path == ("models",):
        [value] = value
    if not isinstance(value, msgspec.Struct) or path[-1:] == ("defaults",):
        return {path: value}
    fields = msgspec.structs.asdict(value).items()
    return {key: leaf for name, field in fields for key, leaf in flatten_config(field, (*path, name)).items()}


def test_serve_without_flags_uses_defaults_on_loopback():
    defaults = parse_serve_arguments()
    assert (defaults.models, defaults.host, defaults.port, defaults.options) == (
        (ModelConfig(),),
        "127.0.0.1",
        8000,
        ServerOptions(),
    )


def test_each_setting_has_equivalent_flag_and_variable(monkeypatch):
    defaults, reached = flatten_config(parse_serve_arguments()), set()
    for name, flag in EVERY_FLAG.items():
        by_flag = parse_serve_arguments(
            *([name] if name.startswith("-") else []), get_non_default_value(flag)
        )
        changed = {path for path, value in flatten_config(by_flag).items() if value != defaults[path]}
        assert changed, name
        assert not changed & reached, name
        reached |= changed
        with monkeypatch.context() as patch:
            patch.setenv(flag.variable, get_non_default_value(flag))
            assert parse_serve_arguments() == by_flag, name
    # The inspector's token has no flag, since other users can see a command line.
    assert reached == set(defaults) - ONLY_IN_A_CONFIG - {("options", "inspector")}


def test_flag_overrides_variable_and_empty_variable_is_unset(monkeypatch):
    for name, value in {"PORT": "not even valid", "MODEL": "a", "ENGINE": "", "REPAIR": " False\r"}.items():
        monkeypatch.setenv(f"TURNWRIGHT_{name}", value)
    config = parse_serve_arguments("b", "--port", "1")
    [model] = config.models
    assert (model.model, config.port, model.engine, model.settings.repair) == ("b", 1, None, False)


@pytest.mark.parametrize(("text", "size"), [("512", 512), ("2k", 2048), ("3MB", 3 << 20), ("1 GiB", 1 << 30)])
def test_size_flag_accepts_unit_suffixes(text, size):
    assert parse_serve_arguments("--max-body-size", text).options.max_body_bytes == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("--port", "tcp://10.0.0.1:80"),
        ("--port", "65536"),
        ("--workers", "0"),
        ("--grammar", "loose"),
        ("--repair", "maybe"),
        ("--heartbeat", "nan"),
        ("--engine-wait", "-1"),
        ("--max-body-size", "0"),
        ("--api-key", " "),
        ("--image-hosts", "https://cdn.example.com/"),
        ("--image-hosts", "cdn.*.com"),
    ],
)
def test_invalid_value_error_is_one_line_with_flag_or_variable_name(run_cli, monkeypatch, name, value):
    status, _, errors = run_cli("serve", f"{name}={value}")
    assert status == 2
    assert errors.count("\n") == 1
    assert name in errors
    assert "It must be" in errors
    monkeypatch.setenv(EVERY_FLAG[name].variable, value)
    assert EVERY_FLAG[name].variable in run_cli("serve")[2]


def test_help_does_not_print_api_key(run_cli, monkeypatch):
    monkeypatch.setenv("TURNWRIGHT_API_KEY", "sk-private")
    status, output, _ = run_cli("serve", "--help")
    assert status == 0
    assert "--api-key" in output
    assert "sk-private" not in output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "{taken}"], "Address already in use"),
        (["--engine", "vllm=http://127.0.0.1:{closed}"], "127.0.0.1:{closed}"),
        (["--engine", "vllm=http://127.0.0.1:{closed}", "--workers", "2"], "127.0.0.1:{closed}"),
        (["--chat-template", "{directory}/absent.jinja"], "absent.jinja"),
        (["--defaults", '{{"temprature": 1}}'], "temperature"),
        (["--capture", "{directory}/config.json"], "--capture"),
    ],
)
def test_setup_error_exits_with_one_line_message(flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        values = {
            "taken": taken.getsockname()[1],
            "closed": closed.getsockname()[1],
            "directory": get_checkpoint_directory("tiny"),
        }
        arguments = [flag.format(**values) for flag in ("{directory}", "--port", "0", *flags)]
        command = [sys.executable, "-m", "turnwright", "serve", *arguments]
        result = subprocess.run(
            command, env=build_clean_environment(), capture_output=True, text=True, timeout=120
        )
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert cause.format(**values) in line


def test_explicit_embedded_and_off_values_equal_defaults():
    assert parse_serve_arguments("--engine", "embedded", "--capture", "off") == parse_serve_arguments()


@pytest.mark.parametrize("arguments", [("--api_key", "secret"), ("--api_key=secret",), ("--api", "secret")])
def test_misspelled_or_abbreviated_flag_is_rejected_without_printing_value(run_cli, arguments):
    status, _, errors = run_cli("serve", "model", *arguments)
    assert status == 2
    assert "turnwright serve --help" in errors
    assert "secret" not in errors


def test_misspelled_variable_warns_and_unrelated_variable_does_not(run_cli, monkeypatch):
    for name in ("APIKEY", "SERVICE_HOST", "PORT_8000_TCP", "DOCTOR_KEY"):
        monkeypatch.setenv(f"TURNWRIGHT_{name}", "secret")
    warning, error = run_cli("serve", "no such folder", "--port", "0")[2].splitlines()
    assert warning == "warning: TURNWRIGHT_APIKEY is not a setting. Did you mean TURNWRIGHT_API_KEY?"
    assert "does not exist" in error
