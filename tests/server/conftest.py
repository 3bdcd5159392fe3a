import logging
from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.server.helpers import ServerFixture
from tests.support.fake_chat import FakeChatEndpoint
from tests.support.scripted import ScriptedEngine
from tests.support.serving import serve_model_configs, serve_on_current_loop
from tests.support.turns import get_model
from turnwright.backends.model_config import ModelConfig
from turnwright.server.logs import LineFormatter


@pytest.fixture
async def start_server():
    """Yield a function that starts a server for the model `served`, on a scripted engine with options
    `engine`.
    """
    async with AsyncExitStack() as stack:

        async def start_instance(script="Hm.</think>Hello", *, served=None, engine=None, **options):
            served = served or get_model("tiny")
            scripted = ScriptedEngine(served.vocabulary, script, **engine or {})
            url = await stack.enter_async_context(serve_on_current_loop(served, scripted, **options))
            return ServerFixture(url, await stack.enter_async_context(aiohttp.ClientSession(url)), scripted)

        yield start_instance


@pytest.fixture
async def start_chat_server():
    """Yield a function that starts a chat-mode server. `config` has model options, `endpoint` the fake's."""
    async with AsyncExitStack() as stack:

        async def start_instance(*responses, config=None, endpoint=None, engine="chat={url}", **options):
            fake = await stack.enter_async_context(FakeChatEndpoint(*responses, **endpoint or {}))
            model = ModelConfig(engine=engine.format(url=fake.url), **config or {})
            url = await stack.enter_async_context(serve_model_configs(model, **options))
            return ServerFixture(url, await stack.enter_async_context(aiohttp.ClientSession(url)), fake)

        yield start_instance


@pytest.fixture
def server_log(caplog):
    """Yield `caplog`, with the server's text log format."""
    caplog.set_level(logging.INFO)
    # A command that ran earlier in this process may have raised the level.
    caplog.set_level(logging.INFO, logger="turnwright")
    caplog.handler.setFormatter(LineFormatter(as_json=False))
    yield caplog
    caplog.handler.setFormatter(None)
