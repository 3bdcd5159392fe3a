"""The library-independent tokenizer interface that `Vocabulary` uses."""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct

# When a SentencePiece-style tokenizer prepends a space: to the prompt's first segment or to each segment,
# unless it starts with one, or to every segment unconditionally.
PrefixSpace = Literal["never", "first", "each", "regardless"]


class AddedToken(Struct, frozen=True):
    id: int
    content: str
    special: bool = False
    lstrip: bool = False  # strips the preceding whitespace
    rstrip: bool = False


class Tokenizer(Struct, frozen=True, kw_only=True):
    # Never emits special tokens. Returns the ids in batches, so that no step holds the GIL for long.
    encode: Callable[[str], Iterable[list[int]]]
    token_bytes: Callable[[int], bytes]
    size: int
    special_tokens: tuple[AddedToken, ...]
    prefix_space: PrefixSpace = "never"
