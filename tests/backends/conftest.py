from contextlib import ExitStack
from functools import cache

import pytest

from tests.backends.rust_frontends import run_rust_frontend
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import FakeEngine
from tests.support.real_engines import LlamaServer, get_smollm2_with_weights
from turnwright.backends.token.connect import connect_engine


@pytest.fixture
def tiny():
    return get_checkpoint("tiny")


@pytest.fixture
async def engine_factory(tiny):
    """Yield a factory that starts a fake engine, connects to it and returns `(fake, engine)`."""
    opened = []

    async def connect_fake_engine(kind, script, *, checkpoint=tiny, **options):
        fake = FakeEngine(kind, checkpoint.vocabulary, script, **options).__enter__()
        opened.append([fake])
        engine = await connect_engine(fake.spec, checkpoint, api_key=options.get("api_key"))
        opened[-1].append(engine)
        return fake, engine

    yield connect_fake_engine
    for fake, *engines in opened:
        for engine in engines:
            await engine.close()
        fake.__exit__()


@pytest.fixture(scope="session")
def llama_server():
    with LlamaServer() as server:
        yield server


@pytest.fixture(scope="session")
def vllm_rs(tmp_path_factory):
    """Yield a factory that returns vLLM's Rust frontend for a checkpoint name, started only once."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(run_rust_frontend(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(scope="session")
def embedded_smollm2():
    from turnwright.backends.token.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(get_smollm2_with_weights())
