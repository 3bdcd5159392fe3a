"""Generates docs/families/support.md, testing each cell of its tables.

To regenerate the page: python -m tests.models.test_support_table
"""

from msgspec.structs import replace

from tests.backends.rust_frontends import SERVED_BY_FRONTEND, VISION
from tests.grammar.test_old_xgrammar import CHECKPOINTS as ON_OLD_XGRAMMAR
from tests.models.test_parity import ENCODED, TEMPLATES
from tests.support.checkpoints import TEST_VOCABULARY, VENDOR_CHECKPOINTS
from tests.support.conversations import make_user_message
from tests.support.data import ROOT
from tests.support.outputs import OutputBuilder
from tests.support.public_templates import MODELS
from tests.support.scripted import script_outputs
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from tests.support.vllm_rs import VERSION as VLLM_VERSION
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.thinking import EFFORTS
from turnwright.types.errors import RequestError
from turnwright.types.request import Image, Message

PAGE = ROOT / "docs" / "families" / "support.md"
COLUMNS = ("Model", "Family", "Vocabulary", "Prompt equals", "Thinking", "Efforts", "Images")
TEXT = """\
# Support table

Each model **ran** a tool call, a grammar-forced one and a resume on a scripted engine. The first table's also
ran **through vLLM {vllm}'s real Rust frontend**, on a scripted core. Only SmolLM2, SmolLM3 and SmolVLM have
[run with weights](../evidence.md).

{checkpoints}
- **Vocabulary:** "test" is 4,000 of Qwen's merges and the family's special tokens.
  Qwen3-Coder ran on Qwen3's vocabulary, and every DeepSeek on V4's.
- **Prompt:** the vendors' files are public copies. MiMo V2.5's template and vocabulary are substitutes.
- **Thinking:** the default comes first. By default MiniMax M3 may also choose not to think.
- **Images:** "ran" means that the Rust frontend preprocessed them; "rendered", that it has no processor.
  With "note", the template tells the model that it cannot see.
- **TensorRT-LLM:** its grammar compiler, but not its server, ran for {old_xgrammar}.

## More models, by their templates alone

These templates from llama.cpp's collection ran on vocabularies guessed from their markers, and pass
[the round-trip check](generic.md#the-round-trip-check). Prompts equal those of transformers, except DeepSeek
R1 Distill's. A star means that images are rendered.

{templates}
`python -m tests.models.test_support_table` generates this page.
"""
TITLES = {
    "deepseek-v4.1-flash-1017": "DeepSeek V4.1 Flash 1017",
    "gemma-4": "Gemma 4",
    "gpt-oss": "gpt-oss",
    "llama-3": "Llama 3.1",
    "qwen3-instruct-2507": "Qwen3 Instruct 2507",
    "qwen3-thinking-2507": "Qwen3 Thinking 2507",
}
VENDORS = {
    "deepseek-": "DeepSeek ",
    "glm-": "GLM-",
    "kimi-": "Kimi ",
    "mimo-": "MiMo ",
    "minimax-": "MiniMax ",
}
VENDORS |= {"qwen": "Qwen", "smollm": "SmolLM"}
CALL = ("read", {"path": "a.py", "limit": 7})
BODY = make_chat_body(make_tool("read", path="string", limit="integer"))


def resolve_thinking(loaded, **fields):
    try:
        return loaded.encode_prompt(
            read_request({"messages": [make_user_message()], **fields})
        ).request.thinking
    except RequestError:
        return None


def describe_thinking(loaded):
    default = resolve_thinking(loaded).enabled
    switched = resolve_thinking(loaded, enable_thinking=not default)
    if not switched or switched.hidden:
        return "always" if default else "never"
    return "on, off" if default else "off, on"


def describe_efforts(loaded):
    if resolve_thinking(loaded, reasoning_effort="unheard-of").effort == "unheard-of":
        return "none"
    levels = {resolve_thinking(loaded, reasoning_effort=effort).effort for effort in EFFORTS}
    return ", ".join(effort for effort in EFFORTS if effort in levels) or "none"


def describe_images(name):
    request = replace(read_request(make_chat_body()), messages=(Message("user", (Image("data:,", 64, 64),)),))
    try:
        shown = get_model(name).encode_prompt(request).images
    except RequestError:
        return "no"
    # tests/backends/test_vllm_rs.py sends images for exactly these models.
    ran = any(name in SERVED_BY_FRONTEND[frontend] for frontend in VISION)
    return "note" if not shown else "ran" if ran else "rendered"


def format_model_title(name):
    """Return the display title of checkpoint `name`: `deepseek-v4.1-flash` is "DeepSeek V4.1 Flash"."""
    if name.startswith("public/"):
        return MODELS[name.removeprefix("public/")]
    if name in TITLES:
        return TITLES[name]
    start = next(start for start in VENDORS if name.startswith(start))
    rest = name.removeprefix(start).title()
    return VENDORS[start] + (rest.replace("-", " ") if VENDORS[start].endswith(" ") else rest)


def describe_vocabulary(name):
    return "test" if name in TEST_VOCABULARY else "bytes" if name == "mimo-v2.5" else "real"


def describe_reference(name):
    if name == "deepseek-v3.2":
        return "llama.cpp's port"
    if name in (*VENDOR_CHECKPOINTS, *ENCODED) and name not in TEMPLATES:
        return "the vendor's encoder"
    return "nothing" if name == "mimo-v2.5" else "transformers"


def check_tool_calls(name):
    loaded, builder = get_model(name), OutputBuilder(name)
    valid_output, incomplete_output = (
        builder.build_output("", CALL),
        builder.build_output("", ("read", {"path": "a.py"})),
    )
    assert run_turn(loaded, BODY, valid_output).calls == [CALL], name
    forced = run_turn(loaded, BODY | {"tool_choice": "required"}, valid_output)
    assert forced.calls == [CALL], name
    assert forced.recorded_requests[0].job.rule is not None, name
    resumed = run_turn(loaded, BODY, script_outputs(incomplete_output, valid_output))
    assert resumed.calls == [CALL], name
    assert len(resumed.recorded_requests) == 2, name


def build_checkpoint_cells(name):
    loaded = get_model(name)
    family = f"`{loaded.family.name}`"
    return (
        family,
        describe_vocabulary(name),
        describe_reference(name),
        describe_thinking(loaded),
        describe_efforts(loaded),
        describe_images(name),
    )


def build_template_cells(name):
    return f"`{get_model(name).family.name}`", describe_thinking(get_model(name))


def render_table(columns, names, cells):
    """Return a Markdown table of the models `names`. Models with equal `cells(name)` share a row."""
    rows = {}
    for name in sorted(names, key=lambda name: format_model_title(name).lower()):
        check_tool_calls(name)
        star = "\\*" if name.startswith("public/") and describe_images(name) == "rendered" else ""
        rows.setdefault(cells(name), []).append(format_model_title(name) + star)
    lines = [f"| {' | '.join([', '.join(titles), *row])} |\n" for row, titles in rows.items()]
    return f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|\n" + "".join(lines)


def render_page():
    checkpoints = [name for names in SERVED_BY_FRONTEND.values() for name in names]
    listed = {*map(format_model_title, checkpoints), "DeepSeek V4 Flash 0731", "Kimi K3, as a template"}
    templates = [f"public/{name}" for name, known_as in MODELS.items() if known_as not in listed]
    return TEXT.format(
        vllm=VLLM_VERSION,
        old_xgrammar=", ".join(map(format_model_title, ON_OLD_XGRAMMAR)),
        checkpoints=render_table(COLUMNS, checkpoints, build_checkpoint_cells),
        templates=render_table(("Models", "Family", "Thinking"), templates, build_template_cells),
    )


def test_support_page_matches_generated_tables():
    assert PAGE.read_text(encoding="utf-8") == render_page()


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
