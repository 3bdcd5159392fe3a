"""Builds the bodies of a chat-mode request, and adapts them to what its endpoint rejects."""

import asyncio
import secrets
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwright.backends.backend import RequestMetadata
from turnwright.backends.chat.adaptations import (
    ADAPTATIONS,
    FALLBACK_ADAPTATIONS,
    Adaptation,
    RequestDraft,
    build_rejected_field_fault,
)
from turnwright.backends.chat.capabilities import (
    EndpointCapabilities,
    find_max_tokens_bound,
    find_rejected_fields,
    format_field_key,
    is_max_tokens_rejected,
)
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.chat_completions.upstream_request import (
    build_chat_messages,
    build_optional_fields,
    build_required_fields,
)
from turnwright.renderer.conversation import merge_system_messages, remove_message_tools
from turnwright.turn.chat.attempt import EndpointRequest
from turnwright.types.events import Fault
from turnwright.types.request import JsonObject, Request

_NEWER_LIMIT_FIELD = "max_completion_tokens"
_ATTEMPT_FIELDS = ("temperature", "seed")  # these and the output limit differ between choices and attempts
_NOTE_PLACEHOLDER = secrets.token_hex(16)
_MAX_SHARED_BODIES = 4
_NON_ADAPTABLE_STATUSES = (401, 402, 403, 429)


class _AdaptationState(Struct, frozen=True):
    """The changes to apply to a request."""

    adaptations: frozenset[Adaptation]
    rejected_fields: frozenset[str]
    max_output_tokens: int | None
    sends_max_tokens: bool = True


@dataclass(slots=True)
class SharedBody:
    """The part of a body that is the same for all choices of a request, which can be tens of megabytes."""

    key: tuple[object, ...]
    fields: JsonObject
    data: bytes
    omittable_fields: JsonObject
    faults: tuple[Fault, ...]
    # The choices share one check for an overflow. `exceeded_length` is 0 if the prompt fits.
    overflow_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    exceeded_length: int | None = None


class UpstreamBody(Struct, frozen=True):
    """One attempt's body. `chunks` reference `shared.data`, and their concatenation is the JSON text."""

    request: EndpointRequest
    state: _AdaptationState
    shared: SharedBody
    chunks: tuple[bytes | memoryview, ...]
    max_tokens: int | None


class ChatRequestBuilder:
    """Builds the bodies of all choices and attempts of `request`, for the endpoint's `model`."""

    def __init__(
        self, request: Request, metadata: RequestMetadata, model: str, capabilities: EndpointCapabilities
    ) -> None:
        self._model, self.capabilities = model, capabilities
        # The client's own body, if it uses Chat Completions too.
        self._chat_body = metadata.body if metadata.wire is CHAT else {}
        known = metadata.wire.known_fields | CHAT.known_fields
        self._unknown_fields = (
            {} if self._chat_body else {k: v for k, v in metadata.body.items() if k not in known}
        )
        self._may_think = request.thinking.enabled is not False
        self._state = self._initial_state = _AdaptationState(
            capabilities.get_adaptations(self._may_think),
            frozenset(capabilities.rejected_fields),
            capabilities.max_output_tokens,
        )
        self._shared_bodies: list[SharedBody] = []

    def build_body(self, endpoint_request: EndpointRequest) -> UpstreamBody:
        request, state = endpoint_request.request, self._state
        shared = self._get_shared_body(endpoint_request, state)
        fields = {name: getattr(request.sampling, name) for name in _ATTEMPT_FIELDS}
        max_tokens = None
        if request.max_tokens and state.sends_max_tokens:
            max_tokens = min(request.max_tokens, state.max_output_tokens or request.max_tokens)
            # Ollama reads only the older name. OpenAI's error for that name mentions the newer one.
            is_renamed = format_field_key(_NEWER_LIMIT_FIELD, None) in state.rejected_fields
            fields[_NEWER_LIMIT_FIELD if is_renamed else "max_tokens"] = max_tokens
        encoded = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        data, ending = memoryview(shared.data)[:-1], b"}" if encoded == b"{}" else b"," + encoded[1:]
        chunks: tuple[bytes | memoryview, ...] = (data, ending)
        if endpoint_request.note and (offset := shared.data.rfind(_NOTE_PLACEHOLDER.encode())) >= 0:
            note = msgspec.json.encode(endpoint_request.note)[1:-1]
            chunks = (data[:offset], note, data[offset + len(_NOTE_PLACEHOLDER) :], ending)
        return UpstreamBody(endpoint_request, state, shared, chunks, max_tokens)

    def adapt_to_error(self, body: UpstreamBody, error: UpstreamHttpError) -> bool:
        """Change the next body after the endpoint rejected `body` with `error`. Return whether it changed."""
        if error.status in _NON_ADAPTABLE_STATUSES:
            return False
        # Another choice may already have handled the same error.
        if body.state is self._state:
            self._state = self._find_next_state(body, error) or body.state
        return body.state is not self._state

    def record_success(self, body: UpstreamBody) -> None:
        """Remember the changes in `body` for later requests. An error alone may only have quoted a field."""
        state, capabilities = body.state, self.capabilities
        if state is not self._initial_state:
            capabilities.record_rejected_fields(state.rejected_fields)
            capabilities.record_adaptations(
                state.adaptations - self._initial_state.adaptations, self._may_think
            )
            capabilities.max_output_tokens = state.max_output_tokens

    def _find_next_state(self, body: UpstreamBody, error: UpstreamHttpError) -> _AdaptationState | None:
        state, omittable = body.state, body.shared.omittable_fields
        if body.max_tokens:
            if bound := find_max_tokens_bound(error, body.max_tokens):
                return replace(state, max_output_tokens=bound)
            if is_max_tokens_rejected(error, body.max_tokens):
                return replace(state, sends_max_tokens=False)
            omittable = omittable | {_NEWER_LIMIT_FIELD: None}
        if error.is_context_overflow:
            return None
        keys = {format_field_key(key, omittable[key]) for key in find_rejected_fields(error, omittable)}
        if not keys <= state.rejected_fields:
            return replace(state, rejected_fields=state.rejected_fields | keys)
        for adaptation in (*ADAPTATIONS, *(FALLBACK_ADAPTATIONS if error.status in (400, 422) else ())):
            if adaptation not in state.adaptations and adaptation.error_pattern.search(error.cause):
                adapted = replace(state, adaptations=state.adaptations | {adaptation})
                if _serialize_draft(self._build_draft(body.request, adapted)) != body.shared.fields:
                    return adapted
        return None

    def _get_shared_body(self, endpoint_request: EndpointRequest, state: _AdaptationState) -> SharedBody:
        request = endpoint_request.request
        key = (state, bool(endpoint_request.note), request.tools, request.messages)
        for shared in self._shared_bodies:
            if shared.key == key:
                return shared
        draft = self._build_draft(endpoint_request, state)
        fields = _serialize_draft(draft)
        has_reasoning = any(message.reasoning for message in request.messages)
        omittable = draft.optional_fields | dict.fromkeys(draft.reasoning_fields if has_reasoning else ())
        shared = SharedBody(key, fields, msgspec.json.encode(fields), omittable, draft.faults)
        self._shared_bodies = [shared, *self._shared_bodies[: _MAX_SHARED_BODIES - 1]]
        return shared

    def _build_draft(self, endpoint_request: EndpointRequest, state: _AdaptationState) -> RequestDraft:
        request, chat_body, rejected = endpoint_request.request, self._chat_body, state.rejected_fields
        optional = build_optional_fields(request, chat_body) | self._unknown_fields
        accepted = {
            key: value for key, value in optional.items() if format_field_key(key, value) not in rejected
        }
        omitted = [key[:64] for key in optional if key not in accepted and key != "stream_options"]
        if request.thinking.budget is not None and not chat_body:
            omitted.append("a thinking budget")
        fields = ({"model": self._model} if self._model else {}) | build_required_fields(request, chat_body)
        messages = remove_message_tools(request.messages)
        draft = RequestDraft(
            # Other APIs allow a system message anywhere, and many chat templates only at the start.
            messages if chat_body else merge_system_messages(messages, True),
            {name: value for name, value in fields.items() if name not in _ATTEMPT_FIELDS},
            accepted,
            [
                name
                for name in self.capabilities.reasoning_fields
                if format_field_key(name, None) not in rejected
            ],
            faults=tuple(map(build_rejected_field_fault, omitted)),
        )
        for adaptation in (*ADAPTATIONS, *FALLBACK_ADAPTATIONS) if state.adaptations else ():
            if adaptation in state.adaptations:
                draft = adaptation.apply(draft)
        return replace(draft, note=_NOTE_PLACEHOLDER) if endpoint_request.note else draft


def _serialize_draft(draft: RequestDraft) -> JsonObject:
    messages = build_chat_messages(draft.messages, draft.reasoning_fields, draft.note)
    return draft.optional_fields | draft.fields | {"messages": messages}
