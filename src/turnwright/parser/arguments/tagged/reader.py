"""Reads tagged arguments, where each value has its own opening and closing tag."""

from bisect import bisect_right

from msgspec.structs import replace

from turnwright.parser.arguments.json.reader import JsonReader
from turnwright.parser.arguments.json_builder import JsonBuilder
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.parser.arguments.value_conversion import ValueWriter
from turnwright.schema.checking import CheckedSchema

CDATA_START, CDATA_END = "<![CDATA[", "]]>"


class CdataDecoder:
    """Unwraps one streamed value. It buffers only text that may be a CDATA start or end marker."""

    def __init__(self) -> None:
        self._buffer = ""
        self._is_wrapped: bool | None = None

    def feed(self, text: str) -> str:
        """Append `text` and return the part that is known to belong to the value."""
        text, self._buffer = self._buffer + text, ""
        if self._is_wrapped is None:
            if CDATA_START.startswith(text) and text != CDATA_START:
                self._buffer = text
                return ""
            self._is_wrapped, text = text.startswith(CDATA_START), text.removeprefix(CDATA_START)
        if self._is_wrapped:
            text, self._buffer = text[: -len(CDATA_END)], text[-len(CDATA_END) :]
        return text

    def close(self) -> str | None:
        """Return the remainder of the value, or None if its CDATA section is unterminated."""
        if self._is_wrapped:
            return "" if self._buffer == CDATA_END else None
        return self._buffer


# A shorter object or array is regenerated from its start.
_LONG_VALUE_LENGTH = 256


class TaggedReader:
    """Converts tagged arguments to JSON. Each method returns the text that has just become final."""

    def __init__(self, schema: CheckedSchema | None, repair: bool) -> None:
        self._schema = schema
        self._json = JsonBuilder(schema, repair, nested=False)
        self._value: ValueWriter | None = None
        self._key = ""
        self._keys: set[str] = set()
        self._ends: list[int] = []  # the JSON offset after each complete argument
        self._raw_chunks: list[str] = []  # the raw chunks of the open value
        # By argument index, the JSON offset and raw text of each long object or array.
        self._containers: dict[int, tuple[int, str]] = {}

    def open_argument(self, key: str, json_type: str | None) -> str:
        """Start the argument `key`. `json_type` is the type in its tag: "string", another word, or None."""
        self._key = key = self._json.resolve_key(key, self._json.root_node, self._keys)
        self._value = self._json.create_value_writer(self._json.root_node.get_declared_member(key), json_type)
        return self._json.start_entry(len(self._ends), key)

    def feed(self, text: str) -> str:
        assert self._value
        self._raw_chunks.append(text)
        return self._json.write(self._value.feed(text))

    def close_argument(self) -> str:
        assert self._value
        value, self._value = self._value, None
        start, final = (
            self._json.length,
            self._json.end_unquoted_value(value, self._json.root_node, self._key),
        )
        if len(self._json.parts[-1]) >= _LONG_VALUE_LENGTH and self._json.parts[-1].startswith(("{", "[")):
            self._containers[len(self._ends)] = start, "".join(self._raw_chunks)
        self._raw_chunks.clear()
        self._ends.append(self._json.length)
        return final

    def flush(self) -> str:
        """Return "", because `close_argument` has already released each valid argument."""
        return ""

    def finish(self, closed: bool) -> ValidArguments | InvalidArguments:
        """Return the validation result. Unless the model `closed` the call, the arguments are incomplete."""
        unfinished = None if closed else "the call was not closed"
        result = self._json.finish("a value was not closed" if self._value else unfinished)
        if isinstance(result, ValidArguments):
            return result
        keep = bisect_right(self._ends, result.keep_length)
        return self._truncate_inside_value(replace(result, keep_length=keep))

    def finish_as_invalid(self) -> InvalidArguments:
        """Return an invalid result for a call whose markup after the arguments is malformed."""
        result = self.finish(closed=False)
        assert isinstance(result, InvalidArguments)
        return result

    def _truncate_inside_value(self, error: InvalidArguments) -> InvalidArguments:
        """Return `error` with its resume offset moved inside a long, well-formed value that violates its
        schema.
        """
        if error.keep_length not in self._containers:
            return error
        start, raw_text = self._containers[error.keep_length]
        reader = JsonReader(self._schema, repair=False)
        reader.feed("".join(self._json.parts)[:start] + raw_text + "}")
        inner = reader.finish(closed=True)
        if isinstance(inner, ValidArguments) or inner.text is None or len(inner.remainder.containers) < 2:
            return error
        if inner.keep_length <= start:
            return error
        return replace(
            error,
            value_keep_length=inner.keep_length - start,
            remainder=inner.remainder,
            missing_keys=inner.missing_keys,
        )
