"""Tests a resume on the real embedded model. Only the invalid first attempt is scripted."""

from itertools import chain, repeat

from tests.support.real_engines import get_smollm2_with_weights
from tests.support.scripted import ScriptedEngine
from tests.support.turns import TurnResult, get_model, make_tool
from turnwright.backends.runner import TurnRunner
from turnwright.backends.token.connect import connect_engine
from turnwright.protocol.chat_completions import read_request

LETTER = "Dear Ada, the engine is ready. " * 8
INVALID_OUTPUT = f'<tool_call>\n{{"name": "send", "arguments": {{"text": "{LETTER}"}}}}\n</tool_call>'


class ScriptedThenRealEngine:
    def __init__(self, scripted, real):
        self.capabilities = real.capabilities
        self._engines = chain([scripted], repeat(real))

    def start(self, request, receiver):
        return next(self._engines).start(request, receiver)


async def run_invalid_turn(*, strict):
    """Return the result of a turn whose first attempt omits `city`, and the ids that its resume generated."""
    loaded = get_model("smollm2")
    send = make_tool("send", strict=strict, text="string", city={"type": "string", "maxLength": 20})
    message = {"role": "user", "content": "Send my letter to the city of Paris."}
    request = read_request({"messages": [message], "tools": [send], "temperature": 0})
    real = await connect_engine(None, get_smollm2_with_weights())
    try:
        engine = ScriptedThenRealEngine(ScriptedEngine(loaded.vocabulary, INVALID_OUTPUT), real)
        [turn] = loaded.create_turns(loaded.encode_prompt(request), engine.capabilities)
        result = TurnResult([])
        await TurnRunner.from_engine(turn, engine, result.events.extend).finished
    finally:
        await real.close()
    return result, turn.attempts[1].received_ids


async def test_resume_of_strict_call_on_real_model_generates_only_missing_field():
    result, ids = await run_invalid_turn(strict=True)
    assert result.calls == [("send", {"text": LETTER, "city": "Paris"})]
    assert ("bad-arguments", "resumed") in result.faults
    generated = get_model("smollm2").vocabulary.decode(ids)
    assert '"city"' in generated
    assert "Ada" not in generated
    assert len(ids) < 25


async def test_original_call_is_forwarded_if_real_models_resume_is_still_invalid():
    result, _ = await run_invalid_turn(strict=False)
    assert result.calls == [("send", {"text": LETTER})]
    assert result.faults[-1] == ("bad-arguments", "forwarded")
