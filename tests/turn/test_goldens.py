"""Tests of recorded outputs, parsed as one chunk, token by token and in random chunks."""

import json
import random

import pytest

from tests.support.data import ROOT, load_jsonl_params
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH
from tests.support.turns import get_model, run_turn

CHECKPOINTS = {"kimi-k2": "kimi-k2.6", "kimi-k3": "kimi-k3", "mimo": "mimo-v2.6"}
FAULT_CASES, REPORTS, VALID_OUTPUTS = (
    [json.loads(line) for line in (ROOT / "tests/data" / name).read_text("utf-8").splitlines()]
    for name in ("faults.jsonl", "reports.jsonl", "valid-outputs.jsonl")
)


def make_chunk_sizers():
    rng = random.Random(0)
    return [lambda: 10**9, lambda: 1, lambda: rng.randint(1, 4), lambda: rng.randint(1, 40)]


def dump_typed_json(value):
    """Return `value` as JSON, which unlike `==` distinguishes 1, 1.0 and True."""
    return json.dumps(value, sort_keys=True)


def assert_parses_as(name, request, steps, reasoning, expected):
    calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
    expected_message = (reasoning or "", expected["content"] or "", calls, expected["finish_reason"])
    for chunks in make_chunk_sizers():
        result = run_turn(get_model(name), request, [steps], chunks=chunks)
        assert dump_typed_json(result.message) == dump_typed_json(expected_message)
        assert len(result.recorded_requests) == 1
    return result


@pytest.mark.parametrize("case", FAULT_CASES, ids=[case["id"] for case in FAULT_CASES])
def test_fault_case_parses_to_expected_message(case):
    steps = [case["output"], LENGTH] if case["finish"] == "length" else [case["output"]]
    assert_parses_as(
        CHECKPOINTS[case["family"]], case["request"], steps, case["expect"]["reasoning"], case["expect"]
    )


@pytest.mark.parametrize(
    ("name", "row"),
    [
        pytest.param(name, *row.values, marks=row.marks, id=f"{name}-{row.id}")
        for name in CHECKPOINTS.values()
        for row in load_jsonl_params(f"golden/{name}.outputs.jsonl")
    ],
)
def test_well_formed_output_parses_without_faults(name, row):
    expected = row["expected"]
    result = assert_parses_as(
        name, row["request"], row["output_token_ids"], expected["reasoning_content"], expected
    )
    assert result.faults == []
    assert result.finish.usage.completion_tokens == len(row["output_token_ids"])


@pytest.mark.parametrize("case", [*REPORTS, *VALID_OUTPUTS], ids=lambda case: case["id"])
def test_reported_output_returns_expected_response(case):
    for chunks in make_chunk_sizers():
        script = script_error_then_fix(case["output"], case.get("meant", "\0"), case.get("on_resume", ""))
        result = run_turn(get_model(case["checkpoint"]), case["request"], script, chunks=chunks)
        actual = {
            "content": result.content,
            "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in result.calls],
            "finish_reason": result.finish.reason,
        }
        assert dump_typed_json({field: actual[field] for field in case["expected"]}) == dump_typed_json(
            case["expected"]
        )
        assert result.finish.failure is None
        assert len(result.started) == len(result.calls)
