"""The inspector on saved captures. A capture is replayed only when its page is opened."""

import asyncio
import json
import sys
from pathlib import Path
from typing import cast, get_args

import msgspec
from msgspec.structs import replace

from turnwright.backends.backend import TurnSnapshot
from turnwright.captures.chat_turn import ChatCapture, read_chat_capture, replay_chat_turn
from turnwright.captures.token_turn import TokenCapture, read_capture, replay_token_turn
from turnwright.inspector.buffer import RecordBuffer
from turnwright.inspector.queries import Inspector
from turnwright.inspector.record import PROTOCOLS, RequestRecord
from turnwright.protocol.api import ResponseMetadata
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.content_blocks import remove_discarded_text
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.events import FailureCode, Finish, TurnFailure, Usage

_PATHS = {protocol.name: path for path, protocol in PROTOCOLS.items()}


class CaptureInspector(Inspector):
    """The captures at `path`, which is a file or a directory. Raise SetupError if there is none."""

    def __init__(self, path: Path) -> None:
        super().__init__(RecordBuffer(sys.maxsize, sys.maxsize))
        self.warnings: list[str] = []
        self._files: dict[str, Path] = {}  # by record key
        if not path.is_dir():
            self._add_record(path)
            return
        for file in sorted(path.glob("*.json")):
            try:
                self._add_record(file)
            except SetupError as error:
                self.warnings.append(str(error))
        if not self._files:
            reason = self.warnings[0] if self.warnings else "`turnwright serve --capture DIR` writes them."
            raise SetupError(f"{path} has no captures. {reason}")

    async def load_record(self, record: RequestRecord) -> RequestRecord:
        return await asyncio.to_thread(_replay_record, record.take_snapshot(), self._files[record.key])

    def _add_record(self, file: Path) -> None:
        capture = _read_capture_file(file)
        finish = _rebuild_finish(capture)
        log_fields: dict[str, object] = {
            "status": ApiError.from_cause(finish.failure).status if finish.failure else 200,
            "model": capture.model,
            "error" if finish.failure else "finish": capture.outcome,
        }
        if finish.usage.completion_tokens:
            log_fields["completion_tokens"] = finish.usage.completion_tokens
        if isinstance(capture, ChatCapture) and capture.observed:
            log_fields["observed"] = True
        record = self.buffer.start_recording(capture.request_id, _PATHS[capture.api], "", log_fields).record
        record.time, record.finishes = capture.time, {0: finish}
        record.capture_file = file.name.encode(errors="replace").decode()
        self._files[record.key] = file


def _read_capture_file(file: Path) -> TokenCapture | ChatCapture:
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
        capture = read_capture(text) or read_chat_capture(text)
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from None
    except (UnicodeError, SetupError) as error:
        raise SetupError(f"{file}: {error}") from None
    if capture is None or capture.api not in _PATHS:
        raise SetupError(f"{file} is not a capture.")
    return capture


def _rebuild_finish(capture: TokenCapture | ChatCapture) -> Finish:
    """Return the `Finish` that `capture` recorded, which a replay by another release may not reproduce."""
    if isinstance(capture, TokenCapture):
        token_count = sum(len(attempt.ids) for attempt in capture.attempts)
    else:
        token_count = sum(one.reply.usage.completion_tokens for one in capture.attempts if one.reply.usage)
    finish = {"reason": capture.outcome, "usage": Usage(0, token_count), "faults": capture.faults}
    if capture.outcome not in ("stop", "length", "tool_calls"):
        is_known = capture.outcome in get_args(FailureCode)
        code = cast(FailureCode, capture.outcome) if is_known else "engine_error"
        finish |= {"reason": "error", "failure": TurnFailure(code, "The captured turn failed.")}
    return msgspec.convert(finish, Finish)


def _replay_record(record: RequestRecord, file: Path) -> RequestRecord:
    """Add the body, the turn and the response of the capture in `file` to `record`, and return it."""
    protocol = PROTOCOLS[record.path]
    turn: TurnSnapshot
    try:
        capture = _read_capture_file(file)
        record.body = msgspec.json.encode(capture.request)
        if isinstance(capture, TokenCapture):
            api_request = protocol.read(capture.request)
            turn, events = replay_token_turn(capture, api_request.request)
        else:
            api_request = protocol.read_known_fields(capture.request, CHAT.known_fields)
            turn, events = replay_chat_turn(capture, api_request.request)
    except (SetupError, RequestError) as error:
        record.replay_error = str(error)
        return record
    record.turns, recorded, replayed = [turn], record.finishes[0], events[-1]
    if "observed" in record.log_fields:
        return record
    assert isinstance(replayed, Finish)
    if replayed.reason == recorded.reason:
        record.finishes = {
            0: replace(replayed, faults=recorded.faults, usage=replace(replayed.usage, prompt_tokens=0))
        }
        writer = api_request.writer(ResponseMetadata(capture.model))
        record.response = writer.build_response([remove_discarded_text(events)]).body
    else:
        record.replay_error = (
            f"It ended with `{replayed.reason}`, and the captured turn with `{capture.outcome}`."
        )
    return record
