"""A reference parser with no recovery: regular expressions from a `Syntax`, for string arguments only."""

import ast
import json
import re

from turnwright.types.syntax import SLOT, Braced, Elements, Json, Keywords

_SLOT_PATTERNS = {"name": r"(?P<name>[\w.-]+)", "key": r"(?P<key>\w+)"}


def build_pattern(marker):
    parts = SLOT.split(marker)
    return "".join(
        _SLOT_PATTERNS.get(part, r"\w*") if index % 2 else re.escape(part) for index, part in enumerate(parts)
    )


def parse_arguments(form, text):
    if isinstance(form, Json):
        return json.loads(text.removeprefix(form.open).removesuffix(form.close))
    if isinstance(form, Keywords):
        return {item.arg: item.value.value for item in ast.parse(f"f({text})", mode="eval").body.keywords}
    if isinstance(form, Braced):
        start, end = "{key}:" + form.quote, form.quote
    elif isinstance(form, Elements):
        start, end = form.tag_prefix + "<{key}>", form.tag_prefix + "</{id}>"
    else:
        start, end = form.open, form.close
    pattern = f"{build_pattern(start)}(?P<value>.*?){build_pattern(end)}"
    return {match["key"]: match["value"] for match in re.finditer(pattern, text, re.DOTALL)}


def parse_calls(syntax, text):
    """Return each call in `text` as (name, arguments), or None if the arguments of one do not parse."""
    call, section = syntax.call, syntax.section
    if section:
        text = "".join(text.partition(section.open.strip())[1:])
    start, end = build_pattern(call.open.lstrip()), build_pattern(call.close.rstrip())
    if section and not re.search(
        r"[<\w]", call.close
    ):  # a list entry ends at the next entry or the list's end
        start = f"(?:{re.escape(section.open.lstrip())}|{re.escape(call.separator)}){start}"
        end += f"(?={re.escape(section.close.rstrip())}|{re.escape(call.separator)})"
    try:
        return [
            (match["name"], parse_arguments(call.arguments[0], match["arguments"]))
            for match in re.finditer(f"{start}(?P<arguments>.*?){end}", text, re.DOTALL)
        ]
    except ValueError, SyntaxError:
        return None
