"""A thread-safe LRU cache with a size limit in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock

# The overhead of one entry, which bounds the number of very small entries.
_ENTRY_BYTES = 200


class BoundedCache[Key: Hashable, Value]:
    """An LRU cache limited to `max_bytes`. The caller passes each entry's size, including its key."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def pop(self, key: Key) -> Value | None:
        with self._lock:
            value, size_bytes = self._entries.pop(key, (None, 0))
            self._bytes -= size_bytes
            return value

    def put(self, key: Key, value: Value, size_bytes: int) -> None:
        size_bytes += _ENTRY_BYTES
        if size_bytes > self._max_bytes:
            return
        with self._lock:
            replaced = self._entries.pop(key, None)
            self._bytes += size_bytes - (replaced[1] if replaced else 0)
            self._entries[key] = (value, size_bytes)
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1][1]
