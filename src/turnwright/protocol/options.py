"""Parsing of the options that the three APIs and `--defaults` share."""

import re

from turnwright.protocol import limits
from turnwright.protocol.body import decode_body
from turnwright.protocol.json_reader import JsonObjectReader, build_mismatch_error, get_first_non_null
from turnwright.protocol.thinking import THINKING_FIELDS, read_template_arguments, read_thinking
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.request import RequestDefaults, ResponseFormat, Sampling

SAMPLING_FIELDS = frozenset(Sampling.__struct_fields__)
SAMPLING_ALIASES = frozenset({"repeat_penalty"})  # the name in llama.cpp and Ollama
OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")

# Engines reject `top_p=0`. This value is equivalent: it keeps only the most likely token.
_MIN_TOP_P = 1e-6
_TOKEN_ID = re.compile(r"[0-9]{1,9}")


def read_sampling(body: JsonObjectReader) -> Sampling:
    top_p = body.get_float("top_p", 0, 1)
    top_k = body.get_int("top_k", -1, limits.MAX_TOKENS)
    return Sampling(
        temperature=body.get_float("temperature", 0, 2),
        top_p=None if top_p is None else max(top_p, _MIN_TOP_P),
        top_k=None if top_k is None else max(top_k, 0),
        min_p=body.get_float("min_p", 0, 1),
        repetition_penalty=get_first_non_null(
            *(body.get_float(key, 0.01, 10) for key in ("repetition_penalty", "repeat_penalty"))
        ),
        presence_penalty=body.get_float("presence_penalty", -2, 2),
        frequency_penalty=body.get_float("frequency_penalty", -2, 2),
        seed=body.get_int("seed", -(2**63), 2**63 - 1),
        logit_bias=_read_logit_bias(body),
    )


def _read_logit_bias(body: JsonObjectReader) -> dict[int, float] | None:
    biases = body.get_object("logit_bias")
    if len(biases.data) > limits.MAX_BIASED_TOKENS:
        raise body.build_field_error("logit_bias", f"may name at most {limits.MAX_BIASED_TOKENS} tokens.")
    bias_by_id = {}
    for key in biases.data:
        if not _TOKEN_ID.fullmatch(key):
            raise build_mismatch_error("logit_bias", "keyed by token ids", key)
        if (bias := biases.get_float(key, -100, 100)) is not None:
            bias_by_id[int(key)] = bias
    return bias_by_id or None


def read_output_limit(body: JsonObjectReader, *keys: str) -> int | None:
    limit: int | None = get_first_non_null(*(body.get_int(key, 1, limits.MAX_TOKENS) for key in keys))
    return limit


def read_stop(body: JsonObjectReader, key: str) -> tuple[str, ...]:
    value = body.get(key)
    if value is None:
        return ()
    strings = value if type(value) is list else [value]
    if len(strings) > limits.MAX_STOP_STRINGS:
        raise body.build_field_error(
            key, f"may have at most {limits.MAX_STOP_STRINGS} strings, not {len(strings)}."
        )
    for string in strings:
        if type(string) is not str:
            raise body.build_field_error(key, "must be a string or an array of strings.")
        if len(string) > limits.MAX_STOP_CHARACTERS:
            raise body.build_field_error(
                key, f"may contain strings of at most {limits.MAX_STOP_CHARACTERS} characters."
            )
    return tuple(filter(None, strings))


def read_key(body: JsonObjectReader, key: str) -> str | None:
    """Return the client's identifier at `key` for a conversation, tenant or tool namespace, or
    None if empty.
    """
    value = body.get_string(key)
    if value and len(value) > limits.MAX_KEY_CHARACTERS:
        raise body.build_field_error(key, f"may have at most {limits.MAX_KEY_CHARACTERS} characters.")
    return value or None


def read_schema_format(spec: JsonObjectReader, name: str | None) -> ResponseFormat:
    """Parse the JSON Schema response format in `spec`. The schema is enforced regardless of `strict`."""
    spec.get_bool("strict")
    schema = spec.get_dict("schema")
    if schema is None:
        raise spec.build_type_error("schema", "a JSON Schema object")
    return ResponseFormat("json_schema", schema, name)


_KNOWN = SAMPLING_FIELDS | SAMPLING_ALIASES | THINKING_FIELDS | set(OUTPUT_LIMIT_FIELDS)


def read_defaults(text: str) -> RequestDefaults:
    """Parse the JSON `text` of `--defaults`, and raise SetupError if it is invalid."""
    try:
        fields = JsonObjectReader(decode_body(text.encode(errors="replace")))
        fields.reject_unknown_fields(_KNOWN)
        fields.get_object("reasoning").reject_unknown_fields(("context", "effort", "enabled", "max_tokens"))
        if type(fields.get("thinking")) is dict:
            fields.get_object("thinking").reject_unknown_fields(("budget_tokens", "effort", "keep", "type"))
        return RequestDefaults(
            sampling=read_sampling(fields),
            thinking=read_thinking(fields),
            max_tokens=read_output_limit(fields, *OUTPUT_LIMIT_FIELDS),
            template_arguments=read_template_arguments(fields),
        )
    except RequestError as error:
        raise SetupError(
            f"--defaults: {error} It takes sampling, output limit and thinking fields, "
            'as in {"temperature": 0.6, "max_tokens": 8192}.'
        ) from None
