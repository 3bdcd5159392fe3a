"""The backend that renders the prompt itself, and sends token ids to an engine."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import asdict, replace

from turnwright.backends.backend import PreparedChoice, PreparedRequest, RequestMetadata, StartupInfo
from turnwright.backends.http.client import EngineHttpClient
from turnwright.backends.runner import TurnRunner
from turnwright.backends.token.prefix_continuity import check_prefix_continuity
from turnwright.backends.token.remote_engine import RemoteEngine
from turnwright.captures.token_turn import CaptureContext, TokenTurnSnapshot
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.protocol.tokenize import TokenizeTextRequest
from turnwright.turn.sampling import build_sampling_params
from turnwright.turn.token.attempt import TokenAttempt
from turnwright.types.errors import EngineError, RequestError, SetupError
from turnwright.types.generation import Engine, EngineCapabilities, GenerationHandle
from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject, Message, Request


class TokenBackend:
    """The token-mode `Backend`."""

    def __init__(self, model: LoadedModel, engine: Engine) -> None:
        self.model, self._engine = model, engine
        self.name: str | None = model.name
        self.settings = model.settings
        self._remote = remote = engine if isinstance(engine, RemoteEngine) else None
        self.client = (
            EngineHttpClient(f"{remote.pool.url}/v1", remote.pool.api_key, proxied=False) if remote else None
        )
        self._adapters: dict[str, bool] = {}
        self._instance_id = secrets.token_bytes(8)  # separates its conversations from those of other backends

    def list_extra_models(self) -> Mapping[str, bool]:
        """Return the engine's adapters. An unloaded one stays, so the base model never serves its name."""
        listed = self._remote.checks.adapters.named if self._remote else {}
        if listed or self._adapters:
            self._adapters = dict.fromkeys(self._adapters, False) | dict.fromkeys(listed, True)
        return self._adapters

    def get_engine_model_name(self, name: str) -> str:
        return self._remote.model if self._remote and name not in self._adapters else name

    def get_context_length(self, name: str = "") -> int:
        return self.model.get_context_length(self._engine.capabilities)

    async def refresh_models(self) -> None:
        if self._remote:
            with suppress(EngineError):
                await self._remote.checks.wait_until_verified(fresh=True)

    async def check_engine(self) -> None:
        if self._remote:
            await self._remote.checks.wait_until_verified()

    def parse_request(self, wire: ApiProtocol, body: JsonObject) -> ApiRequest:
        if self.settings.unknown_fields == "refuse":
            wire.reject_unknown_fields(body)
        return wire.read(body)

    def prepare_request(self, request: Request, metadata: RequestMetadata) -> PreparedRequest:
        model, capabilities = self.model, self._engine.capabilities
        prompt = model.encode_prompt(request, capabilities, context=self.get_context_length())
        context = CaptureContext.from_prompt(
            metadata.request_id, metadata.wire.name, model, capabilities, prompt
        )
        adapter = metadata.model if metadata.model in self._adapters else None

        def start_generation(attempt: TokenAttempt, runner: TurnRunner[TokenAttempt]) -> GenerationHandle:
            return self._engine.start(
                replace(attempt.request, adapter=adapter, headers=metadata.headers), runner
            )

        choices = [
            PreparedChoice(turn, start_generation, partial(TokenTurnSnapshot.from_turn, context, turn))
            for turn in model.create_turns(prompt, capabilities)
        ]
        return PreparedRequest(
            choices,
            prompt.request.sampling,
            min(prompt.request.max_tokens or context.remaining_tokens, context.remaining_tokens),
            prompt.billed_tokens,
            model.format.always_streams_usage,
            check_prefix_continuity(
                (self._instance_id, metadata.model), prompt, context.generation_prompt_tokens
            ),
            prompt.ids if request.return_token_ids else None,
        )

    def count_tokens(self, request: Request) -> int:
        return self.model.encode_prompt(request, self._engine.capabilities).billed_tokens

    def tokenize(self, request: TokenizeTextRequest | Request) -> TokenIds:
        model, vocabulary = self.model, self.model.vocabulary
        if isinstance(request, Request):
            return model.encode_prompt(request, self._engine.capabilities).ids
        leading = TokenIds.from_ids(model.leading_ids if request.add_special_tokens else ())
        if request.parse_special:
            return leading.concat_ids(vocabulary.encode_output(vocabulary.split(request.text)))
        return TokenIds.from_parts((leading, vocabulary.encode_packed(request.text)))

    def get_startup_info(self) -> StartupInfo:
        model, capabilities = self.model, self._engine.capabilities
        fields = {
            "family": model.family.name,
            **model.format.startup_info,
            "engine": capabilities.kind + (f" at {self._remote.pool.url}" if self._remote else ""),
            "context": f"{self.get_context_length()} tokens",
            "defaults": _format_defaults(model, capabilities),
            "grammar": model.settings.get_grammar_mode(capabilities),
        }
        adapters = {"adapters": ", ".join(self.list_extra_models())} if self.list_extra_models() else {}
        return StartupInfo(fields | adapters, model.warnings)

    async def check_ready(self) -> bool:
        return await self._engine.check_ready()

    async def close(self) -> None:
        if self.client:
            await self.client.close()
        await self._engine.close()


def _format_defaults(model: LoadedModel, capabilities: EngineCapabilities) -> str:
    """Return the effective parameters of a request that sets none, as `name=value` pairs."""
    try:
        minimal_request = model.encode_prompt(Request((Message("user", ("Hello",)),)), capabilities).request
    except RequestError as error:
        raise SetupError(
            f"A minimal request is rejected: {error} Check --defaults and the template."
        ) from None
    params = build_sampling_params(minimal_request, 0)
    values = asdict(minimal_request.sampling) | {
        "temperature": params.temperature,
        "top_p": params.top_p,
        "max_tokens": minimal_request.max_tokens or "the remaining context",
        "thinking": minimal_request.thinking.enabled,
        "effort": minimal_request.thinking.effort,
        "thinking_budget": minimal_request.thinking.budget,
        "chat_template_kwargs": minimal_request.template_arguments or None,
    }
    return " ".join(f"{name}={json.dumps(value)}" for name, value in values.items() if value is not None)
