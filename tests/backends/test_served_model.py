"""Tests for detecting the checkpoint from the engine when MODEL is omitted."""

import json
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.checkpoints import SMOLLM2, TINY_TEMPLATE, get_checkpoint, get_checkpoint_directory
from tests.support.fake_engines import FakeEngine
from tests.support.gguf_files import write_header
from tests.support.hub import COMMIT, serve_fake_hub
from tests.support.real_engines import get_smollm2_gguf
from tests.support.serving import run_serve_command
from turnwright.backends.token.served_model import detect_served_checkpoint
from turnwright.cli import main
from turnwright.types.errors import SetupError


@contextmanager
def run_fake_engine(kind, name="tiny", cards=({},), props=None, script="", **options):
    """Run a fake engine with `cards` merged into its model card, and `props` as its `/props` response."""
    with FakeEngine(kind, get_checkpoint(name).vocabulary, lambda asked: script, **options) as fake:
        get_default_response = fake.format.build_route_response
        [card] = get_default_response("/v1/models", None)["data"]
        overrides = {"/v1/models": {"data": [card | changes for changes in cards]}, "/props": props}
        fake.format.build_route_response = lambda path, body: (
            overrides.get(path) or get_default_response(path, body)
        )
        yield fake


def send_chat_request(url, **fields):
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], **fields}
    return json.load(urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()))


def test_serve_without_model_detects_llama_server_gguf(llama_server):
    with run_serve_command("--engine", llama_server.url, "--workers", 2) as served:
        response = send_chat_request(served.url, temperature=0, max_tokens=8)
    assert response["model"] == get_smollm2_gguf().stem
    assert "Paris" in response["choices"][0]["message"]["content"]


async def test_detection_with_remote_gguf_uses_identical_tokenizer(llama_server):
    moved_path = get_smollm2_gguf().rename(get_smollm2_gguf().with_suffix(".aside"))
    try:
        assert (await detect_served_checkpoint(llama_server.url, None, None)).name == SMOLLM2
    finally:
        moved_path.rename(get_smollm2_gguf())


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_detection_uses_directory_or_hub_id_from_model_card(kind):
    directory = get_checkpoint_directory("tiny")
    adapter = {"id": "sql", "root": "/adapters/sql", "parent": "alias"}
    with run_fake_engine(
        kind, cards=[adapter, {"id": "alias", "root": str(directory)}], api_key="key"
    ) as fake:
        assert (await detect_served_checkpoint(fake.spec, "key", None)).directory == directory
    for name in (SMOLLM2, "/elsewhere/SmolLM2-135M-Instruct/"):
        with run_fake_engine(kind, cards=[{"id": name}]) as fake:
            assert (await detect_served_checkpoint(fake.url, None, None)).name == SMOLLM2


async def test_detection_finds_demo_model_under_alias():
    with run_fake_engine("vllm", "smollm2", [{"id": "smol", "root": "./elsewhere"}]) as fake:
        assert (await detect_served_checkpoint(fake.url, None, None)).name == SMOLLM2


async def test_detection_resolves_relative_path_from_working_directory(tmp_path, monkeypatch):
    write_header(tmp_path / "m.gguf", get_checkpoint_directory("tiny"))
    monkeypatch.chdir(tmp_path)
    with run_fake_engine("llamacpp", props={"model_path": "m.gguf"}) as fake:
        assert (await detect_served_checkpoint(fake.url, None, None)).name == "m"


async def test_detection_combines_engine_template_with_identical_tokenizer(caplog):
    props = {"model_path": "/elsewhere/m.gguf", "chat_template": TINY_TEMPLATE, "eos_token": "<|im_end|>"}
    with run_fake_engine("llamacpp", "smollm3", [{"id": "/elsewhere/m.gguf"}], props) as fake:
        found = await detect_served_checkpoint(fake.url, None, None)
        assert (found.name, found.template, found.stop_ids) == ("m.gguf", TINY_TEMPLATE, (128012,))
        assert found.generation_config == {}
        assert "default sampling is unknown" in caplog.text

        # Llama 3 has the same ordinary tokens and size, but not this special token.
        tokenize = fake.format.tokenize
        fake.format.tokenize = lambda text: [id for id in tokenize(text) if id != 128002]
        with pytest.raises(SetupError, match=r"it reports /elsewhere/m\.gguf, which was not found"):
            await detect_served_checkpoint(fake.url, None, None)


@pytest.mark.parametrize(
    ("options", "expected_cause"),
    [
        ({"cards": [{"id": "alias", "root": "/elsewhere/model"}]}, "it reports /elsewhere/model"),
        ({"cards": [{"id": "one"}, {"id": "two"}]}, "it lists several: one, two"),
        ({"bare": True}, "it reports no model name"),
    ],
)
async def test_failed_detection_reports_cause_and_command(options, expected_cause):
    with (
        run_fake_engine("vllm", **options) as fake,
        pytest.raises(SetupError, match=expected_cause) as raised,
    ):
        await detect_served_checkpoint(fake.url, None, None)
    assert f"turnwright serve MODEL --engine {fake.url}" in str(raised.value)


def test_gguf_in_remote_hub_cache_is_served_and_capture_replays(tmp_path, capsys):
    props = {"model_path": f"/elsewhere/hub/models--org--model/snapshots/{COMMIT}/m-Q8_0.gguf"}
    script = "<think>Hm.</think>Paris<|im_start|>."
    with serve_fake_hub(tmp_path) as hub, run_fake_engine("llamacpp", props=props, script=script) as fake:
        (hub.root / "org/model").mkdir(parents=True)
        write_header(hub.root / "org/model/m-Q8_0.gguf", get_checkpoint_directory("tiny"))
        with run_serve_command(
            "--engine", fake.url, "--capture", tmp_path / "kept", env=hub.environment
        ) as served:
            response = send_chat_request(served.url)
    assert (response["model"], response["choices"][0]["message"]["content"]) == (
        "org/model:m-Q8_0.gguf",
        "Paris.",
    )
    assert main(["parse", str(next((tmp_path / "kept").glob("turnwright-*")))]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["message"]["content"], replayed["faults"][0]["kind"]) == ("Paris.", "marker-leak")
