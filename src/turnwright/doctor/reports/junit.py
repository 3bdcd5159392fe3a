"""JUnit XML output. JUnit has no inconclusive status, so such checks are reported as skipped."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from turnwright.doctor.findings import Report


def render_junit_report(reports: list[Report]) -> str:
    suites = Element("testsuites", name="turnwright doctor")
    for report in reports:
        status_counts, errors = report.status_counts, int(bool(report.error))
        suite = SubElement(
            suites,
            "testsuite",
            name=report.target,
            tests=str(len(report.checks) + errors),
            failures=str(status_counts["fail"]),
            errors=str(errors),
            skipped=str(status_counts["inconclusive"] + status_counts["skipped"]),
            time=str(report.seconds),
        )
        for finding in report.checks:
            case = SubElement(suite, "testcase", classname=finding.kind, name=finding.id)
            if finding.status == "fail":
                details = "\n".join(f"{label}: {text}" for label, text in finding.details)
                SubElement(case, "failure", message=finding.summary).text = details
            elif finding.status != "pass":
                SubElement(case, "skipped", message=f"{finding.status}: {finding.summary}")
        if report.error:
            case = SubElement(suite, "testcase", classname="doctor", name="run")
            SubElement(case, "error", message=report.error)
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, encoding="unicode")}\n'
