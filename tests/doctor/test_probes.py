"""Tests that each endpoint check fails when its fault is injected and passes otherwise."""

import subprocess
from functools import cache

import pytest

from tests.doctor.faulty_endpoint import FaultyEndpoint
from tests.doctor.http_server import serve_http
from turnwright.doctor import checkpoint_checks, client
from turnwright.doctor.check_plan import build_check_plan
from turnwright.doctor.endpoint_report import check_endpoint
from turnwright.doctor.findings import FaultRate
from turnwright.doctor.probes import invariants
from turnwright.doctor.remedies import get_remediation

CHECK_IDS = [check.id for check in build_check_plan(full=True)]
INVARIANTS = {check.id for check in invariants.CHECKS}
# Checks that collect enough responses of each kind for the invariants.
COLLECTING_CHECKS = {
    "chunking.text",
    "reasoning-state.tool-call-turn",
    "phantom-call.quoted-markup",
    "tool-choice.required",
}


def run_single_check(url, check_id):
    selected_ids = {check_id} | (COLLECTING_CHECKS if check_id in INVARIANTS else set())
    report = check_endpoint(url, full=True, track=lambda plan: (c for c in plan if c.id in selected_ids))
    return next(found for found in report.checks if found.id == check_id)


@cache
def run_all_checks(*faults, full=False):
    with serve_http(FaultyEndpoint(*faults)) as url:
        return check_endpoint(url, full=full)


@pytest.mark.parametrize("check_id", CHECK_IDS)
def test_check_passes_on_healthy_endpoint(check_id):
    [found] = [found for found in run_all_checks(full=True).checks if found.id == check_id]
    assert found.status == "pass", found


@pytest.mark.parametrize("check_id", CHECK_IDS)
def test_check_fails_with_injected_fault(check_id, monkeypatch):
    server = FaultyEndpoint(check_id)
    monkeypatch.setattr(client, "monotonic", lambda: server.clock)
    with serve_http(server) as url:
        found = run_single_check(url, check_id)
    assert found.status == "fail", found
    assert all((found.evidence, found.cause, found.fix, found.turnwright))
    assert found.curl.startswith(f"curl -sSNg {url}/")


@pytest.mark.parametrize(
    ("check_id", "faults"),
    [
        ("reasoning-state.after-plain-turn", ["reasoning-state.after-plain-turn", "no tags"]),
        ("reasoning-replay.reasoning", ["reasoning-replay.reasoning", "chat only"]),
        ("reasoning-replay.reasoning", ["reasoning-replay.reasoning", "two-step tokenize"]),
        ("reasoning-replay.reasoning", ["reasoning-replay.reasoning", "reasoning-replay.reasoning_content"]),
        ("token-injection.tool-result", ["token-injection.tool-result", "chat only"]),
        ("prefix-drift.system-note", ["prefix-drift.system-note", "chat only"]),
        ("output-budget.default-limit", ["output-budget.default-limit", "no stated context"]),
        ("overflow-error.chat", ["truncates prompts"]),
        ("truncation.call", ["hides the cut"]),
        ("value-fidelity.exact-string", ["decodes entities"]),
    ],
)
def test_check_fails_on_fault_variant(check_id, faults):
    with serve_http(FaultyEndpoint(*faults)) as url:
        assert run_single_check(url, check_id).status == "fail"


@pytest.mark.parametrize(
    ("quirks", "check_id", "status"),
    [
        (["uncooperative"], "type-coercion.declared-types", "inconclusive"),
        (["never thinks"], "reasoning-replay.reasoning", "skipped"),
        (["thinks outside tool loops"], "reasoning-replay.reasoning", "skipped"),
        (["chat only"], "messages-api.stream", "skipped"),
        (["two-step tokenize"], "prefix-drift.argument-order", "pass"),
        (["random"], "chunking.text", "inconclusive"),
        (["small window", "no stated context"], "output-budget.default-limit", "inconclusive"),
    ],
)
def test_valid_endpoint_variant_fails_no_check(quirks, check_id, status):
    report = run_all_checks(*quirks)
    assert report.failures == []
    assert not report.error
    assert {found.id: found.status for found in report.checks}[check_id] == status


def test_single_injected_fault_fails_only_its_check():
    assert [found.id for found in run_all_checks("delta-shape.calls").failures] == ["delta-shape.calls"]


def test_unparsed_tool_calls_are_attributed_to_template_that_drops_them():
    as_text = ("brittle-parse.call-as-text", "brittle-parse.no-arguments")

    def list_causes(*faults):
        selected_ids = {*as_text, "call-ids.past-calls"}
        with serve_http(FaultyEndpoint(*as_text, *faults)) as url:
            report = check_endpoint(url, track=lambda plan: (c for c in plan if c.id in selected_ids))
        return [found.cause for found in report.failures if found.id in as_text]

    assert ["never renders a tool call" in cause for cause in list_causes("call-ids.past-calls")] == [
        True,
        True,
    ]
    assert ["No tool parser runs" in cause for cause in list_causes()] == [True, True]


def test_rate_check_counts_faulty_trials():
    with serve_http(FaultyEndpoint("bad-json.omitted-fields")) as url:
        assert run_single_check(url, "bad-json.omitted-fields").rate == FaultRate(5, 20, 0.112, 0.469)
    assert FaultRate.from_counts(0, 10) == FaultRate(0, 10, 0.0, 0.278)


@pytest.mark.parametrize(
    ("check_id", "expected_text"),
    [("overflow-error.chat", "Bad input"), ("value-fidelity.exact-string", "copy=2 &lt;")],
)
def test_finding_curl_command_reproduces_failure(check_id, expected_text):
    with serve_http(FaultyEndpoint(check_id)) as url:
        line = run_single_check(url, check_id).curl
        output = subprocess.run(
            ["bash", "-c", f"{line} --noproxy '*'"], capture_output=True, text=True
        ).stdout
    assert expected_text in output
    assert len(line) < 2000


def test_checks_cover_all_fault_kinds_and_have_remediations():
    ids = [
        check.id for check in (*build_check_plan(full=True, has_checkpoint=True), *checkpoint_checks.CHECKS)
    ]
    assert len({check_id.partition(".")[0] for check_id in ids}) == 31
    assert all(get_remediation(check_id).cause for check_id in ids)
