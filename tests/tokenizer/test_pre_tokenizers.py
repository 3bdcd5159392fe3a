"""Compares the pre-tokenizers that follow llama.cpp with a real llama-server's `/tokenize`."""

import json
import random
import subprocess
import time
import urllib.request

import gguf
import numpy as np
import pytest
from tokenizers import Regex, pre_tokenizers

from tests.support.gguf_files import finalize_gguf
from tests.support.real_engines import LlamaServer, find_llama_server
from tests.support.real_vocabularies import get_llama_cpp_vocabulary_path
from tests.tokenizer.test_real_vocabularies import load_recorded_samples
from turnwright.checkpoint import load_checkpoint
from turnwright.checkpoint.gguf_header import read_local_header
from turnwright.tokenizer.pre_tokenizers import PRE_TOKENIZERS

# One name for each distinct set of rules.
NAMES = [
    *("bailingmoe2", "exaone-moe", "flint", "hy_v4", "inkling2", "k2-horizon", "laguna", "lfm2", "minicpm5"),
    *("seed-coder", "spark2_5", "tekken-num3"),
]
FRAGMENTS = [
    *(
        "the",
        " the",
        " of",
        "HTTP",
        "Server",
        "parse",
        "JSON",
        "'s",
        "'LL",
        "é",
        "世界",
        "の",
        " при",
        "\u200d",
    ),
    *(
        "1",
        "00",
        "200",
        "12345",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "/",
        "//",
        ".",
        ");",
        '="',
        "_",
        "🦩",
    ),
]
TOKEN_COUNT = 12_000
WIDTH = 32


@pytest.fixture(scope="module")
def vocabulary_arrays():
    """Return Llama 3's most frequent tokens and their merges, which cover digits, symbols and newlines."""
    metadata = read_local_header(get_llama_cpp_vocabulary_path("llama-bpe")).metadata
    tokens = metadata["tokenizer.ggml.tokens"][:TOKEN_COUNT]
    known = set(tokens)
    merges = metadata["tokenizer.ggml.merges"]
    return tokens, [merge for merge in merges if known >= {*merge.split(" "), merge.replace(" ", "")}]


def write_model(path, name, tokens, merges):
    """Write a one-layer model with zero weights, whose pre-tokenizer is `name`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([*tokens, "<|end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(len(tokens))
    writer.add_eos_token_id(len(tokens))
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{matrix}": (WIDTH, WIDTH) for matrix in matrices}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), WIDTH)
    for tensor, shape in (shapes | {"token_embd": (len(tokens) + 1, WIDTH)}).items():
        writer.add_tensor(f"{tensor}.weight", np.zeros(shape, np.float32))
    finalize_gguf(writer)
    return path


def fetch_token_ids(url, text):
    with urllib.request.urlopen(f"{url}/tokenize", json.dumps({"content": text}).encode()) as response:
        return json.load(response)["tokens"]


@pytest.mark.parametrize("name", NAMES)
def test_pre_tokenizer_ids_equal_llama_server_ids(name, vocabulary_arrays, tmp_path):
    path = write_model(tmp_path / "model.gguf", name, *vocabulary_arrays)
    server = LlamaServer(path, slots=1, flags=("--no-warmup",))
    try:
        server.start()
    except RuntimeError:
        command = [find_llama_server(), "-m", path, "--host", "127.0.0.1", "--offline"]
        assert b"unknown pre-tokenizer" in subprocess.run(command, capture_output=True, timeout=60).stderr
        pytest.skip(f"needs a llama-server that has the pre-tokenizer {name}")
    try:
        vocabulary = load_checkpoint(str(path)).vocabulary
        rng = random.Random(0)
        texts = [text for text, _ in load_recorded_samples("llama-bpe")]
        for text in (*texts, *("".join(rng.choices(FRAGMENTS, k=100)) for _ in range(20))):
            assert vocabulary.encode(text) == fetch_token_ids(server.url, text), text
    finally:
        server.kill()


def split_words(patterns, text):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [word for word, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str(text)]


def test_cohere_words_equal_those_of_vendor_pattern():
    """llama.cpp quotes this pattern, but its own implementation ignores the word boundary."""
    vendor_patterns = (r"\d{1,3}(?=(?:\d{3})*\b)", *PRE_TOKENIZERS["gpt-4o"].splits)
    text = "".join(random.Random(0).choices(FRAGMENTS, k=5000))
    assert split_words(PRE_TOKENIZERS["cohere2moe"].splits, text) == split_words(vendor_patterns, text)


@pytest.mark.parametrize("name", ["tekken-num3", "tiny_aya"])
@pytest.mark.parametrize("suffix", [" ", "a"])
def test_right_aligned_digit_groups_take_linear_time(name, suffix, vocabulary_arrays, tmp_path):
    path = write_model(tmp_path / "model.gguf", name, *vocabulary_arrays)
    vocabulary = load_checkpoint(str(path)).vocabulary
    start = time.process_time()
    vocabulary.encode("1" * 200_000 + suffix)
    assert time.process_time() - start < 3
