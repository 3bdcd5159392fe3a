"""Detection of the tool-call and section markers, from the tool calls that a template renders."""

import re
from dataclasses import dataclass, replace

from turnwright.models.detection.arguments import ARGUMENTS, BODY, split_arguments
from turnwright.models.detection.probes import CALL_ID, NAME, TurnProber, build_tool_call_turn
from turnwright.types.request import Message
from turnwright.types.syntax import Block, Call, Json, Syntax

_NUMBER = re.compile(r"(?<!\w)\d+(?!\w)")
_ENVELOPE = re.compile(r'(?P<tag>.*?)\{\s*"name":\s*"\{name\}",\s*"(?P<key>\w+)":\s*', re.DOTALL)
_TWO_TAGS = re.compile(r"<[^<>{]+>\s*(<[^<>]*\{name\}[^<>]*>\s*)")


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The syntax of one tool call, and of the section that encloses all of them."""

    call: Call
    section: Block | None = None


@dataclass(frozen=True, slots=True)
class HistoryCallMarkup:
    """The markup of a turn of tool calls. `prefix` and `suffix` are the text that occurs only once.

    In `<calls><f a>{}</f><f b>{}</f></calls><end>`, `prefix` is `<calls>` and `suffix` is `</calls><end>`.
    """

    prefix: str
    call: Call
    suffix: str  # extends beyond the end of the turn, up to the first tool result
    is_repeated: bool  # false if a turn has at most one tool call, whose end marker is then in `suffix`

    @property
    def markup_before_suffix(self) -> str:
        return self.prefix + self.call.open + self.call.close + self.call.separator


def detect_history_call_markup(prober: TurnProber, syntax: Syntax) -> HistoryCallMarkup | None:
    """Render two tool calls with `prober`, and return the markup found before, between and after their
    arguments.
    """
    turn = prober.render_turn(*build_tool_call_turn(ARGUMENTS, ARGUMENTS))
    bodies = list(BODY.finditer(turn))
    before, *others = (insert_slots(text) for text in BODY.split(turn)[:: BODY.groups + 1])
    if not bodies or "{name}" not in before:
        return None
    before, after = remove_empty_reasoning_block(before, syntax), others[-1]
    start_marker, end_marker, separator, first_index = before.lstrip(), after, "", 0
    if len(bodies) == 2:
        before, between, first_index = _insert_index_slot(before, others[0])
        start_marker, end_marker = prober.find_item_markers(before, between, after)
        separator = between[len(end_marker) : len(between) - len(start_marker)]
    if "{name}" not in start_marker or not (
        split := split_arguments(start_marker, bodies[0], end_marker, prober)
    ):
        return None
    call = Call(
        open=split.start_marker,
        arguments=(split.form,),
        close=split.end_marker if len(bodies) == 2 else "",
        separator=separator,
        first_index=first_index,
        index_counts_history="{index}" in start_marker and _is_index_cumulative(prober),
    )
    suffix = after.removeprefix(end_marker) if len(bodies) == 2 else split.end_marker
    return HistoryCallMarkup(before.removesuffix(start_marker), call, suffix, is_repeated=len(bodies) == 2)


def insert_slots(text: str) -> str:
    """Replace the probe name and ids in `text`: `<f zq7tool zq7calida>` returns `<f {name} {id}>`."""
    return CALL_ID.sub("{id}", text.replace(NAME, "{name}"))


def remove_empty_reasoning_block(prefix: str, syntax: Syntax) -> str:
    r"""Remove an empty reasoning block from `prefix`: `<think>\n\n</think>\n\n<call>` returns `<call>`."""
    if block := syntax.reasoning:
        before, closed, rest = prefix.partition(block.close.strip())
        if closed and before.strip() in ("", block.open.strip()):
            return rest.removeprefix(block.close[len(block.close.rstrip()) :])
    return prefix


def _insert_index_slot(before: str, between: str) -> tuple[str, str, int]:
    """Return `before` and `between` with an `{index}` slot, and the first index.

    The index is a number that is one higher in the second tool call than in the first.
    """
    first, second = ([*_NUMBER.finditer(text)][-1:] for text in (before, between))
    if not (first and second and int(first[0][0]) + 1 == int(second[0][0])):
        return before, between, 0
    before, between = (m.string[: m.start()] + "{index}" + m.string[m.end() :] for m in (*first, *second))
    return before, between, int(first[0][0])


def _is_index_cumulative(prober: TurnProber) -> bool:
    """Return whether the tool-call index that `prober` renders continues across turns, instead of restarting
    in each.
    """
    first, second = (
        build_tool_call_turn(ARGUMENTS),
        (Message("user", ("Again.",)), *build_tool_call_turn(ARGUMENTS)),
    )
    prefixes = BODY.split(prober.render_prompt(*first, *second))[:: BODY.groups + 1][:2]
    return len({tuple(_NUMBER.findall(prefix)[-1:]) for prefix in prefixes}) > 1


def add_tolerated_markers(call: Call) -> Call:
    """Return `call` with the alternative markers that models with this format are known to generate."""
    close = call.close.strip()
    envelope = _ENVELOPE.fullmatch(call.open)
    if envelope and isinstance(call.arguments[0], Json) and envelope["tag"].strip() and close[1:].strip():
        if "{id}" in close or not close.startswith("}"):
            return call
        other_key = "parameters" if envelope["key"] == "arguments" else "arguments"
        return replace(
            call,
            tolerated_opens=(call.open.replace(f'"{envelope["key"]}"', f'"{other_key}"'),),
            tolerated_closes=(close[1:].strip(),),
            envelope=Block(envelope["tag"], call.close.lstrip()[1:]),
        )
    if (tags := _TWO_TAGS.fullmatch(call.open)) and len(end_tags := re.findall("</[^<>]+>", close)) == 2:
        return replace(call, tolerated_opens=(tags[1],), tolerated_closes=tuple(end_tags))
    # The id is unused, so a tool call without one is still complete.
    return replace(call, tolerated_closes=("}",)) if re.fullmatch(r',.*"\{id\}"\s*\}', close) else call
