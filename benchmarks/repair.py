"""Compare Turnwright's repair with json-repair's on the same synthetic malformed JSON.

pip install json-repair
python -m benchmarks.repair [--seeds 20]
"""

import argparse
import json
import statistics
import time
from collections import Counter
from importlib.metadata import version

import json_repair

from benchmarks.repair_cases import FAMILIES, classify_repair, generate_cases, make_case
from turnwright.parser.arguments.json.reader import JsonReader, repair_arguments
from turnwright.parser.arguments.results import ValidArguments
from turnwright.schema.checking import check_schema

TIMED_FAMILIES = ["a_missing_brace", "b_inner_delimiter", "raw_newlines"]  # the others are resumed
TIMED_CASES = 12
ROUNDS = 5
CHARACTERS_PER_TOKEN = 4


def repair_with_turnwright(case):
    outcome = repair_arguments(case.text, case.schema)
    return outcome.text if isinstance(outcome, ValidArguments) else "null"


def run_json_repair(text):
    return json_repair.repair_json(text, ensure_ascii=False) or "null"


def run_json_repair_twice(text):
    """Run json-repair on `text`, then again on its nested JSON string, which is its best configuration."""
    value = json_repair.loads(text)
    if isinstance(value, dict) and isinstance(value.get("input"), str):
        value["input"] = run_json_repair(value["input"])
    return json.dumps(value, ensure_ascii=False)


def measure_cpu_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def measure_checked_repair(case):
    """Return the CPU time of one repair of `case`, which must not return a wrong object."""
    repaired = []
    seconds = measure_cpu_seconds(lambda: repaired.append(repair_with_turnwright(case)))
    assert classify_repair(case, json.loads(repaired[0])) != "wrong", case.family
    return seconds


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def print_quality_table(seeds):
    """Print repair outcome counts over `seeds` case sets. Neither repairer is told about truncation."""
    repairers = {
        "Turnwright": repair_with_turnwright,
        "json-repair": lambda case: run_json_repair(case.text),
        "json-repair, twice": lambda case: run_json_repair_twice(case.text),
    }
    counts = Counter()
    for case in (case for seed in range(seeds) for case in generate_cases(seed)):
        for name, repairer in repairers.items():
            verdict = classify_repair(case, json.loads(repairer(case)))
            counts.update([(name, case.family, verdict), (name, "all", verdict)])

    def format_cell(name, family):
        return " / ".join(str(counts[name, family, verdict]) for verdict in ("exact", "wrong", "refused"))

    rows = [[family, *(format_cell(name, family) for name in repairers)] for family in [*FAMILIES, "all"]]
    print_table(["exact / wrong / refused", *repairers], rows)


def measure_median_milliseconds(family):
    """Return median CPU milliseconds: Turnwright and json-repair at 25 KB, and Turnwright at 250 KB.

    Input and output are text. json-repair runs twice where nested JSON requires it.
    """
    peer = run_json_repair_twice if family == "b_inner_delimiter" else run_json_repair
    ours, theirs, larger = [], [], []
    for index in range(TIMED_CASES):
        case, large = make_case(family, index, size=25_000), make_case(family, index, size=250_000)
        # Alternate the repairers, because consecutive runs of one would benefit from warm CPU caches.
        for _ in range(ROUNDS):
            ours.append(measure_checked_repair(case))
            theirs.append(measure_cpu_seconds(peer, case.text))
        larger += [measure_checked_repair(large) for _ in range(ROUNDS)]
    return [statistics.median(times) * 1e3 for times in (ours, theirs, larger)]


def build_timing_row(family):
    our, their, large = measure_median_milliseconds(family)
    return [family, f"{our:.2f}", f"{their:.2f}", f"{our / their:.3f}", f"{large / our:.1f}"]


def stream_tokens(schema, tokens):
    reader = JsonReader(schema, repair=True)
    for token in tokens:
        reader.feed(token)
    assert isinstance(reader.finish(closed=True), ValidArguments)


def build_streaming_row(size):
    case = make_case("a_missing_brace", 0, size=size)
    step = CHARACTERS_PER_TOKEN
    tokens = [case.text[offset : offset + step] for offset in range(0, len(case.text), step)]
    schema = check_schema(case.schema, "schema")
    seconds = statistics.median(measure_cpu_seconds(stream_tokens, schema, tokens) for _ in range(3 * ROUNDS))
    return [f"{size // 1000} KB", f"{seconds / len(tokens) * 1e6:.2f}"]


def main():
    parser = argparse.ArgumentParser(description="Compare repair with json-repair's.")
    parser.add_argument("--seeds", type=int, default=20, help="sets of 300 cases to score")
    seeds = parser.parse_args().seeds
    print(f"json-repair {version('json-repair')}, {seeds} seeds\n")
    print_quality_table(seeds)
    header = ["CPU ms at 25 KB", "Turnwright", "json-repair", "Ratio", "Turnwright, 250 KB / 25 KB"]
    print_table(header, map(build_timing_row, TIMED_FAMILIES))
    print_table(["Streamed argument", "CPU µs per token"], map(build_streaming_row, (25_000, 250_000)))


if __name__ == "__main__":
    main()
