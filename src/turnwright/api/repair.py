"""The library API for repairing tool-call arguments without a model."""

from collections.abc import Mapping
from typing import Any

from turnwright.parser.arguments.json import reader as json_reader
from turnwright.parser.arguments.results import ValidArguments


def repair_arguments(text: str, schema: Mapping[str, Any] | None = None) -> str | None:
    """Return the tool-call arguments `text` as valid JSON for `schema`, or None if the repair is ambiguous.

    The model itself must have ended the tool call. Never pass arguments truncated by a token limit or an
    error.
    """
    outcome = json_reader.repair_arguments(text, None if schema is None else dict(schema))
    return outcome.text if isinstance(outcome, ValidArguments) else None
