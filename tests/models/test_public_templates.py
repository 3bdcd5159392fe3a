"""Tests of real templates against what `transformers` renders, independently of the round-trip check."""

import json
import re

import pytest

from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.prompts import render_with_transformers
from tests.support.public_templates import MODELS, get_public_checkpoint, get_renamed_checkpoint
from tests.support.real_vocabularies import get_llama_cpp_template_directory
from tests.support.turns import get_model, run_turn
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.simplified_tools import append_schema, replace_function_fields
from turnwright.types.errors import SetupError

_TYPES = {"path": "string", "text": "string", "line": "integer", "force": "boolean", "tags": "array"}
_PROPERTIES = {key: {"type": kind, "description": f"The {key}."} for key, kind in _TYPES.items()}
_PROPERTIES["tags"]["items"] = {"type": "string"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Changes a file.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["path"]},
        },
    }
    for name in ("edit_file", "touch")
]
BODY = {"messages": [make_user_message("Mend it.")], "tools": TOOLS}
CALLS = [
    ("edit_file", {"force": True, "line": 12, "path": "a b.py", "text": "if a < b:\n    c = [1, {2}]"}),
    ("touch", {"path": "12", "tags": ["x", "y, z"]}),
]
# `transformers` cannot run these two, because its sandbox forbids appending to lists.
NO_REFERENCE = ("Kimi-K2-Instruct", "Kimi-K2-Thinking")
# These declare no tools, or are replaced by the vendor's encoder. See docs/families/templates.md.
OTHER_PROMPT = ("DeepSeek", "gpt-oss")
# These omit the type of an array's items, so the schema follows the description.
OMITS_ITEM_TYPES = ("ByteDance-Seed-OSS", "CohereForAI-c4ai-command-r-plus-tool_use")
DESCRIBED_TOOLS = [
    replace_function_fields(
        tool, description=append_schema("Changes a file.", tool["function"]["parameters"])
    )
    for tool in TOOLS
]


def render_reference_prompt(loaded, calls):
    """Return the transformers prompt for a turn with `calls`, or None if the template rejects that many."""
    tool_calls = [make_tool_call(f"callid00{n}", *tool_call) for n, tool_call in enumerate(calls)]
    results = [
        make_tool_result(tool_call["id"], "FOUND") | {"name": tool_call["function"]["name"]}
        for tool_call in tool_calls
    ]
    turn = make_assistant_message("", "", tool_calls) | {"reasoning_content": ""}
    for decoded in (True, False):
        try:
            return render_with_transformers(
                loaded, [*BODY["messages"], turn, *results], TOOLS, decode_arguments=decoded
            )
        except Exception:
            continue
    return None


def extract_assistant_turn(loaded_model, calls):
    """Return the template's text for `calls`, from the first tool-call marker through the stop token."""
    rendered = (
        (render_reference_prompt(loaded_model.checkpoint, calls) or "")
        .rpartition("Mend it.")[2]
        .partition("FOUND")[0]
    )
    syntax = loaded_model.format.syntax
    first = re.split(r"\{\w+\}", (syntax.section.open if syntax.section else "") + syntax.call.open)[
        0
    ].strip()
    name = rendered.find(calls[0][0])
    start = rendered.rfind(first, 0, name) if first and not syntax.header else name
    start = rendered.rfind(" to=", 0, name) if syntax.header else start
    turn, stops = rendered[start:], [loaded_model.vocabulary.decode([stop]) for stop in loaded_model.stop_ids]
    ends = [turn.index(stop) + len(stop) for stop in stops if stop in turn]
    return turn[: min(ends) if ends else turn.rindex(syntax.end)] if rendered else None


def assert_tool_calls_round_trip(loaded_model):
    calls = CALLS if "y, z" in (extract_assistant_turn(loaded_model, CALLS) or "") else CALLS[:1]
    prompt, syntax = loaded_model.encode_prompt(read_request(BODY)), loaded_model.format.syntax
    generation_prompt = "".join(
        p if isinstance(p, str) else loaded_model.vocabulary.decode([p]) for p in prompt.opening
    )
    thinks = generation_prompt and syntax.reasoning.close.strip() not in generation_prompt
    reasoning_text = "Hm." + syntax.reasoning.close if thinks else ""
    turn_result = run_turn(loaded_model, BODY, reasoning_text + extract_assistant_turn(loaded_model, calls))
    assert (turn_result.reasoning, turn_result.content.strip(), turn_result.calls) == (
        "Hm." * bool(thinks),
        "",
        calls,
    )
    assert (turn_result.faults, len(turn_result.recorded_requests)) == ([], 1)


@pytest.mark.parametrize("name", MODELS)
def test_public_template_matches_transformers_and_round_trips_tool_calls(name):
    loaded_model = get_model(f"public/{name}")
    assert (loaded_model.warnings, loaded_model.format.round_trip_failures) == ((), ())
    prompt = loaded_model.vocabulary.decode(loaded_model.encode_prompt(read_request(BODY)).ids.tolist())
    if not any(word in name for word in OTHER_PROMPT):
        tools = DESCRIBED_TOOLS if name in OMITS_ITEM_TYPES else TOOLS
        assert prompt == render_with_transformers(loaded_model.checkpoint, BODY["messages"], tools)
    if name not in NO_REFERENCE:
        assert_tool_calls_round_trip(loaded_model)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NO_REFERENCE])
def test_public_template_with_renamed_markers_round_trips_tool_calls(name):
    loaded_model = LoadedModel(get_renamed_checkpoint(name))
    assert [failure for failure in loaded_model.format.round_trip_failures if failure.part == "calls"] == []
    assert_tool_calls_round_trip(loaded_model)


def test_unlisted_public_templates_render_no_tool_calls_and_load_or_raise_setup_error():
    rejected = []
    for path in get_llama_cpp_template_directory().glob("*.jinja"):
        if path.stem not in MODELS:
            loaded = get_public_checkpoint(path.stem)
            assert json.dumps(CALLS[0][1]["path"]) not in (
                render_reference_prompt(loaded, CALLS[:1]) or ""
            ), path.stem
            try:
                LoadedModel(loaded)
            except SetupError as error:
                assert "fails on a single user message" in str(error)
                rejected.append(path.stem)
    assert all(re.search("tts|translate|firefunction", name) for name in rejected), rejected
