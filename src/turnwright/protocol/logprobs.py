"""Logprobs in the format of Chat Completions and Responses."""

from collections.abc import Iterable
from typing import Any

from turnwright.types.events import DecodedLogprob

# JSON has no -Infinity, which is the logprob of a token that a grammar masked.
_MIN_LOGPROB = -9999.0


def format_logprobs(tokens: Iterable[DecodedLogprob]) -> list[dict[str, Any]]:
    return [
        _format_logprob(token) | {"top_logprobs": [_format_logprob(other) for other in token.top]}
        for token in tokens
    ]


def _format_logprob(token: DecodedLogprob) -> dict[str, Any]:
    return {
        "token": token.data.decode(errors="replace"),
        "logprob": max(_MIN_LOGPROB, token.logprob),
        "bytes": list(token.data),
    }
