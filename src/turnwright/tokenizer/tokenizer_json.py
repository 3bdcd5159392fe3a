"""Reader for a byte-level or SentencePiece-style BPE `tokenizer.json`, with special tokens split out."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from turnwright.tokenizer.tokenizer import AddedToken, PrefixSpace, Tokenizer

Stage = dict[str, Any]

_RUN_TOKENS = 65_536
_BLOCK_CHARACTERS = 1 << 21
_FALLBACK_BLOCK_CHARACTERS = 1 << 11
_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)
_SPACE = "▁"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level files represent printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_FROM_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class _TokenizerJson(msgspec.Struct):
    model: msgspec.Raw
    added_tokens: list[Stage] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None


class _TokenizerBackend(NamedTuple):
    encode: Callable[[str], Iterable[list[int]]]
    id_to_token: Callable[[int], str | None]
    size: int


def read_tokenizer_json(
    content: str | bytes, extra_tokens: Sequence[AddedToken], *, quick_start: bool = False
) -> Tokenizer:
    """Parse `content` as a `tokenizer.json`, and add `extra_tokens`. Raise `ValueError` if invalid.

    `quick_start` roughly halves the load time and memory, at the cost of slower encoding.
    """
    file = msgspec.json.decode(content, type=_TokenizerJson)
    file_tokens = msgspec.convert(file.added_tokens, list[AddedToken])
    added = {token.id: token for token in (*extra_tokens, *file_tokens)}
    # Some vocabularies add runs of whitespace as tokens. Those are text, so they alone stay in the file.
    whitespace_ids = {token.id for token in file_tokens if not token.content.replace(_SPACE, "").strip()}
    file.added_tokens = [entry for entry in file.added_tokens if entry["id"] in whitespace_ids]
    normalizers, pre_tokenizers, prefix_space = _remove_prefix_space(
        _flatten_stages(file.normalizer, "normalizers"), _flatten_stages(file.pre_tokenizer, "pretokenizers")
    )
    file.normalizer = _build_sequence_stage(normalizers, "normalizers")
    file.pre_tokenizer = _build_sequence_stage(pre_tokenizers, "pretokenizers")
    byte_level = any(stage["type"] == "ByteLevel" for stage in pre_tokenizers)
    # fastokens is about 30 times faster, but supports few normalizers. On SentencePiece-style files it also
    # matches entries that no merge produces, which would encode the text `</s>` as a special token.
    fast = byte_level and all(stage["type"] == "NFC" for stage in normalizers)
    load = _load_fastokens if fast and not quick_start else _load_tokenizers
    library = load(msgspec.json.encode(file).decode())
    if any(library.id_to_token(token_id) != added[token_id].content for token_id in whitespace_ids):
        raise ValueError("the ids of whitespace entries in added_tokens changed on load")

    def get_token_bytes(token_id: int) -> bytes:
        token_text = library.id_to_token(token_id) or ""
        if byte_level and token_id not in whitespace_ids:
            return decode_byte_level_token(token_text)
        byte = _BYTE_FALLBACK.fullmatch(token_text)
        return bytes.fromhex(byte[1]) if byte else token_text.replace(_SPACE, " ").encode()

    return Tokenizer(
        encode=lambda text: (run for block in split_blocks(text) for run in library.encode(block)),
        token_bytes=get_token_bytes,
        size=max(library.size, max(added, default=0) + 1),
        special_tokens=tuple(
            t for t in added.values() if t.id not in whitespace_ids and _is_special_token(t, library)
        ),
        prefix_space=prefix_space,
    )


def decode_byte_level_token(token_text: str) -> bytes:
    return token_text.translate(_FROM_BYTE_LEVEL).encode("latin-1", errors="replace")


def split_blocks(text: str) -> Iterator[str]:
    """Yield `text` in blocks of at most `_BLOCK_CHARACTERS`.

    The libraries use about 50 bytes per character, and abort the process when out of memory. No token spans a
    word boundary, so splitting there does not change the ids. A block without a boundary is split into small
    chunks, because BPE on one long word is slow.
    """
    start = 0
    while len(text) - start > _BLOCK_CHARACTERS:
        end = start + _BLOCK_CHARACTERS
        if words := _TO_LAST_WORD_END.match(text, start, end):
            end = words.end()
            yield text[start:end]
        else:
            for offset in range(start, end, _FALLBACK_BLOCK_CHARACTERS):
                yield text[offset : offset + _FALLBACK_BLOCK_CHARACTERS]
        start = end
    yield text[start:]


def _is_special_token(token: AddedToken, library: _TokenizerBackend) -> bool:
    """Return whether `token` is special, meaning that BPE merges cannot produce it from plain text."""
    is_reachable = list(library.encode(token.content)) == [[token.id]]
    if is_reachable and token.special:
        raise ValueError(f"plain text encodes to the special token {token.content!r}")
    return not is_reachable


def _load_fastokens(content: str) -> _TokenizerBackend:
    import fastokens  # type: ignore[import-untyped]

    library = fastokens.Tokenizer.from_json_str(content)

    def encode(text: str) -> Iterable[list[int]]:
        ids = memoryview(library.encode_batch_flat([text])[0]).cast("I")
        return (ids[start : start + _RUN_TOKENS].tolist() for start in range(0, len(ids), _RUN_TOKENS))

    return _TokenizerBackend(encode, library.id_to_token, library.vocab_size)


def _load_tokenizers(content: str) -> _TokenizerBackend:
    import tokenizers

    try:
        library = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(error) from error
    # Only the batch methods release the GIL.
    return _TokenizerBackend(
        lambda text: [library.encode_batch_fast([text])[0].ids], library.id_to_token, library.get_vocab_size()
    )


def _flatten_stages(stage: Stage | None, key: str) -> list[Stage]:
    if stage is None:
        return []
    if stage.get("type") == "Sequence":
        return [inner for member in stage.get(key, ()) for inner in _flatten_stages(member, key)]
    return [stage]


def _build_sequence_stage(stages: list[Stage], key: str) -> Stage | None:
    return {"type": "Sequence", key: stages} if len(stages) > 1 else next(iter(stages), None)


def _remove_prefix_space(
    normalizers: list[Stage], pre_tokenizers: list[Stage]
) -> tuple[list[Stage], list[Stage], PrefixSpace]:
    """Return `normalizers` and `pre_tokenizers` without the prefix space, and the mode that they had.

    The prefix space applies only to prompt segments, so `Vocabulary` adds it.
    """
    kept_normalizers = [stage for stage in normalizers if stage != {"type": "Prepend", "prepend": _SPACE}]
    prefix: PrefixSpace = "never" if kept_normalizers == normalizers else "regardless"
    kept_pre_tokenizers: list[Stage] = []
    for stage in pre_tokenizers:
        if stage["type"] == "Metaspace":
            scheme = stage.get("prepend_scheme", "always") if stage.get("add_prefix_space", True) else "never"
            if scheme != "never":
                prefix = "first" if scheme == "first" else "each"
            stage = stage | {"prepend_scheme": "never"}
        elif stage["type"] == "ByteLevel" and stage.get("add_prefix_space") and len(pre_tokenizers) == 1:
            prefix = "each"
            stage = stage | {"add_prefix_space": False}
        kept_pre_tokenizers.append(stage)
    return kept_normalizers, kept_pre_tokenizers, prefix
