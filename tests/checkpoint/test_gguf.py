"""Tests that a GGUF loads like its original checkpoint, and that an invalid one raises a one-line error."""

import io
import json
import os
import random
import shutil
import struct
from dataclasses import replace

import pytest

import turnwright
from tests.checkpoint.test_directory import get_load_error
from tests.support.checkpoints import FAMILY_OF, get_checkpoint, get_checkpoint_directory
from tests.support.data import ROOT
from tests.support.gguf_files import write_header
from tests.support.turns import make_tool
from turnwright.checkpoint import load_checkpoint, read_checkpoint_files
from turnwright.checkpoint.gguf_header import read_header
from turnwright.checkpoint.gguf_names import choose_quant
from turnwright.cli import main
from turnwright.models.registry import choose_family
from turnwright.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from turnwright.types.errors import SetupError

FRAGMENTS = [
    *"abXY019 \n\t\r'sSt.,/<>|_-ée\u0301世界こカ한Ж٣²½🦩\u00a0\u3000",
    "'ll",
    "  ",
    "HTTP",
    "<think>",
    "[PAD",
]
# The names are those that llama.cpp's converter assigns to these checkpoints.
CONVERSIONS = {
    "smollm2": ("smollm", "llama"),
    "smollm3": ("smaug-bpe", "smollm3"),
    "mimo-v2.6": ("qwen2", "mimo2"),
    "kimi-k2.6": ("kimi-k2", "deepseek2"),
    "kimi-k3": ("kimi-k2", "kimi-k3"),
}


@pytest.fixture(scope="module")
def tiny_gguf(tmp_path_factory):
    return write_header(tmp_path_factory.mktemp("gguf") / "tiny-Q4_0.gguf", get_checkpoint_directory("tiny"))


def write_edited_gguf(tmp_path, edit=lambda writer: None, **options):
    return write_header(tmp_path / "m.gguf", get_checkpoint_directory("tiny"), edit=edit, **options)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_gguf_ids_special_tokens_and_prompts_match_original(name, tmp_path):
    original = get_checkpoint(name)
    path = write_header(tmp_path / "model.gguf", original.directory, *CONVERSIONS[name])
    converted = load_checkpoint(str(path))
    gguf_vocabulary, original_vocabulary = converted.vocabulary, original.vocabulary
    assert (gguf_vocabulary.size, gguf_vocabulary.special_token_ids) == (
        original_vocabulary.size,
        original_vocabulary.special_token_ids,
    )
    every_id = range(gguf_vocabulary.size + 40)
    assert list(map(gguf_vocabulary.token_bytes, every_id)) == list(
        map(original_vocabulary.token_bytes, every_id)
    )
    assert set(converted.stop_ids) == set(original.stop_ids)
    rng = random.Random(0)
    texts = ["".join(rng.choices(FRAGMENTS, k=20)) for _ in range(1000)]
    texts += [original_vocabulary.decode(rng.choices(every_id, k=20)) for _ in range(1000)]
    for text in (*texts, (ROOT / "docs/commands.md").read_text()):
        assert gguf_vocabulary.encode(text) == original_vocabulary.encode(text), text

    request = {"messages": [{"role": "user", "content": "Cafe\u0301 <think>?"}], "tools": [make_tool("run")]}
    model, expected = turnwright.Model(path), turnwright.Model(original.directory)
    assert (model.family, model.render(request).ids) == (expected.family, expected.render(request).ids)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", ["HTTPServer", "'s", " ", "123", "45", " a", "/\n", "/e", "\u0301", " 世界a"]),
        ("glm4", ["HTTPServer", "'s", " ", "123", "45", " a", "/\n", "/e", "\u0301", " 世界a"]),
        ("qwen35", ["HTTPServer", "'s", " ", *"12345", " a", "/\n", "/e\u0301", " 世界a"]),
        ("gpt-4o", ["HTTPServer's", " ", "123", "45", " a", "/\n/", "e\u0301", " 世界a"]),
        ("tekken", ["HTTPServer", "'s", " ", *"12345", " a", "/\n/", "e\u0301", " 世界a"]),
        (
            "deepseek-v3",
            ["HTTPServer", "'s", " ", "123", "45", " a", "/\n", "/e", "\u0301", " ", "世界", "a"],
        ),
    ],
)
def test_pre_tokenizer_splits_match_vendor(pre, words):
    from tokenizers import Regex, pre_tokenizers

    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[pre].splits]
    assert [word for word, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str("".join(words))] == words


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("qwen3", "qwen3moe"),
        ("qwen3.5", "qwen35"),
        ("glm-4.7", "glm4moe"),
        ("glm-5", "glm-dsa"),
        ("deepseek-v3.1", "deepseek2"),
        ("deepseek-v4.1-flash", "deepseek41"),
        ("minimax-m2", "minimax-m2"),
        ("gpt-oss", "gpt-oss"),
    ],
)
def test_gguf_family_matches_original(name, architecture, tmp_path):
    template = (get_checkpoint_directory(name) / "chat_template.jinja").read_text()
    path = write_edited_gguf(
        tmp_path, lambda writer: writer.add_chat_template(template), architecture=architecture
    )
    files = read_checkpoint_files(str(path))
    family = choose_family(files)
    assert family.name == FAMILY_OF[name]
    assert files.model_type in family.model_types or architecture == "deepseek2"


@pytest.mark.parametrize(
    ("architecture", "family"),
    [("deepseek32", "deepseek-v3.2"), ("deepseek4", "deepseek-v4"), ("kimi-k31", "kimi-k3")],
)
def test_gguf_without_template_selects_family_by_architecture(architecture, family, tmp_path):
    files = read_checkpoint_files(str(write_edited_gguf(tmp_path, architecture=architecture)))
    assert choose_family(replace(files, template=None)).name == family


def test_gguf_metadata_provides_sampling_templates_and_context_length(tmp_path):
    def edit_metadata(writer):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)
        writer.add_sampling_penalty_repeat(1.05)
        writer.add_eot_token_id(7)
        writer.add_chat_template(
            [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
        )

    loaded = load_checkpoint(str(write_edited_gguf(tmp_path, edit_metadata)))
    stop_ids = loaded.generation_config.pop("eos_token_id")
    assert loaded.generation_config == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert stop_ids == [
        loaded.vocabulary.special_token_ids["<|im_end|>"],
        7,
        loaded.vocabulary.special_token_ids["<|endoftext|>"],
    ]
    assert (loaded.name, loaded.template, loaded.tool_template, loaded.context_length) == (
        "m",
        "plain",
        "tools",
        4096,
    )
    (tmp_path / "mine.jinja").write_text("mine")
    overridden = load_checkpoint(str(tmp_path), chat_template=tmp_path / "mine.jinja")
    assert (overridden.template, overridden.tool_template) == ("mine", None)


def test_gguf_nfc_flag_enables_normalization(tmp_path):
    def encode_sample(edit):
        return load_checkpoint(str(write_edited_gguf(tmp_path, edit, pre="llama-bpe"))).vocabulary.encode(
            "e\u0301"
        )

    assert len(encode_sample(lambda writer: None)) == 3
    assert len(encode_sample(lambda writer: writer.add_bool("tokenizer.ggml.normalizer.nfc", True))) == 2


def test_read_header_stops_before_weights(tiny_gguf):
    stream = io.BytesIO(tiny_gguf.read_bytes())
    read_header(stream, tiny_gguf, "tiny")
    assert stream.tell() <= tiny_gguf.stat().st_size - 64 * 64 * 4


def test_split_gguf_loads_from_any_shard_or_directory(tmp_path):
    write_edited_gguf(tmp_path, shards=3)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"an image encoder")
    (tmp_path / "._m-00001-of-00003.gguf").write_bytes(b"what macOS leaves")
    first, *later = sorted(tmp_path.glob("m-*"))
    assert {load_checkpoint(str(path)).gguf for path in (first, *later, tmp_path)} == {first}
    assert load_checkpoint(str(later[1])).name == "m"
    first.unlink()
    assert f"the first shard, {first.name}, is missing" in get_load_error(later[0])
    assert "not the first shard of a split GGUF" in get_load_error(later[0].rename(tmp_path / "renamed.gguf"))


def test_directory_with_several_ggufs_raises_unless_tokenizer_exists(tiny_gguf, tmp_path):
    for name in ("a-Q4_0.gguf", "a-Q8_0.GGUF"):
        shutil.copy(tiny_gguf, tmp_path / name)
    assert "a-Q4_0.gguf, a-Q8_0.GGUF" in get_load_error(tmp_path)
    shutil.copytree(get_checkpoint_directory("tiny"), tmp_path, dirs_exist_ok=True)
    assert load_checkpoint(str(tmp_path)).gguf is None


def test_gguf_without_extension_is_detected_by_magic_bytes(tiny_gguf, tmp_path):
    assert load_checkpoint(str(shutil.copy(tiny_gguf, tmp_path / "sha256-1f2e"))).context_length == 4096


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("f16", "m.F16.gguf"),
        ("Q4_K", None),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        (".*", None),
    ],
)
def test_choose_quant_matches_llama_cpp(quant, chosen):
    names = ["README.md", "mmproj-F16.gguf", "m-BF16.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    assert choose_quant([*names, "m.F16.gguf", "m-Q4_K_M.gguf"], quant) == chosen


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"pre": "falcon"}, "'falcon'"),
        ({"pre": "default"}, "'default'"),
        ({"pre": "gpt-4o", "architecture": "phi3"}, "'phi3'"),
        ({"edit": lambda writer: writer.add_tokenizer_model("llama")}, "SentencePiece"),
    ],
)
def test_unsupported_tokenizer_error_reports_name(options, name, tmp_path):
    path = write_edited_gguf(tmp_path, **options)
    assert name in get_load_error(path)
    assert "original checkpoint" in get_load_error(path)
    assert read_checkpoint_files(str(path)).template, "doctor needs no tokenizer"


def test_truncated_header_raises_setup_error(tiny_gguf):
    content = tiny_gguf.read_bytes()
    for length in (*range(200), *range(200, content.index(b"tensor0") + 30, 37)):
        with pytest.raises(SetupError, match="truncated inside its header"):
            read_header(io.BytesIO(content[:length]), tiny_gguf, "tiny")


def test_truncated_weights_log_warning(tiny_gguf, tmp_path, caplog):
    load_checkpoint(str(tiny_gguf))
    assert not caplog.text
    (tmp_path / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[: -64 * 64 * 4])
    load_checkpoint(str(tmp_path / "cut.gguf"))
    assert "has truncated weights" in caplog.text


def build_header(*values, tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(values)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\3\4", "is not a GGUF file"),
        (b"GGUF\1\0\0\0", "of version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (build_header(keys=2**60), "keys"),
        (build_header(tensors=2**60), "tensors"),
        (build_header(struct.pack("<Q", 2**62)), "exceeds 64 MB"),
        (build_header(KEY, struct.pack("<IIQ", 9, 8, 2**40)), "values"),
        (build_header(KEY, struct.pack("<IIQ", 9, 9, 1)), "unknown type 9"),
        (build_header(KEY, struct.pack("<I", 2**31), tensors=1, keys=0), "dimensions"),
        (build_header(keys=9), "no vocabulary"),
    ],
)
def test_large_file_with_invalid_header_is_rejected(start, cause, tmp_path):
    (tmp_path / "m.gguf").write_bytes(start)
    os.truncate(tmp_path / "m.gguf", 40 << 30)
    assert cause in get_load_error(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "edit",
    [
        lambda writer: writer.add_token_types([1]),
        lambda writer: writer.add_token_merges(["no such"]),
        lambda writer: writer.add_array("tokenizer.ggml.tokens", [1, 2]),
        lambda writer: writer.add_string("llama.context_length", "long"),
    ],
)
def test_inconsistent_metadata_is_rejected(edit, tmp_path):
    assert "corrupt" in get_load_error(write_edited_gguf(tmp_path, edit))


def test_render_parse_and_doctor_accept_gguf(tiny_gguf, tmp_path, capsys):
    (tmp_path / "request.json").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    (tmp_path / "output").write_text("<think>Hm.</think>Hello")
    assert main(["render", str(tiny_gguf), str(tmp_path / "request.json")]) == 0
    assert "⟦<|im_start|>⟧user\nHi⟦<|im_end|>⟧" in capsys.readouterr().out
    assert main(["parse", "--checkpoint", str(tiny_gguf), str(tmp_path / "output")]) == 0
    assert json.loads(capsys.readouterr().out)["message"]["reasoning_content"] == "Hm."
    assert main(["doctor", str(tiny_gguf), "--fix", str(tiny_gguf.parent)]) == 1
    assert "They pass every check" in capsys.readouterr().out
    assert main(["parse", str(tiny_gguf)]) == 2
    assert "is a model" in capsys.readouterr().err


def test_doctor_rejects_weights_file_as_report(tmp_path, capsys):
    (tmp_path / "model.safetensors").touch()
    os.truncate(tmp_path / "model.safetensors", 40 << 30)
    assert main(["doctor", str(tmp_path / "model.safetensors")]) == 2
    assert "too large for a report" in capsys.readouterr().err


async def test_gguf_without_engine_suggests_llama_server_command(tiny_gguf):
    with pytest.raises(SetupError, match=f"Start `llama-server -m {tiny_gguf}`, then add --engine"):
        async with turnwright.Model(tiny_gguf).connect():
            pass
