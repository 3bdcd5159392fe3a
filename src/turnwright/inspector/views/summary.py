"""A record's row in the list of requests."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from turnwright.inspector.record import RequestRecord
from turnwright.types.events import Finish

# The first product in a User-Agent, such as `claude-cli/2.1.0` or `OpenAI/Python`.
_PRODUCT = re.compile(r"[\w./+-]{0,48}", re.ASCII)
_MIN_MEASURED_SECONDS = 0.01


class Summary(Struct, frozen=True, kw_only=True):
    key: str
    request_id: str
    response_id: str | None
    time: float
    path: str
    model: str
    client: str  # the name of the API key
    user_agent: str
    status: int | None  # None while the request is running
    error: str | None
    finish_reason: str | None
    seconds: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    first_token_seconds: float | None
    tokens_per_second: float | None
    prefix: str | None
    faults: list[tuple[str, str]]  # distinct kinds and actions
    is_observed: bool
    capture_file: str
    turn_counts: dict[str, int]


def encode_summary(record: RequestRecord) -> bytes:
    """Return the summary of `record` as JSON, which is cached once the request has ended."""
    encoded = record.summary_json or msgspec.json.encode(build_summary(record))
    if not record.is_running:
        record.summary_json = encoded
    return encoded


def build_summary(record: RequestRecord) -> Summary:
    fields, finishes = record.log_fields, record.finishes.values()
    if usages := [choice.turn.get_usage() for choice in record.running_choices]:
        generated = sum(usage.completion_tokens for usage in usages)
        fields = {"prompt_tokens": usages[0].prompt_tokens or None, "completion_tokens": generated} | fields
    is_observed = "observed" in fields
    faults = (fault for finish in finishes for fault in finish.faults if not fault.is_notice)
    product = _PRODUCT.match(record.user_agent)
    return Summary(
        key=record.key,
        request_id=record.request_id,
        response_id=fields.get("response_id"),
        time=record.time,
        path=record.path.encode(errors="replace").decode(),
        model=get_model_name(record),
        client=record.tenant,
        user_agent=product[0] if product else "",
        status=fields.get("status"),
        error=fields.get("error"),
        finish_reason=fields.get("finish"),
        seconds=fields.get("seconds"),
        prompt_tokens=fields.get("prompt_tokens"),
        cached_tokens=fields.get("cached_tokens"),
        completion_tokens=fields.get("completion_tokens"),
        first_token_seconds=fields.get("first_token_seconds"),
        tokens_per_second=_compute_token_rate(record),
        prefix=fields.get("prefix"),
        faults=list(
            dict.fromkeys((fault.kind, "observed" if is_observed else fault.action) for fault in faults)
        ),
        is_observed=is_observed,
        capture_file=record.capture_file,
        turn_counts=_count_turns(() if is_observed else finishes) | {"total": len(finishes)},
    )


def get_model_name(record: RequestRecord) -> str:
    """Return the model's name. The log has "other" for a name that is only forwarded to a chat endpoint."""
    name, turns = str(record.log_fields.get("model", "")), record.turns
    return turns[0].model_name[:200] if turns and name == "other" else name


def _compute_token_rate(record: RequestRecord) -> float | None:
    """Return the tokens generated per second after the first, or None if too little time has passed."""
    first_token_seconds = record.log_fields.get("first_token_seconds")
    if first_token_seconds is None or record.generation_seconds is None:
        return None
    seconds = record.generation_seconds - first_token_seconds
    token_count = record.log_fields.get("completion_tokens", 0) - 1
    return round(token_count / seconds, 1) if token_count > 0 and seconds >= _MIN_MEASURED_SECONDS else None


def _count_turns(finishes: Iterable[Finish]) -> dict[str, int]:
    counts = {"repaired": 0, "resumed": 0, "failed": 0}
    for finish in finishes:
        actions = {fault.action for fault in finish.faults}
        counts["repaired"] += "repaired" in actions
        counts["resumed"] += not actions.isdisjoint(("resumed", "forced"))
        counts["failed"] += finish.failure is not None
    return counts
