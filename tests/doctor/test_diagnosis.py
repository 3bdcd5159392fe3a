"""Tests of doctor's root causes, suggested commands, `--quick` and `--only`."""

import json
import shlex
import subprocess

import pytest

from tests.doctor.fake_model import ExpectedOutput
from tests.doctor.faulty_endpoint import TOOLS_DISABLED, FaultyEndpoint
from tests.doctor.http_server import HttpResponseError, serve_http
from tests.doctor.test_reports import run_doctor
from tests.support.data import ROOT
from turnwright.doctor.endpoint_report import check_endpoint
from turnwright.doctor.parser_names import find_model_parsers

QWEN = {"id": "Qwen/Qwen3-8B", "owned_by": "vllm"}
RANDOM_TOKENS = " ".join(f"{chr(0x4E00 + index * 7)}ption{chr(0x430 + index % 30)}" for index in range(900))
NO_PARSERS = ("no tool parser", "no reasoning parser")


def check_fake_endpoint(server, **options):
    with serve_http(server) as url:
        return check_endpoint(url, **options)


def test_endpoint_that_rejects_tools_has_one_failure_that_quotes_its_message():
    with serve_http(FaultyEndpoint("tool-choice.auto", card=QWEN)) as url:
        result = run_doctor(url, "--json")
    report = json.loads(result.out)
    [failure] = [check for check in report["checks"] if check["status"] == "fail"]
    summaries = {check["id"]: check["summary"] for check in report["checks"]}
    assert result.status == 1
    assert TOOLS_DISABLED in failure["summary"]
    assert [cause["checks"] for cause in report["root_causes"]] == [["tool-choice.auto"]]
    assert "`tools` are rejected" in summaries["type-coercion.declared-types"]


@pytest.mark.parametrize(("status", "error_count", "expected"), [(404, 99, 1), (500, 99, 1), (500, 1, 0)])
def test_tool_rejection_with_any_status_fails_only_if_it_repeats(status, error_count, expected):
    server, errors = FaultyEndpoint(), [HttpResponseError("No tool use", status)] * error_count

    def handle_request(handler, body):
        if "tools" in body and errors:
            raise errors.pop()
        return server(handler, body)

    assert len(check_fake_endpoint(handle_request, only="tool-choice.auto").failures) == expected


def test_run_with_mostly_inconclusive_checks_exits_with_error():
    server = FaultyEndpoint()

    def handle_request(handler, body):
        if server.requests >= 2:
            raise HttpResponseError("Rate limit", 429)
        return server(handler, body)

    with serve_http(handle_request) as url:
        result = run_doctor(url)
    assert result.status == 2
    assert "Not a pass: only" in result.err


def test_run_without_any_tool_call_is_not_a_pass():
    server = FaultyEndpoint("uncooperative")

    def handle_request(handler, body):
        if "tool_choice" in body:
            raise HttpResponseError("tool_choice is not supported")
        return server(handler, body)

    assert "tool calling is untested" in check_fake_endpoint(handle_request, quick=True).error


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("!" * 900, "no letters or digits"),
        ("\ufffd" * 900, "no letters or digits"),
        ("the " * 900, "repeats"),
        ("", "empty"),
        (RANDOM_TOKENS, "unrelated"),
    ],
    ids=["punctuation", "invalid-bytes", "repetition", "empty", "random-tokens"],
)
def test_garbage_output_is_the_only_finding(text, description):
    server = FaultyEndpoint(card=QWEN)
    server.plan_output = lambda body: ExpectedOutput(content=text)
    report = check_fake_endpoint(server)
    [finding] = report.checks
    assert finding.id == "garbage-output.text"
    assert description in finding.summary
    assert report.commands is None


@pytest.mark.parametrize(
    "text", ["42", "👋 Bonjour !", "嗯 ， 用户 问 17 加 25 是 多少 。 首先 把 个位 和 十位 分别 相加"]
)
def test_short_or_non_english_output_is_not_garbage(text):
    server = FaultyEndpoint()
    server.plan_output = lambda body: ExpectedOutput(content=text)
    assert check_fake_endpoint(server, only="garbage-output").checks[0].status == "pass"


def test_report_opens_with_missing_parsers_and_ends_with_commands(tmp_path):
    with serve_http(FaultyEndpoint(*NO_PARSERS, card=QWEN)) as url:
        result = run_doctor(url, "--html", tmp_path / "report.html")
    lines = result.out.splitlines()
    titles = [line for line in lines if line[:1].isdigit() and line[1:3] == ". "]
    engine_command = (
        f"vllm serve Qwen/Qwen3-8B --host 127.0.0.1 --port {url.rpartition(':')[2]} "
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    )
    assert lines[2].startswith("1. No tool parser runs")
    assert titles[1].startswith("2. No reasoning parser runs")
    assert len(titles) == 2
    assert lines[-4].strip() == engine_command
    assert lines[-1].strip() == f"turnwright serve Qwen/Qwen3-8B --engine vllm={url}"
    page = (tmp_path / "report.html").read_text()
    assert page.index("No tool parser runs") < page.index(engine_command) < page.index("Failed checks")


def test_parser_for_unknown_model_is_selected_by_its_markup():
    server = FaultyEndpoint("no tool parser", "never thinks", card={"owned_by": "sglang"})
    command = check_fake_endpoint(server, quick=True).commands.engine
    assert command.startswith("python -m sglang.launch_server --model-path small ")
    assert command.endswith(" --tool-call-parser hermes")


def test_parser_for_unknown_model_without_markup_is_a_labelled_placeholder():
    commands = check_fake_endpoint(FaultyEndpoint("tool-choice.auto"), quick=True).commands
    assert commands.engine.endswith("--tool-call-parser TOOL_PARSER")
    assert "The model is unknown" in commands.steps[0][0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen/Qwen3-4B-Instruct-2507", ["hermes"]),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", ["qwen3_coder"]),
        ("/models/qwen3/Qwen3.5-9B-Q4_K_M.gguf", ["qwen3_coder", "qwen3"]),
        ("qwen3_8b", ["hermes", "qwen3"]),
        ("/hub/models--zai-org--GLM-4.7/snapshots/1f2e", ["glm47", "glm45"]),
        ("deepseek-ai/DeepSeek-V4.1-Flash", ["deepseek_v41", "deepseek_v41"]),
        ("moonshotai/Kimi-K2.6", ["kimi_k2", "kimi_k2"]),
        ("google/gemma-3-4b-it", None),
    ],
)
def test_find_model_parsers_matches_model_name(name, expected):
    assert find_model_parsers([name], "", False).parsers.get("vllm") == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, name) for name in ("qwen3 $(echo ran)'; echo `echo ran` #", "qwen3 " + "'" * 250)),
        ("--trust-remote-code=qwen3", "MODEL"),
        ("qwen3\necho ran", "MODEL"),
    ],
    ids=["substitution", "long", "flag", "newline"],
)
def test_suggested_commands_keep_model_name_as_one_argument(name, expected):
    server = FaultyEndpoint("no tool parser", "call-ids.past-calls", card={"id": name, "owned_by": "vllm"})
    commands = check_fake_endpoint(server, only="brittle-parse.call-as-text").commands
    for command in (commands.template, commands.engine):
        shell = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True)
        assert shell.stdout.splitlines()[2] == expected
    assert shlex.split(commands.serve)[:3] == ["turnwright", "serve", "--engine"]


@pytest.mark.parametrize("faults", [(), ("long reasoning",), ("long reasoning", "usage.whole"), NO_PARSERS])
def test_quick_run_generates_under_2000_tokens(faults):
    server = FaultyEndpoint(*faults)
    report = check_fake_endpoint(server, quick=True)
    assert server.generated_tokens < 2000
    assert bool(report.failures or report.error) == bool(faults)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("truncation.text", {"truncation.text": "pass"}),
        ("delta-shape.calls", {"delta-shape.calls": "fail"}),
        ("chunking", {"chunking.text": "pass", "chunking.calls": "pass"}),
    ],
)
def test_only_reports_selected_checks(name, expected):
    report = check_fake_endpoint(FaultyEndpoint("delta-shape.calls"), only=name)
    assert {finding.id: finding.status for finding in report.checks} == expected
    assert report.requests < 15


def test_capture_report_counts_resumes_of_failed_turn(tmp_path):
    capture = json.loads((ROOT / "tests/data/capture-v1.json").read_text())
    capture["faults"] = [
        {"kind": "bad-json", "action": action, "detail": ""} for action in ("resumed", "resumed", "failed")
    ]
    (tmp_path / "turnwright-capture-1.json").write_text(json.dumps(capture))
    output = " ".join(run_doctor(tmp_path).out.split())
    assert "repaired 0 and retried 1. Retries: 2. Turns that still failed: 1." in output
