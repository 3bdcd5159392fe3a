"""Tests of what operators monitor: a request's log fields, notices, and the shipped alerts and dashboard."""

import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.server.helpers import CHAT, MESSAGES, RESPONSES, RUN, WITHOUT_THEN_WITH_CMD, format_run_call
from tests.support.data import ROOT
from tests.support.scripted import script_outputs

_SELECTOR = re.compile(r"(turnwright_\w+|^up\b)(\{.*?\})?")


def list_expressions():
    rules = yaml.safe_load((ROOT / "deploy/prometheus-alerts.yaml").read_text())["groups"][0]["rules"]
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    return [entry["expr"] for entry in (*rules, *targets)] + [dashboard["templating"]["list"][1]["query"]]


async def test_alerts_and_dashboard_use_only_exported_series_and_labels(start_server):
    server = await start_server(script_outputs(*WITHOUT_THEN_WITH_CMD))
    await server.post_json(tools=[RUN], unknown=1)
    server.engine.script = f"Hm.</think>{format_run_call('ls').replace('=run', '=Run')}"
    response = await server.post_json(RESPONSES, tools=[{"type": "function", **RUN["function"]}])
    await server.client.get(f"{RESPONSES}/{response['id']}")
    families = text_string_to_metric_families(await (await server.client.get("/metrics")).text())
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    labels["up"] = {"job"}
    for expression in list_expressions():
        selectors = _SELECTOR.findall(expression)
        grouping_labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
        assert selectors, expression
        for name, matchers in selectors:
            assert name in labels, expression
            assert {*re.findall(r"(\w+)[=!]", matchers), *grouping_labels} <= labels[name], expression


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_log_line_has_response_id_output_limit_and_time_to_first_token(start_server, server_log, path):
    server = await start_server()
    response = await server.post_json(
        path, **{"max_output_tokens" if path == RESPONSES else "max_tokens": 50}
    )
    assert f" response_id={response['id']} max_tokens=50 first_token_seconds=" in server_log.text


async def test_log_line_has_the_parameter_of_an_error(start_server, server_log):
    server = await start_server()
    await server.post_request(messages=[{"role": "robot"}])
    assert ' error=invalid_request param="messages[0].role"' in server_log.text


async def test_hosted_tool_is_a_notice_and_not_a_fault(start_server, server_log):
    server = await start_server()
    response = await server.post_json(RESPONSES, tools=[{"type": "web_search"}])
    metrics = await server.get_metrics()
    assert response["turnwright"]["faults"][0]["kind"] == "skipped-tool"
    assert metrics["notices_total", "skipped-tool"] == 1
    assert [key for key in metrics if key[0] == "faults_total"] == []
    assert 'notices={"skipped-tool":1}' in server_log.text
    assert "faults=" not in server_log.text


async def test_restored_empty_reasoning_is_not_reported(start_server, server_log):
    server = await start_server(f"</think>{format_run_call('ls')}")
    message = (await server.post_json(tools=[RUN]))["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "a.py"}
    response = await server.post_json(
        tools=[RUN], messages=[{"role": "user", "content": "Go."}, message, result]
    )
    assert 'recall={"hit":1}' in server_log.text
    assert "turnwright" not in response
