"""Tests that token ids match the vendors' libraries, and that text never encodes to a special token."""

import base64
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiktoken
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support.checkpoints import build_byte_level_tokenizer, get_checkpoint, get_checkpoint_directory
from turnwright.tokenizer import Vocabulary, tokenizer_json
from turnwright.tokenizer.tiktoken_model import ALTERNATIVES, read_tiktoken_model
from turnwright.tokenizer.tokenizer_json import read_tokenizer_json

FRAGMENTS = (
    *("the", " cat", "Don't", "I'LL", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\x00", "\x1c", "▁"),
    *("12345", "٣٤", "²", "e\u0301", "é", "\u212b", "한", "\u1112\u1161\u11ab", "数据", "क्षि", "👩‍💻"),
    *("</", ">", '{"', "...", "\ufffd"),
)
REAL = ("smollm2", "mimo-v2.6")


def generate_edge_case_texts(extra=(), count=400):
    rng = random.Random(0)
    return ["".join(rng.choices((*FRAGMENTS, *extra), k=rng.randint(1, 12))) for _ in range(count)]


def encode_prompt_text(vocabulary, text):
    return vocabulary.encode_segments(vocabulary.split(text)).tolist()


@pytest.mark.parametrize("name", REAL)
def test_encoded_ids_match_tokenizers_library(name):
    reference = Tokenizer.from_file(str(get_checkpoint_directory(name) / "tokenizer.json"))
    vocabulary = get_checkpoint(name).vocabulary
    for text in (*generate_edge_case_texts(("<|im_end|>", "<think>")), "ab" * 9000, "1" * 70_000):
        ids = encode_prompt_text(vocabulary, text)
        assert ids == reference.encode(text).ids, text
        assert vocabulary.decode(ids) == reference.decode(ids, skip_special_tokens=False)
    assert vocabulary.size == reference.get_vocab_size()


def split_like_vendor(text):
    """Yield `text` split by the vendor's rule. This reference implementation scans each character."""
    for offset in range(0, len(text), 400_000):
        block, start, run = text[offset : offset + 400_000], 0, 0
        for index, character in enumerate(block):
            run = run + 1 if index and character.isspace() == block[index - 1].isspace() else 1
            if run > 25_000:
                yield block[start:index]
                start, run = index, 1
        yield block[start:]


def test_tiktoken_long_text_ids_match_vendor_splits():
    lines = (get_checkpoint_directory("kimi-k3") / "tiktoken.model").read_bytes().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    flat = "|".join(ALTERNATIVES)
    reference = tiktoken.Encoding("reference", pat_str=flat, mergeable_ranks=ranks, special_tokens={})
    vocabulary = get_checkpoint("kimi-k3").vocabulary
    long_texts = [
        "ab,cd" * 5000,
        "ab,cd" * 5000 + "e",
        "some words " + "abc,de" * 9000 + " \n" * 13_000 + "abc,d" * 5001,
        "x " * 12_500 + "abc,de" * 4167,
        "unbelievably " * 32_000,
    ]
    for text in (*generate_edge_case_texts(), *long_texts):
        expected = [
            token for segment in split_like_vendor(text) for token in reference.encode_ordinary(segment)
        ]
        assert vocabulary.encode(text) == expected, text[:40]
    assert vocabulary.special_token_ids["<|reserved_token_163700|>"] == 163_700
    assert (vocabulary.size, len(vocabulary.special_token_ids)) == (163_840, 256)


def test_truncated_or_non_contiguous_tiktoken_file_is_rejected():
    lines = [base64.b64encode(bytes([byte])) + b" %d" % byte for byte in range(256)]
    assert read_tiktoken_model(b"\n".join(lines), ()).size == 512
    for invalid_lines in (lines[:100], [*lines, b"YWI= 0"], [*lines, b"YWI= 900"]):
        with pytest.raises(ValueError, match="rank"):
            read_tiktoken_model(b"\n".join(invalid_lines), ())


def build_sentencepiece_tokenizer(normalizer, pre_tokenizer):
    """Return a small BPE tokenizer with byte fallback, like those of Llama 2 and Mistral."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=80, show_progress=False)
    tokenizer.train_from_iterator(["the cat sat on the mat 123", "Don't  stop"] * 9, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    stripping = [AddedToken("<|r|>", rstrip=True), AddedToken("<|l|>", lstrip=True)]
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *stripping])
    return tokenizer


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer"),
    [
        (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
        (normalizers.Replace(" ", "▁"), None),
        (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        (None, pre_tokenizers.Metaspace(prepend_scheme="always", split=True)),
        (None, pre_tokenizers.Metaspace(prepend_scheme="never", split=False)),
    ],
    ids=["llama-2", "gemma", "mistral", "always", "never"],
)
def test_sentencepiece_style_ids_match_tokenizers_library(normalizer, pre_tokenizer):
    reference = build_sentencepiece_tokenizer(normalizer, pre_tokenizer)
    vocabulary = Vocabulary(read_tokenizer_json(reference.to_str(), ()))
    for text in generate_edge_case_texts(("<s>", "</s>", "<|r|>", "<|l|>", "<0x41>")):
        assert encode_prompt_text(vocabulary, text) == reference.encode(text).ids, text
        assert not vocabulary.flagged_special_ids.intersection(vocabulary.encode(text))
        # Output is continued without a prefix space.
        assert vocabulary.decode(vocabulary.encode(text)) == text.replace("▁", " ")


def test_added_whitespace_is_text_and_byte_level_prefix_space_is_preserved():
    content = build_byte_level_tokenizer([["t", "h"]], ["<s>", "  ", "\n\n"])
    content["pre_tokenizer"] = content["decoder"] | {"use_regex": True}
    reference = Tokenizer.from_str(json.dumps(content))
    vocabulary = Vocabulary(read_tokenizer_json(json.dumps(content), ()))
    assert list(vocabulary.special_token_ids) == ["<s>"]
    assert vocabulary.encode("a  b\n\n") == reference.encode("a  b\n\n").ids
    assert vocabulary.decode(vocabulary.encode("a  b\n\n")) == "a  b\n\n"

    content["pre_tokenizer"]["add_prefix_space"] = True
    spaced = Vocabulary(read_tokenizer_json(json.dumps(content), ()))
    assert (
        encode_prompt_text(spaced, "the<s>the<s> the")
        == Tokenizer.from_str(json.dumps(content)).encode("the<s>the<s> the").ids
    )


def test_added_token_reachable_by_merges_is_not_special():
    content = build_byte_level_tokenizer([["t", "h"]], ["th"])
    content["added_tokens"][0] |= {"id": 256, "special": False}
    assert not read_tokenizer_json(json.dumps(content), ()).special_tokens
    content["added_tokens"][0]["special"] = True
    with pytest.raises(ValueError, match="plain text encodes to the special token 'th'"):
        read_tokenizer_json(json.dumps(content), ())


@pytest.mark.parametrize("name", ["tiny", "kimi-k2.6", *REAL])
def test_encode_never_produces_special_token(name):
    vocabulary = get_checkpoint(name).vocabulary
    for token_text, token_id in vocabulary.special_token_ids.items():
        ids = vocabulary.encode(token_text)
        assert token_id not in ids
        assert vocabulary.decode(ids) == token_text == vocabulary.token_bytes(token_id).decode()
        assert vocabulary.split(f"a{token_text}") == ["a", token_id]


def test_out_of_range_id_decodes_to_empty_bytes():
    vocabulary = get_checkpoint("tiny").vocabulary
    assert [vocabulary.token_bytes(token_id) for token_id in (-1, vocabulary.size, 2**40)] == [b""] * 3


def test_lone_surrogate_encodes_as_replacement_character():
    vocabulary = get_checkpoint("tiny").vocabulary
    assert vocabulary.decode(vocabulary.encode_segments(["a\ud83d", "", 0]).tolist()) == "a\ufffd!"


def build_recording_vocabulary(cache_bytes):
    tokenizer = read_tokenizer_json(json.dumps(build_byte_level_tokenizer([], ["<s>"])), ())
    encoded = []

    def record_and_encode(text):
        encoded.append(text)
        return tokenizer.encode(text)

    return Vocabulary(replace(tokenizer, encode=record_and_encode), cache_bytes), encoded


def test_segment_cache_is_per_salt_and_bounded():
    vocabulary, encoded = build_recording_vocabulary(10_000)
    first = vocabulary.encode_segments(["one", 256, "two"])
    assert vocabulary.encode_segments(["one", 256, "two"]) == first
    assert encoded == ["one", "two"]
    vocabulary.encode_segments(["one"], salt="another tenant")
    vocabulary.encode_segments([f"filler {n}" for n in range(100)])
    vocabulary.encode_segments(["two"])
    assert (encoded.count("one"), encoded.count("two")) == (2, 2)


def test_concurrent_encoding_matches_sequential_encoding():
    vocabulary, _ = build_recording_vocabulary(20_000)
    texts = generate_edge_case_texts()
    with ThreadPoolExecutor(8) as pool:
        encoded = list(pool.map(lambda text: vocabulary.encode_segments([text]).tolist(), texts * 4))
    assert encoded == [vocabulary.encode(text) for text in texts] * 4


@pytest.mark.parametrize("name", REAL)
def test_block_splitting_does_not_change_ids(name, monkeypatch):
    vocabulary = get_checkpoint(name).vocabulary
    text = " word\n".join(generate_edge_case_texts(count=3000))
    expected = vocabulary.encode(text)
    monkeypatch.setattr(tokenizer_json, "_BLOCK_CHARACTERS", 100)
    assert vocabulary.encode(text) == expected
    assert vocabulary.encode_packed(text).tolist() == expected


def test_very_long_word_encodes_in_bounded_memory():
    program = (
        "import resource, sys; from turnwright.checkpoint import load_checkpoint\n"
        "vocabulary = load_checkpoint(sys.argv[1]).vocabulary\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "before = peak(); print(vocabulary.encode_packed('a' * (24 << 20)).count, (peak() - before) >> 10)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, get_checkpoint_directory("mimo-v2.6")])
    count, megabytes = map(int, output.split())
    assert count == (24 << 20) // 8
    assert megabytes < 300
