"""Tests that Turnwright passes doctor's checks and that deviations from the vendor are detected."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from tests.doctor.fake_model import generate_expected_output
from tests.doctor.http_server import serve_http
from tests.support.checkpoints import get_checkpoint
from tests.support.real_engines import get_smollm2_with_weights
from tests.support.scripted import ScriptedEngine, get_remaining_output
from tests.support.serving import run_serve_command, serve_in_thread
from tests.support.turns import get_model
from turnwright.doctor.endpoint_report import check_endpoint
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes import vendor
from turnwright.models.loaded_model import LoadedModel


def _format_value(value):
    return value if isinstance(value, str) else json.dumps(value)


def format_mimo_output(expected):
    calls = "".join(
        f"<tool_call><function={name}>"
        + "".join(f"<parameter={key}>{_format_value(value)}</parameter>" for key, value in arguments.items())
        + "</function></tool_call>"
        for name, arguments in expected.calls
    )
    return (expected.reasoning and f"{expected.reasoning}</think>") + expected.content + calls


def format_kimi_k2_output(expected):
    calls = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
        f"{json.dumps(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(expected.calls)
    )
    section = calls and f"<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>"
    return (expected.reasoning and f"{expected.reasoning}</think>") + expected.content + section


def format_kimi_k3_output(expected):
    calls = "".join(
        f'<|open|>call tool="{name}" index="{index}"<|sep|><|open|>json type="object"<|sep|>'
        f"{json.dumps(arguments)}<|close|>json<|sep|><|close|>call<|sep|>"
        for index, (name, arguments) in enumerate(expected.calls, 1)
    )
    return (
        (expected.reasoning and f"{expected.reasoning}<|close|>think<|sep|><|open|>response<|sep|>")
        + f"{expected.content}<|close|>response<|sep|>"
        + (calls and f"<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>")
        + "<|close|>message<|sep|>"
    )


OUTPUT_FORMATTERS = {
    "tiny": format_mimo_output,
    "mimo-v2.6": format_mimo_output,
    "kimi-k2.6": format_kimi_k2_output,
    "kimi-k3": format_kimi_k3_output,
}


class RequestRecordingModel(LoadedModel):
    """A `LoadedModel` that records the latest request, so that the script need not parse the prompt."""

    def create_turns(self, prompt, capabilities):
        self.request = prompt.request
        return super().create_turns(prompt, capabilities)


@contextmanager
def serve_turnwright(name):
    served = RequestRecordingModel(get_checkpoint(name))

    def generate_output(engine_request):
        request = served.request
        expected = generate_expected_output(
            request.messages[-1].text,
            thinks=request.thinking.enabled,
            tools=[tool.name for tool in request.all_tools],
            choice=request.tool_choice.mode,
            named=request.tool_choice.name,
            response_format=request.response_format,
        )
        return get_remaining_output(OUTPUT_FORMATTERS[name](expected), engine_request.text)

    with serve_in_thread(
        served, ScriptedEngine(served.vocabulary, generate_output, tokens_per_step=3, context=32768)
    ) as url:
        yield url


@pytest.mark.parametrize("name", OUTPUT_FORMATTERS)
def test_server_with_scripted_engine_passes_all_checks(name):
    with serve_turnwright(name) as url:
        report = check_endpoint(url, checkpoint=get_model(name))
    assert report.failures == []
    assert not report.error
    assert [finding for finding in report.checks if finding.status == "inconclusive"] == []
    if name == "kimi-k3":
        assert report.status_counts["skipped"] == 0


def test_server_with_embedded_model_fails_no_check(monkeypatch):
    """Run every check with `max_tokens=80`, which is enough for this model's tool calls.

    One check lets the output fill the context. The scripted engines cover larger contexts.
    """
    get_smollm2_with_weights()
    monkeypatch.setattr(ProbeRun, "get_output_limit", lambda run, content_tokens: 80)
    with run_serve_command("--max-model-len", 512) as served:
        report = check_endpoint(served.url)
    assert report.failures == []
    assert not report.error
    passed = {finding.id for finding in report.checks if finding.status == "pass"}
    assert passed >= {"tool-choice.required", "output-budget.default-limit", "usage.prompt-tokens"}


@pytest.fixture(scope="module")
def k3():
    with serve_turnwright("kimi-k3") as url:
        yield url


def run_vendor_checks(upstream, distort):
    """Return the vendor checks' statuses for a proxy of `upstream` that applies `distort` to responses."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def proxy_request(handler, body):
        request = urllib.request.Request(upstream + handler.path, json.dumps(body).encode() if body else None)
        try:
            with direct.open(request) as response:
                return distort(200, json.load(response))
        except urllib.error.HTTPError as error:
            return distort(error.code, json.load(error))

    with serve_http(proxy_request) as url:
        report = check_endpoint(url, checkpoint=get_model("kimi-k3"), track=lambda plan: vendor.CHECKS)
    return {finding.id: finding.status for finding in report.checks}


def inflate_prompt_tokens(status, body_json):
    if "usage" in body_json:
        body_json["usage"]["prompt_tokens"] += 3
    return status, body_json


def change_token_id(status, body_json):
    if "tokens" in body_json:
        body_json["tokens"][-5] += 1
    return status, body_json


def accept_all_requests(status, body_json):
    return 200, body_json if status == 200 else {"choices": [{"message": {"content": "Hi"}}]}


@pytest.mark.parametrize(
    ("distort", "failing"),
    [(inflate_prompt_tokens, "parity"), (change_token_id, "parity"), (accept_all_requests, "contract")],
)
def test_vendor_checks_fail_on_deviating_endpoint(k3, distort, failing):
    assert run_vendor_checks(k3, distort) == {
        check.id: "fail" if ("vendor-prompt" in check.id) == (failing == "parity") else "pass"
        for check in vendor.CHECKS
    }
