"""Structured logging: one text or JSON line per event, with no client-supplied text."""

import json
import logging
import os
import queue
import re
import threading
import traceback
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from turnwright.types.errors import SetupError

_logger = logging.getLogger("turnwright")
_UNQUOTED_VALUE = re.compile(r"[\w./:+{}-]+", re.ASCII)
_MAX_QUEUED_LINES = 4096
_FLUSH_TIMEOUT = 2.0

STDOUT, STDERR = 1, 2


class LineWriter:
    """A writer of lines from a background thread, so that a blocked pipe cannot stall the server.

    If the queue is full or a write fails, the line is dropped and `on_drop` is called.
    """

    def __init__(self) -> None:
        self.on_drop: Callable[[], None] = lambda: None
        self._queue: queue.SimpleQueue[tuple[int, str] | threading.Event] = queue.SimpleQueue()
        # A daemon thread, since it may be blocked in a write when the process exits.
        self._thread = threading.Thread(target=self._write_queued_lines, name="turnwright-log", daemon=True)

    def start(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()

    def write(self, descriptor: int, line: str) -> None:
        if self._queue.qsize() < _MAX_QUEUED_LINES:
            self._queue.put((descriptor, line))
        else:
            self.on_drop()

    def flush(self) -> None:
        """Wait up to `_FLUSH_TIMEOUT` for the queued lines to be written."""
        self._queue.put(written := threading.Event())
        written.wait(_FLUSH_TIMEOUT)

    def _write_queued_lines(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            descriptor, line = item
            # One write per line keeps workers' lines from interleaving. `sys.stderr` is not used, because the
            # interpreter needs its lock in order to exit.
            data = f"{line}\n".encode(errors="backslashreplace")
            try:
                while data:
                    data = data[os.write(descriptor, data) :]
            except OSError:
                self.on_drop()


output = LineWriter()


class _QueuedLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            output.write(STDERR, self.format(record))
        except Exception:
            output.on_drop()  # A library's record whose arguments do not match its format string.


def log_event(event: str, fields: Mapping[str, object], level: int = logging.INFO) -> None:
    _logger.log(level, event, extra={"fields": fields})


def log_crash(request_id: str, error: BaseException) -> None:
    _logger.error("crash", exc_info=error, extra={"fields": {"id": request_id}})


def start_logging(as_json: bool, level: str) -> None:
    """Log at `level` to stderr, as JSON if `as_json`. Libraries' warnings use the same formatter."""
    output.start()
    handler = _QueuedLogHandler()
    handler.setFormatter(LineFormatter(as_json))
    logging.basicConfig(
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]), handlers=[handler]
    )
    logging.captureWarnings(True)
    _logger.setLevel(level.upper())


def redirect_logging(path: Path | None) -> None:
    """From now on, append all log lines to `path`, or discard them if it is None."""
    output.flush()
    try:
        handler = logging.FileHandler(path, encoding="utf-8") if path else logging.NullHandler()
    except OSError as error:
        raise SetupError(f"Cannot write the log to {path}: {error.strerror}.") from None
    handler.setFormatter(LineFormatter(as_json=False))
    logging.basicConfig(handlers=[handler], force=True)
    _logger.setLevel(logging.INFO)


class LineFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        if "fields" in record.__dict__:
            event, fields = record.msg, dict(record.__dict__["fields"])
        else:
            # After its first line, asyncio prints the objects involved, which may contain a prompt.
            event, fields = "notice", {"source": record.name, "text": record.getMessage().partition("\n")[0]}
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's message may quote a prompt or a header, so log only its type and stack.
            frames = traceback.walk_tb(error.__traceback__)
            fields["error"] = type(error).__name__
            fields["stack"] = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
        if self._as_json:
            return _dump_json({"time": time, "level": level, "event": event} | fields)
        pairs = (f"{name}={_format_value(value)}" for name, value in fields.items())
        return " ".join((time, level, event, *pairs))


def _dump_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _format_value(value: object) -> str:
    return value if isinstance(value, str) and _UNQUOTED_VALUE.fullmatch(value) else _dump_json(value)
