"""Reconstruction of the vendor's tokenizer from the token, type and merge arrays of a GGUF."""

import msgspec

from turnwright.tokenizer.pre_tokenizers import PreTokenizer
from turnwright.tokenizer.tokenizer import AddedToken, Tokenizer
from turnwright.tokenizer.tokenizer_json import Stage, decode_byte_level_token, read_tokenizer_json

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ADDED_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def read_gguf_tokenizer(
    tokens: list[str], types: list[int], merges: list[str], pre_tokenizer: PreTokenizer
) -> Tokenizer:
    """Build a `Tokenizer` from a GGUF's arrays, clearing `tokens` and `merges` to free memory.

    Raises `ValueError` if the arrays are inconsistent.
    """
    if len(types) != len(tokens):
        raise ValueError(f"tokens has {len(tokens):,} entries, but token_type has {len(types):,}")
    # The converter names padding rows like `[PAD7]`. Older versions marked them as added tokens.
    added = [
        AddedToken(token_id, token, special=kind != _USER_DEFINED)
        for token_id, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token != f"[PAD{token_id}]"
    ]
    # As in the vendor's file, added tokens after the last ordinary one are no part of the BPE model.
    size = max((token_id + 1 for token_id, kind in enumerate(types) if kind in (_NORMAL, _BYTE)), default=0)
    del tokens[size:]
    if pre_tokenizer.scheme == "tiktoken":
        from turnwright.tokenizer.tiktoken_model import build_tiktoken_tokenizer

        merges.clear()
        ranks = {decode_byte_level_token(token): token_id for token_id, token in enumerate(tokens)}
        tokens.clear()
        return build_tiktoken_tokenizer(ranks, added)
    if not merges:
        raise ValueError("tokenizer.ggml.merges is empty")
    content = _build_tokenizer_json(tokens, merges, added, pre_tokenizer)
    tokens.clear()
    merges.clear()
    # With a GGUF engine, prefill is far slower than either library's encoding, so optimize for startup.
    return read_tokenizer_json(content, (), quick_start=True)


def _build_tokenizer_json(
    tokens: list[str], merges: list[str], added: list[AddedToken], pre_tokenizer: PreTokenizer
) -> bytes:
    model = {
        "type": "BPE",
        "vocab": {token: token_id for token_id, token in enumerate(tokens)},
        "merges": merges,
        "ignore_merges": pre_tokenizer.ignore_merges,
        "byte_fallback": pre_tokenizer.scheme == "sentencepiece",
    }
    added_json = [_ADDED_FLAGS | msgspec.structs.asdict(token) for token in added]
    return msgspec.json.encode({"model": model, "added_tokens": added_json, **_build_pipeline(pre_tokenizer)})


def _build_pipeline(pre_tokenizer: PreTokenizer) -> Stage:
    if pre_tokenizer.scheme == "sentencepiece":
        return {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}
    splits: list[Stage] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.splits
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if pre_tokenizer.normalizes_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
    }
