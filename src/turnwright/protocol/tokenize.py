"""Parsing of /tokenize and /detokenize request bodies, which follow vLLM's format."""

from msgspec import Struct
from msgspec.structs import replace

from turnwright.protocol.chat_completions import read_request
from turnwright.protocol.json_reader import JsonObjectReader, build_mismatch_error
from turnwright.types.request import JsonObject, Request


class TokenizeTextRequest(Struct, frozen=True):
    text: str
    add_special_tokens: bool
    parse_special: bool  # tokenize the text of a special token as that token


def read_tokenize_request(body: JsonObject) -> TokenizeTextRequest | Request:
    """Parse a /tokenize `body`, which has either a `prompt` string or a Chat Completions request."""
    fields = JsonObjectReader(body)
    if fields.get("messages") is None:
        if fields.get("prompt") is None:
            raise fields.build_field_error("prompt", "is missing. Send it as a string, or send `messages`.")
        flags = (bool(fields.get_bool(key)) for key in ("add_special_tokens", "parse_special"))
        return TokenizeTextRequest(fields.require_string("prompt"), *flags)
    if fields.get("prompt") is not None:
        raise fields.build_field_error("prompt", "cannot be combined with `messages`. Send one of them.")
    request = read_request(body | {"add_generation_prompt": None})
    adds_generation_prompt = (
        fields.get_bool("add_generation_prompt") is not False or request.messages[-1].partial
    )
    return replace(request, add_generation_prompt=adds_generation_prompt)


def should_return_token_strs(body: JsonObject) -> bool:
    return bool(JsonObjectReader(body).get_bool("return_token_strs"))


def read_detokenize_request(body: JsonObject, vocabulary_size: int) -> list[int]:
    fields = JsonObjectReader(body)
    if fields.get("tokens") is None:
        raise fields.build_type_error("tokens", "an array of token ids")
    ids: list[int] = fields.get_array("tokens")
    for index, token in enumerate(ids):
        if type(token) is not int or not 0 <= token < vocabulary_size:
            raise build_mismatch_error(
                f"tokens[{index}]", f"a token id from 0 to {vocabulary_size - 1}", token
            )
    return ids
