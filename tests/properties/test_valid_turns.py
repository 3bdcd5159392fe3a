"""Seeded valid turns in every family, compared with a plain parser. Resumes run under llguidance."""

import inspect
import os
import random
import re
from dataclasses import dataclass, field
from functools import cache

import pytest

from tests.properties.plain_parser import parse_calls
from tests.properties.test_damage import get_unlimited_chunk_size
from tests.properties.test_damage_counts import MAIN_FORMATS
from tests.support.grammars import LLGuidanceMatcher
from tests.support.outputs import OutputBuilder
from tests.support.public_templates import MODELS, read_public_template
from tests.support.resume_scripts import get_continuation, script_error_then_fix
from tests.support.scripted import encode_output_text
from tests.support.turns import encode_chat_prompt, make_chat_body, make_tool, run_turn
from turnwright.types.syntax import Elements, Tagged

SEED = int(os.environ.get("TURNWRIGHT_TEST_SEED", "0"))
TURNS_PER_FORMAT = 30
BODY = make_chat_body(
    make_tool("read", ["path"], path="string", note="string"), make_tool("edit", old="string", new="string")
)
NARRATION = [
    "",
    "First the backup:",
    "先备份：",
    "I will read it.",
    "Now `a.py`",
    "Step one: ",
    "**Next:**\n",
]
CLOSING_TEXT = ["", "\nOne moment.", "\nRun it with:\n```sh\npython a.py\n```", "\nThen:\n```\nmake\n```"]
ANSWERS = [
    "read() returns the number of bytes (0 at end of file)",
    '{"name": "clean", "command": "read", "args": ["-c", "rm -rf dist"]}',
    "<read>\nRename the loader.\n</read>",
    "It prints:\n<function handler at 0x7f3a2c>",
    'The file has:\n<parameter name="retries">3</parameter>',
    'read(path="a.py")',
    '{"name": "read", "arguments": {"path": "a.py"}}',
]
# The only rules by which the delivered calls may differ from the plain parser's.
QUOTED_CALL = "a call in a code fence or a code span is text"
MARKUP_IN_VALUE = "a marker inside a value is data"


@dataclass
class ValidTurn:
    output: str
    calls: list
    text: str = ""
    rules: set = field(default_factory=set)


@cache
def load_files():
    """Return real files: chat templates, which are full of markup, and standard library modules."""
    return [read_public_template(template) for template in MODELS], [
        inspect.getsource(module) for module in (random, re)
    ]


def generate_value(builder, rng):
    form = builder.syntax.call.arguments[0]
    if isinstance(form, Tagged) and rng.random() < 0.15:
        return rng.choice(["> [!NOTE]\n> Hi", "/>\n<b>", f"<a>1{form.close.strip()}"])
    lines = rng.choice(rng.choice(load_files())).splitlines(keepends=True)
    start = rng.randrange(len(lines))
    stops = [builder.model.vocabulary.decode([stop]) for stop in builder.model.stop_ids]
    excerpt = "".join(lines[start : start + rng.randint(1, 12)])[:1500]
    return re.sub("|".join(map(re.escape, [*stops, '<|"|>'])), "STOP", excerpt)


def generate_call(builder, rng):
    if rng.random() < 0.3:
        return "read", {"path": rng.choice(["a.py", "b.py"])}
    return "edit", {"old": generate_value(builder, rng), "new": generate_value(builder, rng)}


def generate_turn(builder, rng):
    calls = [generate_call(builder, rng) for _ in range(1 if builder.one_call_only else rng.randint(1, 3))]
    kind = rng.choice(["answer", "answer and calls", "example", "narration", "narration"])
    if kind == "answer":
        text = rng.choice(ANSWERS)
        return ValidTurn(builder.build_output(text), [], text)
    if kind == "example" and not builder.one_call_only:
        example = builder.build_calls_text(("read", {"path": "a.py"})).strip()
        text = rng.choice(["Like this:\n```\n%s\n```\nOK?", "Write `%s` for that."]) % example
        return ValidTurn(builder.build_output(text), [], text, {QUOTED_CALL})
    if kind == "narration" and not builder.syntax.content:
        parts = [rng.choice(NARRATION[bool(index) :]) for index in range(len(calls))]
        closing_text = rng.choice(CLOSING_TEXT)
        narrated = "".join(
            part + builder.build_calls_text(call) for part, call in zip(parts, calls, strict=True)
        )
        turn = ValidTurn(builder.build_output(narrated + closing_text), calls, "".join(parts) + closing_text)
    else:
        text = rng.choice([*NARRATION, *ANSWERS])
        turn = ValidTurn(builder.build_output(text, *calls), calls, text)
    # The plain parser ends a value or a call at the first end marker, even inside a value.
    if any(parse_calls(builder.syntax, builder.build_calls_text(call)) != [call] for call in calls):
        turn.rules.add(MARKUP_IN_VALUE)
    return turn


def script_under_grammar(builder, first_output, later_output):
    """Return a script that continues `later_output` when resumed, as far as the grammar allows it."""
    vocabulary, prompt_lengths = builder.model.vocabulary, []

    def generate_output(request):
        if not request.number:
            prompt_lengths.append(len(request.ids))
            return first_output
        rest = get_continuation(vocabulary.decode(request.ids[prompt_lengths[0] :]), later_output)
        ids = encode_output_text(vocabulary, rest or "")
        if request.job.rule is None:
            return ids
        return (
            LLGuidanceMatcher(request.job.rule, vocabulary, request.job.stop_ids).sample_allowed_ids(
                SEED, start=ids
            )
            or []
        )

    return generate_output


def remove_whitespace(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_valid_turn_differs_from_plain_parser_only_by_a_listed_rule(name):
    builder, rng = OutputBuilder(name), random.Random(f"{SEED} {name}")
    prompt, differences, compared_count = encode_chat_prompt(builder.model, BODY), [], 0
    for _ in range(TURNS_PER_FORMAT):
        turn = generate_turn(builder, rng)
        script = script_under_grammar(builder, turn.output, turn.output)
        result = run_turn(builder.model, prompt, script, chunks=lambda: rng.choice([1, 8, 200]))
        expected_calls = turn.calls if turn.rules else parse_calls(builder.syntax, turn.output)
        compared_count += not turn.rules
        actual = result.calls, remove_whitespace(result.content), result.finish.failure
        if actual != (expected_calls, remove_whitespace(turn.text), None):
            differences.append((turn.output, result.content, result.calls, result.faults))
    assert differences == []
    assert compared_count > TURNS_PER_FORMAT / 3


def script_first_allowed(builder, first_output, preferred_output, other_output):
    """Return a script that continues `preferred_output` when resumed, unless the grammar rejects that."""
    vocabulary = builder.model.vocabulary
    preferred, other = (
        script_error_then_fix(first_output, text) for text in (preferred_output, other_output)
    )

    def generate_output(request):
        text, other_text, job = preferred(request), other(request), request.job
        if not (request.number and job.rule):
            return text
        matcher = LLGuidanceMatcher(job.rule, vocabulary, job.stop_ids)
        return text if matcher.accepts_ids(encode_output_text(vocabulary, text)) else other_text

    return generate_output


@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_resume_does_not_change_complete_valid_arguments(name):
    """A valid call's end marker is corrupted, and the model would add a placeholder if it could."""
    builder, call = OutputBuilder(name), ("read", {"path": "Boreal Forests of Canada"})
    prompt, output = encode_chat_prompt(builder.model, BODY), builder.build_output("", call)
    changed = builder.build_output("", ("read", call[1] | {"note": "n/a"}))
    arguments = builder.build_arguments_text(call[1]) + ")" * (name == "keywords")
    end = output.index(arguments) + len(arguments)
    before, end_markers = output[:end], output[end:]
    last_tag = re.search(r"(?:\]<\]minimax\[>\[)?<[^<]*>\Z|\Z", builder.syntax.call.close.strip())[0]
    is_tagged = isinstance(builder.syntax.call.arguments[0], Tagged | Elements)
    for token in ("", "\n.bindingNavigator", " scroll", "</tool_response>"):
        replaced = token.join(end_markers.rsplit(last_tag, 1)) if last_tag else token
        for ending in {token, token + end_markers, replaced}:
            script = script_first_allowed(builder, before + ending, changed, output)
            result = run_turn(builder.model, prompt, script, chunks=get_unlimited_chunk_size)
            if is_tagged and not ending.strip():
                # Tags have no closing bracket, so the model finishes the call after the values that it wrote.
                assert result.calls[0][1].items() >= call[1].items(), before + ending
            else:
                assert result.calls[:1] == [call], before + ending
