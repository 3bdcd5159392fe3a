"""A misspelled key and an integer with a fraction reach the client repaired, with no second attempt."""

import json

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.outputs import OutputBuilder
from tests.support.turns import make_chat_body, make_tool, run_turn
from tests.turn.chat import helpers as chat_mode

BODY = make_chat_body(make_tool("run", dryRun="boolean", count="integer", text="string"))
TEXTS = pytest.mark.parametrize("text", ["ls", "A line of text. " * 200], ids=["buffered", "streamed"])


def assert_repaired(result, text):
    assert json.dumps(result.calls) == json.dumps([("run", {"dryRun": True, "count": 5, "text": text})])
    assert len(result.recorded_requests) == 1


@TEXTS
@pytest.mark.parametrize("name", ["kimi-k2.6", "kimi-k3", "mimo-v2.6", "minimax-m3", "keywords", "braced"])
def test_token_mode_repairs_key_and_integer(name, text):
    speaker = OutputBuilder(name)
    output = speaker.build_output("", ("run", {"dry_run": True, "count": 5.0, "text": text}))
    assert_repaired(run_turn(speaker.model, BODY, output), text)


@TEXTS
def test_chat_mode_repairs_key_and_integer(text):
    arguments = {"dry_run": True, "count": 5.0, "text": text}
    assert_repaired(
        chat_mode.run_chat_turn(BODY, ScriptedCompletion(calls=[("run", json.dumps(arguments))])), text
    )
    assert_repaired(chat_mode.run_chat_turn(BODY, chat_mode.format_tool_call("run", **arguments)), text)
