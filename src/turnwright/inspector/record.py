"""The record of one request. It holds bytes and token ids, which are decoded only when the page asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from turnwright.backends.backend import PreparedChoice, TurnSnapshot
from turnwright.protocol.api import ApiProtocol
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.messages import MESSAGES
from turnwright.protocol.responses import RESPONSES
from turnwright.types.events import Finish

PROTOCOLS = {"/v1/chat/completions": CHAT, "/v1/messages": MESSAGES, "/v1/responses": RESPONSES}


@dataclass(slots=True, eq=False)
class RequestRecord:
    key: str  # unique among all workers, unlike the request id, which a client may choose
    request_id: str
    time: float
    path: str  # without the query string, which may contain a key
    user_agent: str
    log_fields: dict[str, Any]  # has "status" once the request has ended
    body: bytes = b""
    expanded_body: bytes = b""  # set if stored items were inserted into `body`
    response: bytes | bytearray = b""
    is_streamed: bool = False
    error: ApiError | None = None
    running_choices: Sequence[PreparedChoice] = ()
    turns: Sequence[TurnSnapshot] = ()  # one per choice, once the request has ended
    finishes: Mapping[int, Finish] = field(default_factory=dict)  # by choice; a cancelled one has none
    generation_seconds: float | None = None
    capture_file: str = ""  # set if the record was rebuilt from a saved capture
    replay_error: str = ""  # why the replay of that capture does not show the captured turn
    size_bytes: int = 0  # as counted by the buffer
    is_content_discarded: bool = False
    # Derived values, cached by the first view that needs them.
    summary_json: bytes | None = None
    conversation_hash: str | None = None

    @property
    def protocol(self) -> ApiProtocol | None:
        return PROTOCOLS.get(self.path)

    @property
    def is_running(self) -> bool:
        return "status" not in self.log_fields

    @property
    def tenant(self) -> str:
        return str(self.log_fields.get("client", ""))

    def discard_content(self) -> None:
        """Free the bodies and the turns, and keep only what the list of requests shows."""
        self.body = self.expanded_body = self.response = b""
        self.running_choices = self.turns = ()
        self.is_content_discarded = True

    def take_snapshot(self) -> RequestRecord:
        """Return a copy that no longer changes, so that another thread can read it."""
        return replace(
            self,
            log_fields=dict(self.log_fields),
            response=bytes(self.response),
            running_choices=(),
            turns=self.turns or [choice.take_snapshot() for choice in self.running_choices],
            finishes=dict(self.finishes),
        )
