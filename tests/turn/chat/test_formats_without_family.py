"""Tests of extracting the markup of models that have no named family."""

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.turns import make_chat_body
from tests.turn.chat.helpers import RUN, run_chat_turn

CALLS = [("run", {"cmd": "ls [a]"}), ("run", {"cmd": "pwd"})]
FIRST, SECOND = '{"cmd": "ls [a]"}', '{"cmd": "pwd"}'
R1 = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>run\n```json\n{}\n```<｜tool▁call▁end｜>"
TURNS = {
    "gemma-4": '<|channel>thought\nHm.\n<channel|><|tool_call>call:run{cmd:<|"|>ls [a]<|"|>}<tool_call|>'
    '<|tool_call>call:run{cmd:<|"|>pwd<|"|>}<tool_call|><|tool_response>',
    "ministral": f"[THINK]Hm.[/THINK][TOOL_CALLS]run[ARGS]{FIRST}[TOOL_CALLS]run[ARGS]{SECOND}",
    "mistral-small": f"[TOOL_CALLS]run[CALL_ID]a1b2c3d4e[ARGS]{FIRST}"
    f"[TOOL_CALLS]run[CALL_ID]b1b2c3d4e[ARGS]{SECOND}",
    "nemo": f'[TOOL_CALLS][{{"name": "run", "arguments": {FIRST}}}, '
    f'{{"name": "run", "arguments": {SECOND}}}]',
    "llama-3": f'<|python_tag|>{{"name": "run", "parameters": {FIRST}}}<|eom_id|>',
    "llama-4": '[run(cmd="ls [a]"), run(cmd="pwd")]',
    "lfm2": "<think>Hm.</think><|tool_call_start|>[run(cmd='ls [a]'), run(cmd='pwd')]<|tool_call_end|>",
    "deepseek-r1": f"<think>Hm.</think><｜tool▁calls▁begin｜>{R1.format(FIRST)}\n"
    f"{R1.format(SECOND)}<｜tool▁calls▁end｜>",
}


@pytest.mark.parametrize("name", TURNS)
@pytest.mark.parametrize("step", [1, 1000])
def test_tool_calls_and_reasoning_are_extracted_without_family(name, step):
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(TURNS[name], step=step))
    calls = CALLS[:1] if name == "llama-3" else CALLS
    assert result.message == ("Hm." * ("Hm." in TURNS[name]), "", calls, "tool_calls")
    assert len(result.recorded_requests) == 1


@pytest.mark.parametrize("name", TURNS)
def test_output_truncated_at_any_offset_yields_no_wrong_tool_call(name):
    for length in range(1, len(TURNS[name])):
        for finish in ("length", "stop"):
            result = run_chat_turn(
                make_chat_body(RUN),
                ScriptedCompletion(TURNS[name][:length], finish=finish, step=1000),
                max_resumes=0,
            )
            assert result.calls == CALLS[: len(result.calls)], TURNS[name][:length]


@pytest.mark.parametrize("text", ["[run(cmd='ls')] would list them.", "[print(end='')]", "[1, 2]"])
def test_list_with_trailing_text_or_undeclared_tool_is_not_extracted(text):
    assert run_chat_turn(make_chat_body(RUN), text, max_resumes=0).calls == []
