"""Tracking of request inputs that are not passed to the model. The response reports each as a fault."""

from collections.abc import Collection
from itertools import islice

from turnwright.protocol import limits
from turnwright.protocol.json_reader import JsonObjectReader, format_value
from turnwright.types.events import Fault


class IgnoredInputs:
    def __init__(self, body: JsonObjectReader, known_fields: Collection[str]) -> None:
        self._faults: dict[Fault, None] = {}
        self.count = 0  # includes duplicates, which are reported once
        for error in islice(body.iter_unknown_field_errors(known_fields), limits.MAX_IGNORED_INPUTS):
            self._add_fault("ignored-field", str(error))

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(self._faults)

    def record_skipped_tool(self, entry: JsonObjectReader) -> None:
        self._add_fault(
            "skipped-tool", f"a tool of type {format_value(entry.get('type'))} was not shown to the model"
        )

    def record_skipped_input(self, entry: JsonObjectReader) -> None:
        self._add_fault(
            "skipped-input", f"input of type {format_value(entry.get('type'))} was not shown to the model"
        )

    def _add_fault(self, kind: str, detail: str) -> None:
        self.count += 1
        if len(self._faults) < limits.MAX_IGNORED_INPUTS:
            self._faults[Fault(kind, "reported", detail)] = None
