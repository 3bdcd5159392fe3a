"""Parsing and classification of upstream error responses. The messages imitate those of real providers."""

import json

import pytest

from turnwright.backends.chat.capabilities import find_max_tokens_bound
from turnwright.backends.http.errors import UpstreamHttpError


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens.",
        "prompt is too long: 213462 tokens > 200000 maximum",
        "Invalid request: Your request exceeded model token limit: 262144 (requested: 291351)",
        "Prompt exceeds max length",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Please reduce the length of the messages or completion.",
        "invalid params, context window exceeds limit",
        "Range of input length should be [1, 129024]",
        "Input is too long for requested model.",
        "prompt token count of 130000 exceeds the limit of 128000",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Trying to keep the first 9000 tokens when context the overflows. However, the model is loaded with "
        "context length of only 4096 tokens, which is not enough.",
        "request (2560 tokens) exceeds the available context size (1024 tokens), try increasing it",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
    ],
)
def test_provider_overflow_message_is_context_overflow(message):
    assert UpstreamHttpError(400, message).is_context_overflow


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "Invalid 'tools[0].function.name': string too long. Expected a string with maximum length 64."),
        (400, "The tool name is too long."),
        (400, "The function name exceeds the maximum allowed length."),
        (400, "[{'loc': ('body', 'x'), 'msg': 'Extra inputs', 'input': 'My prompt is too long.'}]"),
        (413, "Request too large on tokens per minute (TPM). Please reduce the length of the messages."),
        (429, "The prompt is too long for the queue."),
        (500, "Context size has been exceeded."),
        (500, "failed to create a context with context size 8192"),
    ],
)
def test_other_limit_message_is_not_context_overflow(status, message):
    assert not UpstreamHttpError(status, message).is_context_overflow


@pytest.mark.parametrize(
    ("prefix", "body"),
    [
        ("", {"error": {"message": "Param Incorrect", "param": "the real cause"}}),
        ("data:", {"error": {"message": "the real cause"}}),
        ("event:error\ndata: ", {"code": "InvalidParameter", "message": "the real cause"}),
        ("", {"error": {"message": "Provider returned error", "metadata": {"raw": "the real cause"}}}),
        ("", {"error": {"metadata": {"raw": json.dumps([{"error": {"message": "the real cause"}}])}}}),
        ("", {"message": {"detail": [{"loc": ["body", "x"], "input": "zebra", "msg": "the real cause"}]}}),
    ],
)
def test_nested_error_keeps_its_cause(prefix, body):
    error = UpstreamHttpError.from_response_body(f"{prefix}{json.dumps(body)}\n\n".encode(), 400)
    assert error.message.endswith("the real cause")
    assert "zebra" not in error.message


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("max_tokens is not valid: expected a value <= 16384, but got 32000. Request id: ab-20001-c", 16384),
        ("max_tokens (current value: 32000) must be between 0 and 4000", 4000),
        ("max_tokens is too large: 32000. This model supports at most 4096 completion tokens.", 4096),
        ("max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens", 8192),
        ("maxOutputTokens value of 32000 but the range is from 1 (inclusive) to 8193 (exclusive)", 8192),
        ("max_tokens must be less than 3000, since the prompt has 29768 tokens", None),
        ("top_k must be <= 100", None),
    ],
)
def test_max_tokens_bound_is_read_from_error(message, expected):
    assert find_max_tokens_bound(UpstreamHttpError(400, message), 32000) == expected
