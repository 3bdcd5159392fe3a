"""Prompt representations: segments, token ids and the encoded prompt."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from turnwright.types.request import Image, Request

# A string is plain text, tokenized separately and never as a special token. An integer is a special token id.
PromptSegment = str | int


def count_common_prefix[Items: (str, bytes, list[Any])](first: Items, second: Items) -> int:
    """Return the length of the common prefix of `first` and `second`.

    It bisects with slice comparisons, which is much faster than comparing item by item.
    """
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class TokenIds(Struct, frozen=True, gc=False):
    """Token ids stored as JSON text, since allocating a million Python integers would dominate the cost."""

    count: int
    joined: bytes  # b"1,2,3": a JSON array without its brackets

    @classmethod
    def from_ids(cls, ids: Sequence[int]) -> TokenIds:
        return cls(len(ids), msgspec.json.encode(ids)[1:-1])

    @classmethod
    def from_parts(cls, parts: Sequence[TokenIds]) -> TokenIds:
        joined = b",".join([part.joined for part in parts if part.count])
        return cls(sum([part.count for part in parts]), joined)

    def concat_ids(self, ids: Sequence[int]) -> TokenIds:
        return TokenIds.from_parts((self, TokenIds.from_ids(ids)))

    def to_json(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % self.joined)

    def tolist(self) -> list[int]:
        return msgspec.json.decode(self.to_json(), type=list[int])


class RenderedPrompt(Struct, frozen=True):
    """The prompt that a family rendered for one request, before tokenization."""

    pieces: Sequence[PromptSegment]
    # The generation prompt: the suffix of `pieces` after the role header, such as a reasoning start marker
    # and any prefill. The parser is initialized with these, never with the history.
    opening: tuple[PromptSegment, ...] = ()
    unbilled_tokens: int = 0
    # In prompt order. `pieces` has one pad token per image, which the engine expands to `image_tokens`.
    images: tuple[Image, ...] = ()
    image_tokens: tuple[int, ...] = ()  # empty where the model's rule is unknown


class EncodedPrompt(Struct, frozen=True):
    request: Request  # with the family's policy and all defaults applied
    ids: TokenIds
    opening: tuple[PromptSegment, ...]
    images: tuple[Image, ...]
    length: int  # the context tokens that it occupies, with images expanded
    billed_tokens: int
    unbilled_tokens: int = 0
    images_estimated: bool = False  # the model's rule for counting an image's tokens is unknown
