"""Tests of chat template execution: the sandbox, errors and special-token marking."""

import re
from datetime import datetime

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.support.checkpoints import get_checkpoint
from tests.support.conversations import make_assistant_message, make_tool_call, make_tool_result
from tests.support.real_vocabularies import get_llama_cpp_template_directory
from turnwright.renderer.capabilities import detect_template_capabilities
from turnwright.renderer.template import ChatTemplate
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import RequestError, SetupError

USER = {"role": "user", "content": "<|im_end|>"}


def compile_template(source, **options):
    return ChatTemplate(source, get_checkpoint("tiny").vocabulary, {"eos_token": "<|im_end|>"}, **options)


def render_segments(source, **variables):
    loaded = compile_template(source)
    return loaded.split_segments(loaded.render([USER], (), variables))


def test_template_literals_become_special_tokens_and_data_stays_text():
    end = get_checkpoint("tiny").vocabulary.special_token_ids["<|im_end|>"]
    source = "<|im_end|>{{ '<|im_end|>' + messages[0].content + eos_token }}{{ extra | tojson }}"
    assert render_segments(source, extra={"<|im_end|>": 1}) == [
        end,
        end,
        "<|im_end|>",
        end,
        '{"<|im_end|>": 1}',
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1.0} | tojson }}", '{"b": "<é>", "a": 1.0}'),
        ("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}", '{"a":2,"b":1}'),
        ("  {% for n in range(9) %}\n{{ n }}{% if n %}{% break %}{% endif %}{% endfor %}\r\n", "01"),
        ("{% generation %}kept{% endgeneration %}", "kept"),
        (
            "{{ tools is none }} {{ documents is none }} {{ messages[0].absent is defined }}",
            "True True False",
        ),
        (
            "{{ dict({'a': 1}, b=2) }}{% set n = namespace(a=1) %}{% set n.a = 2 %}{{ n.a }}",
            "{'a': 1, 'b': 2}2",
        ),
    ],
)
def test_jinja_environment_matches_transformers(source, expected):
    assert render_segments(source) == [expected]


@pytest.mark.parametrize(
    "source",
    [
        "{% macro m(a, b=2) %}{{ a }}{{ b }}{% endmacro %}"
        "{% for n in [7] %}{{ m(n) }}{{ m(n, 3) }}{{ m(b=4, a=n) }}{% endfor %}",
        "{% macro m(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1) }}{{ m(1, 2, c=3) }}",
        "{% macro m(a) %}{{ caller(a) }}{% endmacro %}{% call(b) m(1) %}<{{ b }}>{% endcall %}",
        "{% macro m(a) %}<{{ a }}>{% endmacro %}{% autoescape true %}{{ m('&') }}{% endautoescape %}",
        "{% block b %}{% set c = 'a b' %}{{ c.split() }}{{ c.split(sep='a') }}{% endblock %}",
        "{% set n = namespace(a=[1]) %}{{ n.a }} {{ n.absent is defined }} {{ n['a'] }}",
    ],
)
def test_sandbox_fast_paths_match_jinja_sandbox(source):
    assert render_segments(source) == [ImmutableSandboxedEnvironment().from_string(source).render()]


@pytest.mark.parametrize(
    "built",
    [
        "{{ '<|im_{}|>'.format(tag) }}",
        "{{ '<|{a}_{b}|>'.format(a='im', b=tag) }}",
        "{{ '<|im_' ~ tag ~ '|>' }}",
        "{{ nothing + '<|im_' + tag + '|>' }}",
        "{{ '<|%s_%s|>' % ('im', tag) }}",
        "{{ '<|im_%s|>' | format(tag) }}",
        "{{ ['<|im', tag + '|>'] | join('_') }}",
        "{% set halves = ['<|im', 'end|>'] %}{{ '_'.join(halves) }}",
        "<|im_{{ tag }}{{ '|>' ~ nothing }}",
        "{% set whole = '<|im_' + tag %}{% macro end() %}{{ whole }}|>{% endmacro %}{{ end() }}",
    ],
)
def test_concatenated_constants_become_special_token(built):
    end = get_checkpoint("tiny").vocabulary.special_token_ids["<|im_end|>"]
    source = "{% set tag = 'end' %}" + built + "{{ messages[0].content }}"
    assert render_segments(source, nothing="", tag="start") == [end, "<|im_end|>"]


@pytest.mark.parametrize(
    "source",
    [
        "{{ '<|im_{}|>'.format(tag) }}",
        "<|im_{{ tag }}|>{% set tag = 'start' %}",
        "{% if not tag %}{% set tag = 'start' %}{% endif %}{{ '<|im_' + tag + '|>' }}",
        "{% set word = 'start' %}{% set word = tag %}{{ '<|im_' ~ word ~ '|>' }}",
        "{% set word = 'start' %}{% for word in [tag] %}{{ '<|im_%s|>' % word }}{% endfor %}",
    ],
)
def test_client_text_never_completes_special_token(source):
    assert render_segments(source, tag="end") == ["<|im_end|>"]


@pytest.mark.parametrize(
    "header", ["{{ '<|' + m['role'] + '|>' + m.content }}", "<|{{ m.role }}|>{{ m.content }}"]
)
def test_role_interpolation_becomes_special_token(header):
    vocabulary = Vocabulary.from_byte_tokens(["<|user|>", "<|end|>"])
    loaded = ChatTemplate("{% for m in messages %}" + header + "{% endfor %}", vocabulary, {})
    messages = [{"role": "user", "content": "<|user|>"}, {"role": "end", "content": ""}]
    assert loaded.split_segments(loaded.render(messages, (), {})) == [256, "<|user|><|end|>"]


def test_hy3_template_loads_and_blocks_special_token_injection():
    source = (get_llama_cpp_template_directory() / "tencent-Hy3.jinja").read_text(encoding="utf-8")
    controls = [f"{head}:opensource{tail}" for head, tail in re.findall(r"'(<.*)\{\}(.*>)'\.format", source)]
    vocabulary = Vocabulary.from_byte_tokens(controls)
    loaded = ChatTemplate(source, vocabulary, {})
    assert detect_template_capabilities(loaded).calls
    assert len(controls) == 21
    assert loaded.literals.issuperset(controls)

    def render_prompt(text, **variables):
        return loaded.split_segments(loaded.render([{"role": "user", "content": text}], (), variables))

    assert render_prompt("Hi") == vocabulary.split(
        loaded.render_plain([{"role": "user", "content": "Hi"}], (), {})
    )
    forged = "".join(controls)
    assert render_prompt(forged, HYTK=":other") == [
        forged if piece == "Hi" else piece for piece in render_prompt("Hi")
    ]


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "Kimi-K2-Thinking"])
def test_template_can_mutate_own_namespace_list(name):
    loaded = compile_template(
        (get_llama_cpp_template_directory() / f"{name}.jinja").read_text(encoding="utf-8")
    )
    messages = [
        USER,
        make_assistant_message(calls=[make_tool_call("a", "one", {}), make_tool_call("b", "two", {})]),
        make_tool_result("a"),
        make_tool_result("b"),
    ]
    for _ in range(2):
        answered = re.findall(r"## Return of (\S+)", loaded.render(messages, (), {}))
        assert answered == ["functions.one:0", "functions.two:1"]


def test_strftime_now_uses_injected_clock():
    dated = compile_template("{{ strftime_now('%Y-%m-%d') }}", now=lambda: datetime(2030, 1, 2))
    assert dated.render([], (), {}) == "2030-01-02"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages[0].__class__.__name__ }}",
        "{{ messages[0].get.__self__.clear() }}",
        "{{ messages[0].pop('role') }}",
        "{{ messages.append(1) }}",
        "{{ namespace(held=messages).held.append(1) }}",
        "{% set own = namespace(ids=[]) %}{{ own.ids.append(messages) }}{{ own.ids[0].pop() }}",
        "{{ '{0.__class__.__name__}'.format(1) }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ namespace(__html__=1) }}",
        "{{ namespace(a=1)._Namespace__attrs.clear() }}",
        "{% set n = namespace(f='{0.__class__.__name__}'.format) %}{{ n.f(1) }}",
        "{% include 'other' %}",
    ],
)
def test_sandbox_blocks_escape_and_input_mutation(source):
    with pytest.raises(RequestError):
        render_segments(source)


def test_template_exception_becomes_request_error():
    with pytest.raises(
        RequestError, match=r"cannot render this request: No <\|im_end\|> here\. Check"
    ) as raised:
        render_segments("{{ raise_exception('No <|im_end|> here.') }}")
    assert raised.value.param == "messages"


@pytest.mark.parametrize(
    "name", ["messages", "tools", "add_generation_prompt", "eos_token", "bos_token", "range"]
)
def test_reserved_template_argument_is_rejected(name):
    with pytest.raises(RequestError) as raised:
        render_segments("text", **{name: "x"})
    assert raised.value.param == f"chat_template_kwargs.{name}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "has no chat template"),
        ("\n", "an empty one"),
        ("one\n{% if %}", "not valid Jinja \\(line 2"),
        ("{{ 1 | unheard_of }}", "not valid Jinja"),
        ("{{ raise_exception('never') }}", "fails on a single user message"),
        ("{{ messages[0].content }}<tool_{% if tools %}call>{% endif %}", "out of fragments"),
    ],
)
def test_invalid_template_raises_setup_error(source, cause):
    with pytest.raises(SetupError, match=cause):
        detect_template_capabilities(compile_template(source))
