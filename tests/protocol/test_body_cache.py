"""Tests that decoding with a cached prefix returns the same result as uncached decoding."""

import json
import random
import tracemalloc

import pytest

from tests.support.conversations import TOOLS, generate_tool_step, make_user_message
from turnwright.protocol import body_cache
from turnwright.protocol.body import decode_body
from turnwright.protocol.body_cache import decode_body_cached
from turnwright.protocol.chat_completions import read_request
from turnwright.protocol.responses import RESPONSES
from turnwright.types.cache import BoundedCache
from turnwright.types.errors import RequestError

LAYOUTS = [{}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}]


def build_long_history():
    rng = random.Random()
    messages = [make_user_message(rng.randbytes(40_000).hex())]
    for step in range(8):
        messages += generate_tool_step(rng, step)
    return messages


def decode_and_parse(decode, data):
    """Return the serialized body and request for `data`, or the error. Unlike `==`, JSON text includes key
    order.
    """
    try:
        body = decode(data)
        return json.dumps(body), read_request(body)
    except RequestError as error:
        return str(error), error.param


def assert_cached_decode_matches(data):
    assert decode_and_parse(decode_body_cached, data) == decode_and_parse(decode_body, data)
    return decode_body_cached(data)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tools_first", [False, True])
def test_body_cache_reuses_messages_across_turns(layout, tools_first):
    rng, messages, first = random.Random(0), build_long_history(), None
    for turn in range(12):
        messages += generate_tool_step(rng, turn) * rng.choice((1, 1, 3))
        marked = [*messages[:-1], messages[-1] | {"cache_control": {"type": "ephemeral"}}]
        fields = {"tools": TOOLS, "messages": marked} if tools_first else {"messages": marked, "tools": TOOLS}
        body = assert_cached_decode_matches(
            json.dumps({"model": "m"} | fields | {"seed": turn}, **layout).encode()
        )
        first = first or read_request(body).messages[0]
        assert read_request(body).messages[0] is first


def test_body_cache_reuses_responses_input():
    items = [make_user_message(random.randbytes(9000).hex()) for _ in range(10)]
    earlier = decode_body_cached(json.dumps({"input": items}).encode())
    data = json.dumps({"input": [*items, make_user_message("More.")]}).encode()
    body = decode_body_cached(data)
    assert body["input"][0] is earlier["input"][0]
    assert RESPONSES.read(body).request == RESPONSES.read(decode_body(data)).request


@pytest.mark.parametrize(
    "ending",
    [
        b"]}",
        b",]}",
        b"]",
        b"]}]}",
        b".5]}",
        b", 7]}",
        b', {"role": "nobody"}]}',
        b', {"role": "user", "content": "\\ud83d"}]}',
        b', {"role": "user", "content": "\xff"}]}',
        b', {"role": "user", "content": [{"type": "file"}]}]}',
        b'], "messages": [{"role": "user", "content": "Only this."}]}',
        b'], "model": "other", "n": 2.0}',
        b'], "metadata": {"a": ' + b"[" * 300 + b"]" * 300 + b"}}",
        b', {"a": ' + b"[" * 254 + b"]" * 254 + b"}]}",
    ],
    ids=lambda ending: ending[:30].decode(errors="replace"),
)
@pytest.mark.parametrize("kept", [-4, None])
def test_body_cache_with_any_suffix_matches_uncached_decode(ending, kept):
    messages = build_long_history()
    assert_cached_decode_matches(json.dumps({"model": "m", "messages": messages}).encode())
    data = json.dumps({"model": "m", "messages": messages[:kept]}).encode()[:-2] + ending
    for _ in range(2):
        assert decode_and_parse(decode_body_cached, data) == decode_and_parse(decode_body, data)


def test_body_cache_detects_edits_and_reports_ignored_input_each_turn():
    messages = build_long_history()
    messages[1]["content"] = [{"type": "audio"}]
    for turn in range(4):
        messages += generate_tool_step(random.Random(turn), turn)
        if turn == 2:
            messages[0] = make_user_message("x" + messages[0]["content"][1:])
        assert read_request(
            assert_cached_decode_matches(json.dumps({"messages": messages}).encode())
        ).omissions


def test_body_cache_isolates_different_cache_salts():
    messages = build_long_history()
    one, other = (
        decode_body_cached(json.dumps({"messages": messages, "cache_salt": salt}).encode()) for salt in "ab"
    )
    assert one["messages"][0] is not other["messages"][0]


def test_body_cache_ignores_concurrently_replaced_prefix(monkeypatch):
    shared = build_long_history()
    ours, theirs = (json.dumps({"messages": [make_user_message(name), *shared]}).encode() for name in "AB")
    decode_body_cached(ours)
    pop = body_cache._prefix_cache.pop

    def pop_after_concurrent_put(key):
        monkeypatch.undo()
        decode_body_cached(theirs)
        return pop(key)

    monkeypatch.setattr(body_cache._prefix_cache, "pop", pop_after_concurrent_put)
    assert decode_body_cached(ours) == decode_body(ours)


@pytest.mark.parametrize("text", ["x" * 4000, "x" * 4000 + "😀", "x"], ids=["ascii", "wide", "short"])
def test_body_cache_size_matches_allocated_memory(text, monkeypatch):
    monkeypatch.setattr(body_cache, "_prefix_cache", cache := BoundedCache(1 << 30))
    messages = [make_user_message("x" * 70_000)]
    tracemalloc.start()
    try:
        for _ in range(20):
            messages += [make_user_message(text)] * 20
            read_request(decode_body_cached(json.dumps({"messages": messages}).encode()))
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.9 < cache._bytes / kept_bytes < 1.5
