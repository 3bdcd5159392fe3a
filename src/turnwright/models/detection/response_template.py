"""A reader for `response_template`, in which a checkpoint may describe its output to `transformers`.

It is only a hint. A field whose patterns cannot be converted to fixed markers is ignored.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from turnwright.models.detection.tool_calls import ToolCallFormat, add_tolerated_markers
from turnwright.types.syntax import ArgumentForm, Block, Braced, Call, Json, Keywords, Tagged

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_GROUP = re.compile(r"\(\?P<(name|key|value)>(?:\[(?:\\.|[^\]])+\]|\\.|[^()])*\)")
_GAP = re.compile(r"\\s[*+]\??|\\n[*?]|\^")
_ONLY_LITERALS = re.compile(r"(?:\\[^\w]|\\n|\{(?:name|key|value)\}|[^\\.*+?()\[\]{}|$])*")
_NAMED = '{"name": "{name}", "arguments": '


class _FieldOptions(Struct):
    string_delims: list[tuple[str, str]] = []
    tag_pattern: str = ""


class _ResponseField(Struct):
    open: str | list[str] = []
    open_pattern: str = ""
    close: str | list[str] = []
    close_pattern: str = ""
    content: str = "text"
    content_args: _FieldOptions = msgspec.field(default_factory=_FieldOptions)
    transform_each: bool = False

    @property
    def start_markers(self) -> list[str]:
        return _list_markers(self.open, self.open_pattern)

    @property
    def end_markers(self) -> list[str]:
        return _list_markers(self.close, self.close_pattern)


class _ResponseTemplateConfig(Struct):
    fields: dict[str, _ResponseField]


class ResponseTemplate:
    """The markers that a `response_template` declares. An invalid one declares none."""

    def __init__(self, config: Any) -> None:
        self._fields: dict[str, _ResponseField] = {}
        with suppress(msgspec.ValidationError):
            self._fields = msgspec.convert(config, _ResponseTemplateConfig).fields

    @property
    def reasoning(self) -> Block | None:
        fields = (self._fields[name] for name in _REASONING_FIELDS if name in self._fields)
        return next(
            (
                Block(f.start_markers[0], f.end_markers[0])
                for f in fields
                if f.start_markers and f.end_markers
            ),
            None,
        )

    @property
    def stops(self) -> list[str]:
        """The end markers of the content field if it has no start marker, since they then end the turn."""
        content = self._fields.get("content")
        return content.end_markers if content and not (content.open or content.open_pattern) else []

    @property
    def calls(self) -> ToolCallFormat | None:
        field = self._fields.get("tool_calls")
        if not (field and field.start_markers):
            return None
        start_marker, end_marker = field.start_markers[0], next(iter(field.end_markers), "")
        if "{name}" in start_marker:
            if (form := _detect_argument_form(field)) is None:
                return None
            return ToolCallFormat(
                add_tolerated_markers(Call(open=start_marker, arguments=(form,), close=end_marker))
            )
        array = Block(f"{start_marker}[", f"]{end_marker}")
        if field.content == "python-call-list":
            return ToolCallFormat(
                Call(open="{name}(", arguments=(Keywords(),), close=")", separator=", "), array
            )
        if field.content != "json":
            return None
        if field.transform_each:
            return ToolCallFormat(Call(open=_NAMED, arguments=(Json(),), close="}", separator=", "), array)
        return ToolCallFormat(
            add_tolerated_markers(
                Call(open=start_marker + _NAMED, arguments=(Json(),), close="}" + end_marker)
            )
        )


def _detect_argument_form(field: _ResponseField) -> ArgumentForm | None:
    options = field.content_args
    if field.content == "json":
        return Braced(options.string_delims[0][0]) if options.string_delims else Json()
    start_marker, has_value, end_marker = "".join(_list_markers([], options.tag_pattern)).partition("{value}")
    # If the pattern strips whitespace from a value, the model pads the value with line feeds.
    padding = "\n" if r"\s*(?P<value>" in options.tag_pattern else ""
    return (
        Tagged(start_marker + padding, padding + end_marker)
        if has_value and "{key}" in start_marker and end_marker
        else None
    )


def _list_markers(literals: str | list[str], pattern: str) -> list[str]:
    r"""Return `literals`, or else the fixed markers that the regular expression `pattern` matches.

    `\s*<f=(?P<name>\w+)>` returns `<f={name}>`, `(?:<a>|<b>)` returns both, and a less specific pattern
    returns none.
    """
    if literals:
        return [literals] if isinstance(literals, str) else literals
    pattern = _GAP.sub("", _GROUP.sub(r"{\1}", pattern))
    choices = re.split(r"(?<!\\)\|", re.sub(r"\A\(\?:(.*)\)\Z", r"\1", pattern))
    literal = (choice for choice in choices if choice and _ONLY_LITERALS.fullmatch(choice))
    return [re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], choice) for choice in literal]
