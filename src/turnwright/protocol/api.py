"""The interface between the server and each API protocol.

    api_request = protocol.read(decode_body(data))      # Report an error here with `protocol.error`.
    writer = api_request.writer(ResponseMetadata(...))  # From here on, use `writer.build_error_response`.

A non-streaming response is `writer.build_response(events)`. A stream is `writer.start()`, and then
`encode_events` and `encode_heartbeat` until `writer.ended`.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct, field

from turnwright.protocol.api_error import ApiError
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.types.events import Event
from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject, Request, Sampling


class ResponseMetadata(Struct, frozen=True):
    """The response fields that are derived from neither the request nor the events."""

    model: str
    prompt_tokens: int = 0  # as billed
    always_streams_usage: bool = False
    sampling: Sampling = field(default_factory=Sampling)  # with the defaults applied
    prompt_ids: TokenIds | None = None  # only where the request asks for them
    reasoning_field: str = "both"
    id: str = field(default_factory=lambda: secrets.token_hex(12))  # unique; each API adds its prefix
    created: int = field(default_factory=lambda: int(time.time()))
    is_stored: bool = False  # this and the next are for Responses alone
    previous_id: str | None = None


class HttpResponse(Struct, frozen=True):
    """The status, body and content type of a complete HTTP response."""

    status: int
    body: bytes
    content_type: str = "application/json"


class ResponseWriter(Protocol):
    """The serializer of one response: as a single body, an error response, or an SSE stream."""

    @property
    def ended(self) -> bool:
        """Whether the last SSE event was returned. The streaming methods then return empty bytes."""

    def start(self) -> bytes: ...

    def encode_events(self, choice: int, events: Sequence[Event]) -> bytes:
        """Encode the `events` of `choice` as zero or more SSE events.

        The last `Finish` also ends the stream.
        """

    def encode_heartbeat(self) -> bytes: ...

    def abort(self, error: ApiError) -> bytes:
        """End a started stream with `error`, for a cause outside its turns, such as a shutdown."""

    def build_response(self, choices: Sequence[Sequence[Event]]) -> HttpResponse:
        """Build the response to finished `choices`. It is an error only if no choice has a result.

        It also serves a streamed request whose turn failed before `start` was sent.
        """

    def build_error_response(self, error: ApiError) -> HttpResponse:
        """Build the response for a parsed request that failed with `error`, in the format that its client
        handles.
        """


class ApiRequest(Struct, frozen=True):
    request: Request
    stream: bool
    writer: Callable[[ResponseMetadata], ResponseWriter]


class ApiProtocol(Struct, frozen=True):
    name: str
    response_id_prefix: str
    read: Callable[[JsonObject], ApiRequest]  # raises RequestError
    error: Callable[[ApiError], HttpResponse]
    # The top-level fields that chat mode handles too. All others are forwarded to the endpoint unchanged.
    known_fields: frozenset[str]
    passed_on_fields: frozenset[str]  # the forwarded fields that `read` handles in token mode

    def reject_unknown_fields(self, body: JsonObject) -> None:
        JsonObjectReader(body).reject_unknown_fields(self.known_fields | self.passed_on_fields)

    def read_known_fields(self, body: JsonObject, chat_fields: frozenset[str] = frozenset()) -> ApiRequest:
        """Parse `body` for chat mode, excluding the fields that are forwarded to the endpoint.

        `chat_fields` are never forwarded from this API, so they are kept for `read` to report.
        """
        readable_fields = self.known_fields | chat_fields
        return self.read({key: value for key, value in body.items() if key in readable_fields})
