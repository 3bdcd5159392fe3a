"""Validates a proxied response without changing it, as the first attempt of a turn."""

from msgspec.structs import replace

from turnwright.backends.backend import Backend, PreparedChoice, RequestMetadata
from turnwright.backends.chat.chat_endpoint import is_tool_call_parse_error
from turnwright.backends.chat.observed_readers import READERS
from turnwright.backends.chat.response_reader import UpstreamResponseReader
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.turn.chat.attempt import ChatAttempt, StreamEndReason
from turnwright.turn.chat.deltas import LIMIT_REASONS
from turnwright.types.events import ChatDelta, Finish


class ResponseObserver:
    """Observes the first choice of one response. The constructor raises `RequestError` for an invalid
    request.
    """

    def __init__(self, backend: Backend, metadata: RequestMetadata) -> None:
        request = backend.parse_request(metadata.wire, metadata.body).request
        self.prepared = backend.prepare_request(replace(request, choices=1), metadata)
        self.choice: PreparedChoice[ChatAttempt] = self.prepared.choices[0]
        self._turn, self._attempt = self.choice.turn, self.choice.turn.attempt
        self._reader_class = READERS[metadata.wire.name]
        self._reader: UpstreamResponseReader | None = None
        self._http_error: UpstreamHttpError | None = None
        self._turn.start_attempt()

    @property
    def ended(self) -> bool:
        return self._reader is not None and self._reader.ended

    @property
    def has_output(self) -> bool:
        return bool(self._attempt.received.character_count)

    def feed(self, status: int, streamed: bool, data: bytes) -> None:
        if status != 200:
            self._http_error = UpstreamHttpError.from_response_body(data, status)
        elif self._http_error is None:
            self._reader = self._reader or self._reader_class(streamed=streamed)
            try:
                self._feed_deltas(self._reader.feed(data))
                if not streamed:
                    self._feed_deltas(self._reader.close())
            except UpstreamHttpError as error:
                self._http_error = error

    def finish(self, *, client_left: bool) -> Finish | None:
        """Return the client's finish reason with the faults that we found, or None without a response."""
        attempt = self._attempt
        ending: StreamEndReason = "ended" if self.ended else "broke off"
        if self._http_error and is_tool_call_parse_error(self._http_error):
            ending = "unparsed"
        elif (
            self._http_error
            or not self._reader
            or (client_left and ending != "ended" and attempt.wants_tokens)
        ):
            return None
        self._turn.end(None if client_left and ending == "broke off" else ending)
        faults = tuple(fault for fault in attempt.list_faults() if fault.kind != "usage")
        response, usage = attempt.received.build_response(), attempt.get_usage()
        if response.finish_reason in LIMIT_REASONS:
            return Finish("length", usage, faults)
        return Finish("tool_calls" if response.calls else "stop", usage, faults)

    def _feed_deltas(self, deltas: list[ChatDelta]) -> None:
        for delta in deltas:
            self._attempt.feed(delta)
