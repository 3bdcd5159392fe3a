"""Tests the repair benchmark's malformed outputs through complete turns."""

from benchmarks.repair_cases import classify_repair, generate_cases
from tests.support.outputs import OutputBuilder
from tests.support.scripted import LENGTH, get_remaining_output
from tests.support.turns import make_chat_body, run_turn


def get_unlimited_chunk_size():
    return 10**9


def test_turn_repairs_or_resumes_each_repair_benchmark_case():
    builder = OutputBuilder("kimi-k2.6")
    for case in generate_cases(seed=7):
        body = make_chat_body({"type": "function", "function": {"name": "save", "parameters": case.schema}})
        first = builder.build_output("", ("save", case.text))
        if case.expected is None:
            result = run_turn(
                builder.model,
                body,
                [[first.split("<|tool_call_end|>")[0], LENGTH]],
                chunks=get_unlimited_chunk_size,
            )
            assert (result.calls, result.finish.reason, len(result.recorded_requests)) == ([], "length", 1), (
                case.id
            )
            continue

        script = script_correction(first, builder.build_output("", ("save", case.expected)))
        result = run_turn(builder.model, body, script, chunks=get_unlimited_chunk_size, grammar=False)
        assert [classify_repair(case, arguments) for _, arguments in result.calls] == ["exact"], case.id
        if case.family == "valid":
            assert (result.started, result.faults) == ([("save", case.text)], []), case.id
        else:
            if case.family in ("a_missing_brace", "raw_newlines"):
                assert len(result.recorded_requests) == 1, case.id
            assert result.faults[0] == (
                "bad-json",
                "repaired" if len(result.recorded_requests) == 1 else "resumed",
            )


def script_correction(first, valid_output):
    """Return a script that generates `first`, then continues the valid output even after a repairable
    error.
    """

    def generate_output(request):
        if not request.number:
            return first
        rest = get_remaining_output(valid_output, request.text)
        return rest if rest != valid_output else valid_output[valid_output.rindex(request.text[-40:]) + 40 :]

    return generate_output
