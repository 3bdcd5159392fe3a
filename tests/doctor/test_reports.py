"""Tests that every report format escapes endpoint text and redacts the API key."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from tests.doctor.faulty_endpoint import FaultyEndpoint
from tests.doctor.http_server import HttpResponseError, serve_http
from tests.support.data import skip_missing_dependency
from turnwright.cli import main
from turnwright.doctor.findings import Finding, Report, sanitize_report

KEY = "sk-0123456789/abcdef"
HOSTILE = "[bold]</pre><img src=x onerror=\"document.title='taken'\">\x1b[2J\x00]]>'$(echo ran)\u202e\ud800"


def serve_hostile_endpoint():
    """Return a server that puts `HOSTILE` in its model name and errors, and echoes the API key in errors."""
    server = FaultyEndpoint("poisoned-history.cut-arguments", "marker-leak.text")
    server.list_models = lambda body: {"data": [{"id": HOSTILE, "owned_by": HOSTILE}]}

    def handle_request(handler, body):
        if handler.headers["Authorization"] != f"Bearer {KEY}":
            return 401, f"No such key: {handler.headers['Authorization']}".encode()
        try:
            return server(handler, body)
        except HttpResponseError as error:
            return error.status, f"{HOSTILE} {KEY}".encode(errors="replace")

    return serve_http(handle_request)


def run_doctor(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["doctor", *map(str, arguments)])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Save the report of a malicious endpoint, then render it together with a healthy endpoint."""
    directory = tmp_path_factory.mktemp("reports")
    with serve_hostile_endpoint() as hostile, serve_http(FaultyEndpoint()) as healthy:
        first = run_doctor(hostile, "--api-key", KEY, "--json")
        (directory / "saved.json").write_text(first.out)
        second = run_doctor(
            directory / "saved.json",
            healthy,
            "--junit",
            directory / "junit.xml",
            "--html",
            directory / "page.html",
        )
        yield SimpleNamespace(
            directory=directory, first=first, second=second, hostile=hostile, healthy=healthy
        )


def test_doctor_exit_status_distinguishes_pass_fail_and_error(run):
    assert (run.first.status, run.second.status, run_doctor(run.healthy).status) == (1, 1, 0)
    rejected = run_doctor(run.hostile, "--api-key", "sk-wrong-key")
    assert rejected.status == 2
    assert "--api-key" in rejected.err
    assert "sk-wrong-key" not in rejected.err


def test_doctor_prints_token_estimate_before_progress(run):
    assert re.match(r"\d+ checks will spend about [\d,]+ tokens.*\n0/\d+ checks done\n10/", run.first.err)


def test_reports_omit_api_key_and_control_characters(run):
    texts = [
        run.first.out,
        run.first.err,
        run.second.out,
        *(path.read_text() for path in run.directory.iterdir()),
    ]
    for text in texts:
        assert "0123456789" not in text
        assert not re.search("[\x00\x1b\u202e]", text)
    assert "[bold]</pre>" in run.second.out
    assert "[key]" in run.second.out


def test_sanitize_report_redacts_key_before_truncating():
    texts = ["x" * offset + KEY + "y" * 900 for offset in range(330, 350)]
    report = sanitize_report(Report(target="", checks=tuple(Finding("usage", "fail", t) for t in texts)), KEY)
    assert not any("sk" in found.summary or len(found.summary) > 720 for found in report.checks)


def test_json_report_has_version_and_failure_details(run):
    report = json.loads(run.first.out)
    failures = [check for check in report["checks"] if check["status"] == "fail"]
    assert report["version"] == 1
    assert report["targets"][0]["target"] == f"{run.hostile}/v1"
    assert {"marker-leak.text", "poisoned-history.cut-arguments"} <= {check["id"] for check in failures}
    assert all(check.keys() >= {"evidence", "cause", "curl", "fix", "turnwright"} for check in failures)


def test_curl_command_preserves_text_and_reads_key_from_environment(run):
    line = next(c["curl"] for c in json.loads(run.first.out)["checks"] if c["id"] == "marker-leak.text")
    assert json.loads(shlex.split(line)[-1])["model"] == HOSTILE
    environment = {"PATH": os.environ["PATH"], "TURNWRIGHT_DOCTOR_KEY": KEY}
    assert b"<|close|>" in subprocess.run(["sh", "-c", line], env=environment, capture_output=True).stdout


def test_junit_report_has_one_suite_per_target(run):
    hostile, healthy = ElementTree.parse(run.directory / "junit.xml").getroot()
    assert int(hostile.get("failures")) == len(hostile.findall("*/failure")) > 0
    assert (healthy.get("failures"), int(healthy.get("tests"))) == ("0", len(healthy))
    assert "</pre><img" in hostile.find("*[@name='poisoned-history.cut-arguments']/failure").text


def test_html_report_renders_both_endpoints_in_browser(run, tmp_path):
    chromium = shutil.which("chromium") or skip_missing_dependency("needs chromium on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    page = (run.directory / "page.html").as_uri()
    dom = subprocess.run(
        [chromium, *flags, "--dump-dom", page], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>Turnwright doctor</title>" in dom
    assert "&lt;img src=x" in dom
    assert not re.search(r"<(img|script|link|iframe)\b", dom)
    assert dom.count('<section class="target">') == 2
    row = dom.partition("<code>marker-leak.text</code>")[2].partition("</summary>")[0]
    assert re.findall(r'class="status (\w+)"', row) == ["fail", "pass"]
