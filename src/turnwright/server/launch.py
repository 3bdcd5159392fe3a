"""Server start-up: binding the port, running one or more workers, and printing the start-up info."""

import gc
import ipaddress
import json
import logging
import os
import shlex
import socket
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from turnwright.backends.backend import StartupInfo
from turnwright.backends.managed.engines import ManagedEngines
from turnwright.server.capture_writer import create_capture_directory
from turnwright.server.descriptors import (
    compute_request_limit,
    count_required_descriptors,
    get_descriptor_limit,
    raise_descriptor_limit,
)
from turnwright.server.logs import STDERR, STDOUT, log_event, output, start_logging
from turnwright.server.options import WorkerConfig
from turnwright.server.reload import ConfigReloader
from turnwright.types.errors import SetupError


def launch_server(config: WorkerConfig, read_config: Callable[[], WorkerConfig] | None = None) -> None:
    """Serve `config` until shutdown, or raise SetupError. SIGHUP calls `read_config`, if set."""
    start_logging(config.json_logs, config.log_level)
    raise_descriptor_limit()
    if config.options.capture:
        create_capture_directory(config.options.capture)
    try:
        _run_workers(config, read_config)
    finally:
        output.flush()


def _run_workers(config: WorkerConfig, read_config: Callable[[], WorkerConfig] | None) -> None:
    with _bind_listener(config.host, config.port) as listener, ManagedEngines() as engines:
        reloader = ConfigReloader(read_config, config, engines) if read_config else None
        host, port = listener.getsockname()[:2]
        models = engines.start(config.models, wait=not config.startup_timeout)
        config = replace(config, host=host, port=port, models=models)
        on_ready = partial(print_startup_info, config)
        if config.workers == 1:
            # If this is inherited from an engine's environment, the engine's metrics would be mixed with
            # ours.
            os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
            # Start-up creates little garbage, and collections would take a tenth of its time.
            gc.disable()
            try:
                from turnwright.server.worker import run_worker

                run_worker(config, listener, on_ready, reloader)
            finally:
                gc.enable()
        else:
            from turnwright.server.supervisor import supervise_workers

            supervise_workers(config, listener, on_ready, reloader)


def _bind_listener(host: str, port: int) -> socket.socket:
    """Return a socket bound to `host` and `port`, or raise SetupError.

    It is called before the model loads, which can take minutes, so that a port conflict fails immediately.
    """
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host.strip("[]"), port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port or --host."
        ) from None
    return listener


def print_startup_info(config: WorkerConfig, startup_infos: list[StartupInfo]) -> None:
    """Print or log `startup_infos` and any warnings. `config` holds the bound address."""
    host, port, url = config.host, config.port, config.url
    warnings = [warning for startup_info in startup_infos for warning in startup_info.warnings]
    if not config.options.requires_key and not ipaddress.ip_address(host).is_loopback:
        warnings.append(f"Anyone who can reach {host} port {port} can use the model. Set --api-key.")
    if any(model.observe for model in config.models) and not config.options.capture:
        warnings.append(
            "Faults are counted and logged. Add --capture DIR to summarize them with `turnwright doctor DIR`."
        )
    max_requests = config.options.max_requests
    if (request_limit := compute_request_limit(max_requests)) < max_requests:
        warnings.append(
            f"The limit of {get_descriptor_limit()} open files allows {request_limit} concurrent requests "
            f"per worker; others get 429. Raise `ulimit -Hn` to {count_required_descriptors(max_requests)}, "
            "or lower --max-requests."
        )
    if config.json_logs:
        for warning in warnings:
            log_event("warning", {"text": warning}, logging.WARNING)
        for startup_info in startup_infos:
            log_event("serving", startup_info.fields | {"url": url})
        return _print_inspector_url(config)
    for warning in warnings:
        output.write(STDERR, _format_line("warning", warning))
    blocks = [
        "\n".join(_format_line(*item) for item in startup_info.fields.items())
        for startup_info in startup_infos
    ]
    output.write(STDOUT, ("\n\n" if len(blocks) > 1 else "\n").join([*blocks, _format_line("url", url)]))
    _print_inspector_url(config)
    if all(model.model is None and model.engine is None for model in config.models):
        output.write(STDOUT, _format_demo_hint(url, keyed=config.options.requires_key))


def _print_inspector_url(config: WorkerConfig) -> None:
    """Print the URL to standard error, which is known to be a terminal if the URL has a token."""
    if inspector := config.options.inspector:
        url = inspector.format_url(config.url.removesuffix("/v1"))
        if config.json_logs and not inspector.is_generated:
            log_event("inspector", {"page": url})
        else:
            output.write(STDERR, _format_line("inspector", url))


def _format_line(name: str, text: str) -> str:
    """Format `name` and `text` as one line, escaping terminal control characters from an engine's names."""
    return f"{name:<9} {text if text.isprintable() else ascii(text)}"


def _format_demo_hint(url: str, keyed: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "What is the capital of France?"}]})
    key = ["-H", "Authorization: Bearer YOUR_KEY"] if keyed else []
    curl = shlex.join(["curl", f"{url}/chat/completions", *key, "-d", body])
    return (
        "\nThis tiny model is a demo. For thinking and tool calls, serve HuggingFaceTB/SmolLM3-3B (6 GB).\n"
        f"Try, in another terminal: {curl}"
    )
