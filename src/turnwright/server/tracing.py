"""OpenTelemetry tracing: one span per request, with the log line's fields and no prompt text."""

import os
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

_PROPAGATOR = TraceContextTextMapPropagator()
# Log fields that have a name in OpenTelemetry's semantic conventions.
_ATTRIBUTES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "error": "error.type",
}


class SpanRecorder:
    def __init__(self, endpoint: str) -> None:
        url = URL(endpoint)
        exporter = OTLPSpanExporter(str(url.with_path("/v1/traces") if url.path == "/" else url))
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "turnwright"}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("turnwright")

    def start_span(self, name: str, engine_headers: dict[str, str]) -> trace.Span:
        """Start a child span of the trace context in `engine_headers`, and inject the new span there."""
        span = self._tracer.start_span(name, _PROPAGATOR.extract(engine_headers), trace.SpanKind.SERVER)
        _PROPAGATOR.inject(engine_headers, trace.set_span_in_context(span))
        return span

    def end_span(self, span: trace.Span, log_fields: Mapping[str, object], failed: bool) -> None:
        """End `span` with `log_fields` as its attributes, and with an error status if `failed`."""
        for name, value in log_fields.items():
            key = _ATTRIBUTES.get(name, f"turnwright.{name}")
            if isinstance(value, Mapping):
                span.set_attribute(key, list(value))
            elif isinstance(value, str | int):
                span.set_attribute(key, value)
        if failed:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Shut down the exporter, blocking until the pending spans are sent."""
        self._provider.shutdown()
