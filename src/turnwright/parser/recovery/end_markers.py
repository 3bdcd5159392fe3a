"""Distinguishes a corrupted end marker after a call's last argument from a corrupted further argument."""

import re
from collections.abc import Iterable

from turnwright.parser.compiled_syntax import CompiledSyntax, cache_per_syntax
from turnwright.parser.patterns import match_words
from turnwright.parser.syntax_patterns import list_end_markers

# One sampled token has at most this many words. Longer text may be the rest of a value.
_MAX_WORD_COUNT = 2
_WORD = re.compile(r"[\w-]+")
_START_MARKUP = re.compile(r'["{=]|<(?![/|])')


def is_corrupted_end_marker(text: str, names: Iterable[str]) -> bool:
    """Return whether `text` is too short for an argument or a call, and has no part of one.

    `names` are the tool names and the call's absent keys. `.bindingNavigator` and `</tool_response>` return
    True, and `<parameter` and `dry_run>true` return False.
    """
    words = _WORD.findall(text)
    has_name = any(word in name.split("_") or name in word for name in names for word in words)
    return len(words) <= _MAX_WORD_COUNT and not (has_name or _START_MARKUP.search(text))


def remove_end_marker_parts(text: str, compiled: CompiledSyntax) -> str | None:
    """Return the placeholder text `text` without the words and special tokens of the end markers.

    Return None if it has a special token that starts an argument or a call.
    """
    text = _get_end_marker_part_regex(compiled).sub(" ", text)
    return text if compiled.call_tokens.isdisjoint(text) else None


@cache_per_syntax
def _get_end_marker_part_regex(compiled: CompiledSyntax) -> re.Pattern[str]:
    syntax = compiled.syntax
    markers = (*list_end_markers(syntax.call), *list_end_markers(syntax.section), syntax.end)
    words = match_words(_WORD.findall(compiled.detokenizer.to_placeholders(" ".join(markers))))
    tokens = compiled.patterns.find_special_tokens(markers)
    return re.compile("|".join([rf"\b(?:{words.full})\b", *tokens]))
