"""Terminal report: root causes, other checks, then commands. Text is never interpreted as markup."""

from typing import get_args

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from turnwright.doctor.findings import Report, RootCause, Status, TrafficSummary

_STYLES: dict[Status, str] = {"fail": "bold red", "pass": "green", "inconclusive": "yellow", "skipped": "dim"}


def print_report(report: Report, console: Console) -> None:
    console.print(Text.assemble((report.title, "bold"), "  ", (report.run_summary, "dim")), soft_wrap=True)
    if report.traffic:
        console.print()
        _print_traffic(report.traffic, console)
    for number, root_cause in enumerate(report.root_causes, 1):
        _print_root_cause(number, root_cause, console)
    if (overview := _build_overview_table(report)).row_count:
        console.print()
        console.print(overview)
    status_counts = report.status_counts
    counts = [
        Text(f"{status_counts[status]} {status}", _STYLES[status] if status_counts[status] else "")
        for status in get_args(Status)
    ]
    console.print()
    console.print(Text(", ").join(counts))
    for instruction, command in report.commands.steps if report.commands else ():
        console.print()
        console.print(Text(f"{instruction}:", "bold"))
        console.print(Text(f"  {command}"), soft_wrap=True)


def _print_traffic(traffic: TrafficSummary, console: Console) -> None:
    console.print(Text(traffic.headline))
    for heading, *rows in traffic.tables:
        table = Table(box=None, padding=(0, 2, 0, 0), header_style="dim")
        for index, title in enumerate(heading):
            table.add_column(title, justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console.print()
        console.print(table)


def _build_overview_table(report: Report) -> Table:
    """Return a table of the checks in `report` that did not fail, grouped by status and reason."""
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for status in ("pass", "skipped", "inconclusive"):
        reasons: dict[str, list[str]] = {}
        for finding in report.checks:
            if finding.status == status:
                reason = finding.summary + "\n" if status != "pass" or finding.rate else ""
                reasons.setdefault(reason, []).append(finding.id)
        for reason, ids in reasons.items():
            table.add_row(Text(status, _STYLES[status]), Text.assemble(reason, (", ".join(ids), "dim")))
    return table


def _print_root_cause(number: int, root_cause: RootCause, console: Console) -> None:
    example = root_cause.example
    console.print()
    console.print(Text.assemble((f"{number}. ", _STYLES["fail"]), (root_cause.title, "bold")))
    details = Table.grid(padding=(0, 2))
    details.add_column(style="dim", no_wrap=True)
    details.add_column(overflow="fold")
    for summary, ids in root_cause.symptoms.items():
        details.add_row("Symptom", Text.assemble(summary, " ", (", ".join(ids), "red")))
    for label, text in example.details:
        if text not in (example.curl, example.cause):
            details.add_row(label, Text(text))
    console.print(Padding(details, (0, 0, 0, 3), expand=False))
    if example.curl:
        # Left unwrapped, so that it can be copied.
        console.print(Text.assemble(("   Reproduce   ", "dim"), example.curl), soft_wrap=True)
