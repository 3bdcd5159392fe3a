"""Tests of reading stores of format 1, against their recorded responses and prompts."""

import base64
import json
import shutil

import aiohttp
import pytest
from redis import Redis

from tests.backends.recorder import wait_until
from tests.server.helpers import RESPONSES
from tests.support.data import ROOT
from tests.support.fake_chat import FakeChatEndpoint, ScriptedCompletion
from tests.support.scripted import ScriptedEngine
from tests.support.serving import serve_model_configs, serve_on_current_loop
from tests.support.turns import get_model
from tests.support.valkey import ValkeyServer
from turnwright.backends.model_config import ModelConfig
from turnwright.server.store.config import StoreConfig

DATA = ROOT / "tests" / "data"


def build_store_config(location):
    return StoreConfig(location=location, ttl_seconds=1e10, timeout_seconds=60)


@pytest.fixture
def sqlite_store(tmp_path):
    path = shutil.copy(DATA / "store-v1-all-kinds.sqlite", tmp_path / "store")
    return build_store_config(path), json.loads((DATA / "store-v1-all-kinds.json").read_text())


@pytest.fixture
def redis_store():
    recorded = json.loads((DATA / "store-v1-redis.json").read_text())
    with ValkeyServer() as valkey, Redis.from_url(valkey.url) as client:
        for key, value in recorded["values"].items():
            client.set(key, base64.b64decode(value), ex=1000)
        client.rpush("turnwright:1:order", *recorded["order"])
        yield build_store_config(valkey.url), recorded


@pytest.mark.parametrize("fixture_name", ["sqlite_store", "redis_store"])
async def test_format_1_returns_every_response_and_prompt_and_can_be_deleted(request, fixture_name):
    store_config, recorded = request.getfixturevalue(fixture_name)
    engine = ScriptedEngine(get_model("tiny").vocabulary, "Hm.</think>Done.")
    async with (
        serve_on_current_loop(get_model("tiny"), engine, store=store_config) as url,
        aiohttp.ClientSession(url) as client,
    ):

        async def get_prompt(entry):
            await (await client.post(entry["path"], json=entry["body"], raise_for_status=True)).read()
            return engine.recorded_requests[-1].text

        for entry in recorded["requests"]:
            assert await get_prompt(entry) == entry["prompt"]
        for entry in recorded["responses"]:
            address = f"{RESPONSES}/{entry['response']['id']}"
            assert await (await client.get(address, params=entry["query"])).json() == entry["response"]
            assert (await client.delete(address, params=entry["query"])).status == 200
            assert (await client.get(address, params=entry["query"])).status == 404


async def test_format_1_records_in_redis_count_toward_the_size_bound(redis_store):
    store_config, recorded = redis_store
    async with serve_on_current_loop(
        get_model("tiny"), ScriptedEngine(get_model("tiny").vocabulary, ""), store=store_config
    ):
        with Redis.from_url(store_config.location) as client:
            await wait_until(lambda: not client.exists("turnwright:1:order"))
            assert client.zscore("turnwright:1:usage", "") == int(recorded["order"][-1].split()[1])


@pytest.mark.parametrize(("names", "is_restored"), [(["a"], True), (["a", "b"], False)])
async def test_format_1_reasoning_reaches_chat_endpoint_only_for_single_model(
    sqlite_store, names, is_restored
):
    store_config, recorded = sqlite_store
    async with FakeChatEndpoint(ScriptedCompletion("Done.")) as endpoint:
        models = [ModelConfig(model=name, engine=f"chat={endpoint.url}") for name in names]
        async with (
            serve_model_configs(*models, store=store_config) as url,
            aiohttp.ClientSession(url) as client,
        ):
            for entry in recorded["requests"]:
                await client.post(entry["path"], json=entry["body"] | {"model": "a"}, raise_for_status=True)
                assert (b"Reasoning " in endpoint.recorded_requests[-1].data) == is_restored
