"""Tests of the public Python API and the examples that use it."""

import json
import pickle
import subprocess
import sys

import numpy
import pytest

import turnwright
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.data import ROOT
from tests.support.fake_engines import FakeEngine
from tests.support.outputs import OutputBuilder
from tests.support.real_engines import get_smollm2_with_weights
from tests.support.scripted import get_remaining_output
from tests.support.turns import TurnResult, make_chat_body, make_tool

SAVE = make_tool("save", text="string", graph="string")


def run_example(name):
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=600
    ).stdout.splitlines()


def test_public_names_exist_and_are_documented():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
    for name in turnwright.__all__:
        assert getattr(turnwright, name) is not None
        assert f"`{name}" in manual
    assert not hasattr(turnwright, "Turn")


def test_repair_example_repairs_json_and_rejects_truncation():
    closed, escaped, truncated = run_example("repair.py")
    assert json.loads(closed) == {"title": "Notes", "content": "Ready.\n"}
    assert json.loads(escaped)["content"] == "One\ntwo"
    assert truncated == "None"


def test_parsing_example_prints_tool_call():
    get_checkpoint("smollm2")
    [call] = json.loads(run_example("render_and_parse.py")[-1])["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}


def test_full_turn_example_prints_model_output():
    get_smollm2_with_weights()
    assert "Paris" in run_example("whole_turn.py")[0]


def test_to_message_round_trips_and_omits_truncated_call():
    model = turnwright.Model(get_checkpoint_directory("tiny"))
    ids = model.encode_output(
        OutputBuilder("tiny").build_output("Ok.", ("save", {"text": "a", "graph": "b"}))
    )
    for output_ids, reason, calls in ((ids, "stop", 1), (ids[:-20], "length", 0)):
        parser = model.render(make_chat_body(SAVE)).parser()
        message = turnwright.to_message(parser.feed(output_ids) + parser.finish(reason))
        assert (message["content"], len(message.get("tool_calls") or ())) == ("Ok.", calls)
        assert "Ok." in model.decode(model.render({"messages": [*make_chat_body()["messages"], message]}).ids)


def test_parser_accepts_array_and_rejects_invalid_finish():
    model = turnwright.Model(get_checkpoint_directory("tiny"))
    parser = model.render(make_chat_body()).parser()
    events = parser.feed(numpy.array(model.encode_output("Hm.</think>Hi")))
    with pytest.raises(ValueError, match="tool_calls"):
        parser.finish("tool_calls")
    assert TurnResult(events + parser.finish("stop")).message == ("Hm.", "Hi", [], "stop")
    with pytest.raises(ValueError, match="finished"):
        parser.finish("stop")


async def test_connection_resumes_invalid_tool_call_on_remote_engine():
    model = turnwright.Model(get_checkpoint_directory("tiny"))
    outputs = [
        OutputBuilder("tiny").build_output("", ("save", {"text": "a"} | more))
        for more in ({}, {"graph": "b"})
    ]

    def generate_output(request):
        return [get_remaining_output(outputs.pop(0), model.decode(request.ids))]

    with FakeEngine("vllm", get_checkpoint("tiny").vocabulary, generate_output) as fake:
        async with model.connect(fake.spec) as connection:
            turn_result = TurnResult([event async for event in connection.run(make_chat_body(SAVE))])
    assert turn_result.calls == [("save", {"text": "a", "graph": "b"})]


def test_model_with_invalid_input_raises_public_errors(tmp_path):
    with pytest.raises(turnwright.SetupError):
        turnwright.Model(tmp_path)
    with pytest.raises(turnwright.RequestError) as raised:
        turnwright.Model(get_checkpoint_directory("tiny")).render(make_chat_body(n=2))
    assert raised.value.param == "n"


def test_pickled_model_preserves_settings(tmp_path):
    directory = get_checkpoint_directory("tiny")
    template = tmp_path / "own.jinja"
    template.write_text("Own words." + get_checkpoint("tiny").template)
    settings = {"defaults": {"max_tokens": 3}, "unknown_fields": "refuse"}
    model = pickle.loads(pickle.dumps(turnwright.Model(directory, chat_template=template, **settings)))
    prompt = model.render(make_chat_body(return_token_ids=True))
    assert model.decode(prompt.ids).startswith("Own words.")
    parser, ids = prompt.parser(), model.encode_output("Hm, well.</think>Hi")
    finish = (parser.feed(ids) + parser.finish("stop"))[-1]
    assert (finish.reason, finish.token_ids) == ("length", tuple(ids[:3]))
    with pytest.raises(turnwright.RequestError, match="mirostat"):
        model.render(make_chat_body(mirostat=1))
    with pytest.raises(turnwright.SetupError, match="resume"):
        turnwright.Model(directory, resume="no")


@pytest.mark.parametrize(("settings", "reason"), [({}, "tool_calls"), ({"repair": False}, "error")])
def test_model_repair_option_controls_finish_reason(settings, reason):
    model = turnwright.Model(get_checkpoint_directory("tiny"), **settings)
    parser = model.render(make_chat_body(make_tool("save", lines="array"))).parser()
    call = "<tool_call><function=save><parameter=lines>[true</parameter></function></tool_call>"
    events = parser.feed(model.encode_output(f"Hm.</think>{call}")) + parser.finish("stop")
    assert events[-1].reason == reason
