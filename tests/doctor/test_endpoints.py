"""Tests of doctor against endpoints that hang, stream indefinitely, return malformed JSON or redirect."""

import itertools
import json
import random
import socket
import threading

import pytest

from tests.doctor.faulty_endpoint import FaultyEndpoint
from tests.doctor.http_server import HttpResponseError, serve_http
from turnwright.cli import main
from turnwright.doctor import client
from turnwright.doctor.endpoint_report import check_endpoint


def connect_without_checks(url, **options):
    return check_endpoint(url, track=lambda plan: (), **options)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_endpoint_url_variants_normalize_to_v1(path):
    with serve_http(FaultyEndpoint()) as url:
        report = connect_without_checks(url + path)
    assert (report.target, report.model, report.error) == (f"{url}/v1", "small", "")


def test_interrupted_run_reports_completed_checks():
    def interrupt_after_three(plan):
        yield from plan[:3]
        raise KeyboardInterrupt

    with serve_http(FaultyEndpoint()) as url:
        report = check_endpoint(url, track=interrupt_after_three)
    assert len(report.checks) == 3
    assert report.error.startswith("Interrupted after 3 of")


def test_endpoint_with_multiple_models_requires_model_option():
    server = FaultyEndpoint()
    server.list_models = lambda body: {"data": [{"id": "small"}, {"id": "large"}]}
    with serve_http(server) as url:
        assert connect_without_checks(url).error.endswith("--model: small, large")
        assert connect_without_checks(url, model="large").model == "large"


def test_probe_client_ignores_redirects_and_proxy_variables(monkeypatch):
    other_server = FaultyEndpoint()
    with serve_http(other_server) as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        monkeypatch.setenv("no_proxy", "")
        with serve_http(lambda handler, body: (307, b"", ("Location", other + handler.path))) as url:
            assert "Redirects are not followed" in connect_without_checks(url).error
    assert other_server.requests == 0


def test_doctor_with_closed_or_unresponsive_port_exits_with_error(capsys):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert main(["doctor", url]) == 2
        assert "the connection failed" in capsys.readouterr().err
        port.listen()
        assert main(["doctor", url, "--timeout", "0.1"]) == 2
        assert "timed out" in capsys.readouterr().err


@pytest.mark.parametrize("failure_mode", ["hangs", "never ends"])
def test_hanging_or_unbounded_streams_abort_run(failure_mode, monkeypatch):
    monkeypatch.setattr(client, "_MAX_RESPONSE_BYTES", 50_000)
    server, finished = FaultyEndpoint(), threading.Event()

    stream_request_counts = []

    def stream_indefinitely(output):
        stream_request_counts.append(server.requests)
        if failure_mode == "hangs":
            finished.wait()
        yield from itertools.repeat({"choices": [{"delta": {"content": "more "}}]})

    server.iter_chunks = stream_indefinitely
    with serve_http(server) as url:
        report = check_endpoint(url, timeout=0.5)
        finished.set()
    assert report.error.startswith("Aborted after 3 requests")
    assert len(stream_request_counts) == 3
    assert server.requests == stream_request_counts[-1], "no request follows the third lost one"


def corrupt_json(value, rng):
    """Return `value` with random nested parts replaced by values of other types, using `rng`."""
    if rng.random() < 0.04:
        return rng.choice([None, True, -1, 10**400, 1.5, "", "\ud800\x1b", [], [[]], {}, {"type": {}}])
    if isinstance(value, dict):
        return {key: corrupt_json(item, rng) for key, item in value.items()}
    return (
        [corrupt_json(item, rng) for item in value] if isinstance(value, list) and len(value) < 9 else value
    )


@pytest.mark.parametrize("seed", range(6))
def test_doctor_with_corrupted_responses_produces_report(seed, capsys, tmp_path):
    server, rng = FaultyEndpoint(), random.Random(seed)

    def handle_request(handler, body):
        try:
            status, response = server(handler, body)
        except AttributeError, KeyError, TypeError:  # doctor sends a corrupted response back as history
            raise HttpResponseError("Bad history") from None
        if server.requests < 3:
            return status, response
        if isinstance(response, dict):
            return status, json.dumps(corrupt_json(response, rng)).encode()
        return status, [corrupt_json(event, rng) for event in response]

    with serve_http(handle_request) as url:
        assert main(["doctor", url, "--json", "--html", str(tmp_path / "page.html")]) == 1
    assert len(json.loads(capsys.readouterr().out)["checks"]) > 70


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["localhost:8000"], "must start with http://"),
        (["ftp://127.0.0.1"], "malformed"),
        (["http://me:hunter2@127.0.0.1:1"], "no credentials"),
        (["http://127.0.0.1:1", "--fix", "out"], "--fix corrects a checkpoint"),
        (["http://127.0.0.1:1", "--html", "no/such/page.html"], "Cannot write"),
        (["http://127.0.0.1:1", "--api-key", "hunter2\nX: y"], "header cannot carry"),
        ([".", "--full"], "--full requires an endpoint"),
        ([".", "--quick"], "--quick requires an endpoint"),
        (["http://127.0.0.1:1", "--only", "tool-choice.requird"], "Similar ids: tool-choice.required"),
        (["http://127.0.0.1:1", "--only", "usage.vendor-prompt"], "requires --checkpoint"),
        ([__file__], "is not a report"),
    ],
)
def test_doctor_with_invalid_arguments_reports_cause(arguments, cause, capsys):
    assert main(["doctor", *arguments]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert "hunter2" not in message
