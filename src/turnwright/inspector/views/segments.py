"""Text as a list of segments, each of which the page styles as a unit."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from turnwright.tokenizer import Vocabulary

# For an attempt: "kept" from the previous attempt, "injected" by a resume, or generated and "discarded".
# For a diff: "deleted" or "inserted".
Mark = Literal["", "kept", "injected", "discarded", "deleted", "inserted"]


class Segment(Struct, frozen=True, omit_defaults=True, gc=False):
    text: str
    special: bool = False  # one special token, or in chat mode a label
    mark: Mark = ""


def decode_segments(vocabulary: Vocabulary, runs: Iterable[tuple[Mark, Sequence[int]]]) -> list[Segment]:
    """Decode `runs` of token ids. A character that spans two runs belongs to the second."""
    special_texts = {token_id: text for text, token_id in vocabulary.special_token_ids.items()}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    segments: list[Segment] = []
    mark: Mark = ""
    for mark, ids in runs:
        for is_special, group in groupby(ids, special_texts.__contains__):
            data = b"" if is_special else b"".join(map(vocabulary.token_bytes, group))
            if text := decoder.decode(data, final=is_special):
                segments.append(Segment(text, mark=mark))
            if is_special:
                segments += (Segment(special_texts[token_id], True, mark) for token_id in group)
    if text := decoder.decode(b"", final=True):
        segments.append(Segment(text, mark=mark))
    return segments
