"""Converts token ids to *placeholder text*, in which each special token is one lone surrogate.

UTF-8 decoding never produces a surrogate, so ordinary tokens cannot imitate a special token, and the parser
can still use regular expressions.
"""

import re
from codecs import utf_8_decode
from collections.abc import Iterable

from turnwright.tokenizer import Vocabulary
from turnwright.types.prompt import PromptSegment

PLACEHOLDERS = "\ud800-\udfff"
END_OF_TURN = "\udfff"
THROUGH_FIRST_PLACEHOLDER = re.compile(f"[^{PLACEHOLDERS}]*[{PLACEHOLDERS}]")  # includes the preceding text
# Shared by all special tokens beyond the surrogate range. Markers never use them.
_OVERFLOW_PLACEHOLDER = "\udffe"
_PLACEHOLDER = re.compile(f"([{PLACEHOLDERS}])")
_TAG = re.compile(r"</?[\w:]+>")


class Detokenizer:
    """Converts one model's text between plain form, such as `<think>`, and placeholder form."""

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str]) -> None:
        self.vocabulary = vocabulary
        used = {
            segment for marker in markers for segment in vocabulary.split(marker) if isinstance(segment, int)
        }
        self.marker_ids = frozenset(used)
        by_priority = sorted(vocabulary.special_token_ids.values(), key=lambda id: (id not in used, id))
        self.placeholders = {
            id: chr(min(0xD800 + n, ord(_OVERFLOW_PLACEHOLDER))) for n, id in enumerate(by_priority)
        }
        # A cache of the text of ordinary tokens that consist of complete characters.
        self.token_texts: dict[int, str] = {}
        self._ids = {char: id for id, char in self.placeholders.items() if char != _OVERFLOW_PLACEHOLDER}
        self._token_texts = {char: vocabulary.token_bytes(id).decode() for char, id in self._ids.items()}
        # A model may quote `<think>` using its special token, but never quotes `<|im_end|>` that way.
        self._quotable = {
            char: token_text
            for char, token_text in self._token_texts.items()
            if _TAG.fullmatch(token_text)
            and (self._ids[char] in used or self._ids[char] not in vocabulary.flagged_special_ids)
        }

    def to_placeholders(self, text: str) -> str:
        """Return `text` with each special token replaced by its placeholder."""
        return self.join_segments(self.vocabulary.split(text))

    def join_segments(self, segments: Iterable[PromptSegment]) -> str:
        return "".join(
            segment if isinstance(segment, str) else self.placeholders[segment] for segment in segments
        )

    def split_segments(self, placeholder_text: str) -> list[PromptSegment]:
        return [
            self._ids.get(run, run)
            for run in _PLACEHOLDER.split(placeholder_text)
            if run and run != _OVERFLOW_PLACEHOLDER
        ]

    def encode(self, placeholder_text: str) -> list[int]:
        return self.vocabulary.encode_output(self.split_segments(placeholder_text))

    def expand_placeholders(self, placeholder_text: str) -> str:
        """Return `placeholder_text` with every placeholder expanded, as in an argument, where special tokens
        are data.
        """
        if placeholder_text.isascii():
            return placeholder_text
        return _PLACEHOLDER.sub(
            lambda placeholder: self._token_texts.get(placeholder[0], ""), placeholder_text
        )

    def expand_quotable_placeholders(self, placeholder_text: str) -> str:
        """Return `placeholder_text` with quotable placeholders expanded and hidden ones removed."""
        return _PLACEHOLDER.sub(lambda placeholder: self._quotable.get(placeholder[0], ""), placeholder_text)

    def remove_placeholders(self, placeholder_text: str) -> str:
        return _PLACEHOLDER.sub("", placeholder_text)

    def has_special_token(self, placeholder_text: str) -> bool:
        return not placeholder_text.isascii() and _PLACEHOLDER.search(placeholder_text) is not None

    def has_hidden_special_token(self, placeholder_text: str) -> bool:
        """Return whether `placeholder_text` has a special token that models never quote, such as
        `<|im_end|>`.
        """
        return any(
            placeholder not in self._quotable for placeholder in _PLACEHOLDER.findall(placeholder_text)
        )

    def to_placeholder_length(self, placeholder_text: str, expanded_length: int) -> int:
        """Convert `expanded_length`, a length in expanded text, to a length in `placeholder_text`. For
        `a<think>b`, 9 returns 3.
        """
        surplus = 0
        for placeholder in _PLACEHOLDER.finditer(placeholder_text):
            width = len(self._token_texts.get(placeholder[0], ""))
            if placeholder.start() + surplus + width > expanded_length:
                return min(placeholder.start(), expanded_length - surplus)
            surplus += width - 1
        return expanded_length - surplus


class IncrementalDetokenizer:
    """Decodes one output's token ids to placeholder text, buffering incomplete UTF-8 sequences."""

    __slots__ = ("_placeholders", "_texts", "_token_bytes", "pending")

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._placeholders = detokenizer.placeholders
        self._texts = detokenizer.token_texts
        self._token_bytes = detokenizer.vocabulary.token_bytes
        self.pending = b""

    def decode(self, id: int) -> str:
        if not self.pending and (text := self._texts.get(id)):
            return text
        placeholder = self._placeholders.get(id)
        if placeholder is not None:
            return self.flush() + placeholder
        data = self.pending + self._token_bytes(id)
        text, used = utf_8_decode(data, "replace", False)
        if text and used == len(data) and not self.pending:
            self._texts[id] = text
        self.pending = data[used:]
        return text

    def flush(self) -> str:
        data, self.pending = self.pending, b""
        return data.decode(errors="replace")
