"""Compares the parser with a reference that enumerates all parses, on every short string of markers."""

import ast
import io
import re
import tokenize
from functools import cache
from itertools import pairwise, product

import pytest

from tests.support.outputs import OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.turns import encode_chat_prompt, make_chat_body, make_tool, run_turn

BODY = make_chat_body(make_tool("f", [], a="string", b="string"))
# A call's start and end marker, two arguments' start markers, an argument's end marker, and ordinary text.
LETTERS = "(){[]x"
PAIRS = {")": "(", "]": "{["}


def is_data(value):
    """Return whether `value` has only balanced markup, or single markers with text on both sides."""
    unpaired = []
    for index, letter in enumerate(value):
        if unpaired and value[unpaired[-1]] in PAIRS.get(letter, ""):
            unpaired.pop()
        elif letter != "x":
            unpaired.append(index)
    edges = {-1, len(value), *unpaired}
    return all(edges.isdisjoint((index - 1, index + 1)) for index in unpaired)


def may_contain_missing_argument(call):
    """Return whether a value of `call` has an unclosed start marker of a declared key that `call` omits."""
    return any(key in value.rpartition("]")[2] for value in call.values() for key in "{[" if key not in call)


@cache
def enumerate_argument_parses(text, keys="{["):
    if not text:
        return [{}]
    return [
        {text[0]: text[1:end]} | rest
        for end in range(1, len(text))
        if text[0] in keys and text[end] == "]" and is_data(text[1:end])
        for rest in enumerate_argument_parses(text[end + 1 :], keys.replace(text[0], ""))
    ]


@cache
def enumerate_parses(text):
    """Return every list of calls that the format could serialize as `text`."""
    if not text:
        return [[]]
    return [
        [arguments, *rest]
        for end in range(1, len(text))
        if text[0] == "(" and text[end] == ")"
        for arguments in enumerate_argument_parses(text[1:end])
        for rest in enumerate_parses(text[end + 1 :])
    ]


def enumerate_strings(max_length):
    for length in range(max_length + 1):
        for letters in map("".join, product(LETTERS, repeat=length)):
            yield "({" + letters + "])"
            if length < max_length:
                yield letters


@pytest.mark.parametrize(("name", "max_length"), [("tiny", 5), ("minimax-m2", 4), ("deepseek-v4.1-flash", 4)])
def test_tagged_call_without_fault_has_unique_parse(name, max_length):
    builder = OutputBuilder(name)
    prompt = encode_chat_prompt(builder.model, BODY)
    call, section, form = builder.syntax.call, builder.syntax.section, builder.syntax.call.arguments[0]
    marker_texts = {"(": call.open.format(name="f"), ")": call.close, "]": form.close, "x": " so on. "}
    marker_texts |= {letter: form.open.format(key=key, type="true") for letter, key in ("{a", "[b")}

    def expand_symbols(letters):
        return "".join(map(marker_texts.get, letters))

    def to_calls(parse):
        return [
            ("f", {"ab"["{[".index(key)]: expand_symbols(value) for key, value in call.items()})
            for call in parse
        ]

    wrong = []
    for letters in enumerate_strings(max_length):
        calls = letters.lstrip("{[]x")
        leading_text = letters.removesuffix(calls)
        markup = (
            section.open + expand_symbols(calls) + section.close
            if section and calls
            else expand_symbols(calls)
        )
        output = builder.build_output(expand_symbols(leading_text) + markup)
        result = run_turn(
            builder.model, prompt, script_error_then_fix(output, output), chunks=lambda: 10**9, grammar=False
        )
        possible = [to_calls(parse) for parse in enumerate_parses(calls)]
        if result.calls and not result.faults and [result.calls] != possible:
            wrong.append(("unreported", letters))
        # These formats cannot represent an end marker followed by a start marker inside a value.
        has_marker_boundary = any(
            re.search(r"\][{[]|\)\(", v) for r in enumerate_parses(calls) for c in r for v in c.values()
        )
        if len(possible) != 1 or leading_text.strip("x") or has_marker_boundary:
            continue
        # A lost end marker would put that argument inside the value, so the turn must fail.
        must_fail = any(map(may_contain_missing_argument, enumerate_parses(calls)[0]))
        if result.calls != ([] if must_fail else possible[0]):
            wrong.append(("misread", letters))
    assert not wrong, " ".join(map(str, wrong[:40]))


@pytest.mark.parametrize("name", ["tiny", "qwen3"])
def test_json_call_without_fault_has_unique_parse(name):
    builder = OutputBuilder(name)
    prompt = encode_chat_prompt(builder.model, BODY)
    call = builder.syntax.call
    marker_texts = {
        "(": call.open.replace("{name}", "f"),
        ")": call.close,
        "{": '{"a": "',
        "]": '"}',
        "x": " so on. ",
    }
    for length in range(5):
        for letters in map("".join, product("(){]x", repeat=length)):
            output = builder.build_output("".join(map(marker_texts.get, f"({letters})")))
            result = run_turn(
                builder.model,
                prompt,
                script_error_then_fix(output, output),
                chunks=lambda: 10**9,
                grammar=False,
            )
            # A quote in a marker would end the string, so these values contain only text.
            bodies = letters.split(")(")
            if all(body == "{" + "x" * (len(body) - 2) + "]" for body in bodies):
                assert result.calls == [("f", {"a": " so on. " * (len(body) - 2)}) for body in bodies], (
                    letters
                )
            elif result.calls and not result.faults and letters:
                assert len(result.calls) == len(bodies) or "x" in letters, letters


def build_calls(members):
    """Return one call for each list of `members`, or None if a key has two different values."""
    return (
        [("f", dict(pairs)) for pairs in members] if all(len(dict(p)) == len({*p}) for p in members) else None
    )


def parse_with_python(text):
    """Return the calls that Python parses from `text`, or None unless all arguments are keyword literals."""
    try:
        calls = ast.parse(f"[{text}]", mode="eval").body.elts
        members = [[(named.arg, named.value.value) for named in call.keywords] for call in calls]
    except SyntaxError, AttributeError:
        return None
    # Python concatenates adjacent strings, but a model may instead have duplicated a quote.
    strings = [t.type == tokenize.STRING for t in tokenize.generate_tokens(io.StringIO(text).readline)]
    is_plain = (True, True) not in pairwise(strings)
    return (
        build_calls(members)
        if is_plain and all(isinstance(c.func, ast.Name) and not c.args for c in calls)
        else None
    )


def parse_braced_arguments(text):
    string = r'(\w):<\|"\|>((?:(?!<\|"\|>).)*)<\|"\|>'
    call = rf"<\|tool_call>call:f{{((?:{string}(?:,{string})*)?)}}<tool_call\|>"
    if not re.fullmatch(f"(?:{call})+", text):
        return None
    return build_calls([re.findall(string, found[1]) for found in re.finditer(call, text)])


@pytest.mark.parametrize(
    ("name", "parse", "pieces"),
    [
        ("keywords", parse_with_python, ("f(a='", "')", "'", ", b='", ", ", " so on. ")),
        (
            "braced",
            parse_braced_arguments,
            ('<|tool_call>call:f{a:<|"|>', '<|"|>}<tool_call|>', '<|"|>', ',b:<|"|>', ",b:", " so on. "),
        ),
    ],
)
def test_literal_call_without_fault_has_unique_parse(name, parse, pieces):
    builder = OutputBuilder(name)
    prompt = encode_chat_prompt(builder.model, BODY)
    section = builder.syntax.section
    for length in range(5):
        for inner in product(pieces, repeat=length):
            text = pieces[0] + "".join(inner) + pieces[1]
            output = builder.build_output(section.open + text + section.close if section else text)
            result = run_turn(
                builder.model,
                prompt,
                script_error_then_fix(output, output),
                chunks=lambda: 10**9,
                grammar=False,
            )
            expected = parse(text)
            if (expected or not result.faults) and ("storm", "cancelled") not in result.faults:
                assert result.calls == (expected or []), text
