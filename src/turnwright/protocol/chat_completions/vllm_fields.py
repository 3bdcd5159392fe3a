"""Parsing of vLLM's extension fields in a Chat Completions request."""

import re
from itertools import accumulate

import msgspec
from msgspec.structs import replace

from turnwright.protocol import limits
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.options import read_key
from turnwright.types.request import Request, ResponseFormat

# Each constraint's key in `structured_outputs`, mapped to its older top-level alias.
_GUIDED = {"json": "guided_json", "choice": "guided_choice", "regex": "guided_regex"}
_NOT_A_GROUP = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|[^()]", re.DOTALL)
_ANCHORED = re.compile(r"\^?((?:\\.|[^\\])*?)\$?", re.DOTALL)

# These are forwarded to a chat endpoint unchanged.
ENGINE_FIELDS = frozenset(
    {"ignore_eos", "min_tokens", "priority", "stop_token_ids", "structured_outputs", *_GUIDED.values()}
)


def apply_vllm_fields(request: Request, body: JsonObjectReader) -> Request:
    request = replace(
        request,
        response_format=_read_constraint(body, request.response_format),
        ignore_eos=bool(body.get_bool("ignore_eos")),
        min_tokens=body.get_int("min_tokens", 0, request.max_tokens or limits.MAX_TOKENS) or 0,
        stop_token_ids=_read_stop_ids(body),
        priority=body.get_int("priority", -limits.MAX_TOKENS, limits.MAX_TOKENS) or 0,
        return_token_ids=bool(body.get_bool("return_token_ids")),
    )
    if request.ignore_eos and (request.all_tools or request.response_format):
        raise body.build_field_error(
            "ignore_eos",
            "cannot be combined with `tools` or `response_format`, which need a stop token. Remove it.",
        )
    return request


def _read_stop_ids(body: JsonObjectReader) -> frozenset[int]:
    ids = body.get_array("stop_token_ids")
    if len(ids) > limits.MAX_STOP_IDS or not all(type(token_id) is int and token_id >= 0 for token_id in ids):
        raise body.build_field_error(
            "stop_token_ids", f"must be an array of at most {limits.MAX_STOP_IDS} token ids."
        )
    return frozenset(ids)


def _read_constraint(body: JsonObjectReader, response_format: ResponseFormat | None) -> ResponseFormat | None:
    options = body.get_object("structured_outputs")
    for key in ("grammar", "structural_tag", "disable_additional_properties"):
        if options.get(key):
            raise options.build_field_error(key, "is not supported. Use `json`, `choice` or `regex` alone.")
    sources = [(kind, options, kind) for kind in _GUIDED if options.get(kind) is not None]
    sources += [(kind, body, key) for kind, key in _GUIDED.items() if body.get(key) is not None]
    sources += [("json_object", options, "json_object")] if options.get_bool("json_object") else []
    for kind, owner, key in sources:
        if response_format:
            raise owner.build_field_error(
                key, "is a second format constraint in this request. Send only one."
            )
        response_format = _read_constraint_format(kind, owner, key)
    if options.data and not response_format:
        raise body.build_field_error(
            "structured_outputs", "needs `json`, `json_object`, `choice` or `regex`."
        )
    return response_format


def _read_constraint_format(kind: str, owner: JsonObjectReader, key: str) -> ResponseFormat:
    if kind == "json_object":
        return ResponseFormat("json_object")
    if kind == "json":
        schema = owner.get(key)
        try:
            schema = msgspec.json.decode(schema) if type(schema) is str else schema
        except msgspec.DecodeError, RecursionError:
            schema = None
        if type(schema) is not dict:
            raise owner.build_type_error(key, "a JSON Schema object, or the text of one")
        return ResponseFormat("json_schema", schema, "response")
    if kind == "choice":
        texts = owner.get_array(key)
        if not 0 < len(texts) <= limits.MAX_TEXT_CHOICES or any(type(text) is not str for text in texts):
            raise owner.build_field_error(key, f"must be an array of 1 to {limits.MAX_TEXT_CHOICES} strings.")
        return ResponseFormat("text", {"type": "string", "enum": texts})
    # The entire content must match, so the pattern's own anchors are redundant.
    inner = _ANCHORED.fullmatch(read_key(owner, key) or owner.require_name(key))
    if inner is None or not _is_balanced(inner[1]):
        raise owner.build_type_error(key, "a regular expression")
    return ResponseFormat("text", {"type": "string", "pattern": f"^(?:{inner[1]})$"})


def _is_balanced(pattern: str) -> bool:
    """Return whether every `)` in `pattern` has a `(`. An unmatched one would escape the anchored group
    around it.
    """
    steps = (1 if bracket == "(" else -1 for bracket in _NOT_A_GROUP.sub("", pattern))
    return all(depth >= 0 for depth in accumulate(steps))
