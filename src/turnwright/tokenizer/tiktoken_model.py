"""Reader for `tiktoken.model`, which contains only ranks. The other rules follow the vendor's tokenizer
class.

tiktoken encodes uncached text more slowly than fastokens, but loads in a fraction of the time and memory, and
a conversation's history is cached.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import tiktoken

from turnwright.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from turnwright.tokenizer.tokenizer import AddedToken, Tokenizer
from turnwright.tokenizer.tokenizer_json import split_blocks

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
ALTERNATIVES = (
    r"[\p{Han}]+",
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}",
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
# The group changes no match, but keeps all before the lookahead off the slower, backtracking engine.
_PATTERN = f"(?:{'|'.join(ALTERNATIVES[:-2])})|{'|'.join(ALTERNATIVES[-2:])}"
_BLOCK_CHARACTERS = 400_000
_RUN_CHARACTERS = 25_000
_RUN = re.compile(r"\s+|\S+")


class TiktokenRules(NamedTuple):
    """The parts of a tokenizer that are in the vendor's code and not in `tiktoken.model`."""

    pattern: str
    special_token_count: int
    split_text: Callable[[str], Iterable[str]]


def _split_kimi_text(text: str) -> Iterator[str]:
    """Yield `text` in the vendor's segments. It splits long text and long runs, which moves token edges."""
    for offset in range(0, len(text), _BLOCK_CHARACTERS):
        block = text[offset : offset + _BLOCK_CHARACTERS]
        yield from _split_runs(block, _iter_long_runs(block))


def _split_qwen4_text(text: str) -> Iterator[str]:
    """Yield `text` in segments. The vendor splits nothing, but a huge whitespace run makes tiktoken panic."""
    for block in split_blocks(text):
        yield from _split_runs(block, (run for run in _iter_long_runs(block) if block[run.start].isspace()))


KIMI_RULES = TiktokenRules(_PATTERN, 256, _split_kimi_text)
QWEN4_RULES = TiktokenRules(PRE_TOKENIZERS["qwen35"].splits[0], 276, _split_qwen4_text)


def read_tiktoken_model(
    content: bytes, added_tokens: Sequence[AddedToken], rules: TiktokenRules = KIMI_RULES
) -> Tokenizer:
    """Parse `content` as a `tiktoken.model` file, with `added_tokens`. Raise `ValueError` if invalid."""
    # Each line is a token in base64 and its rank. As a JSON object, all are decoded in one compiled call.
    members = b',"'.join(filter(None, content.splitlines())).replace(b" ", b'":')
    try:
        ranks = msgspec.json.decode(b'{"%b}' % members, type=dict[bytes, int])
    except msgspec.DecodeError:
        raise ValueError("each line must be a base64 token and its rank") from None
    return build_tiktoken_tokenizer(ranks, added_tokens, rules)


def build_tiktoken_tokenizer(
    ranks: dict[bytes, int], added_tokens: Sequence[AddedToken], rules: TiktokenRules = KIMI_RULES
) -> Tokenizer:
    """Build a `Tokenizer` from `ranks` and `added_tokens`, clearing `ranks` to free memory."""
    first_special_id = len(ranks)
    # tiktoken would panic on either condition, immediately or on a later input.
    if sorted(ranks.values()) != list(range(first_special_id)) or any(
        bytes([byte]) not in ranks for byte in range(256)
    ):
        raise ValueError("ranks must be contiguous from 0 and cover all 256 bytes")
    encoding = tiktoken.Encoding(
        "checkpoint", pat_str=rules.pattern, mergeable_ranks=ranks, special_tokens={}
    )
    ranks.clear()  # the library has made its own copy
    by_id = {token.id: token for token in added_tokens}
    special_tokens = tuple(
        by_id.get(token_id) or AddedToken(token_id, f"<|reserved_token_{token_id}|>", special=True)
        for token_id in range(first_special_id, first_special_id + rules.special_token_count)
    )
    return Tokenizer(
        encode=lambda text: map(encoding.encode_ordinary, rules.split_text(text)),
        token_bytes=encoding.decode_single_token_bytes,
        size=first_special_id + rules.special_token_count,
        special_tokens=special_tokens,
    )


def _split_runs(block: str, runs: Iterable[range]) -> Iterator[str]:
    """Yield `block`, split after every `_RUN_CHARACTERS` characters of each of `runs`."""
    start = 0
    for run in runs:
        for end in run[_RUN_CHARACTERS::_RUN_CHARACTERS]:
            yield block[start:end]
            start = end
    yield block[start:]


def _iter_long_runs(block: str) -> Iterator[range]:
    """Yield the index ranges of the whitespace and non-whitespace runs in `block` that may need splitting.

    Every such run covers a multiple of `_RUN_CHARACTERS`, so only those offsets are checked.
    """
    end = 0
    for probe in range(_RUN_CHARACTERS, len(block), _RUN_CHARACTERS):
        if probe >= end:
            start = probe + 1 - _get_run_length(block[end : probe + 1][::-1], 0)
            end = probe + _get_run_length(block, probe)
            yield range(start, end)


def _get_run_length(text: str, start: int) -> int:
    run = _RUN.match(text, start)
    return run.end() - start if run else 0
