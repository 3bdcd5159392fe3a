"""Aggregation of a capture directory: faulty turns by fault kind, tool and outcome."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from turnwright.captures.counters import COUNTER_FILE_PATTERN, TurnCounter, TurnCounters
from turnwright.doctor.findings import (
    OUTCOME_LABELS,
    FaultRate,
    Finding,
    Outcome,
    Report,
    TrafficRow,
    TrafficSummary,
    sanitize_report,
)
from turnwright.doctor.json_access import get_list, get_path, get_string
from turnwright.types.events import Fault

_CAPTURE_PATTERN = "turnwright-capture-*.json"
_MAX_TOOL_ROWS = 20
# A turn has the first outcome that any of its faults has.
_OUTCOMES: dict[Outcome, tuple[str, ...]] = {
    "failed": ("failed",),
    "asked again": ("resumed", "forced"),
    "withheld": ("withheld",),
    "mended": ("repaired", "dropped", "cancelled"),
    "passed on": ("forwarded", "loosened"),
}


class _CommonCaptureFields(Struct):
    """The fields common to token captures and chat captures."""

    model: str
    faults: list[Fault]
    request: dict[str, Any]
    attempts: list[Any]
    observed: bool = False


class _CaptureSummary(Struct, frozen=True):
    """The fields retained per capture. Complete captures can be megabytes each and number thousands."""

    file: Path
    model: str
    faults: list[Fault]
    called: list[str]


def has_captures(target: str) -> bool:
    path = Path(target)
    return path.is_dir() and any(
        any(path.glob(pattern)) for pattern in (_CAPTURE_PATTERN, COUNTER_FILE_PATTERN)
    )


def check_captures(target: str) -> list[Report]:
    """Return separate reports for the observed and the served turns in the directory `target`."""
    directory, unreadable_files = Path(target), []
    turns: dict[bool, list[_CaptureSummary]] = {True: [], False: []}
    counts: dict[str, TurnCounter] = defaultdict(TurnCounter)
    for path in sorted((*directory.glob(_CAPTURE_PATTERN), *directory.glob(COUNTER_FILE_PATTERN))):
        try:
            if path.match(_CAPTURE_PATTERN):
                capture = msgspec.json.decode(path.read_bytes(), type=_CommonCaptureFields)
                turns[capture.observed].append(
                    _CaptureSummary(path, capture.model, capture.faults, _list_called_tools(capture))
                )
            elif not path.suffix:
                for model, count in msgspec.json.decode(path.read_bytes(), type=TurnCounters).items():
                    counts[model].turns += count.turns
                    counts[model].faulty += count.faulty
        except OSError, ValueError, RecursionError:
            unreadable_files.append(path.name)
    groups = [(True, counts)] if counts or turns[True] else []
    groups += [(False, {})] if turns[False] or not groups else []
    return [
        sanitize_report(_build_report(target, observed, turns[observed], counters, unreadable_files))
        for observed, counters in groups
    ]


def _build_report(
    target: str,
    observed: bool,
    turns: list[_CaptureSummary],
    counters: dict[str, TurnCounter],
    unreadable_files: list[str],
) -> Report:
    by_kind: dict[str, Counter[Outcome]] = defaultdict(Counter)
    by_tool: dict[str, Counter[Outcome]] = defaultdict(Counter)
    outcome_counts: Counter[Outcome] = Counter()
    examples: dict[str, str] = {}
    retries = failed_after_retry = 0
    for turn in turns:
        faults = [fault for fault in turn.faults if fault.action != "reported"]
        if not faults:
            continue
        outcome = next(
            name for name, actions in _OUTCOMES.items() if any(f.action in actions for f in faults)
        )
        outcome_counts[outcome] += 1
        retry_count = sum(fault.action in _OUTCOMES["asked again"] for fault in faults)
        retries += retry_count
        failed_after_retry += outcome == "failed" and retry_count > 0
        for kind, detail in {fault.kind: fault.detail for fault in faults}.items():
            by_kind[kind][outcome] += 1
            examples[kind] = f"{detail} (turnwright parse {turn.file})"
        for tool in {tool for fault in faults for tool in _list_affected_tools(fault, turn)}:
            by_tool[tool][outcome] += 1
    turn_count = sum(count.turns for count in counters.values())
    # The counter file may lag behind the captures, and it also counts deleted captures.
    faulty = max(sum(count.faulty for count in counters.values()), outcome_counts.total())
    traffic = TrafficSummary(
        observed=observed,
        turns=max(turn_count, faulty) if turn_count else None,
        faulty=faulty,
        captured=TrafficRow("all", dict(outcome_counts)),
        by_kind=_build_rows(by_kind),
        by_tool=_build_rows(by_tool)[:_MAX_TOOL_ROWS],
        retries=retries,
        failed_after_retry=failed_after_retry,
    )
    models = ", ".join(sorted({*counters} or {turn.model for turn in turns}))
    checks = tuple(_iter_findings(traffic, examples, unreadable_files))
    return Report(target=target, model=models, checks=checks, traffic=traffic)


def _iter_findings(
    traffic: TrafficSummary, examples: dict[str, str], unreadable_files: list[str]
) -> Iterator[Finding]:
    if traffic.turns and not traffic.faulty:
        yield Finding("traffic.turns", "pass", traffic.headline, rate=FaultRate.from_counts(0, traffic.turns))
    for row in traffic.by_kind:
        outcomes = ", ".join(
            f"{row.outcomes[name]} {OUTCOME_LABELS[name]}" for name in _OUTCOMES if name in row.outcomes
        )
        yield Finding(
            f"{row.name}.captured",
            "fail",
            f"In {row.turns} of the captured turns.",
            evidence=examples[row.name],
            turnwright=f"{'Would be' if traffic.observed else 'Of those turns'}: {outcomes}.",
        )
    if unreadable_files:
        summary = f"Skipped unreadable files: {len(unreadable_files)}, such as {unreadable_files[0]}."
        yield Finding("traffic.files", "skipped", summary)


def _build_rows(counts: dict[str, Counter[Outcome]]) -> tuple[TrafficRow, ...]:
    rows = (TrafficRow(name, dict(outcomes)) for name, outcomes in counts.items())
    return tuple(sorted(rows, key=lambda row: (-row.turns, row.name)))


def _list_tool_names(request: dict[str, Any]) -> list[str]:
    return [
        get_string(tool, "function", "name") or get_string(tool, "name")
        for tool in get_list(request, "tools")
    ]


def _list_called_tools(turn: _CommonCaptureFields) -> list[str]:
    """Return the names of the tools that the first attempt of `turn` calls or mentions in its text."""
    response = get_path(turn.attempts, 0, "reply")
    parsed = {get_string(call, "name") for call in get_list(response, "calls")}
    text = get_string(response, "content") or get_string(turn.attempts, 0, "text")
    return list(parsed or {name for name in _list_tool_names(turn.request) if name and name in text})


def _list_affected_tools(fault: Fault, turn: _CaptureSummary) -> list[str]:
    """Return the tool named at the start of `fault.detail`, or else the only tool called in `turn`."""
    if named := re.match(r"(\S+)(?::| is not a declared tool)", fault.detail):
        return [named[1]]
    is_tool_call_fault = fault.kind in ("storm", "truncation", "brittle-parse", "value-fidelity")
    return turn.called if is_tool_call_fault and len(turn.called) == 1 else []
