"""Prometheus metrics and per-request statistics for the log line.

Each metric is updated a fixed number of times per request, never per token. Label values come from a closed
set, so that clients cannot increase the cardinality.
"""

import collections
import os
import time
from collections.abc import Callable, Iterable, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector

from turnwright.backends.backend import PreparedRequest
from turnwright.captures.token_turn import get_outcome
from turnwright.protocol.api_error import ApiError
from turnwright.server.context import RequestContext
from turnwright.types.events import Fault, Finish, Usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OVERHEAD_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ENGINE_LATENCY_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 7200)


class ServerMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._by_model: dict[tuple[str, str], ModelMetrics] = {}

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"turnwright_{name}", description, (*labels, "model"), registry=registry)

        def create_histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"turnwright_{name}_seconds", description, ["model"], buckets=buckets, registry=registry
            )

        self.requests = create_counter(
            "requests", "Completed requests; 499 is a client disconnect.", "route", "status"
        )
        self.in_progress = Gauge(
            "turnwright_requests_in_progress",
            "Requests being received, prepared or generated.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.overhead = create_histogram(
            "overhead", "From a body's last byte to the engine's request.", _OVERHEAD_BUCKETS
        )
        self.first_token = create_histogram(
            "time_to_first_token", "From the engine's request to its first token.", _ENGINE_LATENCY_BUCKETS
        )
        self.duration = create_histogram(
            "reply", "From the engine's request to the response's end.", _ENGINE_LATENCY_BUCKETS
        )
        self.prefix_extensions = create_counter(
            "prefix_extensions", "Prompts that extend the previous prompt."
        )
        self.prefix_breaks = create_counter("prefix_breaks", "Prompts that rewrite the previous prompt.")
        self.turns = create_counter(
            "turns", "Turns ended, by finish reason, error code or `cancelled`.", "outcome"
        )
        self.prompt_tokens = create_counter("prompt_tokens", "Prompt tokens, cached ones included.", "client")
        self.cached_tokens = create_counter(
            "cached_tokens", "Prompt tokens that hit the engine's cache.", "client"
        )
        self.completion_tokens = create_counter("completion_tokens", "Tokens generated.", "client")
        self.reasoning_tokens = create_counter(
            "reasoning_tokens", "Generated tokens that were reasoning.", "client"
        )
        self.discarded_tokens = create_counter(
            "discarded_tokens", "Generated tokens that were discarded.", "client"
        )
        self.faults = create_counter("faults", "Faults, by kind and action.", "kind", "action")
        self.notices = create_counter(
            "notices", "Ignored inputs and other reports that are no fault.", "kind"
        )
        self.repairs = create_counter("repairs", "Faults repaired without an engine request.", "kind")
        self.resumes = create_counter("resumes", "Faults that caused another engine request.", "kind")
        self.store_reads = create_counter("store_reads", "Lookups in the store.", "kind", "outcome")
        self.store_writes = create_counter("store_writes", "Writes to the store.", "kind", "outcome")
        self.log_lines_dropped = Counter(
            "turnwright_log_lines_dropped", "Log lines lost to a full pipe or disk.", registry=registry
        )

    def get_model_metrics(self, model: str, tenant: str = "") -> ModelMetrics:
        if (model, tenant) not in self._by_model:
            self._by_model[model, tenant] = ModelMetrics(self, model, tenant)
        return self._by_model[model, tenant]

    def render_exposition(self) -> bytes:
        """Return the metrics in Prometheus text format, summed over all workers in multiprocess mode."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        multiprocess_registry = CollectorRegistry()
        MultiProcessCollector(multiprocess_registry)  # type: ignore[no-untyped-call]
        return generate_latest(multiprocess_registry)


class ModelMetrics:
    """The series of one model. Its token counters have `tenant` as their `client` label."""

    def __init__(self, metrics: ServerMetrics, model: str, tenant: str) -> None:
        self._metrics, self._model = metrics, model
        self.overhead = metrics.overhead.labels(model)
        self.first_token = metrics.first_token.labels(model)
        self.duration = metrics.duration.labels(model)
        self.prefix_extensions = metrics.prefix_extensions.labels(model)
        self.prefix_breaks = metrics.prefix_breaks.labels(model)
        self._prompt_tokens = metrics.prompt_tokens.labels(tenant, model)
        self._cached_tokens = metrics.cached_tokens.labels(tenant, model)
        self._completion_tokens = metrics.completion_tokens.labels(tenant, model)
        self._reasoning_tokens = metrics.reasoning_tokens.labels(tenant, model)
        self._discarded_tokens = metrics.discarded_tokens.labels(tenant, model)

    def count_store_reads(self, kind: str, outcomes: Mapping[str, int]) -> None:
        for result, count in outcomes.items():
            self._metrics.store_reads.labels(kind, result, self._model).inc(count)

    def count_store_write(self, kind: str, outcome: str) -> None:
        self._metrics.store_writes.labels(kind, outcome, self._model).inc()

    def count_turn(self, outcome: str, usage: Usage, faults: Iterable[Fault]) -> None:
        metrics, model = self._metrics, self._model
        metrics.turns.labels(outcome, model).inc()
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._completion_tokens.inc(usage.completion_tokens)
        self._reasoning_tokens.inc(usage.reasoning_tokens)
        for fault in faults:
            if fault.is_notice:
                metrics.notices.labels(fault.kind, model).inc()
                continue
            metrics.faults.labels(fault.kind, fault.action, model).inc()
            self._discarded_tokens.inc(fault.discarded_tokens)
            if fault.action == "repaired":
                metrics.repairs.labels(fault.kind, model).inc()
            elif fault.action in ("resumed", "forced"):
                metrics.resumes.labels(fault.kind, model).inc()


def has_handled_fault(finish: Finish) -> bool:
    """Return whether `finish` has a fault whose action is not `reported`."""
    return any(fault.action != "reported" for fault in finish.faults)


class RequestStats:
    """Counts the turns of `prepared` in `metrics`, and adds them to the log and record of `context`."""

    def __init__(
        self,
        context: RequestContext,
        metrics: ModelMetrics,
        prepared: PreparedRequest,
        capture: Callable[[int, Finish], None] | None,
    ) -> None:
        self._metrics = metrics
        self._context = context
        self._choices = prepared.choices
        self._capture = capture
        self._finishes: dict[int, Finish] = {}
        if prepared.max_tokens:
            context.log_fields["max_tokens"] = prepared.max_tokens
        if context.recorder:
            context.recorder.record_choices(prepared.choices, self._finishes, time.perf_counter())

    def on_choice_finished(self, choice: int, finish: Finish, first_token_seconds: float | None) -> None:
        self._finishes[choice] = finish
        self._metrics.count_turn(get_outcome(finish), finish.usage, finish.faults)
        if first_token_seconds is not None:
            self._metrics.first_token.observe(first_token_seconds)
            self._context.log_fields.setdefault("first_token_seconds", round(first_token_seconds, 3))
        if self._capture and has_handled_fault(finish):
            self._capture(choice, finish)

    def close(self) -> None:
        """Count the cancelled turns, which also used the engine, and complete the log fields."""
        finishes = self._finishes.values()
        usages = [finish.usage for finish in finishes]
        for index, choice in enumerate(self._choices):
            if index not in self._finishes:
                usages.append(choice.turn.get_usage())
                self._metrics.count_turn("cancelled", usages[-1], ())
        log_fields = self._context.log_fields
        log_fields |= {
            "prompt_tokens": usages[0].prompt_tokens,
            "cached_tokens": usages[0].cached_tokens,
            "completion_tokens": sum(usage.completion_tokens for usage in usages),
        }
        for finish in finishes:
            log_fields["error" if finish.failure else "finish"] = get_outcome(finish)
            if finish.failure:
                self._context.set_error_param(ApiError.from_cause(finish.failure).param)
        # A fault's detail can contain a tool name or a key, so log only kinds, actions and counts.
        if faults := [fault for finish in finishes for fault in finish.faults if not fault.is_notice]:
            log_fields["faults"] = collections.Counter(f"{fault.kind}:{fault.action}" for fault in faults)
            log_fields["discarded_tokens"] = sum(fault.discarded_tokens for fault in faults)
        if notices := [fault.kind for finish in finishes for fault in finish.faults if fault.is_notice]:
            log_fields["notices"] = collections.Counter(notices)
