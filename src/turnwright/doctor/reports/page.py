"""Self-contained HTML report with one column per target. It has no scripts or external resources."""

from importlib.resources import files
from typing import get_args

from jinja2 import Environment, StrictUndefined

from turnwright.doctor.findings import Report, Status


def render_html_report(reports: list[Report]) -> str:
    columns = [{finding.id: finding for finding in report.checks} for report in reports]
    names = sorted(
        dict.fromkeys(name for column in columns for name in column), key=lambda name: name.split(".")[0]
    )
    rows = [(name, [column.get(name) for column in columns]) for name in names]
    failing = [row for row in rows if any(finding and finding.status == "fail" for finding in row[1])]
    source = files("turnwright.doctor.reports").joinpath("page.html").read_text(encoding="utf-8")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        reports=reports,
        statuses=get_args(Status),
        sections={"Failed checks": failing, "Other checks": [row for row in rows if row not in failing]},
    )
