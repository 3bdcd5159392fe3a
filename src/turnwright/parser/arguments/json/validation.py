"""Classifies complete JSON text as valid, valid after an unambiguous repair, or invalid."""

from msgspec.structs import replace

from turnwright.parser.arguments.json.normalization import normalize_json
from turnwright.parser.arguments.json.syntax_repair import repair_syntax
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.schema.checking import find_schema_violation
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import (
    NOT_JSON,
    WHITESPACE,
    InvalidJsonError,
    decode_well_formed_json,
    is_json,
)

_INNER_JSON_PREFIX = "in a string that must hold JSON, "


def validate_or_repair(
    text: str, schema_node: SchemaNode, *, repair: bool, closed: bool = True, inner: bool = False
) -> ValidArguments | InvalidArguments:
    """Validate `text`, an object or array without surrounding whitespace, and repair it if `repair` is true.

    Brackets are repaired only if the model `closed` the call. `inner` is true for JSON inside a string.
    """
    if text.endswith(("}", "]")) and is_json(text):
        well_formed = ValidArguments(text)
    elif repair and (repaired := repair_syntax(text, schema_node, closed=closed, inner=inner)):
        well_formed = repaired
    else:
        return InvalidArguments("bad-json", NOT_JSON)
    # Only the tool parses JSON inside a string, so strict decoding does not apply.
    if inner and schema_node.is_unconstrained:
        return well_formed
    result = _validate_json(well_formed.text, schema_node, repair)
    if isinstance(result, InvalidArguments):
        return result
    return replace(result, repairs=well_formed.repairs + result.repairs)


def is_valid(text: str, schema_node: SchemaNode) -> bool:
    """Return whether `text`, JSON of any type, satisfies `schema_node` with no repair."""
    if not is_json(text):
        return False
    result = _validate_json(text, schema_node, repair=False)
    return isinstance(result, ValidArguments) or bool(result.ambiguities)


def is_final(text: str, schema_node: SchemaNode, repair: bool) -> bool:
    """Return whether `text`, JSON of any type, is delivered unchanged under `schema_node`, with no resume."""
    return is_json(text) and _validate_json(text, schema_node, repair) == ValidArguments(text)


def _validate_json(text: str, schema_node: SchemaNode, repair: bool) -> ValidArguments | InvalidArguments:
    """Validate the well-formed `text` against `schema_node`. With `repair`, normalize it first."""
    checker = _InnerJsonChecker(repair)
    result = ValidArguments(text)
    try:
        value = decode_well_formed_json(text)
        if not schema_node.is_unconstrained and (repair or schema_node.has_content):
            normalized = normalize_json(text, value, schema_node, checker.check_string)
            if repair and normalized.repairs:
                result, value = normalized, decode_well_formed_json(normalized.text)
    except InvalidJsonError as error:
        return InvalidArguments("bad-json", str(error))
    if checker.error:
        return InvalidArguments(checker.error.kind, _INNER_JSON_PREFIX + checker.error.detail)
    if cause := find_schema_violation(schema_node, value):
        return InvalidArguments("bad-arguments", cause, text=result.text)
    if checker.is_suspicious:
        detail = "a string that is described as JSON does not parse"
        return InvalidArguments("bad-json", detail, text=result.text, ambiguities=("described json",))
    return result


class _InnerJsonChecker:
    """Checks the strings whose schema says that they hold JSON."""

    def __init__(self, repair: bool) -> None:
        self._repair = repair
        self.error: InvalidArguments | None = None
        self.is_suspicious = False

    def check_string(self, value: str, schema_node: SchemaNode) -> str:
        """Return the string `value`, repaired if `schema_node` declares it as JSON, and record any error."""
        content = value.strip(WHITESPACE)
        if schema_node.content is None or not content.startswith(("{", "[")):
            return value
        # A description also covers JSON with comments, query languages, and input for a validator.
        if schema_node.is_content_inferred:
            self.is_suspicious |= not is_json(content)
            return value
        result = validate_or_repair(content, schema_node.content, repair=self._repair, inner=True)
        if isinstance(result, InvalidArguments):
            self.error = self.error or result
            return value
        return value.replace(content, result.text, 1)
