"""Builds JSON from arguments in a tag-based format, and validates it with a `JsonReader`."""

from json.encoder import encode_basestring

from msgspec.structs import replace

from turnwright.parser.arguments.json.reader import JsonReader
from turnwright.parser.arguments.results import FaultRecord, InvalidArguments, Repair, ValidArguments
from turnwright.parser.arguments.value_conversion import AmbiguousValue, ValueWriter, find_valid_typing
from turnwright.schema.checking import CheckedSchema
from turnwright.schema.nodes import UNCONSTRAINED, SchemaNode


class JsonBuilder:
    """Accumulates JSON text. Each writing method returns the text that has just become final."""

    def __init__(self, schema: CheckedSchema | None, repair: bool, nested: bool) -> None:
        self.root_node = schema.root_node if schema else UNCONSTRAINED
        self._repair = repair
        self._reader = JsonReader(schema, repair, nested=nested)
        self._repairs: list[Repair] = []
        self._faults: dict[FaultRecord, None] = {}
        self._ambiguous_values: list[tuple[int, str, str, SchemaNode, str | None]] = []
        self.parts: list[str] = []
        self.length = 0
        self.write("{")

    def write(self, text: str) -> str:
        self.parts.append(text)
        self.length += len(text)
        return self._reader.feed(text)

    def resolve_key(self, key: str, parent: SchemaNode, earlier_keys: set[str]) -> str:
        """Return the key to write for `key` in an object with the schema `parent`, and add it to
        `earlier_keys`.
        """
        if self._repair and (declared_key := parent.resolve_key(key, earlier_keys)) != key:
            self._repairs.append("key-spelling")
            key = declared_key
        earlier_keys.add(key)
        return key

    def start_entry(self, index: int, key: str | None) -> str:
        return self.write((", " if index else "") + ("" if key is None else f"{encode_basestring(key)}: "))

    def create_value_writer(self, schema_node: SchemaNode, json_type: str | None = None) -> ValueWriter:
        return ValueWriter(schema_node, json_type, self._repair)

    def end_value(self, text: str) -> str:
        """Write the last `text` of a value and release it immediately, because a tag has ended the value."""
        return self.write(text) + self.flush()

    def flush(self) -> str:
        return self._reader.flush()

    def end_unquoted_value(self, value: ValueWriter, parent: SchemaNode, key: str | None) -> str:
        text = value.close()
        self._repairs += value.repairs
        self._faults |= dict.fromkeys(value.faults)
        if alternative := value.get_alternative_json(text):
            self._ambiguous_values.append((self.length, text, alternative, parent, key))
        return self.end_value(text)

    def finish(self, unfinished: str | None, closing_bracket: str = "}") -> ValidArguments | InvalidArguments:
        """Close the JSON and return the validation result, with any resume offset in JSON characters.

        `unfinished` is the reason why the arguments are incomplete, or None. The end of the call closes only
        the innermost container. Repair must close any others.
        """
        if unfinished is None:
            self.write(closing_bracket)
        result = self._reader.finish_as_invalid() if unfinished else self._reader.finish(closed=True)
        violates_schema = isinstance(result, InvalidArguments) and result.kind == "bad-arguments"
        if violates_schema and result.text == (text := "".join(self.parts)):
            result = self._try_alternative_types(text) or result
        if isinstance(result, ValidArguments):
            valid = ValidArguments.from_repairs(result.text, (*self._repairs, *result.repairs))
            return replace(valid, faults=tuple(self._faults))
        return replace(result, detail=unfinished or result.detail, escaped_quote="")

    def _try_alternative_types(self, text: str) -> ValidArguments | None:
        unreleased = [
            AmbiguousValue(
                start, chosen, alternative, [] if key is None else parent.list_member_by_branch(key)
            )
            for start, chosen, alternative, parent, key in self._ambiguous_values
            if start >= self._reader.released_length
        ]
        valid = find_valid_typing(text, unreleased, self.root_node)
        return None if valid is None else ValidArguments(valid)
