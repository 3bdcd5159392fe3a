"""The known families' syntaxes as they appear in text, and the marker prefixes that identify each.

A marker prefix is the first tag of a marker, such as `<tool_call>`, `[TOOL_CALLS]` or `</think>`.
"""

import re
from collections.abc import Iterable
from functools import cached_property

from turnwright.parser.channels import find_open_quote
from turnwright.parser.compiled_syntax import CompiledSyntax, guess_special_tokens, iter_markers
from turnwright.tokenizer import Vocabulary
from turnwright.types.syntax import SLOT, Syntax, Tagged

_FIRST_TAG = re.compile(r"[^\w\s{](?:.{3,}?[>\]]|.{4,})", re.DOTALL)
_MAX_BUFFERED_CHARS = 256
_QUOTE_PREFIXES = tuple(" \t`\"'([*“‘")


def _collect_marker_prefixes(markers: Iterable[str]) -> set[str]:
    """Return the first tag of each marker, such as `<tool_call>`. Skip those that resemble plain text."""
    tags = (_FIRST_TAG.match(SLOT.split(marker)[0].strip()) for marker in markers)
    return {tag[0] for tag in tags if tag}


class TextSyntax:
    """A `Syntax` for parsing text. An endpoint returns no ids, so a special token's text counts as that
    token.
    """

    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        call, section, reasoning = syntax.call, syntax.section, syntax.reasoning
        section_markers = (section.open, *section.tolerated_opens) if section else ()
        self.call_prefixes = _collect_marker_prefixes((call.open, *call.tolerated_opens, *section_markers))
        self.reasoning_prefixes = _collect_marker_prefixes(
            (reasoning.open, reasoning.close) if reasoning else ()
        )
        self._tagged = next((form for form in call.arguments if isinstance(form, Tagged)), None)

    @cached_property
    def compiled(self) -> CompiledSyntax:
        return CompiledSyntax(self.syntax, Vocabulary.from_byte_tokens(guess_special_tokens(self.syntax)))

    @cached_property
    def special_token_pattern(self) -> re.Pattern[str]:
        """A pattern that matches the text of any of the syntax's special tokens."""
        return _compile_alternation(guess_special_tokens(self.syntax))

    def is_reasoning_start_missing(self, text: str) -> bool:
        """Return whether `text` ends reasoning that it did not start, as when the prompt opened it."""
        reasoning = self.syntax.reasoning
        if reasoning is None or self.syntax.header:
            return False
        reasoning_text, close, rest = text.partition(reasoning.close.strip())
        if not close or reasoning.open.strip() in reasoning_text:
            return False
        quote = find_open_quote(reasoning_text)
        is_in_string = quote and rest.partition("\n")[0].count(quote) % 2
        return not (
            is_in_string or reasoning_text.endswith(_QUOTE_PREFIXES) or reasoning_text.count("```") % 2
        )

    def compute_padded_fraction(self, text: str) -> float:
        """Return the fraction of the values in `text` that start with this syntax's padding whitespace."""
        start_marker = self._tagged.open if self._tagged else ""
        if not self.padding_length:
            return 1.0
        pattern = "[^<>]*".join(map(re.escape, SLOT.split(start_marker.rstrip())[::2]))
        is_padded = [text.startswith(start_marker[-1], match.end()) for match in re.finditer(pattern, text)]
        return sum(is_padded) / len(is_padded) if is_padded else 1.0

    @property
    def padding_length(self) -> int:
        """The number of whitespace characters that this syntax puts before a value."""
        return len(self._tagged.open) - len(self._tagged.open.rstrip()) if self._tagged else 0

    def has_exact_call_start(self, text: str) -> bool:
        """Return whether `text` has the start of this syntax's tool call marker, including its whitespace."""
        return SLOT.split(self.syntax.call.open)[0] in text


class SyntaxRegistry:
    """All syntaxes that a response may use.

    `default` is the most common one, and `configured` is the model's if its family is known. `primary` is
    `configured` or else `default`, and is tried first.
    """

    def __init__(self, known: Iterable[Syntax], default: Syntax, configured: Syntax | None = None) -> None:
        syntaxes = dict.fromkeys((configured or default, default, *known))
        self.by_syntax = {syntax: TextSyntax(syntax) for syntax in syntaxes}
        self.default, self.configured = (
            self.by_syntax[default],
            self.by_syntax[configured] if configured else None,
        )
        self.primary = self.configured or self.default
        markers = {marker for syntax in syntaxes for marker in iter_markers(syntax)}
        self._stops = {stop for syntax in syntaxes for stop in syntax.stops if stop not in markers}
        prefixes = {
            prefix
            for text_syntax in self.by_syntax.values()
            for prefix in text_syntax.call_prefixes | text_syntax.reasoning_prefixes
        }
        # Reasoning in the primary syntax is parsed as it streams, so its markers need no buffering.
        prefixes -= self.primary.reasoning_prefixes - self.primary.call_prefixes
        self._marker_pattern = _compile_alternation(prefixes)
        self._call_marker_pattern = _compile_alternation(
            {prefix for text_syntax in self.by_syntax.values() for prefix in text_syntax.call_prefixes}
        )
        tagged = [form for item in syntaxes for form in item.call.arguments if isinstance(form, Tagged)]
        end_markers = [form.close for form in tagged] + [
            end for item in syntaxes for end in (item.call.close, *item.call.tolerated_closes)
        ]
        self._end_markers = tuple(
            {
                end_marker.strip().lstrip("}\n")
                for end_marker in end_markers
                if end_marker.strip().endswith(">")
            }
        )
        self._key_markers = {form.open.strip().partition("{type}")[0] for form in tagged}
        # An unexpected end marker is buffered too, since only its own syntax's parser removes it.
        section_end_markers = _collect_marker_prefixes(
            item.section.close for item in syntaxes if item.section
        )
        buffered_markers = {*prefixes, *self._stops, *self._end_markers, *section_end_markers}
        self._buffered_pattern = _compile_alternation(buffered_markers)
        # A chunk may end inside any of these, so their prefixes are buffered.
        atomic_markers = {*buffered_markers, *guess_special_tokens(self.primary.syntax)}
        self._partial_markers = frozenset(
            marker[:length] for marker in atomic_markers for length in range(1, len(marker))
        )
        self._max_marker_length = max(map(len, atomic_markers))
        self._first_character = _compile_alternation({marker[0] for marker in atomic_markers})

    def find_marker_prefix(self, text: str) -> re.Match[str] | None:
        """Return the first marker prefix in `text`, excluding those of the primary syntax's reasoning."""
        return self._marker_pattern.search(text)

    def has_reasoning_marker(self, text: str) -> bool:
        return any(prefix in text for item in self.by_syntax.values() for prefix in item.reasoning_prefixes)

    def find_reasoning_syntaxes(self, text: str) -> list[TextSyntax]:
        """Return the other syntaxes whose reasoning starts `text`. A marker inside content is only quoted."""
        prefix = self.find_marker_prefix(text)
        if prefix is None:
            return []
        is_at_start = not text[: prefix.start()].strip()
        candidates = (item for item in self.by_syntax.values() if prefix[0] in item.reasoning_prefixes)
        return [item for item in candidates if is_at_start or item.is_reasoning_start_missing(text)]

    def find_call_syntaxes(self, text: str) -> list[TextSyntax]:
        """Return the syntaxes of the first tool call marker in `text`. A later one may be inside a value."""
        prefix = self._call_marker_pattern.search(text)
        return [item for item in self.by_syntax.values() if prefix and prefix[0] in item.call_prefixes]

    def has_markup_in_value(self, value: str, missing_keys: Iterable[str]) -> bool:
        """Return whether `value` ends with an end marker, or has the marker of one of `missing_keys`."""
        start_markers = (
            start_marker.replace("{key}", key) for key in missing_keys for start_marker in self._key_markers
        )
        return value.rstrip().endswith(self._end_markers) or (
            "<" in value and any(o in value for o in start_markers)
        )

    def strip_stop_token(self, text: str) -> str:
        """Return `text` without a trailing stop token, which some endpoints leave in the content."""
        for stop in self._stops:
            if (kept := text.rstrip().removesuffix(stop)) != text.rstrip() and not kept.endswith(" "):
                return kept
        return text

    def measure_plain_prefix(self, text: str) -> tuple[int, bool]:
        """Return the length of the prefix of `text` that precedes any marker, and whether a marker follows.

        `Look. <tool` returns (5, False), and `Look. <tool_call>` returns (5, True).
        """
        if not self._first_character.search(text):
            return len(text.rstrip()), False
        if prefix := self._buffered_pattern.search(text):
            return len(text[: prefix.start()].rstrip()), True
        candidates = self._first_character.finditer(text, max(0, len(text) - self._max_marker_length))
        end = next(
            (item.start() for item in candidates if text[item.start() :] in self._partial_markers), len(text)
        )
        return len(text[:end].rstrip()), False


class MarkerBuffer:
    """Passes streamed text through until the first marker, and nothing after it."""

    def __init__(self, registry: SyntaxRegistry) -> None:
        self._registry = registry
        self._buffer = ""
        self.has_marker = False

    def feed(self, text: str) -> str:
        """Append `text` and return the part that cannot belong to a marker."""
        if self.has_marker:
            return ""
        text = self._buffer + text
        length, self.has_marker = self._registry.measure_plain_prefix(text)
        # A model may generate unlimited whitespace, which would otherwise be searched again for each chunk.
        if len(text) - length > _MAX_BUFFERED_CHARS and not self.has_marker:
            length = len(text) - _MAX_BUFFERED_CHARS
        self._buffer = text[length:]
        return text[:length]


def _compile_alternation(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
