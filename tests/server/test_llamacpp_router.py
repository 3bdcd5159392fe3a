"""Tests against a real llama-server in router mode, including a GGUF with an unsupported tokenizer."""

import shutil
import subprocess
from unittest.mock import MagicMock

import aiohttp
import gguf
import pytest

from tests.server.test_models import serve_configs
from tests.support.conversations import make_user_message
from tests.support.real_engines import find_free_port, find_llama_server, get_smollm2_gguf, wait_until_healthy
from turnwright.backends.factory import BackendFactory
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.model_config import ModelConfig
from turnwright.backends.token.llamacpp.router import get_context_length
from turnwright.backends.token.router_backends import RouterBackends
from turnwright.server.responses import HttpError
from turnwright.server.routing import ModelRouter, ServedModel
from turnwright.types.errors import EngineUnavailableError, SetupError
from turnwright.types.settings import TurnSettings

QUESTION = {
    "messages": [make_user_message("What is the capital of France?")],
    "max_tokens": 4,
    "temperature": 0,
}
PRESETS = """\
[first]
model = {directory}/a.gguf
ctx-size = 2048
parallel = 2
temp = 0.2
repeat-penalty = 1.1

[second]
model = {directory}/b.gguf
ctx-size = 512

[unknown-tokenizer]
model = {directory}/c.gguf
ctx-size = 768

[automatic-context]
model = {directory}/d.gguf
"""


@pytest.fixture(scope="module")
def router_directory(tmp_path_factory):
    router_directory = tmp_path_factory.mktemp("router")
    for name in ("a.gguf", "b.gguf", "unlisted.gguf"):
        (router_directory / name).symlink_to(get_smollm2_gguf())
    shutil.copy(get_smollm2_gguf(), router_directory / "c.gguf")
    field = gguf.GGUFReader(router_directory / "c.gguf", "r+").fields["tokenizer.ggml.pre"]
    field.parts[-1][:] = list(b"falcon")
    (router_directory / "presets.ini").write_text(PRESETS.format(directory=router_directory))
    yield router_directory
    shutil.rmtree(router_directory)


@pytest.fixture
def router_url(router_directory):
    port = find_free_port()
    command = [
        find_llama_server(),
        "--models-preset",
        router_directory / "presets.ini",
        "--models-max",
        "1",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "--poll", "0", "--offline", "--no-ui"]
    # The router also lists the models in these caches.
    environment = dict.fromkeys(("HOME", "LLAMA_CACHE"), str(router_directory))
    with subprocess.Popen(
        [*command, "--no-warmup"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until_healthy(f"http://127.0.0.1:{port}/health", process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()  # SIGKILL would orphan its child processes


async def fetch_cards(url):
    async with aiohttp.request("GET", f"{url}/v1/models") as response:
        return {card["id"]: card for card in (await response.json())["data"]}


async def fetch_loaded_ids(router_url):
    cards = await fetch_cards(router_url)
    return [model_id for model_id, card in cards.items() if card["status"]["value"] != "unloaded"]


async def test_router_models_are_listed_unloaded_and_loaded_on_demand(router_url):
    async with serve_configs(ModelConfig(engine=router_url, check_seconds=0)) as server:
        lengths = {name: card["max_model_len"] for name, card in (await fetch_cards(server.url)).items()}
        assert lengths == {"first": 1024, "second": 512, "unknown-tokenizer": 768, "automatic-context": None}
        assert (await server.client.get("/ready")).status == 200
        assert await fetch_loaded_ids(router_url) == []

        for name in ("first", "second", "unknown-tokenizer", "first"):
            response = await server.post_json(model=name, **QUESTION)
            assert response["choices"][0]["message"]["content"] == "The capital of France"
            assert response["model"] == name
            assert (await fetch_cards(server.url))[name]["max_model_len"] == lengths[name]
            assert await fetch_loaded_ids(router_url) == [name]

        overflow = await server.post_json(model="first", messages=[make_user_message("word " * 1100)])
        assert "maximum context length is 1024 tokens" in overflow["error"]["message"]
        assert (await server.post_json(model="other"))["error"]["code"] == "model_not_found"


async def test_failed_model_load_returns_503_and_is_retried():
    attempts = []

    async def fail_to_open(model_id):
        attempts.append(model_id)
        raise EngineUnavailableError("out of memory")

    cards = [{"id": "big", "aliases": ["large"]}, {"id": "small"}]
    router = RouterBackends(ConnectionPool("http://127.0.0.1:1", None), cards, TurnSettings(), fail_to_open)
    models = ModelRouter([ServedModel(ModelConfig(), router)])
    for name in ("big", "large"):
        with pytest.raises(HttpError, match="could not be loaded"):
            await models.resolve_route(name)
    assert attempts == ["big", "big"]


async def test_alias_of_table_named_after_router_model_resolves_to_that_model():
    async def open_model(model_id):
        return MagicMock()

    cards = [{"id": "big"}, {"id": "small"}]
    router = RouterBackends(ConnectionPool("http://127.0.0.1:1", None), cards, TurnSettings(), open_model)
    models = ModelRouter([ServedModel(ModelConfig(served_model_name="small", aliases=("fast",)), router)])
    assert (await models.resolve_route("fast")).name == "small"


async def build_summary(model, engine):
    backend = await BackendFactory(ModelConfig(model=str(model), engine=engine)).open_backend()
    try:
        return backend.get_startup_info()
    finally:
        await backend.close()


async def test_model_file_selects_router_model_with_its_context_and_sampling_flags(
    router_url, router_directory
):
    facts = (await build_summary(router_directory / "a.gguf", router_url)).fields
    assert facts["context"] == "1024 tokens"
    assert "temperature=0.2 " in facts["defaults"]
    assert "repetition_penalty=1.1 " in facts["defaults"]
    with pytest.raises(SetupError, match="which of the router's models is unlisted"):
        await build_summary(router_directory / "unlisted.gguf", router_url)


async def test_unknown_tokenizer_falls_back_to_chat_mode_with_warning(router_url, router_directory):
    summary = await build_summary(router_directory / "c.gguf", router_url)
    assert summary.fields["asks for"] == "unknown-tokenizer"
    [warning] = summary.warnings
    assert warning.startswith("Serving in chat mode.")
    assert "'falcon'" in warning


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--ctx-size 4096 --parallel 4", 1024),
        ("--ctx-size 4096 --parallel 4 --kv-unified", 4096),
        ("--ctx-size 4096 --parallel -1", 4096),
        ("--ctx-size 99999", 8192),
        ("--ctx-size 0", None),
        ("", None),
    ],
)
def test_unloaded_context_length_comes_from_arguments(arguments, expected):
    card = {"owned_by": "llamacpp", "context_length": 8192, "status": {"args": arguments.split()}}
    assert get_context_length(card) == expected
