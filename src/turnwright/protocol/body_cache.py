"""A prefix cache for decoding request bodies, since an agent resends its full history in each request.

It stores the prefix of a large body, up to the end of one of its last messages, with the decoded objects. A
body with the same prefix shares those objects, so they must not be mutated.
"""

import gc
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from turnwright.protocol import limits
from turnwright.protocol.body import check_nesting, check_value_count, decode_body, decode_json_object
from turnwright.types.cache import BoundedCache
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject, Message

_MIN_BODY_BYTES = 1 << 16
_MAX_BODY_BYTES = 1 << 24  # A larger body would evict several other conversations.
# Clients move their `cache_control` breakpoints among the last few messages.
_CHANGING_ENTRIES = 4
# A prefix is keyed by the bytes just before its last offset that is a multiple of this length.
_STRIDE_BYTES = 1 << 14
_KEY_BYTES = 256
_MAX_SUFFIX_BYTES = 1 << 21  # from the end of a cached prefix to the end of a body that can use it
_MESSAGE_BYTES = 300  # the `Message` parsed from an entry, which shares the entry's text
# Reopens the history array before a body's suffix. The key is random, so a client cannot duplicate it.
_REST = secrets.token_hex(16)
_REOPENING = b'{"%b":[{}' % _REST.encode()


class HistoryEntries(list[Any]):
    """A body's `messages` or `input` array. Its `messages` attribute caches the parsed leading entries."""

    __slots__ = ("messages",)

    def __init__(self, entries: Iterable[Any], messages: tuple[Message, ...] = ()) -> None:
        super().__init__(entries)
        self.messages = messages


class _BodyPrefix(Struct, frozen=True):
    data: memoryview
    earlier_fields: JsonObject  # those that come before the history
    history_key: str
    history: HistoryEntries
    entry_count: int  # the number of `history` entries in `data`
    salt: Any
    tenant: str
    decoded_bytes: int  # the memory that `earlier_fields` and those entries take


_prefix_cache: BoundedCache[tuple[str, int, bytes], _BodyPrefix] = BoundedCache(128 << 20)
_split_histories: dict[str, msgspec.json.Decoder[Any]] = {
    key: msgspec.json.Decoder(msgspec.defstruct("Split", [("entries", list[Raw])], rename={"entries": key}))
    for key in ("messages", "input", _REST)
}


def decode_body_cached(data: bytes, tenant: str = "") -> JsonObject:
    """Return what `decode_body` would, reusing only earlier bodies of `tenant`."""
    if not _MIN_BODY_BYTES <= len(data) <= _MAX_BODY_BYTES:
        return decode_body(data)
    check_value_count(data)
    if (prefix := _pop_cached_prefix(data, tenant)) and (body := _decode_after_prefix(prefix, data)):
        return body
    body = decode_json_object(data)
    check_nesting(body)
    key = "messages" if "messages" in body else "input"
    if type(body.get(key)) is list:
        body[key] = HistoryEntries(body[key])
        _cache_prefix(data, body, key, _split_raw_entries(data, key), None, tenant)
    return body


def _iter_cache_keys(
    data: bytes, tenant: str, max_offset: int, min_offset: int
) -> Iterator[tuple[str, int, bytes]]:
    for offset in range(max_offset - max_offset % _STRIDE_BYTES, max(min_offset, 0), -_STRIDE_BYTES):
        yield tenant, offset, data[offset - _KEY_BYTES : offset]


def _pop_cached_prefix(data: bytes, tenant: str) -> _BodyPrefix | None:
    for key in _iter_cache_keys(data, tenant, len(data), len(data) - _MAX_SUFFIX_BYTES):
        if (prefix := _prefix_cache.get(key)) and data.startswith(prefix.data):
            # Another thread may have replaced the entry, so the popped value is not used.
            _prefix_cache.pop(key)
            return prefix
    return None


def _decode_after_prefix(prefix: _BodyPrefix, data: bytes) -> JsonObject | None:
    """Decode `data` by reusing its cached `prefix`.

    Return None if it needs a full decode, for example so that an error reports the correct offset.
    """
    rest = _REOPENING + data[len(prefix.data) :]
    try:
        later_fields = decode_json_object(rest)
        check_nesting(later_fields)
    except RequestError:
        return None
    kept = prefix.entry_count
    history = HistoryEntries(
        prefix.history[:kept] + later_fields.pop(_REST)[1:], prefix.history.messages[:kept]
    )
    body = prefix.earlier_fields | {prefix.history_key: history} | later_fields
    # Prevents a timing side channel between tenants.
    if body.get("cache_salt") != prefix.salt or body[prefix.history_key] is not history:
        return None
    _cache_prefix(data, body, prefix.history_key, _split_raw_entries(rest, _REST)[1:], prefix, prefix.tenant)
    return body


def _split_raw_entries(data: bytes, key: str) -> list[Raw]:
    """Return the undecoded entries of the array `key` in `data`, or an empty list if msgspec
    rejects `data`.
    """
    with suppress(msgspec.DecodeError, UnicodeError):
        entries: list[Raw] = _split_histories[key].decode(data).entries
        return entries
    return []


def _cache_prefix(
    data: bytes,
    body: JsonObject,
    key: str,
    last_entries: list[Raw],
    previous_prefix: _BodyPrefix | None,
    tenant: str,
) -> None:
    if not last_entries or len(body[key]) > limits.MAX_ARRAY_ENTRIES:
        return
    last_kept, *changing = last_entries[-1 - _CHANGING_ENTRIES :]
    end = len(data)
    for entry in reversed((last_kept, *changing)):
        end = data.rfind(entry, 0, end)
    end += len(last_kept)
    # The same bytes could occur elsewhere, so verify that the remaining bytes decode to the remaining fields.
    names = list(body)
    key_index, kept = names.index(key), len(body[key]) - len(changing)
    rest = {_REST: [{}, *body[key][kept:]]} | {name: body[name] for name in names[key_index + 1 :]}
    with suppress(RequestError):
        if data[end - 1] == ord("}") and decode_json_object(_REOPENING + data[end:]) == rest:
            earlier_fields = {name: body[name] for name in names[:key_index]}
            if previous_prefix:
                decoded_bytes = previous_prefix.decoded_bytes + _measure_memory_bytes(
                    body[key][previous_prefix.entry_count : kept]
                )
            else:
                decoded_bytes = _measure_memory_bytes([earlier_fields, *body[key][:kept]])
            prefix = _BodyPrefix(
                memoryview(data)[:end],
                earlier_fields,
                key,
                body[key],
                kept,
                body.get("cache_salt"),
                tenant,
                decoded_bytes,
            )
            size_bytes = len(data) + decoded_bytes + _measure_memory_bytes(body[key][kept:])
            for cache_key in _iter_cache_keys(data, tenant, end, end - _STRIDE_BYTES):
                _prefix_cache.put(cache_key, prefix, size_bytes)


def _measure_memory_bytes(entries: list[Any]) -> int:
    """Estimate the memory that `entries` occupy.

    The JSON length is not enough: one emoji makes a string use four bytes per character.
    """
    size_bytes, level = len(entries) * _MESSAGE_BYTES, entries
    while level:
        size_bytes += sum(map(sys.getsizeof, level))
        level = gc.get_referents(*level)
    return size_bytes
