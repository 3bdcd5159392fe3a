"""Tests of the request log line and the Prometheus metrics."""

import pytest

from tests.server.helpers import CHAT, K2_CALL, K2_END, RUN, WITHOUT_THEN_WITH_CMD, format_run_call
from tests.support.conversations import (
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.scripted import script_outputs
from tests.support.turns import get_model, make_tool

SECRET = "zebra-41"


async def test_request_logs_one_line_with_token_counts_and_faults(start_server, server_log):
    server = await start_server(f"</think>{format_run_call('ls') * 20}", engine={"cached_tokens": 4})
    response = await server.post_request(tools=[RUN])
    body = await response.json()
    [line] = server_log.text.splitlines()
    log_fields = dict(word.split("=") for word in line.split()[3:])
    assert (log_fields["id"], log_fields["route"], log_fields["status"]) == (
        response.headers["X-Request-Id"],
        CHAT,
        "200",
    )
    assert (log_fields["finish"], log_fields["faults"]) == ("tool_calls", '{"storm:cancelled":1}')
    assert int(log_fields["completion_tokens"]) == body["usage"]["completion_tokens"]
    assert int(log_fields["discarded_tokens"]) == body["turnwright"]["discarded_tokens"]


async def test_logs_and_metrics_exclude_client_and_model_text(start_server, server_log):
    server = await start_server(
        f"{SECRET}</think><tool_call><function={SECRET}></function></tool_call>", api_key=SECRET
    )
    server.client.headers["x-api-key"] = SECRET
    await server.post_request(
        messages=[make_user_message(SECRET)],
        tools=[make_tool(SECRET, **{SECRET: "string"})],
        model=SECRET,
        user=SECRET,
    )
    await server.post_request(**{SECRET: SECRET})
    await server.post_request(messages=[{"role": SECRET}])
    await server.client.get(f"/{SECRET}%0Ainfo?key={SECRET}")
    await server.client.get(f"/v1/models/{SECRET}", headers={"User-Agent": SECRET})
    for head in (f"GET / HTTP/1.1\r\nx-api-key {SECRET}", f"GET /{SECRET}\x01 {SECRET}"):
        reader, writer = await server.send_raw_request(head)
        assert b" 400 " in await reader.readline()
        writer.close()
    assert server_log.text.count(" request id=") == 5
    assert SECRET not in server_log.text + await (await server.client.get("/metrics")).text()


async def test_metrics_match_response_usage(start_server):
    server = await start_server(engine={"cached_tokens": 4})
    usage = (await server.post_json())["usage"]
    await (await server.post_request(stream=True)).read()
    await server.post_request(temperature=-1)
    await server.client.get("/health")
    metrics = await server.get_metrics()
    requests = {key[1:]: value for key, value in metrics.items() if key[0] == "requests_total"}
    assert requests == {(CHAT, "200"): 2, (CHAT, "400"): 1}
    assert metrics["prompt_tokens_total",] == 2 * usage["prompt_tokens"]
    assert metrics["completion_tokens_total",] == 2 * usage["completion_tokens"]
    assert metrics["reasoning_tokens_total",] == 2 * usage["completion_tokens_details"]["reasoning_tokens"]
    assert metrics["cached_tokens_total",] == 8
    assert metrics["turns_total", "stop"] == 2
    for name in ("time_to_first_token", "overhead", "reply"):
        assert metrics[f"{name}_seconds_count",] == 2
        assert metrics[f"{name}_seconds_sum",] > 0


async def test_resumes_metric_is_labeled_by_fault_kind(start_server):
    server = await start_server(script_outputs(*WITHOUT_THEN_WITH_CMD))
    [fault] = (await server.post_json(tools=[RUN]))["turnwright"]["faults"]
    metrics = await server.get_metrics()
    assert metrics["resumes_total", fault["kind"]] == metrics["faults_total", "resumed", fault["kind"]] == 1


async def test_repairs_metric_is_labeled_by_fault_kind(start_server):
    server = await start_server(f'</think>{K2_CALL}{{"cmd": "ls"{K2_END}', served=get_model("kimi-k2.6"))
    await server.post_request(tools=[RUN])
    assert (await server.get_metrics())["repairs_total", "bad-json"] == 1


STEP = [
    make_assistant_message(reasoning="Look.", calls=[make_tool_call("a", "run", {"cmd": "ls"})]),
    make_tool_result("a"),
]


@pytest.mark.parametrize("name", ["tiny", "kimi-k3", "kimi-k2.6"])
@pytest.mark.parametrize(
    ("later", "extensions_and_breaks"),
    [
        ({"messages": [make_system_message("At 9:00."), make_user_message(), *STEP]}, (1, 0)),
        ({"messages": [make_system_message("At 9:01."), make_user_message(), *STEP]}, (0, 1)),
        ({"messages": [make_system_message("At 9:00."), make_user_message(), *STEP], "tools": []}, (0, 1)),
        ({"messages": [make_system_message("At 9:01."), make_user_message()]}, (0, 0)),
        ({"messages": [make_system_message("At 9:01."), make_user_message("Another task"), *STEP]}, (0, 0)),
        (
            {
                "messages": [make_system_message("At 9:01."), make_user_message(), *STEP],
                "cache_salt": "another tenant",
            },
            (0, 0),
        ),
    ],
)
async def test_prefix_metrics_count_rewritten_history_as_break(
    start_server, name, later, extensions_and_breaks
):
    server = await start_server(served=get_model(name))
    await server.post_request(
        messages=[make_system_message("At 9:00."), make_user_message()], tools=[RUN], max_tokens=1
    )
    assert (await server.post_request(**{"tools": [RUN]} | later, max_tokens=1)).status == 200
    metrics = await server.get_metrics()
    assert (metrics["prefix_extensions_total",], metrics["prefix_breaks_total",]) == extensions_and_breaks
