"""The backend for a chat endpoint, which renders the prompt itself."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from turnwright.backends.backend import PreparedChoice, PreparedRequest, RequestMetadata, StartupInfo
from turnwright.backends.chat.call_records import CallRecords, create_call_record_cache
from turnwright.backends.chat.capabilities import EndpointCapabilities
from turnwright.backends.chat.chat_endpoint import ChatEndpoint
from turnwright.backends.chat.generation import ChatGeneration
from turnwright.backends.chat.request_builder import ChatRequestBuilder
from turnwright.backends.http.client import EngineHttpClient
from turnwright.captures.chat_turn import ChatCaptureContext, ChatTurnSnapshot, build_syntax_registry
from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.chat_completions.upstream_request import (
    attach_sent_entries,
    validate_endpoint_support,
)
from turnwright.renderer.attachments import remove_attachments
from turnwright.turn.chat.deltas import estimate_prompt_tokens
from turnwright.turn.chat.factory import ChatAttemptFactory
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.turn import Turn
from turnwright.types.cache import BoundedCache
from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject, Message, Request, apply_defaults
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Syntax

_UNAVAILABLE_FEATURES = (
    "without token ids: the vendor's exact prompt, grammars, resuming inside a call, streamed arguments "
    "and exact token counting"
)
_CAPABILITIES_BYTES = 1000  # the approximate size of one model's `EndpointCapabilities`


class ChatBackend:
    """The chat-mode `Backend`. `name` is the model's name for clients, and `endpoint_model` the endpoint's.

    `syntax` is that of `family`, if one is given. With `observes`, responses are validated but not changed.
    """

    def __init__(
        self,
        endpoint: ChatEndpoint,
        settings: TurnSettings,
        *,
        name: str | None = None,
        endpoint_model: str | None = None,
        family: str | None = None,
        syntax: Syntax | None = None,
        observes: bool = False,
        warnings: tuple[str, ...] = (),
    ) -> None:
        self.endpoint, self.settings, self.name = endpoint, settings, name
        self.client: EngineHttpClient | None = endpoint.client
        self.family, self.observes = family, observes
        self._endpoint_model, self._warnings = endpoint_model or name, warnings
        self._registry = build_syntax_registry(syntax)
        self._capabilities: BoundedCache[str, EndpointCapabilities] = BoundedCache(1000 * _CAPABILITIES_BYTES)
        self._call_records = create_call_record_cache()

    def list_extra_models(self) -> Mapping[str, bool]:
        return {} if self.name else dict.fromkeys(self.endpoint.models, True)

    def get_engine_model_name(self, name: str) -> str:
        listed = self.endpoint.models
        return self._endpoint_model or name or (next(iter(listed)) if len(listed) == 1 else "")

    def get_context_length(self, name: str) -> int | None:
        endpoint, model = self.endpoint, self.get_engine_model_name(name)
        return (
            self.settings.context
            or endpoint.models.get(model)
            or endpoint.context_guard.context_lengths.get(model)
        )

    async def refresh_models(self) -> None:
        await self.check_ready()

    async def check_engine(self) -> None:
        """Do nothing: there is no vocabulary to compare, and the endpoint itself rejects an unknown model."""

    def parse_request(self, wire: ApiProtocol, body: JsonObject) -> ApiRequest:
        if self.settings.unknown_fields == "refuse":
            wire.reject_unknown_fields(body)
        return wire.read_known_fields(body, CHAT.known_fields)

    def prepare_request(self, request: Request, metadata: RequestMetadata) -> PreparedRequest:
        validate_endpoint_support(request, metadata.body)
        if self.observes:
            settings = replace(self.settings, defaults=TurnSettings().defaults)
        else:
            settings, request = self.settings, apply_defaults(request, self.settings.defaults)
        model = self.get_engine_model_name(metadata.model)
        call_records = CallRecords(self._call_records, model, request.cache_salt)
        if not self.observes:
            request = _prepare_history(request, metadata, call_records)
        constraints = RequestConstraints.from_request(request)
        if (capabilities := self._capabilities.get(model)) is None:
            self._capabilities.put(
                model, capabilities := EndpointCapabilities(), _CAPABILITIES_BYTES + len(model)
            )
        streams = metadata.stream and not self.observes
        builder = ChatRequestBuilder(request, metadata, model, capabilities)
        start_generation = partial(ChatGeneration, self.endpoint, builder, call_records, metadata.headers)
        context = ChatCaptureContext(
            metadata.request_id, metadata.wire.name, metadata.model, self.family, self.observes
        )
        choices = []
        for index in range(request.choices):
            factory = ChatAttemptFactory(
                self._registry,
                constraints,
                settings,
                index,
                streams=streams,
                starts_in_reasoning=capabilities.begins_in_thinking,
            )
            turn = Turn(factory)
            choices.append(
                PreparedChoice(turn, start_generation, partial(ChatTurnSnapshot.from_turn, context, turn))
            )
        return PreparedRequest(choices, request.sampling, request.max_tokens)

    def count_tokens(self, request: Request) -> int:
        return estimate_prompt_tokens(request)

    def get_startup_info(self) -> StartupInfo:
        fields = {"engine": f"chat at {self.endpoint.client.base_url}"}
        if self._endpoint_model != self.name:
            fields["asks for"] = str(self._endpoint_model)
        fields["family"] = self.family or "any known family, detected from each response"
        if self.observes:
            fields["observing"] = "requests and responses pass unchanged, and faults are only recorded"
        else:
            fields["lost"] = _UNAVAILABLE_FEATURES
        return StartupInfo(fields, self._warnings)

    async def check_ready(self) -> bool:
        with suppress(SetupError):
            await self.endpoint.list_models()
            return True
        return False

    async def close(self) -> None:
        await self.endpoint.client.close()


def _prepare_history(request: Request, metadata: RequestMetadata, call_records: CallRecords) -> Request:
    """Return `request` with forwardable attachments only, and its messages' fields for the endpoint."""
    request = remove_attachments(request, keep_forwardable=True)
    messages: Sequence[Message] = request.messages
    if metadata.wire is CHAT:
        messages = attach_sent_entries(messages, metadata.body["messages"])
    return replace(request, messages=call_records.restore_history(messages))
