"""Tests of the accuracy benchmark's components, on a scripted engine."""

import json

import pytest

from benchmarks.accuracy.__main__ import compare_arms, parse_arguments, run_loops
from benchmarks.accuracy.arms import BenchmarkContext
from benchmarks.accuracy.grading import ArmOutput, grade_output
from benchmarks.accuracy.loops import LOOPS
from benchmarks.accuracy.questions import CATEGORIES, BfclQuestion, sample_questions
from benchmarks.accuracy.recording import ResponseCache
from benchmarks.accuracy.report import compute_sign_test, compute_wilson_interval
from benchmarks.accuracy.wordings import WORDINGS
from tests.support.checkpoints import SMOLLM3, get_checkpoint
from tests.support.scripted import ScriptedEngine
from tests.support.turns import make_tool
from turnwright.models.families import generic
from turnwright.types.errors import EngineError

TRIP = make_tool("trip", ["city"], city="string", days="integer", stops="array", budget="object")
ACCEPTED = {
    "city": ["New York", "NYC"],
    "days": [1, ""],
    "stops": [["a", "b"], ""],
    "budget": [{"max": [2.0]}, ""],
}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"city": "new-york"}, "right"),
        ({"city": "NYC", "days": 1, "stops": ["A", "b"], "budget": {"max": 2}}, "right"),
        ({"city": "Boston"}, "wrong"),
        ({"city": "NYC", "stops": ["b", "a"]}, "wrong"),
        ({"city": "NYC", "budget": {}}, "wrong"),
        ({"city": "NYC", "days": 1.0}, "wrong"),
        ({"city": "NYC", "other": 1}, "wrong"),
        ({"city": "NYC", "days": True}, "malformed"),
        ({"city": "NYC", "days": "1"}, "malformed"),
        ({}, "malformed"),
        ("NYC", "malformed"),
    ],
)
def test_grading_classifies_tool_call_by_argument_values(arguments, expected):
    assert (
        grade_output(
            BfclQuestion("q", [], [TRIP], [("trip", ACCEPTED)]), ArmOutput(calls=[("trip", arguments)])
        )
        == expected
    )


def test_grading_ignores_call_order_and_requires_all_calls():
    question = BfclQuestion("q", [], [TRIP], [("trip", {"city": ["A"]}), ("trip", {"city": ["B"]})])
    grades = [
        grade_output(question, ArmOutput(calls=[("trip", {"city": c}) for c in cities]))
        for cities in ("BA", "AA", "A", "")
    ]
    assert grades == ["right", "wrong", "wrong", "missing"]
    assert grade_output(question, ArmOutput(unreadable=True)) == "malformed"
    assert grade_output(BfclQuestion("q", [], [TRIP], []), ArmOutput(calls=[("trip", {})])) == "unwanted"


def test_question_sample_is_seeded_prefix_of_larger_sample():
    questions = sample_questions(120, 0, 1200)
    assert sample_questions(15, 0, 1200) == questions[:15] != sample_questions(15, 1, 1200)
    assert len({question.id for question in questions}) == 120
    assert sum(not question.expected for question in questions) == 120 / len(CATEGORIES)
    assert '"type": "dict"' not in json.dumps([question.tools for question in questions])


def test_wilson_interval_and_sign_test_match_reference_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (compute_sign_test(0, 0), compute_sign_test(6, 0), compute_sign_test(1, 9)) == (
        1,
        1 / 32,
        22 / 1024,
    )


def test_generic_tool_wording_is_among_benchmarked_wordings():
    assert generic._WORDING in WORDINGS.values()


def format_tool_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def run_scripted(benchmark, generate_output, directory, *flags):
    loaded, saved = get_checkpoint("smollm3"), []
    engine = ScriptedEngine(loaded.vocabulary, generate_output)
    flags = parse_arguments([SMOLLM3, "--engine", "unused", "--arms", "recipe", "turnwright", *flags])
    return (
        await benchmark(BenchmarkContext(loaded, engine, ResponseCache(directory)), flags, saved.append),
        engine,
        saved,
    )


async def test_arms_share_generations_and_rerun_uses_recordings(tmp_path):
    [question] = sample_questions(1, 0, 1200)
    [(name, accepted)] = question.expected
    arguments = {key: values[0] for key, values in accepted.items() if values[0] != ""}
    with_comma = format_tool_call(name, arguments).replace("}}", ",}}")
    with pytest.raises(EngineError):
        await run_scripted(
            compare_arms, [["Hm", EngineError("unavailable", "Gone.")]], tmp_path, "--questions", "1"
        )

    text, engine, saved = await run_scripted(compare_arms, with_comma, tmp_path, "--questions", "1")
    assert [(line["arm"], line["grade"]) for line in saved] == [
        ("recipe", "malformed"),
        ("turnwright", "right"),
    ]
    assert f"recipe malformed, turnwright right: 1 ({question.id})" in text
    assert "| turnwright | 1 of 1 | 21% to 100% | 0 | 0 | 0 | 0 | 1 | 0 | 1 |" in text
    assert len(engine.recorded_requests) == 1

    again, engine, _ = await run_scripted(compare_arms, "Other words", tmp_path, "--questions", "1")
    assert (again, engine.recorded_requests) == (text, [])
    _, engine, _ = await run_scripted(
        compare_arms, "Other words", tmp_path, "--questions", "1", "--temperature", "1"
    )
    assert len(engine.recorded_requests) == 1


async def test_tool_loops_count_correct_steps_and_prefix_extensions(tmp_path):
    def generate_output(asked):
        loop = next(loop for loop in LOOPS if loop.request in asked.text)
        step = next((step for step in loop.steps if json.dumps(step.result) not in asked.text), None)
        return format_tool_call(step.tool, step.arguments) if step else f"It is {loop.answer}."

    text, _, _ = await run_scripted(run_loops, generate_output, tmp_path)
    assert text.count("| 3 of 3 | 2 of 2 | 2 of 2 |") == len(LOOPS)
