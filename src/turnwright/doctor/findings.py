"""Result types of a doctor run. Their fields define the JSON report format."""

import json
import math
import re
from collections import Counter
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

Status = Literal["fail", "pass", "inconclusive", "skipped"]
Outcome = Literal["mended", "asked again", "withheld", "passed on", "failed"]
# Saved reports store `Outcome` values, so the displayed labels are defined separately.
OUTCOME_LABELS: dict[Outcome, str] = {
    "mended": "repaired",
    "asked again": "retried",
    "withheld": "withheld",
    "passed on": "forwarded",
    "failed": "failed",
}

# Prefixes of the checks whose failure makes an endpoint unusable for agents, most severe first.
_SEVERE_CHECKS = (
    "garbage-output.",
    "tool-choice.auto",
    "tool-choice.tools-declared",
    "brittle-parse.call-as-text",
    "call-ids.past-calls",
    "reasoning-state.",
    "output-budget.default-limit",
)
_MAX_TEXT_LENGTH = 700
# Terminal escapes, characters invalid in XML, and bidirectional control characters.
_UNPRINTABLE = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class FaultRate(Struct, frozen=True):
    """The frequency of a fault, with its 95% Wilson interval."""

    faults: int
    trials: int
    low: float
    high: float

    @classmethod
    def from_counts(cls, faults: int, trials: int) -> FaultRate:
        z = 1.96
        centre = (faults + z * z / 2) / (trials + z * z)
        spread = z * math.sqrt(faults * (trials - faults) / trials + z * z / 4) / (trials + z * z)
        return cls(faults, trials, round(max(0.0, centre - spread), 3), round(min(1.0, centre + spread), 3))

    def __str__(self) -> str:
        return f"{self.faults} of {self.trials} (95% interval {self.low:.0%} to {self.high:.0%})"


class Finding(Struct, frozen=True, omit_defaults=True):
    id: str  # the fault's kind, a dot, and the case
    status: Status
    summary: str
    evidence: str = ""
    cause: str = ""
    curl: str = ""
    fix: str = ""  # without Turnwright
    turnwright: str = ""  # whether and how Turnwright removes the fault
    rate: FaultRate | None = None

    @property
    def kind(self) -> str:
        return self.id.partition(".")[0]

    @property
    def details(self) -> list[tuple[str, str]]:
        labelled = {
            "Evidence": self.evidence,
            "Likely cause": self.cause,
            "Fix": self.fix,
            "Turnwright": self.turnwright,
            "Reproduce": self.curl,
        }
        return [(label, text) for label, text in labelled.items() if text]


class RootCause(Struct, frozen=True):
    """The failures that share one cause, most severe first."""

    failures: tuple[Finding, ...]

    @property
    def example(self) -> Finding:
        return self.failures[0]

    @property
    def title(self) -> str:
        return self.example.cause or self.example.id

    @property
    def symptoms(self) -> dict[str, list[str]]:
        """The ids of the failed checks, by summary."""
        symptoms: dict[str, list[str]] = {}
        for finding in self.failures:
            symptoms.setdefault(finding.summary, []).append(finding.id)
        return symptoms


class SuggestedCommands(Struct, frozen=True):
    """Shell commands that fix an endpoint's failures. One that does not apply is ""."""

    template: str  # writes the template that `engine` loads
    engine: str
    serve: str

    @property
    def steps(self) -> list[tuple[str, str]]:
        """The instruction and the command of each step that applies."""
        engine = "Restart the engine, keeping your other flags"
        if "_PARSER" in self.engine:
            engine += ". The model is unknown, so take each *_PARSER from its model card"
        serve = "Or run" if self.engine else "No known engine flag fixes these failures. Run"
        labelled = {
            "Write a corrected chat template": self.template,
            engine: self.engine,
            f"{serve} Turnwright in front of the endpoint as it is": self.serve,
        }
        return [(label, command) for label, command in labelled.items() if command]


def _rank_severity(finding: Finding) -> int:
    ranks = (rank for rank, prefix in enumerate(_SEVERE_CHECKS) if finding.id.startswith(prefix))
    return next(ranks, len(_SEVERE_CHECKS))


class TrafficRow(Struct, frozen=True):
    name: str
    outcomes: dict[Outcome, int]  # turn counts by actual or simulated outcome

    @property
    def turns(self) -> int:
        return sum(self.outcomes.values())


class TrafficSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Fault statistics aggregated from a capture directory."""

    observed: bool
    turns: int | None  # only an observing server counts the turns that had no fault
    faulty: int
    captured: TrafficRow
    by_kind: tuple[TrafficRow, ...]
    by_tool: tuple[TrafficRow, ...]
    retries: int = 0  # resumes and repeated requests, in all turns
    failed_after_retry: int = 0  # turns that were retried, and whose outcome is "failed"

    @property
    def headline(self) -> str:
        captured_count, outcomes = self.captured.turns, self.captured.outcomes
        if self.turns:
            rate = self.faulty / self.turns
            summary = f"{self.faulty:,} of {self.turns:,} observed turns were faulty ({rate:.1%})."
        else:
            summary = f"Faulty turns captured: {captured_count:,}."
        if not captured_count:
            return summary
        share = f"Of the {captured_count:,} with retained captures, " if captured_count < self.faulty else ""
        retried = outcomes.get("asked again", 0) + self.failed_after_retry
        summary = (
            f"{summary} {share}Turnwright {'would have ' if self.observed else ''}repaired "
            f"{outcomes.get('mended', 0):,} and retried {retried:,}."
        )
        if self.retries and not self.observed:
            summary += f" Retries: {self.retries:,}. Turns that still failed: {self.failed_after_retry:,}."
        return summary

    @property
    def tables(self) -> list[list[list[str]]]:
        """The tables by fault kind and by tool. The first row of each is its header."""
        columns = [name for name in get_args(Outcome) if name in self.captured.outcomes]
        return [
            [
                [title, "turns", *(OUTCOME_LABELS[name] for name in columns)],
                *(
                    [row.name, str(row.turns), *(str(row.outcomes.get(n, 0)) for n in columns)]
                    for row in rows
                ),
            ]
            for title, rows in (("kind", self.by_kind), ("tool", self.by_tool))
            if rows
        ]


class Report(Struct, frozen=True, kw_only=True):
    """The findings and run statistics for one target."""

    target: str
    model: str = ""
    engine: str = ""
    requests: int = 0
    tokens: int = 0
    seconds: float = 0.0
    error: str = ""  # why the run was aborted
    checks: tuple[Finding, ...] = ()
    traffic: TrafficSummary | None = None
    commands: SuggestedCommands | None = None

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.checks if finding.status == "fail"]

    @property
    def root_causes(self) -> list[RootCause]:
        """The failures grouped by cause, most severe first."""
        groups: dict[str, list[Finding]] = {}
        for finding in sorted(self.failures, key=_rank_severity):
            groups.setdefault(finding.cause or finding.id, []).append(finding)
        return [RootCause(tuple(failures)) for failures in groups.values()]

    @property
    def status_counts(self) -> Counter[Status]:
        return Counter(finding.status for finding in self.checks)

    @property
    def title(self) -> str:
        if self.traffic:
            return f"{self.target}, as {'observed' if self.traffic.observed else 'served'}"
        return f"{self.engine} at {self.target}" if self.engine else self.target

    @property
    def run_summary(self) -> str:
        cost = (
            f"{self.requests} requests, {self.tokens:,} tokens, {self.seconds:.0f} s" if self.requests else ""
        )
        return " · ".join(filter(None, (self.model, cost)))


def sanitize_report(report: Report, key: str | None = None) -> Report:
    """Return `report` with `key` redacted, long strings truncated and unprintable characters escaped.

    Redaction runs first, because an endpoint may echo the key and truncation could leave part of it.
    """
    secret = None
    if key:
        key_variants = "|".join(map(re.escape, {key, json.dumps(key)[1:-1], key.replace("/", "\\/")}))
        # A key as short as "x" also occurs inside ordinary words.
        secret = re.compile(key_variants if len(key) >= 8 else rf"\b(?:{key_variants})\b")

    def sanitize_value(value: Any, field: str = "") -> Any:
        if isinstance(value, Struct):
            fields = msgspec.structs.asdict(value)
            return type(value)(
                **{
                    name: sanitize_value(item, field if field == "commands" else name)
                    for name, item in fields.items()
                }
            )
        if isinstance(value, tuple):
            return tuple(map(sanitize_value, value))
        if not isinstance(value, str):
            return value
        if secret and field not in ("id", "status"):
            value = secret.sub("[key]", value)
        # Truncating a command could remove a quote.
        if field not in ("curl", "commands") and len(value) > _MAX_TEXT_LENGTH:
            value = f"{value[: _MAX_TEXT_LENGTH // 2]} […] {value[-_MAX_TEXT_LENGTH // 2 + 10 :]}"
        return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], value)

    cleaned: Report = sanitize_value(report)
    return cleaned
