"""Counts each format's outcomes when tokens of its markup are dropped, doubled or swapped.

The counts are checked in, and may only fall. `python -m tests.properties.test_damage_counts` records them and
their totals in docs/evidence.md. With formats as arguments, it prints their wrong and lost calls instead.
"""

import json
import re
import sys
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pytest

from tests.support.checkpoints import DERIVED_ON_REAL, FAMILY_OF
from tests.support.data import ROOT
from tests.support.mutations import build_mutation_samples, classify_outcome, iter_mutated_turns
from tests.support.outputs import FORMS, OutputBuilder
from tests.support.public_templates import DERIVED
from tests.support.synthetic_syntaxes import SYNTHETIC_SYNTAXES
from turnwright.models.registry import list_families

COUNTS_PATH = ROOT / "tests/data/damage-counts.json"
EVIDENCE_PATH = ROOT / "docs/evidence.md"
# Worst first.
FAILURES = ("wrong with markup", "wrong", "lost", "declined", "withheld")
PAIRS_PER_TURN = 150
# Each way of writing calls, on a real vocabulary where the test data has one.
MAIN_FORMATS = (
    *(name for name in FORMS if name not in ("tiny", "qwen3.5")),
    *("mimo-v2.6", "qwen3-coder", "glm-4.5", "deepseek-v3.2", "deepseek-v4"),
)
DESCRIBED_FORMATS = tuple(name for name in SYNTHETIC_SYNTAXES if name not in MAIN_FORMATS)
DERIVED_FORMATS = (*DERIVED, *DERIVED_ON_REAL)
GROUPS = {
    "Main formats": MAIN_FORMATS,
    "Derived from a public template": DERIVED_FORMATS,
    "Other forms, as a plug-in describes them": DESCRIBED_FORMATS,
}
FORMATS = [name for names in GROUPS.values() for name in names]
# The formats in which damage can lose a call without a report, or leave markup in one, with the cause.
EXPECTED_FAILURES = {
    **dict.fromkeys(
        ("fenced-array", "public/CohereForAI-c4ai-command-r-plus-tool_use"),
        "only the word `Action` distinguishes a call from an example in a code fence",
    ),
    "public/meta-llama-Llama-3.1-8B-Instruct": "no start marker, and the guessed vocabulary splits the name",
}


def run_corrupted_turns(name):
    """Yield the outcome, the damaged output and the result of each damaged turn of the format `name`."""
    valid_samples = build_mutation_samples(OutputBuilder(name))[:: 3 if name in DERIVED_FORMATS else 1]
    for sample in valid_samples:
        assert sample.run_mutated_turn(sample.ids).faults == []
    for sample, ids in iter_mutated_turns(valid_samples, PAIRS_PER_TURN if name in MAIN_FORMATS else 0):
        result = sample.run_mutated_turn(ids)
        yield classify_outcome(sample, result), sample.speaker.model.vocabulary.decode(ids), result


def count_outcomes(name):
    counts = Counter(kind for kind, _, _ in run_corrupted_turns(name))
    return {kind: counts[kind] for kind in ("exact", *FAILURES)}


def read_recorded_counts():
    return json.loads(COUNTS_PATH.read_text()) if COUNTS_PATH.exists() else {}


def is_worse(counts, recorded):
    """Return whether a failure count in `counts` rose by more than the worse kinds fell from `recorded`."""
    return max(accumulate(counts[kind] - recorded[kind] for kind in FAILURES)) > 0


def build_evidence_page(counts):
    """Return the text of docs/evidence.md with the totals of `counts` in its table."""
    rows = []
    for group, names in GROUPS.items():
        total = sum((Counter(counts[name]) for name in names), Counter())
        wrong_count = total["wrong"] + total["wrong with markup"]
        kinds = ("exact", "withheld", "declined", "lost")
        cells = (len(names), total.total(), *(total[kind] for kind in kinds), wrong_count)
        rows.append(f"| {group} | {' | '.join(f'{cell:,}' for cell in cells)} |\n")
    table_body = r"(?<=\| Declined \| Lost \| Wrong \|\n)(\|-.*\n)(?:\|.*\n)*"
    page, match_count = re.subn(table_body, r"\1" + "".join(rows), EVIDENCE_PATH.read_text())
    assert match_count == 1
    return page


def test_main_formats_cover_call_markup_of_every_family():
    calls = {family.name: replace(family.syntax.call, separator="") for family in list_families()}
    covered = [calls[FAMILY_OF[name]] for name in MAIN_FORMATS if name not in SYNTHETIC_SYNTAXES]
    assert [name for name, call in calls.items() if call not in covered] == []


@pytest.mark.parametrize("name", FORMATS)
def test_damage_counts_equal_recorded_counts(name):
    counts, recorded = count_outcomes(name), read_recorded_counts()[name]
    assert not is_worse(counts, recorded), f"For the cases, run `python -m {__name__} {name}`."
    assert counts == recorded, f"Record the improvement with `python -m {__name__}`."


@pytest.mark.parametrize("name", FORMATS)
def test_damage_loses_no_call_and_leaves_no_markup_in_one(name, request):
    if name in EXPECTED_FAILURES:
        request.applymarker(pytest.mark.xfail(reason=EXPECTED_FAILURES[name], strict=True))
    recorded = read_recorded_counts()[name]
    assert (recorded["lost"], recorded["wrong with markup"]) == (0, 0)


def test_evidence_page_has_totals_of_recorded_counts():
    assert EVIDENCE_PATH.read_text() == build_evidence_page(read_recorded_counts())


def record_counts():
    """Write the current counts and their totals. A format that became worse keeps its recorded counts."""
    recorded, counts, regressions = read_recorded_counts(), {}, []
    for name in FORMATS:
        counts[name] = count_outcomes(name)
        if name in recorded and is_worse(counts[name], recorded[name]):
            regressions.append(f"{name} became worse: from {recorded[name]} to {counts[name]}")
            counts[name] = recorded[name]
    lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in counts.items())
    COUNTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    EVIDENCE_PATH.write_text(build_evidence_page(counts))
    sys.exit("\n".join(regressions) or None)


def print_failures(names):
    for name in names:
        for kind, output, result in run_corrupted_turns(name):
            if kind in ("wrong with markup", "wrong", "lost"):
                print(
                    f"{name}: {kind}\n  output {output!r}\n  calls  {result.calls}\n  faults {result.faults}"
                )


if __name__ == "__main__":
    if sys.argv[1:]:
        print_failures(sys.argv[1:])
    else:
        record_counts()
