import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.backends.recorder import wait_until
from tests.server.helpers import CHAT
from tests.server.test_models import TRACEPARENT
from tests.support.conversations import make_user_message
from tests.support.fake_chat import FakeChatEndpoint, RawHttpResponse

PAGE = "http://localhost:5173"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-a"}


@pytest.mark.parametrize(
    ("origins", "allowed"), [((PAGE,), PAGE), (("*",), "*"), (("http://a",), None), ((), None)]
)
async def test_cors_allows_only_listed_origin(start_server, origins, allowed):
    server = await start_server(cors_origins=origins, api_key="k")
    server.client.headers["Origin"] = PAGE
    preflight = await server.client.options(CHAT, headers=PREFLIGHT)
    assert preflight.status == (204 if allowed else 403)
    assert preflight.headers.get("Access-Control-Allow-Headers") == (allowed and "authorization,x-a")
    rejected = await server.post_request()
    server.client.headers["x-api-key"] = "k"
    streamed = await server.post_request(stream=True)
    assert (rejected.status, streamed.status) == ((401, 200) if allowed else (403, 403))
    assert {one.headers.get("Access-Control-Allow-Origin") for one in (preflight, rejected, streamed)} == {
        allowed
    }


async def test_request_span_is_child_of_client_span_and_parent_of_engine_span(start_chat_server, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    async with FakeChatEndpoint(RawHttpResponse(200, b"")) as collector:
        server = await start_chat_server(otlp_endpoint=collector.url)
        server.client.headers["traceparent"] = TRACEPARENT
        await server.post_request(model="small", messages=[make_user_message("zebra")])
        await wait_until(lambda: collector.recorded_requests)
    [export] = collector.recorded_requests
    [span] = ExportTraceServiceRequest.FromString(export.data).resource_spans[0].scope_spans[0].spans
    assert (export.path, span.name, b"zebra" in export.data) == ("/v1/traces", f"POST {CHAT}", False)
    assert f"00-{span.trace_id.hex()}-{span.parent_span_id.hex()}-01" == TRACEPARENT
    assert (
        server.engine.recorded_requests[0].headers["traceparent"]
        == f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"
    )
    attributes = {one.key: one.value for one in span.attributes}
    assert attributes["gen_ai.request.model"].string_value == "small"
    assert attributes["gen_ai.usage.output_tokens"].int_value == 20
