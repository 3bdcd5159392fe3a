"""Reads tool call arguments that the model generates as one JSON object."""

import re

from msgspec.structs import replace

from turnwright.parser.arguments.json.lenient_parsing import find_first_error, is_quotation_start
from turnwright.parser.arguments.json.stream_validator import JsonStreamValidator, ResumePoint
from turnwright.parser.arguments.json.validation import validate_or_repair
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.schema.checking import CheckedSchema, check_schema
from turnwright.schema.nodes import UNCONSTRAINED, SchemaNode
from turnwright.schema.strict_json import WHITESPACE, is_json
from turnwright.types.request import JsonObject

_TAIL = WHITESPACE + ",}]"
_OBJECT_END = re.compile(r"[\s,]*(?:}|$)")


class JsonReader:
    """Streams and validates one JSON object. Streamed text is a prefix of any repaired or resumed result."""

    def __init__(self, schema: CheckedSchema | None, repair: bool, *, nested: bool = True) -> None:
        self._schema_node = schema.root_node if schema else UNCONSTRAINED
        self._repair = repair
        self._nested = nested
        self._scanner = JsonStreamValidator(self._schema_node, repair, nested)
        self._fed: list[str] = []

    @property
    def in_long_string(self) -> bool:
        """Whether a string is streaming, so that any further text except a quote is released immediately."""
        return self._scanner.streaming

    @property
    def released_length(self) -> int:
        return self._scanner.final_point.offset

    def feed(self, text: str) -> str:
        """Append `text` and return the JSON that no later repair or resume can change."""
        self._fed.append(text)
        return self._scanner.feed(text)

    def flush(self) -> str:
        """Release and return all complete values. Used for input kept by a resume."""
        return self._scanner.flush()

    def finish(self, closed: bool) -> ValidArguments | InvalidArguments:
        """Return the validation result. Brackets are repaired only if the model `closed` the call.

        If `b` must be a number, `{"a": 1, "b": "x"}` is invalid, and a resume keeps `{"a": 1`.
        """
        fed = "".join(self._fed)
        final = self._scanner.final_point
        released, repairs = self._scanner.get_released_text()
        text = released + fed[final.offset :] if repairs else fed
        result = _read_object(text, self._schema_node, self._repair, closed)
        if result.text is not None and not result.text.startswith(released):
            result = InvalidArguments(
                "bad-json", "it is not valid JSON, and the repair would change what was sent"
            )
        if isinstance(result, ValidArguments):
            return ValidArguments.from_repairs(result.text, repairs + result.repairs)
        last_valid = (
            self._find_point_before_trailing_text(fed)
            if result.text is None
            else self._find_last_valid_point(fed, result.text)
        )
        point = max(final, last_valid, key=_get_offset)
        ended_there = result.text is not None and _OBJECT_END.match(fed, point.offset)
        space = " " * fed.startswith(' "', point.offset)
        keys = point.container.schema_node.properties if point.container else ()
        is_unescaped_quote = (
            point.in_string
            and result.text is None
            and is_quotation_start(fed, point.offset + len(space), keys)
        )
        return replace(
            result,
            keep_length=point.offset,
            remainder=point.get_partial_state(),
            missing_keys=point.list_missing_keys() if ended_there else (),
            escaped_quote=f'{space}\\"' if is_unescaped_quote else "",
        )

    def finish_as_invalid(self) -> InvalidArguments:
        """Return an invalid result for a call whose markup after the arguments is malformed."""
        result, point = self.finish(closed=False), self._scanner.final_point
        if isinstance(result, InvalidArguments):
            return result
        return InvalidArguments(
            "bad-json", "the call was not closed", point.offset, point.get_partial_state()
        )

    def _find_point_before_trailing_text(self, fed: str) -> ResumePoint:
        """Return the resume point after the last value, if `fed` is a complete object plus text without
        quotes.

        A regenerated value may differ from the original, so as many values as possible are kept.
        """
        start = len(fed) - len(fed.lstrip(WHITESPACE))
        end = start + (find_first_error(fed[start:]) or 0)
        # An unrepaired surplus bracket may mean that a token inside the object is missing.
        if end <= start or '"' in fed[end:] or fed.startswith(("}", "]"), end) or not is_json(fed[:end]):
            return self._scanner.final_point
        scanner = JsonStreamValidator(self._schema_node, self._repair, self._nested)
        # The trailing text may be the last string's final token, swapped with the closing quote.
        quote_offset = len(fed[:end].rstrip(_TAIL).removesuffix('"'))
        scanner.feed(fed[:quote_offset])
        if point := scanner.get_point_in_string():
            return point
        scanner.feed(fed[quote_offset:end])
        scanner.flush()
        return scanner.final_point

    def _find_last_valid_point(self, fed: str, repaired: str) -> ResumePoint:
        """Return the last resume point in `fed` before a schema violation, given its well-formed form
        `repaired`.

        Repairable errors may be kept, since the next reader repairs them again. The offset is mapped from the
        end, where the two texts differ only in closing brackets.
        """
        scanner = JsonStreamValidator(self._schema_node, self._repair, self._nested)
        scanner.feed(repaired)
        fed_end, repaired_end = len(fed.rstrip(_TAIL)), len(repaired.rstrip(_TAIL))
        shift = fed_end - repaired_end
        start, end = sorted((scanner.last_valid_point.offset, repaired_end))
        if (
            not scanner.last_valid_point.length
            or start + shift < 0
            or fed[start + shift : end + shift] != repaired[start:end]
        ):
            return self._scanner.last_valid_point
        return replace(scanner.last_valid_point, offset=scanner.last_valid_point.offset + shift)


def repair_arguments(text: str, schema: JsonObject | None) -> ValidArguments | InvalidArguments:
    """Validate and repair `text`, the complete arguments of a closed call, against `schema` without
    streaming.
    """
    checked = None if schema is None else check_schema(schema, "schema")
    result = _read_object(text, checked.root_node if checked else UNCONSTRAINED, repair=True, closed=True)
    if isinstance(result, ValidArguments):
        return ValidArguments.from_repairs(result.text, result.repairs)
    if result.text is not None and result.ambiguities:
        return ValidArguments(result.text)
    # Only a streaming reader can compute the resume offset.
    reader = JsonReader(checked, repair=True)
    reader.feed(text)
    return reader.finish(closed=True)


def _read_object(
    text: str, schema_node: SchemaNode, repair: bool, closed: bool
) -> ValidArguments | InvalidArguments:
    text = text.strip(WHITESPACE) or ("{}" if closed else "")
    if not text.startswith("{"):
        return InvalidArguments("bad-json", "it is not a JSON object")
    return validate_or_repair(text, schema_node, repair=repair, closed=closed)


def _get_offset(point: ResumePoint) -> int:
    return point.offset
