"""Runs a `Turn` on scripted chat completions, without an event loop."""

import json
from functools import cache

from tests.support.fake_chat import ScriptedCompletion
from tests.support.turns import TurnResult, make_tool
from turnwright.backends.chat.response_reader import ChatCompletionReader
from turnwright.captures.chat_turn import build_syntax_registry
from turnwright.models.registry import get_family
from turnwright.protocol.chat_completions import CHAT
from turnwright.turn.chat.factory import ChatAttemptFactory
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.turn import Turn
from turnwright.types.settings import TurnSettings

RUN = make_tool("run", cmd="string")
WRITE = make_tool("write", path="string", text="string")


def format_tool_call(name="run", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@cache
def get_syntax_registry(family=None):
    return build_syntax_registry(get_family(family).syntax if family else None)


def run_chat_turn(body, *completions, family=None, may_start_in_reasoning=False, streams=True, **settings):
    """Run a turn with one of `completions` per attempt, repeating the last. A string is the content."""
    constraints = RequestConstraints.from_request(CHAT.read_known_fields(body).request)
    turn = Turn(
        ChatAttemptFactory(
            get_syntax_registry(family),
            constraints,
            TurnSettings(**settings),
            streams=streams,
            starts_in_reasoning=may_start_in_reasoning,
        )
    )
    result = TurnResult([])
    while attempt := turn.start_attempt():
        completion = completions[min(len(result.recorded_requests), len(completions) - 1)]
        completion = ScriptedCompletion(completion) if isinstance(completion, str) else completion
        result.recorded_requests.append(attempt.request)
        reader = ChatCompletionReader(streamed=True)
        for delta in completion.iter_scripted_deltas():
            result.events += attempt.feed(
                reader.parse_delta(json.dumps({"choices": [{"delta": delta}]}).encode())
            )
            if not attempt.wants_tokens:
                result.events += turn.end(None)
                break
        else:
            last = {"choices": [{"finish_reason": completion.reason}], "usage": completion.usage}
            result.events += attempt.feed(reader.parse_delta(json.dumps(last).encode()))
            result.events += turn.end("ended" if completion.finish is not None else "broke off")
    return result
