"""Detection of the tool-call argument format, from the text around two probe arguments."""

import re
from dataclasses import dataclass

from turnwright.models.detection.probes import TurnProber, build_tool_call_turn
from turnwright.parser.arguments.tagged import reader as cdata
from turnwright.types.request import JsonObject
from turnwright.types.syntax import ArgumentForm, Braced, Elements, Json, Keywords, Tagged

# The keys are in alphabetical order, since some templates sort them.
_FIRST_KEY, _SECOND_KEY, _STRING, _NUMBER = "zq7first", "zq7second", "zq7value", 7319
_MARKUP = "<&\n"
ARGUMENTS: JsonObject = {_FIRST_KEY: _STRING, _SECOND_KEY: _NUMBER}
_OTHER_TYPES: JsonObject = {"zq7boolean": True, "zq7null": None, "zq7object": {"a": 1}, "zq7array": [1]}
# Matches from the first key to the last value. Nested elements repeat each key in their end tag.
BODY = re.compile(f"{_FIRST_KEY}(.*?){_STRING}(.*?){_SECOND_KEY}(.*?){_NUMBER}", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ToolCallMarkup:
    """A tool call's markup, split into its start marker, argument format and end marker."""

    start_marker: str
    form: ArgumentForm
    end_marker: str


def split_arguments(
    before: str, body: re.Match[str], after: str, prober: TurnProber
) -> ToolCallMarkup | None:
    """Split a rendered tool call into its markers and argument format, or return None if unrecognized.

    `body` is a match of `BODY`. `before` ends at the first key, and `after` begins after the last value.
    `<f {name}><arg `, `zq7first>zq7value</arg><arg zq7second>7319` and `</arg></f>` return
    `ToolCallMarkup("<f {name}>", Tagged("<arg {key}>", "</arg>"), "</f>")`.
    """
    to_string, between, to_number = body.groups()
    braces = re.search(r"""\{\s*(["']?)\Z""", before), re.match(r"\s*\}", after)
    if braces[0] and braces[1]:
        start_marker, end_marker = before[: braces[0].start()], after[braces[1].end() :]
        if braces[0][1]:
            return ToolCallMarkup(start_marker, Json(), end_marker)
        return ToolCallMarkup(start_marker, Braced(to_string.removeprefix(to_number)), end_marker)
    if to_number.strip() == "=" and between.lstrip("\"'").startswith(","):
        return ToolCallMarkup(before, Keywords(between.lstrip("\"'")), after)
    if elements := re.fullmatch(f"(.+)</{_FIRST_KEY}>\\1<", between):
        prefix = elements[1]
        end_marker = after.removeprefix(f"{prefix}</{_SECOND_KEY}>")
        return ToolCallMarkup(before.removesuffix(f"{prefix}<"), Elements(prefix), end_marker)
    return _split_tagged_arguments(before, body, after, prober)


def _split_tagged_arguments(
    before: str, body: re.Match[str], after: str, prober: TurnProber
) -> ToolCallMarkup | None:
    """Split the tool call `body` that has one tag per argument, or return None.

    If the tags of a string and a number differ, the tags are assumed to contain the type.
    """
    to_string, between, to_number = body.groups()
    start_marker, end_marker = prober.find_item_markers(before, between, after)
    if (
        not (start_marker.strip() and end_marker.strip())
        or between[len(end_marker) : -len(start_marker)].strip()
    ):
        return None
    if after.startswith(padded_marker := between.removesuffix(start_marker)):
        end_marker = padded_marker
    after_key, type_words = to_string, {}
    if to_string != to_number:
        start, end = (
            prober.find_common_prefix(to_string, to_number),
            prober.find_common_suffix(to_string, to_number),
        )
        after_key = f"{start}{{type}}{end}"
        turn = prober.render_turn(*build_tool_call_turn(ARGUMENTS | _OTHER_TYPES))
        keys = {"string": _FIRST_KEY, "number": _SECOND_KEY} | {key[3:]: key for key in _OTHER_TYPES}
        words = {
            json_type: re.search(re.escape(key + start) + r"(\w+)", turn) for json_type, key in keys.items()
        }
        type_words = {json_type: match[1] for json_type, match in words.items() if match}
    is_wrapped = f"{cdata.CDATA_START}{_MARKUP}{cdata.CDATA_END}" in prober.render_turn(
        *build_tool_call_turn({_FIRST_KEY: _MARKUP})
    )
    form = Tagged(f"{start_marker}{{key}}{after_key}", end_marker, type_words, cdata=is_wrapped)
    return ToolCallMarkup(before.removesuffix(start_marker), form, after.removeprefix(end_marker))
