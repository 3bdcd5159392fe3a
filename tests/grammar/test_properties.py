"""Property tests of the grammar against the parser and templates, for every family and both compilers."""

import json
import random

import pytest

from tests.grammar.builders import compile_rule, get_first_engine_rule, list_end_marker_texts
from tests.support import conversations as talk
from tests.support.checkpoints import NAMES, QWEN3, get_small_variant
from tests.support.data import load_jsonl_params
from tests.support.grammars import COMPILERS, SWEEP
from tests.support.outputs import OutputBuilder
from tests.support.prompts import render_prompt_text
from tests.support.resume_scripts import get_continuation
from tests.support.scripted import encode_output_text
from tests.support.synthetic_syntaxes import SYNTHETIC_SYNTAXES
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn

# These are slow to compile for, and each shares its syntax with a checkpoint that has a small vocabulary.
CHECKPOINTS = (
    NAMES if SWEEP else [get_small_variant(name) for name in NAMES if name not in (*QWEN3[1:], "mimo-v2.5")]
)
# Each of these has the syntax and the vocabulary of another checkpoint, so its walks would be the same.
TWINS = {
    **dict.fromkeys(
        (get_small_variant("qwen3.6"), get_small_variant("qwen3.8")), get_small_variant("qwen3.5")
    ),
    **dict.fromkeys(("glm-5", "glm-5.1", "glm-5.2", "glm-5.3", "glm-5.3-flash"), "glm-4.7"),
    **dict.fromkeys(("minimax-m2.5", "minimax-m2.7"), "minimax-m2"),
    get_small_variant("deepseek-v4.1-flash-1017"): get_small_variant("deepseek-v4.1-flash"),
}
WALKED = [name for name in CHECKPOINTS if name not in TWINS]
WALKS = 40 if SWEEP else 3
POINT = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "name": {"type": "string"}},
    "required": ["x"],
}
EDIT = make_tool(
    "edit-file",
    ["path", "mode"],
    strict=True,
    path="string",
    note={"type": "string", "minLength": 1},
    mode={"enum": ["add", "add_all"]},
    tag={"type": "string", "pattern": "^[a-z]{2,5}$"},
    limit={"type": ["integer", "null"], "minimum": 1},
    force="boolean",
    points={"type": "array", "items": POINT, "maxItems": 3},
)
NOW = make_tool("edit", strict=True)
FORMAT = {"type": "json_schema", "json_schema": {"name": "point", "schema": POINT}}
BODIES = {
    "auto": make_chat_body(EDIT, NOW),
    "required": make_chat_body(EDIT, NOW, tool_choice="required"),
    "call or answer": make_chat_body(EDIT, NOW, response_format=FORMAT),
}
# Random text may contain unexpected markup or be the entire turn. The grammar causes neither fault.
HARMLESS = {"announced-call", "empty-reply", "marker-leak", "marker-in-value", "phantom-call", "storm"}

pytestmark = pytest.mark.parametrize("compiler", COMPILERS)


def script_repeated_output(ids):
    """Return a script that generates `ids`, and continues them from any resume offset."""
    prompt = []

    def generate_output(request):
        prompt[:] = prompt or request.ids
        kept, full_text = (
            b"".join(map(request.vocabulary.token_bytes, part)) for part in (request.ids[len(prompt) :], ids)
        )
        return full_text[len(kept) :].decode(errors="replace") if request.number else ids

    return generate_output


def has_special_token_in_string(name, ids):
    """Return whether a JSON string in `ids` has the call start token, which xgrammar allows there."""
    vocabulary, syntax = get_model(name).vocabulary, get_model(name).format.syntax
    start_marker = vocabulary.split(syntax.call.open)[0]
    return (
        start_marker in ids
        and vocabulary.decode(ids[: ids.index(start_marker)]).rpartition('{"x":')[2].count('"') % 2
    )


def remove_stop_token(name, ids):
    stops = get_model(name).stop_ids
    return ids[: next((index for index, token in enumerate(ids) if token in stops), len(ids))]


@pytest.mark.parametrize("name", [*WALKED, *(name for name in SYNTHETIC_SYNTAXES if name != "id-first")])
def test_grammar_samples_parse_without_syntax_faults(name, compiler):
    for kind, body in BODIES.items():
        matcher = compile_rule(compiler, get_first_engine_rule(name, body), name)
        for seed in range(WALKS):
            ids = matcher.sample_allowed_ids(seed, limit=20_000, phrases=list_end_marker_texts(name))
            result = run_turn(get_model(name), body, script_repeated_output(ids))
            if ("call-in-reasoning", "repaired") in result.faults:
                continue  # reasoning is free text, in which a random walk can start a call
            if kind == "call or answer" and has_special_token_in_string(name, ids):
                continue
            faults = [fault for fault in result.finish.faults if fault.kind not in HARMLESS]
            assert faults == [], matcher.vocabulary.decode(ids)
            assert kind != "required" or (result.calls and not result.content.strip())
            assert kind != "call or answer" or result.calls or "x" in json.loads(result.content)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_grammar_accepts_template_rendered_turn(name, compiler):
    body, builder = BODIES["auto"], OutputBuilder(name)
    matcher = compile_rule(compiler, get_first_engine_rule(name, body), name)
    if name in TWINS:
        assert builder.syntax == get_model(TWINS[name]).format.syntax
        assert get_first_engine_rule(name, body) == get_first_engine_rule(TWINS[name], body)
    prompt = render_prompt_text(name, body)
    for seed in range(WALKS):
        rng = random.Random(seed)
        members = [
            ("path", rng.choice(['END = "</parameter>"', "two\nlines\n", "", "<b>é🦩</b> &amp; \\"])),
            ("mode", "add_all"),
            *rng.sample(
                [
                    ("tag", "abc"),
                    ("limit", 5),
                    ("note", "<a>b</a>"),
                    ("force", True),
                    ("points", [{"name": "a", "x": 1e-07}]),
                ],
                3,
            ),
        ]
        calls = [talk.make_tool_call("a", "edit-file", dict(rng.sample(members, len(members))))]
        calls += [talk.make_tool_call("b", "edit", {})] * (not builder.one_call_only)
        content = "" if builder.one_call_only else rng.choice(["", "On it."])
        turn = [
            talk.make_assistant_message(content, builder.get_expected_reasoning(), calls),
            *(talk.make_tool_result(call["id"]) for call in calls),
        ]
        full_text = render_prompt_text(name, body | {"messages": [*body["messages"], *turn]})
        output = full_text.removeprefix(prompt)
        ids = remove_stop_token(name, encode_output_text(matcher.vocabulary, output))
        assert matcher.accepts_ids(ids), (
            matcher.vocabulary.decode(matcher.consume_allowed_prefix(ids)),
            output,
        )


def list_malformed_calls(builder):
    """Yield invalid outputs that resume from each kind of position. Long values stream, so they are kept."""
    long = "line\n" * 300
    yield builder.build_output("", ("edit-file", {"path": "a"}))
    yield builder.build_output("", ("edit-file", {"path": long}))
    yield builder.build_output(
        "", ("edit-file", {"path": long, "mode": "add", "points": [{"x": 1}, {"name": "b"}]})
    )
    yield builder.build_output(
        "", ("edit-file", {"path": "a", "points": [{"x": 1, "name": long}, {"name": "b"}]})
    )
    truncated = builder.build_output("", ("edit-file", {"path": long + "CUT"}))
    yield truncated[: truncated.index("CUT")]


def script_grammar_walks(name, compiler, first_output, seed):
    """Return a script that generates `first_output`, and then a random walk of each resume's grammar.

    A resume for an ambiguity has no grammar. There the script repeats its previous output.
    """
    texts = []

    def generate_output(request):
        if request.number == 0:
            ids = encode_output_text(request.vocabulary, first_output)
        elif request.job.rule is None:
            ids = encode_output_text(request.vocabulary, get_continuation(request.text, texts[-1]) or "")
        else:
            matcher = compile_rule(compiler, request.job.rule, name)
            ids = matcher.sample_allowed_ids(seed, phrases=list_end_marker_texts(name))
        texts.append(request.vocabulary.decode(request.ids + ids))
        return ids

    return generate_output


@pytest.mark.parametrize("name", [*WALKED, *SYNTHETIC_SYNTAXES])
def test_resume_grammar_samples_complete_valid_tool_call(name, compiler):
    body = BODIES["required"] | {"parallel_tool_calls": False}
    for output in list_malformed_calls(OutputBuilder(name)):
        for seed in range(WALKS // 3):
            result = run_turn(get_model(name), body, script_grammar_walks(name, compiler, output, seed))
            # A random walk may put markup at the edge of a value, which causes another resume.
            resumes = [
                kind for kind, action in result.faults if action == "resumed" and kind != "marker-in-value"
            ]
            if result.faults[-1] == ("marker-in-value", "failed"):
                continue
            assert (len(resumes), result.finish.reason) == (1, "tool_calls"), (output[-200:], result.finish)
            assert len(result.calls) == 1


@pytest.mark.parametrize(
    ("name", "row"),
    [
        pytest.param(name, *row.values, id=f"{name}-{row.id}", marks=row.marks)
        for name in ("kimi-k3", "kimi-k2.6", "mimo-v2.6")
        for row in load_jsonl_params(f"golden/{name}.outputs.jsonl")
    ],
)
def test_grammar_accepts_vendor_outputs(name, row, compiler):
    rule = get_first_engine_rule(name, row["request"], grammar="all")
    assert rule is None or compile_rule(compiler, rule, name).accepts_ids(
        remove_stop_token(name, row["output_token_ids"])
    )
