"""The server that `launch` runs in its own process, on a free loopback port and with a one-time key."""

import math
import os
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from turnwright.backends.chat.backend import ChatBackend
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.model_config import ModelConfig
from turnwright.backends.token.connect import parse_engine_spec
from turnwright.backends.token.probes import send_probe
from turnwright.checkpoint import HUB_ID
from turnwright.launcher.agents.agent import AgentEndpoint
from turnwright.launcher.discovery import filter_local_chat_models, list_model_ids, query_context_length
from turnwright.server.app import HttpServer
from turnwright.server.model_loader import ModelLoader
from turnwright.server.options import ServerOptions
from turnwright.server.responses import HttpError
from turnwright.server.routing import ModelRouter, ServedModel
from turnwright.types.errors import SetupError


@asynccontextmanager
async def run_private_server(
    config: ModelConfig, selected_model: str | None, options: ServerOptions
) -> AsyncIterator[tuple[AgentEndpoint, list[str]]]:
    """Serve `config`, and yield its endpoint and the start-up warnings.

    `selected_model` is the user's choice among the engine's models, if there was one.
    """
    if await _is_engine_model_id(config):
        config, selected_model = replace(config, model=None), config.model
    served = [ServedModel(config)]
    loader = ModelLoader(served)
    try:
        summaries = await loader.wait_until_started(0)
        models = ModelRouter(served)
        name = _select_model(models, selected_model)
        context_length = await _get_context_length(models, name)
        api_key = secrets.token_hex(32)
        server = HttpServer(served, replace(options, api_key=api_key, drain_timeout=0))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await server.start(listener)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            timeout = math.ceil(config.settings.first_token_timeout)
            warnings = [warning for summary in summaries for warning in summary.warnings]
            try:
                yield AgentEndpoint(url, api_key, name, context_length, timeout), warnings
            finally:
                await server.stop()
    finally:
        await loader.close()


async def summarize_turns(endpoint: AgentEndpoint) -> str:
    """Return a line such as `12 turns, 1 repair, 0 resumes`, from the metrics of `endpoint`."""
    with closing(ConnectionPool(endpoint.url, endpoint.api_key)) as pool:
        response = await send_probe(pool, "/metrics")
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(response.body.decode()):
        totals[family.name] = int(sum(sample.value for sample in family.samples))
    counts = {noun: totals[f"turnwright_{noun}s"] for noun in ("turn", "repair", "resume")}
    return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())


async def _is_engine_model_id(config: ModelConfig) -> bool:
    """Return whether MODEL is no checkpoint but a name that the engine lists, as for a router or a LoRA."""
    if not (config.engine and config.model) or os.path.exists(config.model) or HUB_ID.fullmatch(config.model):
        return False
    model_ids = await list_model_ids(parse_engine_spec(config.engine)[1], config.engine_api_key)
    return len(model_ids) > 1 and config.model in model_ids and not config.served_model_name


def _select_model(models: ModelRouter, selected_model: str | None) -> str:
    listed = [name for name, _ in models.iter_listed_models()]
    own_names = [served.name for served in models.served if served.name]
    names = [selected_model] if selected_model in listed else own_names or filter_local_chat_models(listed)
    if len(names) != 1:
        found = f"several models ({', '.join(names)})" if names else "no local chat model"
        raise SetupError(f"The engine lists {found}. Name one: turnwright launch AGENT MODEL --engine URL.")
    return names[0]


async def _get_context_length(models: ModelRouter, name: str) -> int:
    try:
        # This also has a router load the model.
        backend = (await models.resolve_route(name)).backend
    except HttpError:
        raise SetupError(f"The engine could not load {name}.") from None
    lengths = [backend.get_context_length(name)]
    if isinstance(backend, ChatBackend):
        client, engine_name = backend.endpoint.client, backend.get_engine_model_name(name)
        # --max-model-len must not exceed the real length: Ollama silently truncates a longer prompt.
        lengths.append(
            backend.endpoint.models.get(engine_name)
            or await query_context_length(client.base_url, client.api_key, engine_name)
        )
    if not any(lengths):
        raise SetupError(
            f"The engine does not state the context length of {name}, which the agent needs. "
            "Load the model in the engine first, or pass --max-model-len."
        )
    return min(filter(None, lengths))
