"""Tests of the store's limits and format, on SQLite and on a real Valkey or Redis."""

import asyncio
import random
import shutil
import sqlite3
import threading
import time
from contextlib import AsyncExitStack, closing

import pytest
import time_machine
from redis import Redis

from tests.support.data import ROOT
from tests.support.valkey import ValkeyServer
from turnwright.server.store.config import StoreConfig, parse_location
from turnwright.server.store.database import StoreUnavailableError
from turnwright.server.store.format import RecordScope, pack_value
from turnwright.server.store.reasoning import StoredReasoning
from turnwright.server.store.shared import SharedDatabaseServer
from turnwright.server.store.store import RecordStore
from turnwright.types.errors import SetupError


@pytest.fixture
async def open_store():
    async with AsyncExitStack() as stack:

        def create_store(location, **options):
            options = {"timeout_seconds": 60} | options
            if location == "shared":
                location = SharedDatabaseServer(StoreConfig(**options)).connect()
            store = RecordStore(StoreConfig(location=location, **options), lambda _: None)
            stack.push_async_callback(store.close)
            return store

        yield create_store


@pytest.fixture
def valkey():
    with ValkeyServer() as server:
        yield server


@pytest.fixture(params=["temporary", "shared", "file", "valkey"])
def location(request, tmp_path):
    if request.param == "valkey":
        return request.getfixturevalue("valkey").url
    return tmp_path / "store" if request.param == "file" else request.param


async def put_text(store, name, text, salt="", tenant=""):
    return await store.put(RecordScope(tenant, salt), {("reasoning", name): pack_value(text)})


async def get_texts(store, *names, salt="", tenant=""):
    return await store.get("reasoning", RecordScope(tenant, salt), names, str)


def make_random_text(size):
    return random.Random(size).randbytes(size).hex()


async def test_get_finds_record_by_kind_salt_and_id_until_deleted(location, open_store):
    store = open_store(location)
    await put_text(store, "bc", "text", salt="a")
    assert await get_texts(store, "bc", "other", salt="a") == {"bc": "text"}
    assert await get_texts(store, "bc") == await get_texts(store, "c", salt="ab") == {}
    assert await store.get("input", RecordScope(salt="a"), ["bc"], str) == {}
    await store.delete(RecordScope(salt="a"), [("reasoning", "bc")])
    assert await get_texts(store, "bc", salt="a") == {}


async def test_put_evicts_oldest_records_and_rejects_oversized_record(location, open_store):
    store = open_store(location, max_bytes=50_000)
    names = [str(number) for number in range(30)]
    for name in names:
        assert await put_text(store, name, make_random_text(10_000))
    assert not await put_text(store, "huge", make_random_text(60_000))
    assert list(await get_texts(store, *names, "huge")) == names[-4:]


async def test_put_evicts_only_from_the_largest_tenant(location, open_store):
    store = open_store(location, max_bytes=100_000)
    await put_text(store, "old", make_random_text(20_000), tenant="small")
    names = [str(number) for number in range(30)]
    for name in names:
        assert await put_text(store, name, make_random_text(10_000), tenant="large")
    assert not await put_text(store, "huge", make_random_text(85_000), tenant="large")
    assert list(await get_texts(store, "old", tenant="small")) == ["old"]
    assert list(await get_texts(store, "old", *names, "huge", tenant="large")) == names[-7:]

    assert await put_text(store, "new", make_random_text(20_000), tenant="small")
    assert list(await get_texts(store, "old", "new", tenant="small")) == ["old", "new"]
    assert list(await get_texts(store, *names, tenant="large")) == names[-5:]


async def test_shared_record_is_charged_once_and_erased_with_its_last_reference(location, open_store):
    store, shared = open_store(location, max_bytes=30_000), ("reasoning", "shared")
    for name in "abc":
        await store.put(
            RecordScope(),
            {("reasoning", name): pack_value(name), shared: pack_value(make_random_text(20_000))},
        )
    for name in "aab":
        await store.delete(RecordScope(), [("reasoning", name), shared])
    assert list(await get_texts(store, "a", "b", "c", "shared")) == ["c", "shared"]
    await store.delete(RecordScope(), [("reasoning", "c"), shared])
    assert await get_texts(store, "c", "shared") == {}


async def test_new_reference_moves_shared_record_to_end_of_eviction_order(location, open_store):
    store = open_store(location, max_bytes=50_000)
    await put_text(store, "shared", make_random_text(20_000))
    await put_text(store, "other", make_random_text(20_000))
    await store.put(
        RecordScope(),
        {("reasoning", "a"): pack_value("a"), ("reasoning", "shared"): pack_value(make_random_text(20_000))},
    )
    await put_text(store, "last", make_random_text(20_000))
    assert list(await get_texts(store, "shared", "other", "last")) == ["shared", "last"]


@pytest.mark.parametrize("index_key", ["usage", "index:a", "entries:a"])
async def test_put_keeps_the_size_bound_after_redis_evicts_an_index(valkey, open_store, index_key):
    store = open_store(valkey.url, max_bytes=50_000)
    await put_text(store, "first", make_random_text(30_000), tenant="a")
    with Redis.from_url(valkey.url) as client:
        assert client.delete(f"turnwright:1:{index_key}")
    names = [str(number) for number in range(10)]
    for name in names:
        assert await put_text(store, name, make_random_text(10_000), tenant="a")
    assert list(await get_texts(store, *names, tenant="a")) == names[-4:]


async def test_get_treats_corrupt_record_as_missing(location, open_store):
    store = open_store(location)
    await store.put(
        RecordScope(), {("reasoning", "cut"): pack_value("text")[:-2], ("reasoning", "number"): pack_value(1)}
    )
    assert await get_texts(store, "cut", "number") == {}


async def test_sqlite_file_is_owner_only_and_stays_near_max_bytes(open_store, tmp_path):
    store = open_store(tmp_path / "store", max_bytes=2**20)
    for number in range(150):
        await put_text(store, str(number), make_random_text(100_000))
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    assert (tmp_path / "store").stat().st_size < 1.5 * 2**20


async def test_expired_record_is_not_returned_and_is_erased_from_file(open_store, tmp_path):
    store, text = open_store(tmp_path / "store", ttl_seconds=1000), make_random_text(100)
    await put_text(store, "a", text)
    assert any(pack_value(text) in file.read_bytes() for file in tmp_path.glob("store-wal"))
    with time_machine.travel(time.time() + 1001):
        assert await get_texts(store, "a") == {}
        # A store erases expired records when it opens, and then once a minute.
        later = open_store(tmp_path / "store", ttl_seconds=1000)
        await asyncio.sleep(0)
        await get_texts(later, "a")
    assert not any(pack_value(text) in file.read_bytes() for file in tmp_path.iterdir())


async def test_redis_keys_have_version_prefix_and_ttl(valkey, open_store):
    with Redis.from_url(valkey.url) as client:
        client.set("theirs", "x")
        await put_text(open_store(valkey.url, ttl_seconds=1000), "call_1", "text", salt="tenant")
        ours = set(client.keys()) - {b"theirs"}
        assert len(ours) == 4
        assert client.ttl("theirs") == -1
        assert all(key.startswith(b"turnwright:1:") and 0 < client.ttl(key) <= 1000 for key in ours)
        assert not any(b"call_1" in key or b"tenant" in key for key in ours)


async def test_locked_sqlite_file_times_out_without_blocking_event_loop(open_store, tmp_path):
    store = open_store(tmp_path / "store", timeout_seconds=0.2)
    with closing(sqlite3.connect(tmp_path / "store")) as other:
        other.execute("BEGIN IMMEDIATE")
        writing = asyncio.create_task(put_text(store, "a", "text"))
        await asyncio.sleep(0)
        assert not writing.done()
        with pytest.raises(StoreUnavailableError):
            await writing


async def test_sqlite_open_waits_for_lock_of_another_worker(open_store, tmp_path):
    path = shutil.copy(ROOT / "tests/data/store-v1.sqlite", tmp_path / "store")
    with closing(sqlite3.connect(path, check_same_thread=False)) as other:
        other.execute("PRAGMA journal_mode = DELETE")
        other.execute("BEGIN IMMEDIATE")
        release = threading.Timer(0.1, other.rollback)
        release.start()
        try:
            store = open_store(path)
        finally:
            release.join()
    assert await put_text(store, "a", "text")


async def test_store_stays_available_during_backup_read(open_store, tmp_path):
    await put_text(open_store(tmp_path / "store"), "a", "text")
    with closing(sqlite3.connect(tmp_path / "store")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM contents").fetchall()
        store = open_store(tmp_path / "store", timeout_seconds=5)
        await asyncio.sleep(0)  # its maintenance comes first
        assert await put_text(store, "b", "more")
        assert await get_texts(store, "a", "b") == {
            "a": "text",
            "b": "more",
        }


async def test_redis_url_with_decode_responses_returns_records(valkey, open_store):
    store = open_store(f"{valkey.url}?decode_responses=True")
    await put_text(store, "a", "text")
    assert await get_texts(store, "a") == {"a": "text"}


def test_store_location_expands_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_location("~/store") == tmp_path / "store"


async def test_version_1_sqlite_file_is_readable(open_store, tmp_path):
    path = shutil.copy(ROOT / "tests/data/store-v1.sqlite", tmp_path / "store")
    found = await open_store(path, ttl_seconds=1e12).get(
        "reasoning", RecordScope(salt="tenant"), ["call_a", "call_b"], StoredReasoning
    )
    assert found == {
        "call_a": StoredReasoning("Look first."),
        "call_b": StoredReasoning(first_call_id="call_a"),
    }


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 3", "format version 3"), ("PRAGMA application_id = 0", "another program's")],
)
async def test_unknown_sqlite_database_is_rejected_unmodified(open_store, tmp_path, statement, cause):
    path = shutil.copy(ROOT / "tests/data/store-v1.sqlite", tmp_path / "store")
    with closing(sqlite3.connect(path)) as other:
        other.execute(statement)
    before = path.read_bytes()
    with pytest.raises(SetupError, match=cause):
        open_store(path)
    assert path.read_bytes() == before


async def test_invalid_location_error_omits_password(open_store, tmp_path):
    (tmp_path / "notes").write_text("These are somebody's notes.")
    for location, cause in {
        tmp_path / "notes": "not a database",
        tmp_path / "absent" / "store": "No such file",
        tmp_path: "cannot use",
        "postgres://:hunter2@127.0.0.1": "must begin with redis://",
        "redis://:hunter2@127.0.0.1:port": "not valid",
        "redis://:hunter2@127.0.0.1?colour=red": "not valid",
    }.items():
        with pytest.raises(SetupError, match=cause) as raised:
            open_store(location)
        assert "hunter2" not in str(raised.value)
