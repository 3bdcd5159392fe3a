"""Capture and replay of a faulty turn on a chat endpoint. docs/deployment.md describes the fields."""

import sys
import time

from msgspec import Struct
from msgspec.structs import asdict, replace

from turnwright.captures.token_turn import ATTEMPT_BYTES, decode_capture, get_outcome
from turnwright.models.detection.unlisted_syntaxes import UNLISTED
from turnwright.models.registry import get_family, list_families
from turnwright.turn.chat.attempt import ChatAttempt, StreamEndReason
from turnwright.turn.chat.factory import ChatAttemptFactory
from turnwright.turn.chat.syntax_registry import SyntaxRegistry
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.turn import Turn
from turnwright.types.events import ChatDelta, Event, Fault, Finish, TurnFailure
from turnwright.types.request import JsonObject, Request, RequestDefaults, apply_defaults, get_options
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Syntax

FORMAT = "turnwright-chat-capture"
VERSION = 1


class CapturedChatAttempt(Struct, frozen=True):
    reply: ChatDelta
    ending: StreamEndReason | None


class ChatCapture(Struct, frozen=True, kw_only=True):
    format: str
    version: int
    time: int
    request_id: str
    model: str
    family: str | None
    observed: bool  # the client got the first response unchanged; `faults` lists hypothetical actions
    outcome: str
    faults: tuple[Fault, ...]
    attempts: list[CapturedChatAttempt]
    api: str
    request: JsonObject
    settings: TurnSettings


def build_syntax_registry(model_syntax: Syntax | None) -> SyntaxRegistry:
    """Return a registry of all known syntaxes, with `model_syntax` as the model's own."""
    generic_syntax = get_family("generic").syntax
    assert generic_syntax
    family_syntaxes = [family.syntax for family in list_families() if family.syntax]
    return SyntaxRegistry((*family_syntaxes, *UNLISTED), generic_syntax, model_syntax)


class ChatCaptureContext(Struct, frozen=True):
    """The data shared by all turns of one request."""

    request_id: str
    api: str
    model: str
    family: str | None
    observed: bool


class ChatAttemptSnapshot(Struct, frozen=True):
    response: ChatDelta
    end_reason: StreamEndReason | None
    options: RequestDefaults
    retry_note: str


class ChatTurnSnapshot(Struct, frozen=True):
    """The responses of a turn, without its parser state. Captures and the inspector are built from it."""

    context: ChatCaptureContext
    settings: TurnSettings
    attempts: list[ChatAttemptSnapshot]

    @classmethod
    def from_turn(cls, context: ChatCaptureContext, turn: Turn[ChatAttempt]) -> ChatTurnSnapshot:
        attempts = [
            ChatAttemptSnapshot(
                attempt.received.build_response(),
                attempt.ending,
                get_options(attempt.request.request),
                attempt.request.note,
            )
            for attempt in turn.attempts
        ]
        return cls(context, turn.settings, attempts)

    @property
    def model_name(self) -> str:
        return self.context.model

    def count_bytes(self, *, includes_prompt: bool) -> int:
        """Return the approximate size in memory. There is no prompt in chat mode."""
        size_bytes = 0
        for attempt in self.attempts:
            response = attempt.response
            texts = [response.reasoning, response.content, *(call.arguments for call in response.calls)]
            size_bytes += ATTEMPT_BYTES + len(attempt.retry_note) + sum(map(sys.getsizeof, texts))
        return size_bytes

    def build_capture(self, body: JsonObject, finish: Finish) -> ChatCapture:
        return ChatCapture(
            format=FORMAT,
            version=VERSION,
            time=int(time.time()),
            **asdict(self.context),
            outcome=get_outcome(finish),
            faults=finish.faults,
            attempts=[CapturedChatAttempt(attempt.response, attempt.end_reason) for attempt in self.attempts],
            request=body,
            settings=self.settings,
        )


def read_chat_capture(text: str) -> ChatCapture | None:
    """Decode `text` as a chat capture, or return None if it is not one.

    Raise SetupError if it is malformed or has an unsupported version.
    """
    return decode_capture(text, ChatCapture, FORMAT, VERSION)


def replay_chat_capture(capture: ChatCapture, request: Request, family: str | None = None) -> list[Event]:
    """Return only the events of `replay_chat_turn`."""
    return replay_chat_turn(capture, request, family)[1]


def replay_chat_turn(
    capture: ChatCapture, request: Request, family: str | None = None
) -> tuple[ChatTurnSnapshot, list[Event]]:
    """Replay the recorded responses of `capture` through a new turn, and return it and its events.

    `request` is the parsed `capture.request`, and `family` overrides the captured family.
    """
    name = family or capture.family
    syntax_registry = build_syntax_registry(get_family(name).syntax if name else None)
    constraints = RequestConstraints.from_request(apply_defaults(request, capture.settings.defaults))
    turn = Turn(
        ChatAttemptFactory(
            syntax_registry,
            constraints,
            capture.settings,
            streams=bool(capture.request.get("stream")) and not capture.observed,
        )
    )
    events: list[Event] = []
    recorded = capture.attempts[::-1]
    while running := turn.start_attempt():
        if not recorded:
            events += turn.abort(TurnFailure("engine_error", "The capture has no further attempt."))
            break
        attempt = recorded.pop()
        events += running.feed(attempt.reply) + turn.end(attempt.ending)
    context = ChatCaptureContext(capture.request_id, capture.api, capture.model, name, capture.observed)
    snapshot = ChatTurnSnapshot.from_turn(context, turn)
    return replace(snapshot, attempts=snapshot.attempts[: len(capture.attempts)]), events
