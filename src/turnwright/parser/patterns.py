"""Regular expression combinators for markers. Each also builds a partial-match regex, which `re` omits."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from turnwright.parser.detokenizer import END_OF_TURN, PLACEHOLDERS
from turnwright.types.syntax import SLOT

# Every repetition is bounded, so that buffered text stays short and cheap to rescan.
MAX_WHITESPACE_LENGTH = 512
_WHITESPACE = rf"[ \t\r\n]{{0,{MAX_WHITESPACE_LENGTH}}}+"
_SLOTS = {
    "name": rf"[^\n{PLACEHOLDERS}]{{1,1600}}?",
    "key": rf"[^\n{PLACEHOLDERS}]{{0,1600}}?",
    "index": r"\d{1,12}",
    "id": rf'[^\s"<>\[\]{{}}{PLACEHOLDERS}]{{0,128}}',
    "type": r"\w{1,16}",
}
_QUOTED_NAME = rf'[^"\n{PLACEHOLDERS}]{{1,1600}}+'
# A name with no preceding delimiter is limited to one word.
_LEADING_NAME = r"\w[\w.:/-]{0,255}+"
# Positions that allow extra whitespace: next to a special token, between tags, and around the punctuation of
# a JSON envelope or a call list.
_BOUNDARY = re.compile(rf"[{PLACEHOLDERS}].|.[{PLACEHOLDERS}]|><|\{{\"|\"[:,}}]|[>`]\[|\][<`]", re.DOTALL)
_GROUP_NAME = re.compile(r"\(\?P<\w+>")
_ATOM = re.compile(rf"{SLOT.pattern}|\s+|.", re.DOTALL)


class MarkerPattern(Struct, frozen=True):
    """A pair of regexes. If `full` matches `</think>`, `partial` also matches `</thi` at the end of the
    text.
    """

    full: str
    partial: str
    # The possible first characters of a match. None means any, and one placeholder represents all of them.
    first: frozenset[str] | None = frozenset()
    optional: bool = True  # it can match "", so the next pattern may supply the first character

    def __add__(self, other: MarkerPattern) -> MarkerPattern:
        first = collect_first_characters((self, other)) if self.optional else self.first
        return MarkerPattern(
            self.full + other.full, self.partial + other.partial, first, self.optional and other.optional
        )


def collect_first_characters(patterns: Iterable[MarkerPattern]) -> frozenset[str] | None:
    first: frozenset[str] = frozenset()
    for pattern in patterns:
        if pattern.first is None:
            return None
        first |= pattern.first
    return first


def _make_atom(regex: str, first: str | None = None) -> MarkerPattern:
    return MarkerPattern(
        regex, rf"(?:{regex}|\Z)", None if first is None else frozenset(first), optional=False
    )


NOTHING = MarkerPattern("", "")
OPTIONAL_WHITESPACE = MarkerPattern(_WHITESPACE, _WHITESPACE, frozenset(" \t\r\n"))
END = _make_atom(END_OF_TURN, END_OF_TURN)
ANYTHING = _make_atom(r"(?s:.)")
SPECIAL_TOKEN = _make_atom("[\ud800-\udffe]", "\ud800")


def match_any(*patterns: MarkerPattern) -> MarkerPattern:
    full, partial = "|".join(p.full for p in patterns), "|".join(p.partial for p in patterns)
    optional = not patterns or any(p.optional for p in patterns)
    return MarkerPattern(f"(?:{full})", f"(?:{partial})", collect_first_characters(patterns), optional)


def match_lookahead(*patterns: MarkerPattern) -> MarkerPattern:
    """Return a zero-width lookahead for any of `patterns`."""
    choice = match_any(*patterns) if len(patterns) == 1 else remove_group_names(match_any(*patterns))
    return replace(choice, full=f"(?={choice.full})")


def remove_group_names(pattern: MarkerPattern) -> MarkerPattern:
    """Return `pattern` without group names, since a name may occur only once in a regex."""
    return replace(pattern, full=_GROUP_NAME.sub("(?:", pattern.full))


def match_lookahead_after_whitespace(*patterns: MarkerPattern) -> MarkerPattern:
    """Return a zero-width lookahead for any of `patterns` after optional whitespace."""
    return match_lookahead(*(OPTIONAL_WHITESPACE + pattern for pattern in patterns))


def match_padding(whitespace: str) -> MarkerPattern:
    """Return a pattern in which each character of `whitespace` is optional."""
    regex = "".join(f"{re.escape(character)}?" for character in whitespace)
    return MarkerPattern(regex, regex, frozenset(whitespace))


def match_characters(characters: str, max_count: int = 1) -> MarkerPattern:
    """Return a non-greedy pattern for at least one of `characters`, up to `max_count`."""
    return _make_atom(f"[{re.escape(characters)}]{{1,{max_count}}}?", characters)


def match_regex(regex: str) -> MarkerPattern:
    """Return a pattern for the raw `regex`. Every prefix of a match must also match."""
    return _make_atom(regex)


def match_optional(pattern: MarkerPattern) -> MarkerPattern:
    return match_any(pattern, NOTHING)


def match_words(words: Iterable[str]) -> MarkerPattern:
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    patterns = [sum(map(_match_character, word), NOTHING) for word in longest_first]
    return match_any(*patterns) if patterns else _make_atom("(?!)", "")


def _match_character(character: str) -> MarkerPattern:
    return _make_atom(re.escape(character), character)


def match_marker(placeholder_text: str) -> MarkerPattern:
    """Return the pattern for the marker `placeholder_text`, allowing whitespace between its tags and ignoring
    it at both ends.

    `<tool_call><function={name}>` matches `<tool_call> <function=run>`, with `run` in the group `name`.
    `{id}` has no group, and a second `{name}` has the group `name_again`.
    """
    pattern = NOTHING
    previous = ""
    for atom in _ATOM.finditer(placeholder_text.strip()):
        text, slot = atom[0], atom[1]
        if text.isspace():
            pattern += OPTIONAL_WHITESPACE
            previous = ""
            continue
        character = "x" if slot else text
        if _BOUNDARY.fullmatch(previous + character):
            pattern += OPTIONAL_WHITESPACE
        if slot:
            is_first, is_quoted = not atom.start(), atom.string.startswith('{name}"', atom.start())
            regex = (
                _LEADING_NAME if slot == "name" and is_first else _QUOTED_NAME if is_quoted else _SLOTS[slot]
            )
            group = slot + "_again" * (f"(?P<{slot}>" in pattern.full)
            pattern += replace(_make_atom(regex), full=regex if slot == "id" else f"(?P<{group}>{regex})")
        else:
            pattern += _match_character(text)
        previous = character
    return pattern
