"""Tests that real vocabularies produce the vendors' ids, from a tokenizer.json or from a GGUF."""

import random
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.data import ROOT
from tests.support.real_vocabularies import (
    LLAMA_CPP_VOCABULARIES,
    REAL_CHECKPOINTS,
    get_llama_cpp_vocabulary_path,
    get_real_checkpoint_directory,
)
from turnwright.checkpoint import load_checkpoint


def load_recorded_samples(name):
    """Return llama.cpp's sample texts for `name`, each with the ids from the vendor's tokenizer."""
    path, separator = get_llama_cpp_vocabulary_path(name), "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    return [(text, list(map(int, ids.split()))) for text, ids in zip(texts, lines, strict=True)]


@pytest.mark.parametrize("name", LLAMA_CPP_VOCABULARIES)
def test_gguf_vocabulary_matches_recorded_ids(name):
    vocabulary = load_checkpoint(str(get_llama_cpp_vocabulary_path(name))).vocabulary
    for text, ids in load_recorded_samples(name):
        # These were recorded without the normalization that Qwen's own tokenizer applies.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert vocabulary.encode(text) == ids, text


@pytest.mark.parametrize("name", REAL_CHECKPOINTS)
def test_tokenizer_json_matches_library_and_encodes_special_tokens_as_text(name):
    directory = get_real_checkpoint_directory(name)
    vocabulary = load_checkpoint(str(directory)).vocabulary
    library = Tokenizer.from_file(str(directory / "tokenizer.json"))
    for text, ids in load_recorded_samples({"gemma-4": "gemma-4", "llama-3": "llama-bpe"}.get(name, "gpt-2")):
        assert vocabulary.encode(text) == library.encode(text, add_special_tokens=False).ids, text
        assert name not in ("gemma-4", "llama-3") or vocabulary.encode(text) == ids, text
    rng = random.Random(0)
    texts = [vocabulary.decode(rng.choices(range(vocabulary.size), k=20)) for _ in range(300)]
    for text in (*texts, (ROOT / "docs/commands.md").read_text()):
        ids = vocabulary.encode_segments(vocabulary.split(text)).tolist()
        assert ids == library.encode(text, add_special_tokens=False).ids, text
    assert len(vocabulary.special_token_ids) == len(library.get_added_tokens_decoder())
    special_token_text = " ".join(vocabulary.special_token_ids) + "".join(vocabulary.special_token_ids)
    assert vocabulary.decode(vocabulary.encode(special_token_text)) == special_token_text.replace(
        "▁", " " if name == "gemma-4" else "▁"
    )
    assert set(vocabulary.encode(special_token_text)).isdisjoint(vocabulary.special_token_ids.values())
