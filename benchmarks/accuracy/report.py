"""Markdown tables for a run. Each arm is compared with the first, per question."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from benchmarks.accuracy.grading import ArmOutput, Grade

Graded = Mapping[str, tuple[Grade, ArmOutput]]  # by the question's id
_Z_95 = 1.96


def format_report(arms: Mapping[str, Graded]) -> str:
    (first_name, first), *others = arms.items()
    header = ("Arm", "Right", "95% interval", *(g.capitalize() for g in get_args(Grade)[1:]))
    header += ("Won", "Lost", "p", "Prompt tokens", "Output tokens")
    lines = [format_table(header, (_build_row(name, graded, first) for name, graded in arms.items())), ""]
    for name, graded in others:
        changes: dict[tuple[Grade, Grade], list[str]] = {}
        for question, (grade, _) in graded.items():
            if grade != first[question][0]:
                changes.setdefault((first[question][0], grade), []).append(question)
        for (before, after), questions in sorted(changes.items()):
            lines.append(
                f"- {first_name} {before}, {name} {after}: {len(questions)} ({', '.join(questions)})"
            )
    for name, graded in arms.items():
        answers = [answer for _, answer in graded.values()]
        if faults := Counter(fault for answer in answers for fault in answer.faults):
            lines.append(
                f"- {name}, faults: {', '.join(f'{n} {fault}' for fault, n in faults.most_common())}"
            )
        if with_reasoning := [answer for answer in answers if answer.reasoning.strip()]:
            mixed = sum("think>" in answer.content for answer in answers)
            lines.append(
                f"- {name}: {len(with_reasoning)} answers have reasoning, {mixed} a think tag in their text"
            )
    return "\n".join(lines)


def _build_row(name: str, graded: Graded, first: Graded) -> list[object]:
    counts = Counter(grade for grade, _ in graded.values())
    pairs = Counter((first[q][0] == "right", grade == "right") for q, (grade, _) in graded.items())
    won, lost = pairs[False, True], pairs[True, False]
    low, high = compute_wilson_interval(counts["right"], len(graded))
    return [
        name,
        f"{counts['right']} of {len(graded)}",
        f"{low:.0%} to {high:.0%}",
        *(counts[grade] for grade in get_args(Grade)[1:]),
        *(("", "", "") if graded is first else (won, lost, f"{compute_sign_test(won, lost):.2g}")),
        f"{sum(answer.prompt_tokens for _, answer in graded.values()):,}",
        f"{sum(answer.completion_tokens for _, answer in graded.values()):,}",
    ]


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def compute_wilson_interval(right: int, count: int) -> tuple[float, float]:
    centre = right + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(right * (count - right) / count + _Z_95**2 / 4)
    return max(centre - spread, 0) / (count + _Z_95**2), (centre + spread) / (count + _Z_95**2)


def compute_sign_test(won: int, lost: int) -> float:
    """Return the two-sided p-value of McNemar's exact test for `won` and `lost` discordant pairs."""
    tail = sum(math.comb(won + lost, fewer) for fewer in range(min(won, lost) + 1))
    return min(1.0, 2 * tail / (1 << won + lost))
