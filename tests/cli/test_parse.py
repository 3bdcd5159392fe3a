import json

import pytest

from tests.server.helpers import K2_CALL, K2_END, RUN, format_run_call
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.data import ROOT
from tests.support.outputs import OutputBuilder
from tests.support.scripted import encode_output_text
from tests.support.turns import make_tool

CASES = [json.loads(line) for line in (ROOT / "tests/data/faults.jsonl").read_bytes().splitlines()]
NEWEST = (
    "kimi-k3",
    "kimi-k2.6",
    "tiny",
    "qwen3",
    "qwen3.8",
    "glm-5.3",
    "deepseek-v3.1",
    "deepseek-v4.1-flash",
    "minimax-m2.7",
    "minimax-m3",
    "gpt-oss",
)


@pytest.fixture
def parse_output(run_cli, write_input):
    def run_parse(output, *flags, tools=None):
        tool_flags = ["--tools", write_input(json.dumps(tools), "tools.json")] if tools else []
        status, stdout, errors = run_cli("parse", write_input(output), *flags, *tool_flags)
        assert (status, errors) == (0, "")
        report = json.loads(stdout)
        message = report["message"]
        calls = [entry["function"] for entry in message.get("tool_calls", ())]
        return report | {
            "reasoning": message["reasoning_content"] or "",
            "content": message["content"] or "",
            "calls": [(entry["name"], json.loads(entry["arguments"])) for entry in calls],
            "done": [(fault["kind"], fault["action"]) for fault in report["faults"]],
        }

    return run_parse


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_parse_handles_fault_cases_without_checkpoint(parse_output, case):
    result = parse_output(
        case["output"] + "\n", "--family", case["family"], "--finish", case["finish"], tools=case["request"]
    )
    expected = case["expect"]
    assert (result["reasoning"], result["content"]) == (expected["reasoning"], expected["content"])
    assert result["calls"] == [(entry["name"], entry["arguments"]) for entry in expected["tool_calls"]]
    assert result["finish_reason"] == expected["finish_reason"]


@pytest.mark.parametrize("name", NEWEST)
def test_parse_reads_each_family_without_checkpoint_or_tools(parse_output, name):
    speaker = OutputBuilder(name)
    result = parse_output(
        speaker.build_output("Yes", ("run", {"cmd": "ls"})), "--family", speaker.model.family.name
    )
    assert (result["reasoning"], result["content"]) == (speaker.get_expected_reasoning(), "Yes")
    assert (result["calls"], result["done"]) == ([("run", {"cmd": "ls"})], [])


def test_parse_reports_repair_and_withholds_truncated_call(parse_output):
    call = K2_CALL + '{"cmd": "ls"'
    repaired = parse_output(call + K2_END, "--family", "kimi-k2", tools=[RUN])
    assert (repaired["calls"], repaired["done"]) == ([("run", {"cmd": "ls"})], [("bad-json", "repaired")])
    truncated = parse_output(call, "--family", "kimi-k2", "--finish", "length", tools=[RUN])
    assert (truncated["calls"], truncated["done"], truncated["finish_reason"]) == (
        [],
        [("truncation", "withheld")],
        "length",
    )


def test_parse_returns_error_for_call_that_needs_resume(parse_output):
    result = parse_output("<tool_call><function=run></function></tool_call>", "--family", "mimo", tools=RUN)
    assert (result["calls"], result["error"]["code"]) == ([], "invalid_tool_call")


@pytest.mark.parametrize(
    ("family", "output", "flags", "reasoning", "content"),
    [
        ("mimo", "Hm.</think>Yes<|im_end|>", [], "Hm.", "Yes"),
        ("mimo", "<think>Hm.</think>Yes", [], "Hm.", "Yes"),
        ("mimo", "Yes", [], "", "Yes"),
        ("mimo", "Hm.", ["--thinking", "on"], "Hm.", ""),
        ("kimi-k3", "Yes<|close|>response<|sep|>", [], "", "Yes"),
        ("kimi-k3", "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes", [], "Hm.", "Yes"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            [],
            "Hm.",
            "Yes",
        ),
    ],
)
def test_parse_infers_initial_state_from_output_or_thinking_flag(
    parse_output, family, output, flags, reasoning, content
):
    result = parse_output(output, "--family", family, *flags)
    assert (result["reasoning"], result["content"]) == (reasoning, content)


def test_parse_with_checkpoint_detects_family_and_accepts_token_ids(parse_output):
    output = "Hm.</think>" + format_run_call("a\nb")
    saved_on_windows = "\ufeff" + output.replace("\n", "\r\n") + "\r\n"
    for text in (
        output,
        saved_on_windows,
        json.dumps(encode_output_text(get_checkpoint("tiny").vocabulary, output)),
    ):
        assert parse_output(text, "--checkpoint", get_checkpoint_directory("tiny"), tools=[RUN])["calls"] == [
            ("run", {"cmd": "a\nb"})
        ]


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("Hi", [], "--family NAME"),
        ("Hi", ["--family", "nobody"], "kimi-k3"),
        ("café".encode("latin-1"), ["--family", "mimo"], "UTF-8"),
        ("Hi", ["--family", "mimo", "--tools", __file__], "--tools"),
    ],
)
def test_parse_reports_invalid_input_in_one_line(run_cli, write_input, output, flags, cause):
    status, _, errors = run_cli("parse", write_input(output), *flags)
    assert (status, errors.count("\n")) == (2, 1)
    assert cause in errors


def test_parse_reads_utf16_files(run_cli, tmp_path):
    output, tools = tmp_path / "output.txt", tmp_path / "tools.json"
    call = "<tool_call><function=save><parameter=text>7</parameter></function></tool_call>"
    output.write_text(f"Déjà 字.{call}", encoding="utf-16")
    tools.write_text(json.dumps([make_tool("save", text="string")]), encoding="utf-16")
    message = json.loads(run_cli("parse", output, "--family", "mimo", "--tools", tools)[1])["message"]
    assert message["content"] == "Déjà 字."
    assert message["tool_calls"][0]["function"] == {"name": "save", "arguments": '{"text": "7"}'}
