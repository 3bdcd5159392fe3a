"""Entry point that runs the checks against an endpoint."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from time import monotonic
from typing import TYPE_CHECKING

from turnwright.doctor.check import Check
from turnwright.doctor.check_plan import CheckPlan, build_check_plan, select_checks
from turnwright.doctor.client import ProbeClient
from turnwright.doctor.diagnosis import diagnose_failures
from turnwright.doctor.findings import Finding, Report, sanitize_report
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes import baseline
from turnwright.types.errors import SetupError

if TYPE_CHECKING:
    from turnwright.models.loaded_model import LoadedModel


def check_endpoint(
    url: str,
    *,
    model: str | None = None,
    key: str | None = None,
    timeout: float = 45,
    checkpoint: LoadedModel | None = None,
    full: bool = False,
    quick: bool = False,
    only: str | None = None,
    track: Callable[[CheckPlan], Iterable[Check[ProbeRun]]] = iter,
) -> Report:
    """Run the checks against `url` and return the report.

    `track` iterates over the checks and may display progress. `SetupError` is raised only for an invalid
    `url`, `key` or `only`.
    """
    started = monotonic()
    if only is None:
        plan = build_check_plan(full=full, quick=quick, has_checkpoint=checkpoint is not None)
        reported_ids = {check.id for check in plan}
    else:
        plan, reported_ids = select_checks(only, checkpoint is not None)
    with closing(ProbeClient(url, key, timeout)) as client:
        try:
            run = ProbeRun(client, model, checkpoint, full=full, quick=quick)
        except SetupError as error:
            return sanitize_report(Report(target=client.api, error=str(error)), key)
        findings: list[Finding] = []
        try:
            for check in track(plan):
                findings.append(finding := check.run_check(run))
                if check is baseline.GARBAGE_OUTPUT and finding.status == "fail":
                    break  # no other check is meaningful
            abort_reason = run.abort_reason
        except KeyboardInterrupt:  # report the checks that have completed
            abort_reason = f"Interrupted after {len(findings)} of {len(plan)} checks."
    findings, commands = diagnose_failures(findings, reported_ids, run)
    report = Report(
        target=client.api,
        model=run.model,
        engine=run.engine,
        requests=client.requests,
        tokens=run.tokens,
        seconds=round(monotonic() - started, 1),
        error=abort_reason or _describe_insufficient_coverage(findings, run),
        checks=tuple(sorted(findings, key=lambda finding: finding.kind)),
        commands=commands,
    )
    return sanitize_report(report, key)


def _describe_insufficient_coverage(findings: list[Finding], run: ProbeRun) -> str:
    """Return why `findings` without a failure are not a pass, or "" if they are one."""
    counts = Counter(finding.status for finding in findings)
    if counts["fail"] or not findings:
        return ""
    if counts["pass"] <= counts["inconclusive"]:
        reasons = Counter(finding.summary for finding in findings if finding.status != "pass")
        return (
            f"Not a pass: only {counts['pass']} of {len(findings)} checks reached a result. "
            f"Most frequent reason: {reasons.most_common(1)[0][0]}"
        )
    tested_tools = {baseline.TOOLS_ACCEPTED.id, "tool-choice.required"} <= {
        finding.id for finding in findings
    }
    if tested_tools and not any(response.calls for response in run.responses):
        return "Not a pass: no response had `tool_calls`, so tool calling is untested."
    return ""
