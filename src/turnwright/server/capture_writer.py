"""Background writing of captures as owner-only files in a size-limited directory."""

import asyncio
import fcntl
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import BoundedSemaphore

import msgspec

from turnwright.captures.counters import COUNTER_FILE_PATTERN, TurnCounter, TurnCounters
from turnwright.server.logs import log_crash, log_event
from turnwright.types.errors import SetupError

# Each write lists the directory, so its file count is limited as well as its size.
_MAX_FILES = 5000
_MAX_QUEUED_CAPTURES = 256
_CAPTURE_FILE_PATTERN = "turnwright-capture-*"


def create_capture_directory(directory: Path) -> None:
    """Create `directory` if it is missing. Raise SetupError if it is not writable."""
    try:
        _ensure_directory(directory)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise SetupError(
            f"Cannot write to {directory}: {error.strerror}. Choose another --capture."
        ) from None


class CaptureWriter:
    def __init__(self, directory: Path, max_bytes: int) -> None:
        create_capture_directory(directory)
        self._directory = directory
        self._max_bytes = max_bytes
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="turnwright-capture")
        self._queue_slots = BoundedSemaphore(_MAX_QUEUED_CAPTURES)
        self._counters: TurnCounters = {}
        self._counter_path = directory / COUNTER_FILE_PATTERN.replace("*", f"{time.time_ns()}-{os.getpid()}")
        self._is_counter_write_pending = False

    def count_turn(self, model: str, *, faulty: bool) -> None:
        """Count one observed turn of `model`, and schedule a write of the counter file if none is pending."""
        count = self._counters.setdefault(model, TurnCounter())
        count.turns, count.faulty = count.turns + 1, count.faulty + faulty
        if not self._is_counter_write_pending:
            self._is_counter_write_pending = True
            self._executor.submit(self._save_counters)

    def queue_capture(self, request_id: str, build_capture: Callable[[], msgspec.Struct]) -> None:
        """Queue the result of `build_capture` for writing. A failure is logged and never raised."""
        if self._queue_slots.acquire(blocking=False):
            self._executor.submit(self._save_capture, request_id, build_capture)
        else:
            _log_skipped_capture(request_id, "the write queue is full")

    async def close(self) -> None:
        await asyncio.to_thread(self._executor.shutdown)

    def _save_capture(self, request_id: str, build_capture: Callable[[], msgspec.Struct]) -> None:
        try:
            data = msgspec.json.encode(build_capture())
            if len(data) > self._max_bytes:
                _log_skipped_capture(request_id, "the capture exceeds --capture-size")
            else:
                self._write_capture_file(data)
        except OSError as error:
            _log_skipped_capture(request_id, str(error.strerror))
        except Exception as error:
            log_crash(request_id, error)
        finally:
            self._queue_slots.release()

    def _save_counters(self) -> None:
        self._is_counter_write_pending = False
        try:
            _ensure_directory(self._directory)
            _write_atomically(self._counter_path, msgspec.json.encode(self._counters))
        except OSError as error:
            _log_skipped_capture("tally", str(error.strerror))

    def _write_capture_file(self, data: bytes) -> None:
        _ensure_directory(self._directory)
        # Workers share the directory, so evict and write under one lock.
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._evict_oldest_captures(len(data))
            path = self._directory / _CAPTURE_FILE_PATTERN.replace(
                "*", f"{time.time_ns()}-{secrets.token_hex(2)}.json"
            )
            _write_atomically(path, data)
        finally:
            os.close(descriptor)

    def _evict_oldest_captures(self, used_bytes: int) -> None:
        newest_first = sorted(self._directory.glob(_CAPTURE_FILE_PATTERN), reverse=True)
        for count, path in enumerate(newest_first, 2):
            used_bytes += path.stat().st_size
            if used_bytes > self._max_bytes or count > _MAX_FILES:
                path.unlink()


def _ensure_directory(directory: Path) -> None:
    """Create `directory` with mode 0700. Called before each write, since it may have been deleted."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def _write_atomically(path: Path, data: bytes) -> None:
    temporary_path = path.with_suffix(".part")
    try:
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(data)
        temporary_path.rename(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _log_skipped_capture(request_id: str, cause: str) -> None:
    log_event("capture_skipped", {"id": request_id, "cause": cause}, logging.WARNING)
