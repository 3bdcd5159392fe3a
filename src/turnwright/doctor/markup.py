"""Patterns that detect open models' markers and tool call markup in text."""

import re
from collections.abc import Iterator

from turnwright.doctor.json_access import get_string, try_parse_json

THINK_TAG = re.compile(r"</?(?:mm:|seed:)?think>|<\|(?:open|close)\|>\s*think|<\|channel\|>analysis")
# Some detokenizers insert spaces inside a special token.
SPECIAL_TOKEN = re.compile(r"<\| ?\w{2,40} ?\|>|<｜[\w▁]{2,40}｜>|\[e~\[|\]~b\]|\[EOS\]|<end_of_turn>")
CALL_TAG = re.compile(r"</?(?:minimax:)?tool_call>|</?arg_(?:key|value)>|</(?:function|parameter)>|｜DSML｜")

# One special token from each common vocabulary. Many, such as <think>, are not flagged as special.
SPECIAL_TOKEN_TEXTS = (
    "<|im_end|>",
    "</think>",
    "<tool_call>",
    "<|end_of_msg|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|user|>",
    "<|end|>",
    "<｜User｜>",
    "[e~[",
    "<end_of_turn>",
    "[INST]",
)

# Pairs of a start pattern, which captures the tool name, and an end marker.
_CALL_FORMS = [
    (re.compile(start_pattern), end_marker)
    for start_pattern, end_marker in (
        (r"<function=([\w.-]+)>", "</function>"),
        (r"<tool_call>([\w.-]+)\s*<arg_key>", "</tool_call>"),
        (r'invoke name="([\w.-]+)">', "invoke>"),
        (r"<\|tool_call_begin\|>\s*(?:functions\.)?([\w.-]+)", "<|tool_call_end|>"),
        (r'<\|open\|>\s*call tool="([\w.-]+)"', "<|close|>call"),
        (r"<｜tool▁call▁begin｜>([\w.-]+)", "<｜tool▁call▁end｜>"),
    )
]
_FENCED = re.compile(r"```.*?```", re.DOTALL)


def iter_tool_call_names(text: str) -> Iterator[str]:
    """Yield the tool name of each complete, well-formed tool call in `text`, outside code fences."""
    text = _FENCED.sub("", text)
    for start_pattern, end_marker in _CALL_FORMS:
        match = start_pattern.search(text)
        if match and text.find(end_marker, match.end()) >= 0:
            yield match[1]
    for block in text.split("<tool_call>")[1:]:
        inside, closed, _ = block.partition("</tool_call>")
        if closed and (name := get_string(try_parse_json(inside), "name")):
            yield name
