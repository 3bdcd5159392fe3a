"""Creates a model's backend from its `ModelConfig`."""

import asyncio
import dataclasses
import os
from functools import partial
from pathlib import Path

from turnwright.backends.backend import Backend
from turnwright.backends.chat.backend import ChatBackend
from turnwright.backends.chat.chat_endpoint import ChatEndpoint
from turnwright.backends.daemon_thread import run_in_daemon_thread
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.model_config import DEMO_MODEL, ModelConfig
from turnwright.backends.token.backend import TokenBackend
from turnwright.backends.token.connect import (
    CHAT_KIND,
    connect_engine,
    fetch_embedded_weights,
    has_token_route,
    parse_engine_spec,
)
from turnwright.backends.token.llamacpp.router import fetch_router_cards, find_router_card
from turnwright.backends.token.router_backends import RouterBackends
from turnwright.backends.token.served_model import detect_served_checkpoint
from turnwright.checkpoint import HUB_ID, load_checkpoint, read_checkpoint_files
from turnwright.checkpoint.gguf_names import get_model_name
from turnwright.models.loaded_model import LoadedModel
from turnwright.models.registry import get_family
from turnwright.types.errors import SetupError, UnknownTokenizerError

_CHAT_FALLBACK_WARNING = (
    "The server at this URL has no token route that Turnwright knows, so it is used as a chat endpoint. "
    "Write --engine chat=URL to say so, or name its kind if it is a router in front of a known engine."
)


class BackendFactory:
    """Factory for one model's backend. A retry after `EngineUnavailableError` reuses the checkpoint."""

    def __init__(self, config: ModelConfig, router_model_id: str | None = None) -> None:
        self._config = config
        self._router_model_id = router_model_id
        self._model: LoadedModel | None = None

    async def open_backend(self) -> Backend | RouterBackends:
        """Connect to the engine and return its backend, or raise `SetupError`."""
        config = self._config
        kind, url = parse_engine_spec(config.engine) if config.engine else (None, "")
        if config.observe and not (url and kind in (None, CHAT_KIND)):
            raise SetupError("--observe requires a chat endpoint: use --engine chat=URL.")
        if kind == CHAT_KIND or config.observe:
            return await self._open_chat_backend(url, ())
        if url and not kind and not await has_token_route(url, config.engine_api_key):
            return await self._open_chat_backend(url, (_CHAT_FALLBACK_WARNING,))
        if url and config.model is None and (router := await self._open_router(url)):
            return router
        return await self._open_model_backend(url)

    async def _open_router(self, url: str) -> RouterBackends | None:
        """Return the backends of the llama-server router at `url`, or None if the engine is not one."""
        config = self._config
        if not (cards := await fetch_router_cards(url, config.engine_api_key)):
            return None
        return RouterBackends(
            ConnectionPool(url, config.engine_api_key),
            cards,
            config.settings,
            lambda model_id: BackendFactory(config, model_id)._open_model_backend(url),
        )

    async def _find_router_id(self, url: str) -> str | None:
        """Return the id that the router at `url` has for this model, or None if it is not a router."""
        config = self._config
        if config.model is None or not (cards := await fetch_router_cards(url, config.engine_api_key)):
            return self._router_model_id
        files = await run_in_daemon_thread(
            partial(read_checkpoint_files, config.model, revision=config.revision)
        )
        return str(find_router_card(cards, files)["id"])

    async def _open_model_backend(self, url: str) -> Backend:
        """Return a token backend, or a chat backend if only the engine at `url` has the tokenizer."""
        config = self._config
        try:
            model = await self._load_model()
        except UnknownTokenizerError as error:
            if not url:
                raise
            return await self._open_chat_backend(
                url, (f"Serving in chat mode. {error}",), await self._find_router_id(url)
            )
        if config.engine is None:
            await run_in_daemon_thread(lambda: fetch_embedded_weights(model.checkpoint))
        engine = await connect_engine(
            config.engine, model.checkpoint, api_key=config.engine_api_key, check_seconds=config.check_seconds
        )
        return TokenBackend(model, engine)

    async def _load_model(self) -> LoadedModel:
        config = self._config

        def load_model() -> LoadedModel:
            if config.model is None and config.engine is not None:
                checkpoint = asyncio.run(
                    detect_served_checkpoint(
                        config.engine,
                        config.engine_api_key,
                        config.chat_template,
                        config.revision,
                        self._router_model_id,
                    )
                )
                checkpoint = dataclasses.replace(checkpoint, name=self._router_model_id or checkpoint.name)
            else:
                checkpoint = load_checkpoint(
                    config.model or DEMO_MODEL, chat_template=config.chat_template, revision=config.revision
                )
            return LoadedModel(checkpoint, config.family, config.settings)

        self._model = self._model or await run_in_daemon_thread(load_model)
        return self._model

    async def _open_chat_backend(
        self, url: str, warnings: tuple[str, ...], router_model_id: str | None = None
    ) -> ChatBackend:
        config = self._config
        name, family = config.model or router_model_id, config.family
        syntax = get_family(family).syntax if family else None
        if config.model and _is_checkpoint(config.model):
            try:
                model = await self._load_model()
                name, family, syntax = model.name, model.family.name, model.format.syntax
            except UnknownTokenizerError:
                name = get_model_name(Path(config.model).name)
        elif config.chat_template:
            warnings += ("A chat endpoint renders the prompt itself, so --chat-template has no effect.",)
        if config.settings.grammar in ("strict", "all"):
            warnings += ("Turnwright sends no grammar to a chat endpoint, so --grammar has no effect.",)
        endpoint = ChatEndpoint(url, config.engine_api_key)
        try:
            await endpoint.list_models()
        except BaseException:
            await endpoint.client.close()
            raise
        listed, endpoint_model = endpoint.models, router_model_id or config.model
        if not endpoint.lists_models:
            warnings += (
                f"{endpoint.client.base_url}/models returned no list. If requests fail, check the URL.",
            )
        elif (
            endpoint_model
            and listed
            and endpoint_model not in listed
            and f"{endpoint_model}:latest" not in listed
        ):
            # A single-model engine often has its own name for the checkpoint that MODEL names.
            if len(listed) == 1 and (
                name != endpoint_model or _is_checkpoint(endpoint_model) or HUB_ID.fullmatch(endpoint_model)
            ):
                [endpoint_model] = listed
            elif name not in listed:
                warnings += (
                    f"The endpoint does not list {endpoint_model}. It has {', '.join(list(listed)[:8])}.",
                )
            else:
                endpoint_model = name
        return ChatBackend(
            endpoint,
            config.settings,
            name=name,
            endpoint_model=endpoint_model,
            family=family,
            syntax=syntax,
            observes=config.observe,
            warnings=warnings,
        )


def _is_checkpoint(name: str) -> bool:
    """Return whether `name` is a local checkpoint. Any other name, even a hub id, is the endpoint's model
    name.
    """
    return os.path.isfile(name) or os.path.isfile(Path(name, "config.json"))
