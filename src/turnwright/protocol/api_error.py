"""The API-independent form of an error response."""

from msgspec import Struct

from turnwright.types.errors import PromptTooLongError, RequestError
from turnwright.types.events import TurnFailure

OVERFLOW = "context_length_exceeded"

_FAILURE_STATUS = {
    "invalid_tool_call": 502,
    "invalid_response_format": 502,
    "engine_error": 502,
    "engine_unavailable": 503,
    "engine_overloaded": 429,
    "engine_timeout": 504,
    OVERFLOW: 400,
}


class ApiError(Struct, frozen=True):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    overflow: tuple[int, int] | None = None  # (prompt tokens, context length), if counted locally

    @classmethod
    def from_cause(cls, cause: RequestError | TurnFailure) -> ApiError:
        if isinstance(cause, TurnFailure) and (details := cause.endpoint):
            return cls(details.status, cause.message, details.code or cause.code, details.param)
        if isinstance(cause, TurnFailure):
            return cls(_FAILURE_STATUS[cause.code], cause.message, cause.code)
        overflow = (
            (cause.prompt_tokens, cause.context_length) if isinstance(cause, PromptTooLongError) else None
        )
        return cls(400, str(cause), cause.code, cause.param, overflow)
