"""A fake Kimi K3 model for a fake vLLM engine.

It never reads a schema. Under a grammar it samples random tokens from the masks that xgrammar compiles from
the request's structural tag, so its arguments are valid only if the grammar enforces that.

A few of the verifier's prompts require a specific output. For those it follows a rule-based intended output
for as long as the masks allow. It ignores the prompt's notes on tool choice.
"""

import re
from itertools import count

from tests.support.fake_engines import ErrorStep
from tests.support.grammars import XGrammarMatcher
from tests.support.scripted import encode_output_text

THINKING = "<|open|>think<|sep|>"
ANSWERING = "<|open|>response<|sep|>"
END_OF_ANSWER = "<|close|>response<|sep|><|close|>message<|sep|>"
CALL_START = '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="{}" index="1"<|sep|>'
ARGUMENT = '<|open|>argument key="{}" type="string"<|sep|>{}<|close|>argument<|sep|>'
CALL_END = "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>"
REASONING_REPEATS = {"low": 1, "high": 3, "max": 6}


class FakeKimiModel:
    """A script for `FakeEngine`."""

    def __init__(self, vocabulary, seed=0):
        self._vocabulary = vocabulary
        self._seeds = (f"{seed}/{number}" for number in count())
        self.walks = 0

    def __call__(self, request):
        prompt = self._vocabulary.decode(request.ids)
        intended = encode_output_text(
            self._vocabulary, build_intended_output(prompt, constrained=request.grammar is not None)
        )
        if request.grammar is None:
            return intended
        self.walks += 1
        masks = XGrammarMatcher(request.grammar, self._vocabulary, request.stop_ids)
        ids = masks.sample_allowed_ids(next(self._seeds), phrases=["<|close|>"], start=intended)
        return [ErrorStep(400, "The random walk did not end.")] if ids is None else ids


def build_intended_output(prompt, constrained):
    effort = (re.findall(r"`thinking_effort=(\w+)`", prompt) or ["unknown"])[0]
    if prompt.endswith(THINKING):
        reasoning = " ".join(
            ["Let me see."] * REASONING_REPEATS[effort] + find_quoted_reply(get_question(prompt))
        )
        return f"{reasoning}<|close|>think<|sep|>{ANSWERING}{build_content(prompt, effort, constrained)}"
    # Any other end is a prefill or a resume.
    return build_content(prompt, effort, constrained) if prompt.endswith(ANSWERING) else ""


def get_question(prompt):
    return prompt.rpartition('role="user"<|sep|>')[2].partition("<|close|>")[0]


def find_quoted_reply(question):
    """Return a list with the text that `question` asks for verbatim, or an empty list."""
    return re.findall(r"^Reply with exactly (.+)\.$", question)


def render_call(name, arguments):
    return CALL_START.format(name) + "".join(ARGUMENT.format(*pair) for pair in arguments) + CALL_END


def build_content(prompt, effort, constrained):
    question = get_question(prompt)
    has_weather_tool = '"name":"get_weather"' in prompt
    if has_weather_tool and constrained and "weather in beijing" in question:
        return CALL_START.format("get_weather")
    if has_weather_tool and not constrained and "请查一下" in question:  # "please look it up"
        return render_call("get_weather", [("city", "Beijing")])
    if tool := re.match(r"请调用 (\w+) ", question):  # "please call TOOL ... for KEY pass 「VALUE」"
        return render_call(tool[1], re.findall(r"(\w+) 传「(.+?)」", question))
    if call := re.fullmatch(r"Call (\w+) with (\w+) set to (\w+)\.", question):
        return render_call(call[1], [(call[2], call[3])])
    if not constrained and (replies := find_quoted_reply(question)):
        return replies[0] + END_OF_ANSWER
    if key := re.search(r"a key named '(\w+)'", question):
        return f'{{"{key[1]}":'
    if constrained:
        return ""
    return (effort if "thinking_effort" in question else "OK") + END_OF_ANSWER
