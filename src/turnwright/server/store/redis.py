"""The store's Redis or Valkey database, which replicas can share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from turnwright.server.store.config import StoreConfig
from turnwright.server.store.database import StoreUnavailableError
from turnwright.server.store.format import PREFIX, compute_charged_bytes
from turnwright.types.errors import SetupError

_MAX_CONNECTIONS = 32
# Every script begins with this. Its arguments are the key prefix, `max_bytes` and the TTL in milliseconds.
# `usage` is a sorted set of tenants by size. Each tenant has a sorted set of its keys by write time in
# microseconds, and a hash of "size reference_count" by key.
_COMMON_SCRIPT = """
local prefix, max_bytes, ttl = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local usage = prefix .. 'usage'
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function get_index_key(tenant) return prefix .. 'index:' .. tenant end
local function get_entries_key(tenant) return prefix .. 'entries:' .. tenant end
local function format_integer(number) return string.format('%.0f', number) end

local function get_entry(tenant, key)
  local entry = redis.call('HGET', get_entries_key(tenant), key) or '0 0'
  local size, reference_count = string.match(entry, '(%d+) (%d+)')
  return tonumber(size), tonumber(reference_count)
end

local function set_entry(tenant, key, size, reference_count, written)
  redis.call('ZINCRBY', usage, format_integer(size - get_entry(tenant, key)), tenant)
  redis.call('HSET', get_entries_key(tenant), key, string.format('%.0f %.0f', size, reference_count))
  redis.call('ZADD', get_index_key(tenant), format_integer(written), key)
end

local function renew_indexes(tenant)
  for _, key in ipairs({usage, get_index_key(tenant), get_entries_key(tenant)}) do
    redis.call('PEXPIRE', key, ttl)
  end
end

local function erase_record(tenant, key)
  redis.call('ZINCRBY', usage, format_integer(0 - get_entry(tenant, key)), tenant)
  redis.call('HDEL', get_entries_key(tenant), key)
  redis.call('ZREM', get_index_key(tenant), key)
  redis.call('UNLINK', key)
end

-- A tenant's size is reset when it is used up or its index is empty, so that it cannot drift for
-- good after the server itself has expired or evicted one of these keys.
local function reset_if_empty(tenant)
  local size = tonumber(redis.call('ZSCORE', usage, tenant) or 0)
  if size <= 0 or redis.call('EXISTS', get_index_key(tenant), get_entries_key(tenant)) < 2 then
    redis.call('ZREM', usage, tenant)
    redis.call('UNLINK', get_index_key(tenant), get_entries_key(tenant))
  end
end

local function sum_usage(max_size, excluded_tenant)
  local rows, total = redis.call('ZRANGE', usage, 0, -1, 'WITHSCORES'), 0
  for n = 1, #rows, 2 do
    if rows[n] ~= excluded_tenant then total = total + math.min(tonumber(rows[n + 1]), max_size) end
  end
  return total
end
"""
# Further arguments: the tenant, the total size, and then each record's size and value.
_PUT_SCRIPT = """
local tenant, size = ARGV[4], tonumber(ARGV[5])
-- The client retries after a lost connection, and that must not add a second reference.
if redis.call('EXISTS', KEYS[1]) == 1 then return 1 end
reset_if_empty(tenant)
if size + sum_usage(size, tenant) > max_bytes then return 0 end
local newest = redis.call('ZRANGE', get_index_key(tenant), -1, -1, 'WITHSCORES')[2]
local start = math.max(now, tonumber(newest or 0))
for n, key in ipairs(KEYS) do
  local _, reference_count = get_entry(tenant, key)
  reference_count = reference_count * redis.call('EXISTS', key) + 1
  redis.call('SET', key, ARGV[2 * n + 5], 'PX', ttl)
  set_entry(tenant, key, tonumber(ARGV[2 * n + 4]), reference_count, start + n)
end
renew_indexes(tenant)
while sum_usage(math.huge) > max_bytes do
  local largest = redis.call('ZRANGE', usage, -1, -1)[1]
  local oldest = redis.call('ZRANGE', get_index_key(largest), 0, 0)[1]
  if oldest then erase_record(largest, oldest) end
  reset_if_empty(largest)
end
return 1
"""
# Further argument: the tenant.
_DELETE_SCRIPT = """
local tenant = ARGV[4]
if redis.call('EXISTS', KEYS[1]) == 0 then return end
for _, key in ipairs(KEYS) do
  local size, reference_count = get_entry(tenant, key)
  if reference_count > 1 then
    redis.call('HSET', get_entries_key(tenant), key, string.format('%.0f %.0f', size, reference_count - 1))
  else
    erase_record(tenant, key)
  end
end
reset_if_empty(tenant)
"""
# The server erases expired values itself, and this erases their index entries. It also indexes the records
# of format 1, which are in a list of "start end key". A script blocks the server, so it takes one batch.
_MAINTAIN_SCRIPT = """
local batch_size = 10000
local lines = redis.call('LRANGE', prefix .. 'order', 0, batch_size - 1)
redis.call('LTRIM', prefix .. 'order', batch_size, -1)
for _, line in ipairs(lines) do
  local start, stop, key = string.match(line, '(%d+) (%d+) (.+)')
  local remaining = redis.call('PTTL', key)
  if remaining > 0 then
    set_entry('', key, stop - start, 1, now - math.max(ttl - remaining, 0) * 1000)
    renew_indexes('')
  end
end
local cutoff = format_integer(now - ttl * 1000)
for _, tenant in ipairs(redis.call('ZRANGE', usage, 0, -1)) do
  local expired = redis.call('ZRANGEBYSCORE', get_index_key(tenant), '-inf', cutoff, 'LIMIT', 0, batch_size)
  for _, key in ipairs(expired) do erase_record(tenant, key) end
  reset_if_empty(tenant)
end
"""


class RedisDatabase:
    def __init__(self, url: str, config: StoreConfig) -> None:
        try:
            # One retry replaces a connection that the server closed while it was idle.
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_MAX_CONNECTIONS,
                retry=Retry(NoBackoff(), 1),
                protocol=2,
                socket_timeout=None,
            )
            # This opens no connection, but it rejects URL options that redis-py does not support.
            pool.make_connection()  # type: ignore[no-untyped-call]
        except ValueError, TypeError, RedisError:
            raise SetupError(
                "--store: the URL is not valid. Write it as redis://[USER:PASSWORD@]HOST[:PORT][/DB], "
                "with rediss:// for TLS."
            ) from None
        # A URL shared with other programs may set `decode_responses`, but our values are compressed bytes.
        pool.connection_kwargs["decode_responses"] = False
        self._client = Redis.from_pool(pool)
        self._put = self._client.register_script(_COMMON_SCRIPT + _PUT_SCRIPT)
        self._delete = self._client.register_script(_COMMON_SCRIPT + _DELETE_SCRIPT)
        self._maintain = self._client.register_script(_COMMON_SCRIPT + _MAINTAIN_SCRIPT)
        self._common_arguments = (PREFIX, config.max_bytes, math.ceil(config.ttl_seconds * 1000))

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with _translate_errors():
            return cast(list[bytes | None], await self._client.mget(keys))

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> bool:
        arguments: list[int | bytes] = [sum(map(compute_charged_bytes, records.values()))]
        for value in records.values():
            arguments += (compute_charged_bytes(value), value)
        with _translate_errors():
            return bool(await self._put(list(records), [*self._common_arguments, tenant, *arguments]))

    async def delete(self, tenant: str, keys: Sequence[str]) -> None:
        with _translate_errors():
            await self._delete(keys, [*self._common_arguments, tenant])

    async def run_maintenance(self) -> None:
        with _translate_errors():
            await self._maintain([], self._common_arguments)

    async def close(self) -> None:
        await self._client.aclose()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        # The server's message may quote a command's arguments, so only the error's type is kept.
        raise StoreUnavailableError(type(error).__name__) from None
