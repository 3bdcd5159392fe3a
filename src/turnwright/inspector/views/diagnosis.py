"""The findings at the top of a request's page: what happened, and why."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from turnwright.inspector.record import RequestRecord
from turnwright.inspector.views.exchange import Exchange
from turnwright.inspector.views.parameters import REMAINING_CONTEXT, Parameter
from turnwright.inspector.views.prompt import PrefixComparison
from turnwright.types.events import Fault, FaultAction, Finish

Level = Literal["error", "warning", "fixed", "info"]
Tab = Literal["output", "prompt", "parameters", "request", "response"]

_ACTIONS: dict[FaultAction, tuple[Level, str]] = {
    "repaired": ("fixed", "Repaired without another request"),
    "resumed": ("fixed", "Resumed"),
    "forced": ("fixed", "Forced to continue"),
    "forwarded": ("warning", "Forwarded as generated"),
    "dropped": ("warning", "Dropped from the response"),
    "withheld": ("warning", "Withheld from the client"),
    "cancelled": ("warning", "Generation cancelled"),
    "loosened": ("warning", "Grammar relaxed"),
    "reported": ("info", "Reported only"),
    "failed": ("error", "No attempt was valid"),
}
_CLIENT_DISCONNECTED = 499
# Engines cache in blocks of up to this many tokens, so a shorter prefix may never be cached.
_MIN_CACHED_TOKENS = 256


class Finding(Struct, frozen=True):
    level: Level
    title: str
    text: str
    tab: Tab | None = None  # where the evidence is


def list_findings(
    record: RequestRecord, exchange: Exchange, parameters: list[Parameter], prefix: PrefixComparison | None
) -> list[Finding]:
    """Return the findings about `record`, with the cause of an error or a truncation first."""
    finishes, is_observed = list(record.finishes.values()), "observed" in record.log_fields
    findings = list(_iter_request_findings(record, exchange))
    if truncated := next((finish for finish in finishes if finish.reason == "length"), None):
        findings.append(_describe_truncation(truncated, parameters))
    faults = [fault for finish in finishes for fault in finish.faults]
    findings += (_describe_fault(fault, is_observed) for fault in faults if not fault.is_notice)
    is_healthy = finishes and not findings
    findings += _iter_cache_findings(record, prefix)
    if is_healthy:
        findings.append(_describe_normal_end(finishes[0], exchange))
    findings += (
        Finding("info", f"Notice: {fault.kind}", _to_sentence(fault.detail), "request")
        for fault in faults
        if fault.is_notice
    )
    return [
        Finding(finding.level, f"{finding.title} ({count} times)", finding.text, finding.tab)
        if count > 1
        else finding
        for finding, count in Counter(findings).items()
    ]


def _iter_request_findings(record: RequestRecord, exchange: Exchange) -> Iterator[Finding]:
    status = record.log_fields.get("status")
    if error := exchange.error:
        if status == 200:
            title = "The response failed after its status was sent"
        else:
            title = f"{'Rejected' if error.status < 500 else 'Failed'} with {error.status}"
        title += f": {error.code}" if error.code else ""
        text = error.message + (f" The parameter is `{error.param}`." if error.param else "")
        yield Finding("error", title, text, "output" if error.status >= 500 and record.turns else "request")
    elif status == _CLIENT_DISCONNECTED:
        text = (
            f"It closed the connection after {record.log_fields['seconds']} s, so generation was cancelled."
        )
        yield Finding("warning", "The client disconnected", text)
    elif status is None:
        yield Finding("info", "Running", "This page shows the request so far, and reloads when it ends.")
    if record.replay_error:
        yield Finding("warning", "The replay does not reproduce this capture", record.replay_error)
    if record.is_content_discarded:
        text = "Its bodies and tokens exceed half of `--inspector-size`, so only the summary was kept."
        yield Finding("info", "Too large to record", text)


def _describe_truncation(finish: Finish, parameters: list[Parameter]) -> Finding:
    usage = finish.usage
    text = f"Tokens generated: {usage.completion_tokens:,}"
    text += f", of which {usage.reasoning_tokens:,} were reasoning." if usage.reasoning_tokens else "."
    limit = next((parameter for parameter in parameters if parameter.name == "max_tokens"), None)
    if limit is None or not isinstance(limit.value, int) or usage.completion_tokens < limit.value:
        text += " No `max_tokens` that Turnwright sent was reached, so the limit is the engine's own."
        return Finding("warning", "Cut at the engine's output or context limit", text, "parameters")
    if limit.source == REMAINING_CONTEXT:
        text += f" The prompt left {limit.value:,} tokens of the context for the output."
        return Finding("warning", "Cut at the context length", text, "parameters")
    text = f"The limit came from {limit.source}. {text}"
    return Finding("warning", f"Cut at max_tokens = {limit.value:,}", text, "parameters")


def _describe_fault(fault: Fault, is_observed: bool) -> Finding:
    level, title = _ACTIONS[fault.action]
    text = _to_sentence(fault.detail)
    if is_observed:
        text += f" The client got the response unchanged. Without `--observe` the action is `{fault.action}`."
        return Finding("warning", f"Observed: {fault.kind}", text, "output")
    text += f" Tokens discarded: {fault.discarded_tokens:,}." if fault.discarded_tokens else ""
    return Finding(level, f"{title}: {fault.kind}", text, "output")


def _describe_normal_end(finish: Finish, exchange: Exchange) -> Finding:
    if finish.reason == "tool_calls":
        text = "The model's tool calls were valid as generated."
    elif finish.stop_string is not None:
        text = f"The output reached the request's stop string `{finish.stop_string}`."
    elif exchange.request and exchange.request.all_tools:
        text = "The model ended its turn without a tool call, which ends an agent's loop."
    else:
        text = "The model ended its turn."
    return Finding("info", "No fault", text)


def _iter_cache_findings(record: RequestRecord, prefix: PrefixComparison | None) -> Iterator[Finding]:
    if prefix and not prefix.is_extension:
        text = (
            f"The prompt differs from the conversation's previous prompt after {prefix.common_length:,} of "
            f"its {prefix.previous_length:,} {prefix.unit}s, so the engine cannot reuse the rest."
        )
        yield Finding("warning", "Prefix cache lost", text, "prompt")
    elif prefix and record.finishes:
        cached_tokens, usage = (
            record.log_fields.get("cached_tokens", 0),
            min(record.finishes.items())[1].usage,
        )
        common_tokens = prefix.common_length if prefix.unit == "token" else usage.prompt_tokens // 2
        if common_tokens >= _MIN_CACHED_TOKENS and 2 * cached_tokens < common_tokens:
            text = (
                f"The prompt extends the previous one, but the engine reported {cached_tokens:,} cached "
                "tokens. It evicted them, another replica served the request, or it does not report cache "
                "hits (vLLM needs `--enable-prompt-tokens-details`)."
            )
            yield Finding("info", "Few cache hits", text, "prompt")
    elif not prefix and record.log_fields.get("prefix") == "broken":
        text = "The prompt does not extend the conversation's previous prompt, which is no longer recorded."
        yield Finding("warning", "Prefix cache lost", text)


def _to_sentence(detail: str) -> str:
    """Return a fault's `detail` as a sentence. A leading tool name keeps its case."""
    starts_with_name = detail.partition(" ")[0].endswith(":")
    return (detail if starts_with_name else detail[:1].upper() + detail[1:]).removesuffix(".") + "."
