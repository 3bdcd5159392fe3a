"""Tests the output that each tool choice and resume position allows, in every tool call format."""

import pytest

from tests.grammar.builders import build_family_grammar, compile_rule, get_first_engine_rule
from tests.support.grammars import COMPILERS
from tests.support.outputs import OutputBuilder
from tests.support.scripted import encode_output_text
from tests.support.turns import get_model, make_chat_body, make_tool
from turnwright.grammar.spec import BeforeToolCall, GrammarSpec, InStructuredContent, InToolCall
from turnwright.protocol.chat_completions import read_request
from turnwright.types.partial_json import OpenArray, OpenObject, PartialJsonState
from turnwright.types.request import ResponseFormat

UNQUOTED_FORMATS = (
    "tiny",
    "qwen3.5/small",
    "glm-4.7",
    "kimi-k3",
    "deepseek-v4.1-flash/small",
    "minimax-m2",
    "minimax-m3",
)
FORMS = (
    *UNQUOTED_FORMATS,
    "smollm2",
    "deepseek-v3.1/small",
    "gpt-oss/small",
    "braced",
    "keywords",
    "array",
    "id-first",
)
COUNT = make_tool("count", strict=True, n="integer")
NON_STRICT = make_tool("loose", n="integer")
VALID, INVALID = {"n": 1}, {"n": "one"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": COUNT["function"]["parameters"]}}

pytestmark = pytest.mark.parametrize("compiler", COMPILERS)


def make_output_checker(compiler, name, rule):
    """Return a function that tests whether `rule` accepts a text as a complete turn."""
    matcher = compile_rule(compiler, rule, name)
    stops = get_model(name).stop_ids
    return lambda text: matcher.accepts_ids(
        [token for token in encode_output_text(matcher.vocabulary, text) if token not in stops]
    )


def make_turn_checker(compiler, name, body, **settings):
    accepts, builder = (
        make_output_checker(compiler, name, get_first_engine_rule(name, body, **settings)),
        OutputBuilder(name),
    )
    return lambda *parts, **reasoning: accepts(builder.build_output(*parts, **reasoning))


@pytest.mark.parametrize("name", FORMS)
def test_auto_tool_choice_allows_any_content_and_constrains_strict_tools(name, compiler):
    accepts = make_turn_checker(compiler, name, make_chat_body(COUNT, NON_STRICT))
    assert accepts("Any text, even a < b.\n", reasoning='Free: {"n": </ .')
    assert accepts("", ("count", VALID))
    assert not accepts("", ("count", INVALID))
    assert not accepts("", ("count", {}))
    assert accepts("", ("loose", {"n": "one", "more": [1]}))
    assert not accepts("", ("unknown", {}))
    assert not make_turn_checker(compiler, name, make_chat_body(COUNT, NON_STRICT), grammar="all")(
        "", ("loose", INVALID)
    )


@pytest.mark.parametrize("name", FORMS)
def test_required_tool_choice_forces_schema_valid_call_first(name, compiler):
    accepts = make_turn_checker(compiler, name, make_chat_body(COUNT, NON_STRICT, tool_choice="required"))
    assert accepts("", ("loose", VALID))
    assert not accepts("", ("loose", INVALID))
    assert not accepts("No.")
    assert not accepts("First.", ("loose", VALID))
    assert OutputBuilder(name).one_call_only or accepts("", ("loose", VALID), ("count", VALID))
    named = {"type": "function", "function": {"name": "loose"}}
    accepts = make_turn_checker(compiler, name, make_chat_body(COUNT, NON_STRICT, tool_choice=named))
    assert accepts("", ("loose", VALID))
    assert not accepts("", ("count", VALID))


@pytest.mark.parametrize("name", FORMS)
def test_grammar_without_parallel_calls_rejects_second_call(name, compiler):
    accepts = make_turn_checker(compiler, name, make_chat_body(COUNT, parallel_tool_calls=False))
    assert accepts("", ("count", VALID))
    assert not accepts("", ("count", VALID), ("count", VALID))


@pytest.mark.parametrize("name", FORMS)
def test_response_format_grammar_accepts_tool_call_or_valid_content(name, compiler):
    accepts = make_turn_checker(compiler, name, make_chat_body(COUNT, response_format=FORMAT))
    assert accepts('{"n":3}')
    assert accepts("", ("count", VALID))
    assert not accepts('{"n":"3"}')
    assert not accepts("Three")
    accepts = make_turn_checker(
        compiler, name, make_chat_body(COUNT, response_format=FORMAT, tool_choice="none")
    )
    assert accepts('{"n":3}')
    assert not accepts("", ("count", VALID))


@pytest.mark.parametrize("name", ["tiny", "kimi-k3", "deepseek-v3.1/small"])
def test_grammar_accepts_names_with_markup_characters(name, compiler):
    odd = 'a<b&"c'
    assert make_turn_checker(compiler, name, make_chat_body(make_tool(odd, strict=True, **{odd: "integer"})))(
        "", (odd, {odd: 1})
    )


@pytest.mark.parametrize("name", UNQUOTED_FORMATS)
def test_grammar_enforces_schema_on_unquoted_strings(name, compiler):
    cases = {
        "free": ({"type": "string"}, ["", "a\nb\n", 'END = "</parameter>"', "</b></a>"], []),
        "choice": ({"enum": ["a", "a b", 7]}, ["a", "a b", 7], ["b", "a ", 8]),
        "filled": ({"type": "string", "minLength": 1}, ["x", "<b>", 'END = "</parameter>"'], [""]),
        "long": ({"type": "string", "minLength": 5}, ['a\nb"é', "x" * 200], ["a", "abcd"]),
        "bounded": (
            {"type": "string", "minLength": 2, "maxLength": 40},
            ["ab", "<i>a</i>\n"],
            ["", "x" * 41],
        ),
        "dotted": ({"type": "string", "pattern": r"\.py"}, ["a.py", "<b>.pyc"], ["apy", ""]),
        "maybe": ({"type": ["string", "null"], "pattern": "^n[0-9]$"}, ["n1", None], ["n"]),
    }
    entry = make_tool("write", [], strict=True, **{key: schema for key, (schema, _, _) in cases.items()})
    accepts = make_turn_checker(compiler, name, make_chat_body(entry))
    for key, (_, valid, invalid) in cases.items():
        assert [value for value in valid if not accepts("", ("write", {key: value}))] == []
        assert [value for value in invalid if accepts("", ("write", {key: value}))] == []


def test_grammar_with_missing_required_key_rejects_end_marker_in_value(compiler):
    matcher = compile_rule(
        compiler,
        get_first_engine_rule("tiny", make_chat_body(make_tool("f", strict=True, a="string", b="string"))),
    )
    ids = encode_output_text(
        matcher.vocabulary, "</think><tool_call><function=f><parameter=a>x</parameter></function>"
    )
    assert "</parameter></" not in matcher.vocabulary.decode(matcher.consume_allowed_prefix(ids))
    accepts = make_turn_checker(
        compiler, "tiny", make_chat_body(make_tool("f", strict=True, a="string", b="string"))
    )
    assert accepts(
        "", ("f", {"a": 'END = "</parameter>"\n</parameter> x', "b": "<a><parameter></parameter></a>"})
    )


def test_grammar_rejects_marker_encoded_as_ordinary_tokens(compiler):
    matcher = compile_rule(
        compiler, get_first_engine_rule("tiny", make_chat_body(COUNT, tool_choice="required"))
    )
    vocabulary, rest = matcher.vocabulary, "<function=count><parameter=n>1</parameter></function></tool_call>"
    assert matcher.accepts_ids(encode_output_text(vocabulary, "</think><tool_call>" + rest))
    assert not matcher.accepts_ids(
        encode_output_text(vocabulary, "</think>")
        + vocabulary.encode("<tool_call>")
        + encode_output_text(vocabulary, rest)
    )


def test_grammar_limits_whitespace_in_arguments(compiler):
    accepts = make_turn_checker(compiler, "deepseek-v3.1/small", make_chat_body(COUNT))
    assert all(accepts("", ("count", text)) for text in ('{"n":1}', '{ "n": 1 }', '{\n    "n": 1\n}'))
    assert not any(
        accepts("", ("count", text)) for text in ('{\n\n"n":1}', '{"n":  1}', "{\n" + " " * 99 + '"n":1}')
    )


def test_resume_grammar_closes_open_containers_of_tool_call(compiler):
    row = make_tool("row", ["id"], id="integer", text="string", extra="boolean")["function"]["parameters"]
    rows = {"type": "array", "items": row, "maxItems": 2}
    entry = make_tool("save", path="string", rows=rows)
    spec = GrammarSpec(read_request(make_chat_body(entry)).tools, parallel=False)
    syntax = get_model("deepseek-v3.1/small").format.syntax
    containers = (
        OpenObject(entry["function"]["parameters"], ("rows",)),
        OpenArray(rows, 2),
        OpenObject(row, ("text",)),
    )

    def make_resume_checker(**options):
        partial_state = PartialJsonState(containers, options.pop("in_string", False))
        position = InToolCall(0, "save", syntax.call.arguments[0], partial_state, **options)
        accepts = make_output_checker(
            compiler, "deepseek-v3.1/small", build_family_grammar("deepseek-v3.1/small", spec, position).rule
        )
        return lambda text: accepts(text + syntax.call.close + syntax.section.close)

    assert make_resume_checker()(', "extra": true, "id": 1}], "path": "a"}')
    assert make_resume_checker(in_string=True)('more \\" text", "id": 1}], "path": "a"}')
    assert make_resume_checker(only_required=True)(',"id":1}],"path":"a"}')
    assert not make_resume_checker(only_required=True)(',"id":1,"extra":true}],"path":"a"}')
    for text in (
        '}],"path":"a"}',
        ',"id":1}]}',
        ',"id":1,"text":""}],"path":"a"}',
        ',"id":1},{"id":2}],"path":"a"}',
    ):
        assert not make_resume_checker()(text)


def test_resume_grammar_requires_remaining_response_format_keys(compiler):
    schema = make_tool("answer", a="string", b="integer")["function"]["parameters"]
    position = InStructuredContent(PartialJsonState((OpenObject(schema, ("a",)),), in_string=True))
    accepts = make_output_checker(
        compiler,
        "tiny",
        build_family_grammar(
            "tiny", GrammarSpec(response_format=ResponseFormat("json_schema", schema)), position
        ).rule,
    )
    assert accepts('end","b":1}')
    assert not accepts('end"}')


@pytest.mark.parametrize("name", FORMS)
def test_resume_grammar_enforces_schema_of_non_strict_tool(name, compiler):
    builder, spec = OutputBuilder(name), GrammarSpec(read_request(make_chat_body(COUNT, NON_STRICT)).tools)
    section = builder.syntax.section

    def accepts_call(position, *call):
        text = (
            builder.build_calls_text(call).removeprefix(section.open if section else "") + builder.syntax.end
        )
        return make_output_checker(compiler, name, build_family_grammar(name, spec, position).rule)(text)

    assert accepts_call(BeforeToolCall(), "loose", VALID)
    assert accepts_call(BeforeToolCall(), "count", VALID)
    assert not accepts_call(BeforeToolCall(), "loose", INVALID)
    assert accepts_call(BeforeToolCall(name="loose"), "loose", VALID)
    assert not accepts_call(BeforeToolCall(name="loose"), "count", VALID)
