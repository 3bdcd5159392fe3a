"""Exceptions for client, configuration and engine errors. Invalid model output is a `Fault` instead."""

from collections.abc import Collection
from typing import Literal


class RequestError(Exception):
    """An invalid request. The message names the field and the fix, and `param` is the field's path."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ImageRoleError(RequestError):
    """An image is in a message whose role is not in `roles`, the roles that support images."""

    def __init__(self, message: str, param: str, roles: Collection[str]) -> None:
        super().__init__(message, param)
        self.roles = roles


class PromptTooLongError(RequestError):
    """The prompt exceeds the context length.

    It carries both counts, since each API formats them differently.
    """

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, but the prompt has {tokens} "
            "and leaves no room for a reply. Shorten the messages or the tools.",
            "messages",
            "context_length_exceeded",
        )
        self.prompt_tokens = tokens
        self.context_length = context


class SetupError(Exception):
    """A configuration error at start-up. The message is one line with the cause and the fix."""


class UnknownTokenizerError(SetupError):
    """The model's tokenizer cannot be reproduced here, so only its engine can tokenize a prompt."""


class EngineUnavailableError(SetupError):
    """The engine is unreachable or still loading, so a later retry may succeed."""


EngineErrorKind = Literal[
    "unavailable",  # connection refused or dropped, crash or abort; retryable
    "overloaded",
    "timeout",
    "overflow",  # the prompt exceeds the engine's context length
    "grammar",  # the engine rejected the grammar
    "rejected",  # any other error response; not retryable
]


class EngineError(Exception):
    """An engine request failed. `reached` is False if no connection was established."""

    def __init__(
        self,
        error_kind: EngineErrorKind,
        message: str,
        *,
        reached: bool = True,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.error_kind = error_kind
        self.reached = reached
        self.retry_after = retry_after  # the engine's Retry-After header
