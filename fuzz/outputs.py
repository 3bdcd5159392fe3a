"""Fuzz complete turns on every family: no exceptions, chunking independence and valid tool calls."""

import json
import re
import sys

import atheris

with atheris.instrument_imports(include=["turnwright"]):
    from tests.support.checkpoints import NAMES, get_small_variant
    from tests.support.public_templates import DERIVED
    from tests.support.scripted import LENGTH
    from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
    from turnwright.types.syntax import SLOT, Braced, Elements, Json, Keywords, Tagged

from fuzz.inputs import JSON_FRAGMENTS, LONG, splice_fragments

BODY = make_chat_body(make_tool("run", ["a"], a="string", b="integer"))
MODELS = [get_model(get_small_variant(name)) for name in (*NAMES, *DERIVED) if name != "smollm2"]


def list_markers(syntax):
    call = syntax.call
    markers = [
        call.open,
        call.close,
        call.separator,
        syntax.end,
        *call.tolerated_opens,
        *call.tolerated_closes,
    ]
    for block in filter(None, (syntax.reasoning, syntax.content, syntax.section)):
        markers += [block.open, block.close, *block.tolerated_opens, *block.tolerated_closes]
    for form in call.arguments:
        match form:
            case Json():
                markers += [form.open, form.close, '{"a": "x"}']
            case Tagged():
                markers += [form.open, form.close, form.open.replace("{key}", "b")]
            case Elements():
                markers += [f"{form.tag_prefix}<{name}>" for name in ("a", "/a", "b", "/b", form.item)]
            case Keywords():
                markers += ["a='", "'", form.separator, "b="]
            case Braced():
                markers += ["{a:", form.quote, ",b:"]
    return [fill_slots(syntax, marker) for marker in markers if marker]


def fill_slots(syntax, marker):
    types = next((form.type_words for form in syntax.call.arguments if isinstance(form, Tagged)), {})
    slots = {"name": "run", "index": "0", "id": "call00000", "key": "a", "type": types.get("string", "")}
    return SLOT.sub(lambda slot: slots[slot[1]], marker)


def build_valid_output(syntax, value):
    """Return the parts of an output with one valid tool call, which random markers would rarely form."""
    match form := syntax.call.arguments[0]:
        case Json():
            arguments = [form.open, "{", '"a": ', '"', value, '"', "}", form.close]
        case Tagged():
            arguments = [form.open, value, form.close]
        case Elements():
            arguments = [f"{form.tag_prefix}<a>", value, f"{form.tag_prefix}</a>"]
        case Keywords():
            arguments = ["a=", "'", value, "'"]
        case Braced():
            arguments = ["{a:", form.quote, value, form.quote, "}"]
    section = [syntax.section.open, syntax.section.close] if syntax.section else ["", ""]
    before = ["Hm.", syntax.build_reasoning_end(), syntax.content.close if syntax.content else "", section[0]]
    parts = [*before, syntax.call.open, *arguments, syntax.call.close, section[1], syntax.end]
    return [fill_slots(syntax, part) for part in parts]


def mutate_parts(data, parts, fragments):
    for _ in range(data.ConsumeIntInRange(0, 4)):
        index = data.ConsumeIntInRange(0, len(parts))
        parts[index : index + data.ConsumeIntInRange(0, 2)] = [splice_fragments(data, fragments, 4)]
    return "".join(parts)


def build_fragments(loaded):
    markers = list_markers(loaded.format.syntax)
    halves = [half for marker in markers for half in re.split(r"(?<=>)", marker) if half]
    return [*markers, *markers, *markers, *dict.fromkeys(halves), *JSON_FRAGMENTS[:14], "```", "Hi", LONG * 4]


FRAGMENTS = [build_fragments(loaded) for loaded in MODELS]


def test_one_input(raw):
    data = atheris.FuzzedDataProvider(raw)
    model_index = data.ConsumeIntInRange(0, len(MODELS) - 1)
    body = {**BODY, "tool_choice": data.PickValueInList(["auto", "auto", "required", "none"])}
    step, ending = data.ConsumeIntInRange(2, 50), data.PickValueInList([[], [], [LENGTH]])
    parts = build_valid_output(MODELS[model_index].format.syntax, data.PickValueInList(["x", "x", LONG * 4]))
    rest = parts[data.ConsumeIntInRange(0, len(parts)) :]
    attempts = [
        [mutate_parts(data, parts, FRAGMENTS[model_index]), *ending],
        mutate_parts(data, rest, FRAGMENTS[model_index]),
    ]
    try:
        one_by_one = run_turn(MODELS[model_index], body, attempts)
        in_steps = run_turn(MODELS[model_index], body, attempts, chunks=lambda: step)
        assert one_by_one.message == in_steps.message
        assert one_by_one.started == in_steps.started
        for name, arguments in one_by_one.calls:
            assert name != "run" or (isinstance(arguments["a"], str) and arguments.get("b", 0) % 1 == 0)
    except Exception:
        print(json.dumps([MODELS[model_index].name, body["tool_choice"], step, attempts], default=str))
        raise


if __name__ == "__main__":
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
