"""The `turnwright doctor` command."""

import argparse
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from turnwright.cli.files import read_file
from turnwright.cli.flags import CliFlag, Commands, make_duration_type
from turnwright.cli.model_flags import REVISION
from turnwright.cli.terminal import escape_for_terminal
from turnwright.types.errors import SetupError

if TYPE_CHECKING:
    from turnwright.doctor.check import Check
    from turnwright.doctor.check_plan import CheckPlan
    from turnwright.doctor.findings import Report
    from turnwright.doctor.probe_run import ProbeRun

_TIMEOUT = CliFlag("--timeout", make_duration_type(0.1), "the timeout for a response to start (default: 45)")
# Any file other than a GGUF is read as a report, but it could be a model's weights.
_MAX_REPORT_BYTES = 64 << 20


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="find serving faults in an endpoint, a checkpoint or captured traffic",
        description="Find serving faults. Exits with 1 if a check failed, and 2 if too few could run.",
    )
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="an OpenAI-compatible URL, a checkpoint (directory, GGUF or hub id), a capture directory, "
        "or a report from --json",
    )
    endpoint = parser.add_argument_group("for a URL")
    endpoint.add_argument("--model", metavar="NAME", help="the model to request, if there are several")
    endpoint.add_argument("--api-key", metavar="KEY", help="the API key (default: $TURNWRIGHT_DOCTOR_KEY)")
    endpoint.add_argument(
        "--checkpoint", metavar="MODEL", help="also compare prompts and rules with this checkpoint's"
    )
    scope = endpoint.add_mutually_exclusive_group()
    scope.add_argument(
        "--quick", action="store_true", help="run the main checks, in under 2,000 generated tokens"
    )
    scope.add_argument("--only", metavar="CHECK", help="run one check, or one kind such as tool-choice")
    scope.add_argument(
        "--full", action="store_true", help="add the expensive probes, which measure fault rates"
    )
    endpoint.add_argument(
        _TIMEOUT.name, metavar="SECONDS", type=_TIMEOUT.parse_value, default=45, help=_TIMEOUT.help
    )
    checkpoint = parser.add_argument_group("for a checkpoint")
    checkpoint.add_argument(REVISION.name, metavar="REV", type=REVISION.parse_value, help=REVISION.help)
    checkpoint.add_argument("--fix", metavar="DIR", type=Path, help="write corrected files to this directory")
    reports = parser.add_argument_group("reports")
    reports.add_argument("--json", action="store_true", help="print JSON instead of the text report")
    reports.add_argument("--junit", metavar="FILE", type=Path, help="also write JUnit XML")
    reports.add_argument(
        "--html", metavar="FILE", type=Path, help="also write an HTML report that compares targets"
    )
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from turnwright.doctor.reports.json_report import render_json_report
    from turnwright.doctor.reports.junit import render_junit_report
    from turnwright.doctor.reports.page import render_html_report
    from turnwright.doctor.reports.terminal import print_report

    _validate_arguments(arguments)
    reports = [found for target in arguments.targets for found in _check_target(target, arguments)]
    advice = _write_fixed_checkpoint(reports[0], arguments.fix, arguments.revision) if arguments.fix else []
    if arguments.json:
        print(render_json_report(reports))
    for report in reports:
        if report.checks and not arguments.json:
            print_report(report, Console())
        if report.error:
            print("turnwright:", " ".join(report.error.split()), file=sys.stderr)
    for line in advice:
        print(escape_for_terminal(line), file=sys.stderr if arguments.json else sys.stdout)
    for path, format_report in ((arguments.junit, render_junit_report), (arguments.html, render_html_report)):
        try:
            if path:
                path.write_text(format_report(reports), encoding="utf-8")
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}. Check the path.") from error
    if any(report.failures for report in reports):
        return 1
    return 2 if any(report.error for report in reports) else 0


def _is_url(target: str) -> bool:
    return "://" in target


def _is_report(target: str) -> bool:
    from turnwright.checkpoint import is_gguf

    return os.path.isfile(target) and not is_gguf(target)


def _validate_arguments(arguments: argparse.Namespace) -> None:
    """Raise SetupError for invalid or conflicting `arguments`, before any probe uses tokens."""
    from turnwright.checkpoint import HUB_ID
    from turnwright.doctor.capture_report import has_captures

    targets = arguments.targets
    for target in targets:
        if ":" in target and not (_is_url(target) or os.path.exists(target) or HUB_ID.fullmatch(target)):
            raise SetupError("The target URL must start with http:// or https://.")
    if arguments.fix and (
        len(targets) > 1 or _is_url(targets[0]) or _is_report(targets[0]) or has_captures(targets[0])
    ):
        raise SetupError(
            "--fix corrects a checkpoint. Pass one directory, GGUF file or hub id, and no other target."
        )
    for name in ("checkpoint", "full", "quick", "only"):
        if getattr(arguments, name) and not any(map(_is_url, targets)):
            raise SetupError(f"--{name} requires an endpoint. Pass its URL as a target.")
    if arguments.revision and not arguments.checkpoint and all(_is_url(t) or _is_report(t) for t in targets):
        raise SetupError("--revision requires a hub id. Pass one as a target, or with --checkpoint MODEL.")
    for path in filter(None, (arguments.junit, arguments.html)):
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise SetupError(f"Cannot write {path}. Pass a file path in an existing directory.")


def _check_target(target: str, arguments: argparse.Namespace) -> list[Report]:
    if _is_url(target):
        return [_probe_endpoint(target, arguments)]
    from turnwright.doctor.reports.json_report import read_json_report

    if _is_report(target):
        if os.path.getsize(target) > _MAX_REPORT_BYTES:
            raise SetupError(
                f"{target} is not a GGUF, and too large for a report. Pass the checkpoint's directory."
            )
        return read_json_report(target, read_file(target))
    from turnwright.doctor.capture_report import check_captures, has_captures

    if has_captures(target):
        return check_captures(target)
    if os.path.isdir(target) and not any(Path(target).glob("*")):
        raise SetupError(f"{target} is empty. If it is a --capture directory, no turn has been recorded yet.")
    from turnwright.doctor.checkpoint_report import check_checkpoint

    return [check_checkpoint(target, arguments.revision)]


def _probe_endpoint(url: str, arguments: argparse.Namespace) -> Report:
    from turnwright.doctor.client import KEY_VARIABLE
    from turnwright.doctor.endpoint_report import check_endpoint
    from turnwright.models.loaded_model import LoadedModel

    return check_endpoint(
        url,
        model=arguments.model,
        key=(arguments.api_key or os.environ.get(KEY_VARIABLE, "")).strip(),
        timeout=arguments.timeout,
        checkpoint=LoadedModel.load(arguments.checkpoint, revision=arguments.revision)
        if arguments.checkpoint
        else None,
        full=arguments.full,
        quick=arguments.quick,
        only=arguments.only,
        track=partial(_iter_with_progress, quick=arguments.quick),
    )


def _iter_with_progress(checks: CheckPlan, quick: bool) -> Iterator[Check[ProbeRun]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from turnwright.doctor.probe_run import QUICK_TOKEN_BUDGET

    if quick:
        cost = f"generate under {QUICK_TOKEN_BUDGET:,} tokens"
    else:
        tokens = max(100, round(sum(check.tokens for check in checks), -2))
        cost = f"spend about {tokens:,} tokens, more if the model thinks"
    print(f"{len(checks)} {'check' if len(checks) == 1 else 'checks'} will {cost}.", file=sys.stderr)
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(checks))
        for done, check in enumerate(checks):
            progress.update(task, completed=done, description=check.id)
            if not console.is_terminal and done % 10 == 0:
                print(f"{done}/{len(checks)} checks done", file=sys.stderr)
            yield check


def _write_fixed_checkpoint(report: Report, output_directory: Path, revision: str | None) -> list[str]:
    from turnwright.doctor.checkpoint_report import check_checkpoint, fix_checkpoint

    commands = fix_checkpoint(report, output_directory, revision)
    failed_ids = [finding.id for finding in check_checkpoint(str(output_directory)).failures]
    outcome = f"They still fail {', '.join(failed_ids)}." if failed_ids else "They pass every check."
    return [
        "",
        f"Wrote corrected files to {output_directory}. {outcome} To use them:",
        *(f"  {line}" for line in commands),
    ]
