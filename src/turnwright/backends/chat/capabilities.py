"""What a chat endpoint accepts for one model, as learned from its responses and errors."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from turnwright.backends.chat.adaptations import MISSING_REASONING, Adaptation
from turnwright.backends.chat.response_reader import REASONING_FIELDS
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.types.request import JsonObject

_MAX_REJECTED_FIELDS = 64
# Another model may be loaded under the same name. Learning an adaptation again costs one rejected request.
_ADAPTATION_LIFETIME_SECONDS = 600.0
# Ollama rejects `reasoning_effort` with "does not support thinking" or "invalid reasoning value".
_FIELD_ALIASES = {"reasoning_effort": "support thinking|reasoning value|think value"}
_LIMIT_FIELD = re.compile(r"max.(completion.|output.|new.)?tokens|maxOutputTokens", re.IGNORECASE)
_UPPER_BOUND = re.compile(
    r"(?:<=?|>|≤|less than(?: or equal to)?|at most|up to|between \d+ and|from \d+(?: \(inclusive\))? to"
    r"|[\[(]\d+,|limited to|exceeds?|maximum(?: value)?(?: of| is)?|greater than) ?[`'\"]?(\d{2,9})\b"
    r"( \(exclusive\))?",
    re.IGNORECASE,
)
_OUT_OF_RANGE = re.compile(r"too (large|high|big)|range|exceed|above|greater|less than|limit", re.IGNORECASE)
_PROMPT_WORDS = re.compile(r"prompt|input|messages", re.IGNORECASE)


@dataclass(slots=True)
class EndpointCapabilities:
    # Until a response shows which field the endpoint uses, reasoning is sent in the two common ones.
    reasoning_fields: tuple[str, ...] = REASONING_FIELDS[:2]
    begins_in_thinking: bool = False  # the prompt ends with `<think>`, so the content has only `</think>`
    rejected_fields: set[str] = field(default_factory=set)  # keys from `format_field_key`
    max_output_tokens: int | None = None
    # Endpoints have stricter rules in thinking mode, so the key includes whether the model may think.
    _expiry_times: dict[tuple[Adaptation, bool], float] = field(default_factory=dict)

    def record_reasoning_fields(self, names: Collection[str]) -> None:
        """Store `names` as the endpoint's reasoning fields, preferring message fields to a content part."""
        if names:
            self.reasoning_fields = tuple(name for name in REASONING_FIELDS if name in names) or tuple(names)

    def record_rejected_fields(self, keys: Collection[str]) -> None:
        if len(self.rejected_fields) < _MAX_REJECTED_FIELDS:
            self.rejected_fields.update(keys)

    def record_adaptations(self, adaptations: Collection[Adaptation], may_think: bool) -> None:
        expiry_time = time.monotonic() + _ADAPTATION_LIFETIME_SECONDS
        # A new dict, since another thread may be reading the old one.
        self._expiry_times = self._expiry_times | {
            (adaptation, may_think): expiry_time for adaptation in adaptations if adaptation.is_remembered
        }

    def get_adaptations(self, may_think: bool) -> frozenset[Adaptation]:
        now = time.monotonic()
        return frozenset(
            adaptation
            for (adaptation, learned_mode), expiry_time in self._expiry_times.items()
            if learned_mode == may_think and now < expiry_time
        )


def format_field_key(key: str, value: object) -> str:
    """Return a key such as `reasoning_effort="none"`. An endpoint may reject one value but not another."""
    return f"{key}={msgspec.json.encode(value)[:200].decode(errors='ignore')}"


def find_rejected_fields(error: UpstreamHttpError, optional_fields: JsonObject) -> list[str]:
    """Return the keys of `optional_fields`, which Turnwright added, that `error` rejects by name."""
    if error.status not in (400, 422) or re.search(MISSING_REASONING, error.cause, re.IGNORECASE):
        return []
    keys = [
        key
        for key in optional_fields
        if re.search(rf"\b({re.escape(key)}|{_FIELD_ALIASES.get(key, '(?!)')})\b", error.cause)
    ]
    # "Use `reasoning` and not `reasoning_content`" names both, so they are omitted one at a time.
    return [key for key in keys if key != "reasoning" or "reasoning_content" not in keys]


def find_max_tokens_bound(error: UpstreamHttpError, max_tokens: int) -> int | None:
    """Return the model's output limit, if `error` states one that is below the requested `max_tokens`."""
    # With a prompt in the message, the bound is on the sum of both, and applies to this request only.
    if not _LIMIT_FIELD.search(error.cause) or _PROMPT_WORDS.search(error.cause.replace("Input should", "")):
        return None
    bounds = (int(digits) - bool(exclusive) for digits, exclusive in _UPPER_BOUND.findall(error.cause))
    return max((bound for bound in bounds if bound < max_tokens), default=None)


def is_max_tokens_rejected(error: UpstreamHttpError, max_tokens: int) -> bool:
    """Return whether `error` says that `max_tokens` is too large, alone or together with the prompt."""
    if error.is_context_overflow and str(max_tokens) in error.cause:
        return True
    return bool(_LIMIT_FIELD.search(error.cause) and _OUT_OF_RANGE.search(error.cause))
