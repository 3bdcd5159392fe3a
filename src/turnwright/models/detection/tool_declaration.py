"""Detection of the tool-call format from an example in the template's tool declaration."""

import re
from collections.abc import Sequence

from turnwright.models.detection.tool_calls import ToolCallFormat, add_tolerated_markers
from turnwright.types.syntax import Block, Call, Json, Keywords

# As in `<call>{"name": <function-name>, "arguments": <args-json-object>}</call>`.
_EXAMPLE = re.compile(
    r"""(?P<tag>(?:<[^<>/\s]+>|\[[A-Z_]+\])\s*)?
    (?P<name>\{\s*"(?:tool_)?name":\s*)[^,{}\n]+
    (?P<arguments>,\s*"(?:arguments|parameters|args)":\s*)(?:\{(?:[^{}]|\{[^{}]*\})*\}|[^{}\n]+)
    (?P<close>\}(?:\s*(?:<[^<>\s]+>|\[/[A-Z_]+\]))?)""",
    re.VERBOSE,
)
# As in `[func_name1(params_name1=params_value1, ...), func_name2(params)]`.
_PYTHON_EXAMPLE = re.compile(r"(?<=\[)\w+\(\w+=.*?\)(?=(?:, ?\.\.\.)?\])")
_PYTHON_CALL = Call(open="{name}(", arguments=(Keywords(),), close=")", separator=", ")
_LIST_START = re.compile(r"(?:(?:<[^<>/\s]+>|\[[A-Z_]+\])\s*|\w+)?\[\Z")
_LIST_END = re.compile(r".*?(\]\s*(?:</[^<>\s]+>|<\|[^<>\s]+>|\[/[A-Z_]+\]))")


def detect_declared_call_format(prompt: str, stops: Sequence[str]) -> ToolCallFormat | None:
    """Return the format of the last example tool call in `prompt`, with end markers truncated at `stops`."""
    examples = [*_EXAMPLE.finditer(prompt)] or [*_PYTHON_EXAMPLE.finditer(prompt)]
    # A later item of a list has no start marker before it.
    example = next(
        (match for match in reversed(examples) if not prompt[: match.start()].endswith("}, ")), None
    )
    if example is None:
        return None
    section = _find_list_markers(example, stops)
    if example.re is _PYTHON_EXAMPLE:
        return ToolCallFormat(_PYTHON_CALL, section)
    start = f'{example["tag"] or ""}{example["name"]}"{{name}}"{example["arguments"]}'
    end = _truncate_at_stop(example["close"], stops) if example["tag"] else "}"
    call = Call(open=start, arguments=(Json(),), close=end, separator=", " if section else "\n")
    return ToolCallFormat(add_tolerated_markers(call), section)


def _find_list_markers(example: re.Match[str], stops: Sequence[str]) -> Block | None:
    """Return the markers of the list that `example` begins, such as `functools[` and `]`, if there is one."""
    start = _LIST_START.search(example.string, 0, example.start())
    end = _LIST_END.match(example.string, example.end())
    return start and Block(start[0], _truncate_at_stop(end[1], stops).rstrip() if end else "]")


def _truncate_at_stop(marker: str, stops: Sequence[str]) -> str:
    return next((marker.partition(stop)[0] for stop in stops if stop in marker), marker)
