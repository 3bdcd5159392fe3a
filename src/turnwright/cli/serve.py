"""The `turnwright serve` command."""

import argparse
import re
import shlex
import sys
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from turnwright.backends.model_config import DEMO_MODEL, ModelConfig
from turnwright.cli.flags import (
    CAPTURE_DIRECTORY,
    CLIENT_KEY,
    ENGINE_KEY,
    HOST_NAMES,
    ORIGINS,
    SIZE,
    STORE,
    SWITCH,
    CliFlag,
    Commands,
    FlagType,
    add_flags,
    find_misspelled_variables,
    make_choice_type,
    make_duration_type,
    make_integer_type,
    make_text_type,
)
from turnwright.cli.inspector_token import TOKEN_VARIABLE, read_inspector_options
from turnwright.cli.model_flags import MODEL_FLAGS, read_prompt_settings
from turnwright.cli.terminal import escape_for_terminal
from turnwright.renderer.images.loading import ImageLimits
from turnwright.server.options import InspectorOptions, ServerOptions, WorkerConfig
from turnwright.server.store.config import StoreConfig
from turnwright.types.errors import SetupError
from turnwright.types.settings import TurnSettings

_HOST = re.compile(r"\*|(\*\.)?[\w.-]+(:\d+)?|\[[\da-fA-F:.]+\](:\d+)?", re.ASCII)
_URL = re.compile(r"https?://[^\s/]+(/\S*)?")
_TURN, _HTTP, _MODEL = TurnSettings(), ServerOptions(), ModelConfig()
_TIMEOUT = make_duration_type(0.01)


def _read_hosts(raw_value: str) -> tuple[str, ...] | None:
    hosts = tuple(raw_value.replace(",", " ").split())
    return hosts if all(map(_HOST.fullmatch, hosts)) else None


_COLLECTOR_URL = FlagType(
    "URL", "a URL such as http://127.0.0.1:4318", lambda url: url if _URL.fullmatch(url) else None
)
_HOSTS = FlagType("HOSTS", "* or comma-separated hosts, such as cdn.example.com,*.example.org", _read_hosts)
_ARGUMENTS = FlagType(
    "ARGS", 'shell-quoted flags, such as "-t 8"', lambda raw_value: tuple(shlex.split(raw_value))
)

FLAGS = {
    "model": (
        CliFlag(
            "model",
            make_text_type("MODEL"),
            f"a checkpoint directory, a GGUF file or a hub id (default: the engine's, or else {DEMO_MODEL})",
        ),
        CliFlag(
            "--served-model-name", make_text_type("NAME"), "the model name in /v1/models and in responses"
        ),
        *MODEL_FLAGS,
        CliFlag(
            "--unknown-fields",
            make_choice_type("ignore", "refuse"),
            "the handling of unknown request fields",
            _TURN.unknown_fields,
        ),
        CliFlag(
            "--reasoning-field",
            make_choice_type("both", "reasoning_content", "reasoning"),
            "the reasoning field of Chat Completions responses",
            _TURN.reasoning_field,
        ),
    ),
    "engine": (
        CliFlag(
            "--engine",
            make_text_type("[KIND=]URL"),
            "the engine, or chat=URL for any chat endpoint (default: llama-server for a GGUF, else embedded)",
        ),
        CliFlag("--engine-args", _ARGUMENTS, 'extra flags for the llama-server of a GGUF, such as "-t 8"'),
        CliFlag(
            "--observe",
            SWITCH,
            "with chat=URL, change nothing and only record faults",
            False,
            implicit_value=True,
        ),
        CliFlag("--engine-api-key", ENGINE_KEY, "the engine's API key"),
        CliFlag(
            "--max-model-len",
            make_integer_type(2),
            "the context length in tokens, if the engine does not report it",
        ),
        CliFlag(
            "--first-token-timeout", _TIMEOUT, "the timeout for the first token", _TURN.first_token_timeout
        ),
        CliFlag(
            "--between-tokens-timeout",
            _TIMEOUT,
            "the timeout for each later token",
            _TURN.between_tokens_timeout,
        ),
        CliFlag(
            "--engine-wait",
            make_duration_type(0),
            "the timeout for an engine to recover from a failure during generation",
            _TURN.engine_wait_timeout,
        ),
        CliFlag(
            "--engine-check-interval",
            make_duration_type(0),
            "the interval between checks of the engine's model",
            _MODEL.check_seconds,
        ),
    ),
    "faults": (
        CliFlag(
            "--grammar",
            make_choice_type("strict", "all", "off"),
            "what to constrain (default: strict, or off for an engine that grammars can crash)",
        ),
        CliFlag("--repair", SWITCH, "repair a malformed tool call if the fix is unambiguous", _TURN.repair),
        CliFlag(
            "--resume",
            make_choice_type("all", "strict", "off"),
            "resume generation after an invalid tool call",
            _TURN.resume,
        ),
        CliFlag("--max-resumes", make_integer_type(0), "the maximum resumes per turn", _TURN.max_resumes),
        CliFlag("--resume-timeout", _TIMEOUT, "the timeout for a resume's first token", _TURN.resume_timeout),
        CliFlag(
            "--storm-repeats",
            make_integer_type(2),
            "the repeat count that marks a tool-call loop",
            _TURN.storm_repeats,
        ),
        CliFlag("--max-calls", make_integer_type(1), "the maximum tool calls per turn", _TURN.max_calls),
    ),
    "records": (
        CliFlag(
            "--capture",
            CAPTURE_DIRECTORY,
            "save each faulty turn, prompt included, in this directory",
        ),
        CliFlag("--capture-size", SIZE, "the maximum total size of captures", _HTTP.capture_bytes),
        CliFlag(
            "--inspector-size",
            SIZE,
            "the maximum size of the inspector's records per worker",
            _HTTP.inspector_bytes,
        ),
        CliFlag("--log-format", make_choice_type("text", "json"), "the log format", "text"),
        CliFlag(
            "--log-level", make_choice_type("info", "warning", "error"), "info logs every request", "info"
        ),
        CliFlag(
            "--otlp-traces-endpoint", _COLLECTOR_URL, "send OpenTelemetry spans there; needs the [otel] extra"
        ),
    ),
    "store": (
        CliFlag("--store", STORE, "the storage for reasoning and responses", _HTTP.store.location),
        CliFlag("--store-size", SIZE, "the maximum size of the store", _HTTP.store.max_bytes),
        CliFlag(
            "--store-ttl", make_duration_type(1), "the time to live of a record", _HTTP.store.ttl_seconds
        ),
        CliFlag(
            "--store-timeout", _TIMEOUT, "the timeout for a store operation", _HTTP.store.timeout_seconds
        ),
    ),
    "server": (
        CliFlag(
            "--config",
            FlagType("FILE", "a path", Path),
            "a TOML file of settings, with a table for each model; SIGHUP reloads it",
        ),
        CliFlag(
            "--startup-wait",
            make_duration_type(0),
            "listen immediately, and wait this long for the engine",
            0.0,
        ),
        CliFlag("--host", make_text_type("HOST"), "the address to listen on", "127.0.0.1"),
        CliFlag("--port", make_integer_type(0, 65535), "the port; 0 selects a free one", 8000),
        CliFlag("--api-key", CLIENT_KEY, "the API key that clients must send"),
        CliFlag(
            "--allowed-hosts", HOST_NAMES, "allowed Host header names, besides localhost and IP addresses"
        ),
        CliFlag("--cors-origins", ORIGINS, "the web origins that may call the server (default: none)"),
        CliFlag("--workers", make_integer_type(1), "the number of worker processes", 1),
        CliFlag(
            "--heartbeat", _TIMEOUT, "the heartbeat interval of an idle stream", _HTTP.heartbeat_interval
        ),
        CliFlag("--client-timeout", _TIMEOUT, "the timeout for a stalled client", _HTTP.client_timeout),
        CliFlag(
            "--drain-timeout",
            make_duration_type(0),
            "the timeout for requests to end after SIGTERM",
            _HTTP.drain_timeout,
        ),
    ),
    "limits": (
        CliFlag(
            "--max-requests",
            make_integer_type(1),
            "the maximum concurrent requests per worker",
            _HTTP.max_requests,
        ),
        CliFlag("--max-body-size", SIZE, "the maximum body size, sent or decompressed", _HTTP.max_body_bytes),
        CliFlag(
            "--max-body-memory",
            SIZE,
            "the maximum size of all bodies per worker",
            _HTTP.max_body_memory_bytes,
        ),
        CliFlag("--image-hosts", _HOSTS, "the hosts that images may be fetched from (default: none)"),
        CliFlag("--max-image-size", SIZE, "the maximum file size of an image", _HTTP.images.max_bytes),
        CliFlag(
            "--max-image-pixels",
            make_integer_type(1),
            "the maximum pixel count of an image",
            _HTTP.images.max_pixels,
        ),
        CliFlag(
            "--image-timeout",
            _TIMEOUT,
            "the timeout for fetching a request's images",
            _HTTP.images.fetch_timeout,
        ),
    ),
}
# Each model of a config file has its own values for these.
MODEL_GROUPS = ("model", "engine", "faults")


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="serve a model over the Chat Completions, Messages and Responses APIs",
        usage="%(prog)s [MODEL] [--engine [KIND=]URL] [--config FILE] [flags]",
        description="Each setting also has an environment variable, such as TURNWRIGHT_API_KEY.",
    )
    for title, flags in FLAGS.items():
        add_flags(parser, title, flags)
    parser.set_defaults(run=run_command, tenant_keys={})


def run_command(arguments: argparse.Namespace) -> int:
    from turnwright.server.launch import launch_server

    for name, suggestion in find_misspelled_variables(flag for flags in FLAGS.values() for flag in flags):
        print(
            f"warning: {escape_for_terminal(name)} is not a setting. Did you mean {suggestion}?",
            file=sys.stderr,
        )
    if arguments.given.count("engine") > 1:
        print(
            "warning: Only the last --engine is used. Several models need --config, and replicas a router.",
            file=sys.stderr,
        )
    read_config = partial(read_worker_config, arguments, read_inspector_options())
    launch_server(read_config(), read_config if arguments.config else None)
    return 0


def read_worker_config(
    arguments: argparse.Namespace, inspector: InspectorOptions | None = None
) -> WorkerConfig:
    arguments, models = _read_config(arguments) if arguments.config else (arguments, [])
    if inspector and inspector.token in (arguments.api_key, *arguments.tenant_keys.values()):
        raise SetupError(
            f"{TOKEN_VARIABLE} equals an API key, whose client could read all prompts. Change it."
        )
    return WorkerConfig(
        models=tuple(models or [read_model_config(arguments)]),
        host=arguments.host,
        port=arguments.port,
        workers=arguments.workers,
        startup_timeout=arguments.startup_wait,
        json_logs=arguments.log_format == "json",
        log_level=arguments.log_level,
        options=replace(_read_options(arguments), inspector=inspector),
    )


def _read_config(arguments: argparse.Namespace) -> tuple[argparse.Namespace, list[ModelConfig]]:
    from turnwright.cli.config import ConfigFile

    model_flags = [flag for title in MODEL_GROUPS for flag in FLAGS[title]]
    server_flags = [flag for flags in FLAGS.values() for flag in flags if flag not in model_flags]
    config = ConfigFile(
        arguments.config, model_flags, [flag for flag in server_flags if flag.name != "--config"]
    )
    shared, entries = config.read_settings(arguments)
    models = []
    for entry in entries:
        try:
            model_config = read_model_config(entry.arguments)
        except SetupError as error:
            raise config.build_error(
                f"{entry.key}.defaults:", str(error).removeprefix("--defaults: ")
            ) from None
        models.append(
            replace(model_config, aliases=entry.aliases, is_default=entry.is_default, key=entry.key)
        )
    return shared, models


def read_model_config(arguments: argparse.Namespace) -> ModelConfig:
    return ModelConfig(
        model=arguments.model,
        revision=arguments.revision,
        served_model_name=arguments.served_model_name,
        family=arguments.family,
        chat_template=arguments.chat_template,
        engine=None if arguments.engine == "embedded" else arguments.engine,
        engine_api_key=arguments.engine_api_key,
        engine_args=arguments.engine_args or (),
        check_seconds=arguments.engine_check_interval,
        observe=arguments.observe,
        settings=_read_settings(arguments),
    )


def _read_settings(arguments: argparse.Namespace) -> TurnSettings:
    return replace(
        read_prompt_settings(arguments),
        context=arguments.max_model_len,
        unknown_fields=arguments.unknown_fields,
        reasoning_field=arguments.reasoning_field,
        grammar=arguments.grammar,
        repair=arguments.repair,
        resume=arguments.resume,
        max_resumes=arguments.max_resumes,
        resume_timeout=arguments.resume_timeout,
        storm_repeats=arguments.storm_repeats,
        max_calls=arguments.max_calls,
        first_token_timeout=arguments.first_token_timeout,
        between_tokens_timeout=arguments.between_tokens_timeout,
        engine_wait_timeout=arguments.engine_wait,
    )


def _read_options(arguments: argparse.Namespace) -> ServerOptions:
    return ServerOptions(
        host=arguments.host,
        api_key=arguments.api_key,
        tenant_keys=arguments.tenant_keys,
        allowed_hosts=arguments.allowed_hosts or (),
        cors_origins=arguments.cors_origins or (),
        otlp_endpoint=arguments.otlp_traces_endpoint,
        max_body_bytes=arguments.max_body_size,
        max_body_memory_bytes=arguments.max_body_memory,
        max_requests=arguments.max_requests,
        images=ImageLimits(
            hosts=arguments.image_hosts or (),
            max_bytes=arguments.max_image_size,
            max_pixels=arguments.max_image_pixels,
            fetch_bytes=arguments.max_body_size,
            fetch_timeout=arguments.image_timeout,
        ),
        heartbeat_interval=arguments.heartbeat,
        client_timeout=arguments.client_timeout,
        drain_timeout=arguments.drain_timeout,
        capture=None if arguments.capture == Path("off") else arguments.capture,
        capture_bytes=arguments.capture_size,
        inspector_bytes=arguments.inspector_size,
        store=StoreConfig(
            location=arguments.store,
            max_bytes=arguments.store_size,
            ttl_seconds=arguments.store_ttl,
            timeout_seconds=arguments.store_timeout,
        ),
    )
