"""Property tests of output parsing, on seeded random turns of every family."""

import json
import random
import sys

import jsonschema_rs
import pytest

from tests.support import conversations as talk
from tests.support.checkpoints import NAMES
from tests.support.outputs import FORMS, OutputBuilder
from tests.support.prompts import render_prompt_text
from tests.support.scripted import LENGTH, encode_output_text
from tests.support.turns import encode_chat_prompt, get_model, make_chat_body, make_tool, run_turn

BODY = {"messages": [talk.make_user_message()], "tools": talk.TOOLS}
SCHEMAS = {entry["function"]["name"]: entry["function"]["parameters"] for entry in talk.TOOLS}


def generate_turn(rng, builder):
    """Return a random output text and the message that it must parse to."""
    count = rng.randint(0, 1 if builder.one_call_only else 3)
    made = [talk.generate_tool_call(rng, "")["function"] for _ in range(count)]
    calls = [(call["name"], json.loads(call["arguments"])) for call in made]
    # Nested elements have no types or nulls, so these round-trip only with a schema.
    calls = [(name, {k: v for k, v in arguments.items() if k != "changes"}) for name, arguments in calls]
    calls = [call for n, call in enumerate(calls) if call not in calls[:n]]
    reasoning, content = talk.generate_text(rng).strip(), talk.generate_text(rng).strip()
    content = "" if calls and rng.random() < 0.5 else content
    message = (builder.get_expected_reasoning(reasoning), content, calls, "tool_calls" if calls else "stop")
    return builder.build_output(content, *calls, reasoning=reasoning), message


def retokenize_randomly(rng, vocabulary, text):
    """Return token ids for the same text and special tokens, with random token boundaries."""
    ids = []
    for segment in vocabulary.split(text):
        while isinstance(segment, str) and segment:
            length = rng.randint(1, 5)
            ids += vocabulary.encode(segment[:length])
            segment = segment[length:]
        ids += [segment] if isinstance(segment, int) else []
    return ids


@pytest.mark.parametrize("name", NAMES)
def test_parser_round_trips_template_rendered_turn(name):
    loaded = get_model(name)
    stops = [loaded.vocabulary.decode([stop]) for stop in loaded.stop_ids]
    thinks = OutputBuilder(name).thinks
    for seed in range(6):
        rng = random.Random(seed)
        calls = [talk.make_tool_call("a", "read-file", {"path": talk.generate_text(rng), "limit": seed})]
        if not OutputBuilder(name).one_call_only:
            calls += [
                talk.make_tool_call("b", "edit", {"force": True, "ratio": 0.5}),
                talk.make_tool_call("c", "now", {}),
            ][: seed % 3]
        reasoning = talk.generate_text(rng).strip() if thinks else ""
        turn = [
            talk.make_assistant_message("", reasoning, calls),
            *(talk.make_tool_result(call["id"]) for call in calls),
        ]
        prompt = render_prompt_text(name, BODY)
        full_text = render_prompt_text(name, BODY | {"messages": [talk.make_user_message(), *turn]})
        assert full_text.startswith(prompt)
        output = full_text[len(prompt) :]
        output = output[: min(output.index(stop) + len(stop) for stop in stops if stop in output)]
        result = run_turn(loaded, BODY, output)
        expected = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
        assert result.message == (reasoning, "", expected, "tool_calls")
        assert result.faults == []


@pytest.mark.parametrize("name", NAMES)
def test_parsed_message_is_independent_of_chunking_and_tokenization(name):
    builder = OutputBuilder(name)
    prompt = encode_chat_prompt(builder.model, BODY)
    for seed in range(12):
        rng = random.Random(seed)
        output, message = generate_turn(rng, builder)
        for steps in (output, retokenize_randomly(rng, builder.model.vocabulary, output)):
            for chunks in (lambda: 1, lambda: 10**9, lambda rng=rng: rng.randint(1, 9)):
                result = run_turn(builder.model, prompt, [steps], chunks=chunks)
                assert (result.message, result.faults) == (message, []), output


@pytest.mark.parametrize("name", NAMES)
def test_truncation_at_any_token_emits_no_incomplete_call_or_marker(name):
    builder = OutputBuilder(name)
    prompt = encode_chat_prompt(builder.model, BODY)
    vocabulary = builder.model.vocabulary
    for seed in range(3):
        output, (reasoning, content, calls, _) = generate_turn(random.Random(seed), builder)
        ids = [id for id in encode_output_text(vocabulary, output) if id not in builder.model.stop_ids]
        for length in range(1, len(ids) + 1):
            result = run_turn(builder.model, prompt, [[*ids[:length], LENGTH]], chunks=lambda: 10**9)
            generated = vocabulary.decode(ids[:length])
            assert result.finish.reason == "length", generated
            assert result.calls == calls[: len(result.calls)]
            assert len(result.calls) <= generated.count(builder.syntax.call.close.strip()), generated
            assert not any(
                special_token in result.reasoning + result.content
                for special_token in vocabulary.special_token_ids
            ), generated
            assert result.reasoning.startswith(reasoning) or reasoning.startswith(result.reasoning), generated
            assert result.content.startswith(content) or content.startswith(result.content), generated


@pytest.mark.parametrize("name", FORMS)
def test_stop_at_any_token_emits_no_altered_call(name):
    builder = OutputBuilder(name, resume="off")
    prompt = encode_chat_prompt(builder.model, BODY)
    call = ("read-file", {"path": "build/cache", "limit": 1200})
    ids = encode_output_text(builder.model.vocabulary, builder.build_output("", call))
    for length in range(len(ids) + 1):
        result = run_turn(builder.model, prompt, [ids[:length]], chunks=lambda: 10**9)
        assert result.calls in ([], [call]), builder.model.vocabulary.decode(ids[:length])


@pytest.mark.parametrize("name", FORMS)
def test_shuffled_output_emits_only_valid_calls_without_raising(name):
    builder = OutputBuilder(name)
    prompt = encode_chat_prompt(builder.model, BODY)
    vocabulary = builder.model.vocabulary
    for seed in range(60):
        rng = random.Random(seed)
        ids = encode_output_text(vocabulary, "".join(generate_turn(rng, builder)[0] for _ in range(2)))
        for _ in range(rng.randint(1, 6)):
            at, source = rng.randrange(len(ids) + 1), rng.randrange(len(ids) + 1)
            ids[at : at + rng.randint(0, 4)] = ids[source : source + rng.randint(0, 9)]
        result = run_turn(builder.model, prompt, [ids], grammar=False)
        again = run_turn(builder.model, prompt, [ids], grammar=False, chunks=lambda: 10**9)
        assert (result.message, result.started, result.finish) == (again.message, again.started, again.finish)
        for called, arguments in result.calls:
            # A call may violate the tools' schemas only if it is reported as forwarded.
            is_valid = called in SCHEMAS and jsonschema_rs.is_valid(SCHEMAS[called], arguments)
            forwarded = {kind for kind, action in result.faults if action == "forwarded"} - {"unknown-key"}
            assert is_valid or forwarded, (seed, called, arguments)


def measure_work(function):
    """Return a machine-independent cost of `function`: its call count plus the size of string arguments."""
    total = 0

    def count_event(frame, event, argument):
        nonlocal total
        if event == "call" and frame.f_globals.get("__name__", "").startswith("turnwright"):
            texts = (value for value in frame.f_locals.values() if isinstance(value, str | bytes))
            total += 1 + sum(map(len, texts)) // 64

    sys.setprofile(count_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize("name", FORMS)
def test_parser_cost_is_linear_in_output_length(name):
    builder = OutputBuilder(name)
    body = make_chat_body(make_tool("write", text="string"), stop=["never said"])

    def parse_lines(lines):
        text = 'if a < b: print("}, </x>")\n' * lines
        output = builder.build_output(text + ".", ("write", {"text": text}), reasoning=text + ".")
        assert run_turn(builder.model, body, output).calls == [("write", {"text": text})]

    parse_lines(2)
    assert measure_work(lambda: parse_lines(100)) < 12 * measure_work(lambda: parse_lines(10))
