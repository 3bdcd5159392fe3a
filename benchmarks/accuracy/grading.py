"""Grading of an output by the rules of BFCL's checker, with a classification of incorrect outputs."""

import re
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, Literal

import jsonschema_rs

from benchmarks.accuracy.questions import BfclQuestion
from turnwright.types.request import JsonObject

# A malformed call cannot be parsed or violates its schema. A wrong one is valid but not the expected one.
Grade = Literal["right", "wrong", "malformed", "missing", "unwanted"]
_IGNORED_IN_TEXT = re.compile(r"[ ,./\-_*^]")


@dataclass(kw_only=True)
class ArmOutput:
    calls: list[tuple[str, Any]] = field(default_factory=list)  # each one's name and arguments
    unreadable: bool = False  # the layer detected a tool call that it could not deliver
    content: str = ""
    reasoning: str = ""
    faults: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # the raw output after each attempt
    prompt_tokens: int = 0
    completion_tokens: int = 0


def grade_output(question: BfclQuestion, answer: ArmOutput) -> Grade:
    if not question.expected:
        return "unwanted" if answer.calls else "right"
    if len(answer.calls) == len(question.expected) and any(
        all(
            _is_expected_call(question, call, expected)
            for call, expected in zip(order, question.expected, strict=True)
        )
        for order in permutations(answer.calls)
    ):
        return "right"
    if answer.unreadable or not all(_is_valid(question, *call) for call in answer.calls):
        return "malformed"
    return "wrong" if answer.calls else "missing"


def _is_valid(question: BfclQuestion, name: str, arguments: Any) -> bool:
    schema = question.get_schema(name)
    return schema is not None and jsonschema_rs.is_valid(schema, arguments)


def _is_expected_call(
    question: BfclQuestion, call: tuple[str, Any], expected: tuple[str, JsonObject]
) -> bool:
    (name, arguments), schema = call, question.get_schema(call[0])
    if name != expected[0] or schema is None or not _is_accepted_value(arguments, expected[1]):
        return False
    declared = schema["properties"]
    return set(schema.get("required", ())) <= set(arguments) <= set(declared) and not any(
        isinstance(value, float) and declared[key].get("type") == "integer"
        for key, value in arguments.items()
    )


def _is_accepted_value(value: Any, accepted: Any) -> bool:
    """Return whether `value` matches `accepted`, whose objects list the allowed values of each key.

    An allowed value of "" makes the key optional: `{"city": "new york"}` matches `{"city": ["New York",
    "NYC"], "unit": ["celsius", ""]}`.
    """
    match accepted, value:
        case dict(), dict():
            return all(key in value or "" in choices for key, choices in accepted.items()) and all(
                any(_is_accepted_value(member, choice) for choice in accepted.get(key, ()))
                for key, member in value.items()
            )
        case list(), list():
            return len(value) == len(accepted) and all(map(_is_accepted_value, value, accepted, strict=False))
        case str(), str():
            return _normalize_text(value) == _normalize_text(accepted)
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)


def _normalize_text(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).lower().replace("'", '"')
