"""Tests for loading a checkpoint directory, and for the errors on invalid files."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub.utils import filter_repo_objects

from tests.support.checkpoints import SMOLLM2, get_checkpoint, write_checkpoint
from turnwright.checkpoint import download_weights, load_checkpoint, read_checkpoint_files
from turnwright.types.errors import SetupError


@pytest.fixture
def directory(tmp_path):
    return write_checkpoint(tmp_path / "model", "in its own file")


def write_json(directory, name, content):
    (directory / name).write_text(json.dumps(content))


def get_load_error(model, **options):
    with pytest.raises(SetupError) as raised:
        load_checkpoint(str(model), **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_chat_template_lookup_follows_file_precedence(directory):
    def read_templates():
        loaded = read_checkpoint_files(str(directory))
        return loaded.template, loaded.tool_template

    write_json(directory, "chat_template.json", {"chat_template": "the processor's"})
    write_json(directory, "tokenizer_config.json", {"chat_template": "the tokenizer's"})
    assert read_templates() == ("in its own file", None)
    (directory / "chat_template.jinja").unlink()
    assert read_templates() == ("the tokenizer's", None)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    write_json(directory, "tokenizer_config.json", {"chat_template": named})
    assert read_templates() == ("plain", "tools")
    write_json(directory, "tokenizer_config.json", {"chat_template": None})
    assert read_templates() == ("the processor's", None)
    (directory / "chat_template.json").unlink()
    assert read_templates() == (None, None)


def test_chat_template_option_overrides_checkpoint_template(directory, tmp_path):
    (tmp_path / "mine.jinja").write_text("mine")
    assert load_checkpoint(str(directory), chat_template=tmp_path / "mine.jinja").template == "mine"
    assert "absent.jinja cannot be read" in get_load_error(directory, chat_template=tmp_path / "absent.jinja")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_checkpoint_ignores_bom_and_crlf(directory, encoding):
    (directory / "chat_template.jinja").write_text("one\ntwo")
    clean = load_checkpoint(str(directory))
    for path in directory.iterdir():
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    loaded = load_checkpoint(str(directory))
    assert (loaded.template, loaded.config, loaded.stop_ids) == (clean.template, clean.config, clean.stop_ids)


def test_load_checkpoint_requires_only_tokenizer(directory):
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        (directory / name).unlink()
    loaded = load_checkpoint(f"{directory}/")
    assert (loaded.name, loaded.model_type, loaded.context_length, loaded.stop_ids) == (
        "model",
        None,
        None,
        (),
    )


def test_stop_ids_and_context_length_are_read_from_all_configs(directory):
    write_json(
        directory, "config.json", {"text_config": {"max_position_embeddings": 4096, "eos_token_id": 7}}
    )
    write_json(directory, "generation_config.json", {"eos_token_id": [5, 7]})
    write_json(
        directory, "tokenizer_config.json", {"eos_token": {"content": "<|im_end|>"}, "add_bos_token": False}
    )
    loaded = load_checkpoint(str(directory))
    assert loaded.context_length == 4096
    assert loaded.stop_ids == (5, 7, loaded.vocabulary.special_token_ids["<|im_end|>"])
    assert loaded.special_tokens == {"eos_token": "<|im_end|>"}


def test_preprocessor_config_is_read_from_either_file(directory):
    write_json(directory, "processor_config.json", {"image_processor": {"patch_size": 16}})
    assert read_checkpoint_files(str(directory)).preprocessor_config == {"patch_size": 16}
    write_json(directory, "preprocessor_config.json", {"patch_size": 14})
    assert read_checkpoint_files(str(directory)).preprocessor_config == {"patch_size": 14}


def test_text_config_does_not_mask_top_level_config(directory):
    outer = {"eos_token_id": [1, 106], "max_position_embeddings": 4096}
    write_json(
        directory, "config.json", outer | {"text_config": {"eos_token_id": 1, "max_position_embeddings": -1}}
    )
    write_json(directory, "generation_config.json", {"eos_token_id": -1})
    write_json(directory, "tokenizer_config.json", {})
    loaded = load_checkpoint(str(directory))
    assert (loaded.stop_ids, loaded.context_length) == ((1, 106), 4096)


@pytest.mark.parametrize("newer", [{}, {"added_tokens_decoder": {}}])
def test_conflicting_special_token_precedence_matches_transformers(directory, newer):
    from transformers import PreTrainedTokenizerFast

    write_json(directory, "special_tokens_map.json", {"eos_token": "<|im_start|>"})
    write_json(directory, "tokenizer_config.json", {"eos_token": "<|im_end|>"} | newer)
    expected = PreTrainedTokenizerFast.from_pretrained(directory).eos_token
    assert load_checkpoint(str(directory)).special_tokens == {"eos_token": expected}


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer.json"])
def test_dangling_symlink_raises_setup_error(directory, name):
    (directory / name).unlink(missing_ok=True)
    (directory / name).symlink_to("../../blobs/1f2e")
    assert f"{name} cannot be read (dangling symlink)" in get_load_error(directory)


def test_unreadable_directory_reports_permission_error(directory):
    code = (
        "import os; from turnwright.checkpoint import load_checkpoint\n"
        "if os.getuid() == 0: os.setuid(65534)\n"
        "load_checkpoint('model')"
    )
    directory.parent.chmod(0o755)
    directory.chmod(0)
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=directory.parent, capture_output=True, text=True
    )
    directory.chmod(0o700)
    assert "SetupError: model cannot be opened by this user" in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json does not contain a JSON object"),
        ("config.json", b'{"text_config": "x"}', "text_config in"),
        pytest.param("config.json", b"[" * 200_000, "config.json is not valid JSON", id="deep"),
        ("chat_template.jinja", b"\xff\xfe{", "chat_template.jinja is not UTF-8"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", b'{"model": {"type": "Unheard"}}', "cannot be read as a BPE tokenizer"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "added_tokens_decoder"),
    ],
)
def test_corrupt_file_error_reports_file_name(directory, name, content, cause):
    (directory / name).write_bytes(content)
    assert cause in get_load_error(directory)


def test_missing_tokenizer_or_directory_raises_setup_error(directory):
    (directory / "tokenizer.json").unlink()
    assert "has no tokenizer.json or tiktoken.model" in get_load_error(directory)
    (directory / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "tiktoken.model cannot be read" in get_load_error(directory)
    assert "does not exist" in get_load_error(directory / "absent")
    assert "is not a directory" in get_load_error(directory / "config.json")


@pytest.mark.parametrize("weights", [False, True])
def test_hub_download_excludes_code_and_unrequested_weights(directory, monkeypatch, weights):
    directory = directory.rename(directory.with_name("12ab"))
    metadata_files = ["config.json", "tokenizer.json", "chat_template.jinja"]
    shards = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    others = ["modeling.py", "pytorch_model.bin", "onnx/model.onnx", "original/model.safetensors"]
    fetched = []

    def snapshot_download(hub_id, revision, allow_patterns):
        assert revision == "12ab", "all files come from the commit of the first"
        fetched.extend(
            filter_repo_objects([*metadata_files, *shards, *others], allow_patterns=allow_patterns)
        )
        return str(directory)

    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda hub_id, name, revision: f"snapshots/12ab/{name}"
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    loaded = load_checkpoint("org/model")
    if weights:
        download_weights(loaded)
    assert (loaded.name, fetched) == ("org/model", metadata_files + shards * weights)


def test_hub_model_loads_from_cache_when_offline():
    context = get_checkpoint("smollm2").context_length
    script = (
        "import sys; from turnwright.checkpoint import read_checkpoint_files as read\n"
        "print(read(sys.argv[1]).context_length)\n"
        "print(sys.modules['huggingface_hub'].constants.HF_HUB_DISABLE_TELEMETRY)\n"
        "read('org/never-downloaded')"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script, SMOLLM2], env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == [str(context), "True"]
    assert "org/never-downloaded is not a directory, and downloading it" in result.stderr
