"""Serialization of the JSON report, which can be loaded again to compare runs."""

import json

import msgspec

from turnwright.doctor.findings import Report, sanitize_report
from turnwright.types.errors import SetupError

_VERSION = 1


def render_json_report(reports: list[Report]) -> str:
    targets = msgspec.to_builtins(reports)
    for target in targets:
        for field in ("traffic", "commands"):
            if target[field] is None:
                del target[field]
    # Derived from `checks`, so `read_json_report` ignores it.
    root_causes = [
        {
            "cause": root_cause.title,
            "fix": root_cause.example.fix,
            "checks": [finding.id for finding in root_cause.failures],
            "target": index,
        }
        for index, report in enumerate(reports)
        for root_cause in report.root_causes
    ]
    checks = [
        check | {"target": index} for index, target in enumerate(targets) for check in target.pop("checks")
    ]
    return json.dumps(
        {"version": _VERSION, "root_causes": root_causes, "targets": targets, "checks": checks}, indent=2
    )


def read_json_report(name: str, content: bytes) -> list[Report]:
    try:
        report = json.loads(content)
        if report["version"] != _VERSION:
            raise ValueError(f"its version is not {_VERSION}")
        targets = [target | {"checks": []} for target in report["targets"]]
        for check in report["checks"]:
            targets[check["target"]]["checks"].append(check)
        return [sanitize_report(target) for target in msgspec.convert(targets, list[Report])]
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise SetupError(
            f"{name} is not a report made by `turnwright doctor --json` ({cause}). "
            "To check a checkpoint, pass its directory."
        ) from error
