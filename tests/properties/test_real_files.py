"""Tests valid turns whose argument values are real files, many of which contain markup."""

import re

import pytest

from tests.properties.test_damage import get_unlimited_chunk_size
from tests.properties.test_damage_counts import MAIN_FORMATS
from tests.support.data import ROOT
from tests.support.outputs import OutputBuilder
from tests.support.public_templates import MODELS, read_public_template
from tests.support.resume_scripts import script_error_then_fix
from tests.support.synthetic_syntaxes import SYNTHETIC_SYNTAXES
from tests.support.turns import encode_chat_prompt, get_model, make_chat_body, make_tool, run_turn

BODY = make_chat_body(make_tool("write", ["path", "text"], path="string", text="string", mode="string"))
SAME_VALUES_AS_ANOTHER = ("smollm2", "glm-4.5", "deepseek-v3.2", "deepseek-v4", "array")
# Of the 66 templates. These contain the format's own markers, as malformed output could.
RESUMED_TEMPLATES = {
    "mimo-v2.6": 10,
    "qwen3-coder": 10,
    "glm-4.7": 8,
    "minimax-m2": 1,
    "deepseek-v4.1-flash": 1,
}
each_format = pytest.mark.parametrize("name", [n for n in MAIN_FORMATS if n not in SAME_VALUES_AS_ANOTHER])


def list_resumed_files(name, files):
    """Assert that each of `files` round-trips through a tool call, and return those that needed a resume.

    Special token text in a file is encoded as the special token, which is the harder case.
    """
    builder, resumed = OutputBuilder(name), []
    prompt = encode_chat_prompt(builder.model, BODY)
    stops = [builder.model.vocabulary.decode([stop]) for stop in builder.model.stop_ids]
    # A braced string cannot contain its quote token, just as no string can contain a stop token.
    impossible = re.compile("|".join(map(re.escape, stops + ['<|"|>'] * (name == "braced"))))
    for number, (path, text) in enumerate(files.items()):
        text = impossible.sub("STOP", text)
        call = "write", {"path": "a.txt", "text": text} if number % 2 else {"text": text, "path": "a.txt"}
        output = builder.build_output("", call)
        result = run_turn(
            builder.model,
            prompt,
            script_error_then_fix(output, output),
            chunks=get_unlimited_chunk_size,
            grammar=False,
        )
        assert result.calls == [call], path
        resumed += [path] * (len(result.recorded_requests) > 1)
    return resumed


def resembles_markup(name, text):
    """Return whether `text` has a special token, a closing tag, or a tool key in a literal format's
    syntax.
    """
    has_special_token = any(isinstance(segment, int) for segment in get_model(name).vocabulary.split(text))
    has_key = name in SYNTHETIC_SYNTAXES and re.search(r", ?(path|text|mode)[=:]", text)
    return has_special_token or has_key or "</" in text


@each_format
def test_project_files_round_trip_and_resume_only_with_markup(name):
    patterns = ("src/**/*.py", "tests/**/*.py", "docs/**/*.md", "*.md")
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    files = {path: path.read_text("utf-8") for path in (paths[::5] if name in SYNTHETIC_SYNTAXES else paths)}
    with_markup = {path: text for path, text in files.items() if resembles_markup(name, text)}
    list_resumed_files(name, with_markup)
    # The others are much alike, so the formats share them out, and each file is still written in several.
    others = [(path, text) for path, text in files.items() if path not in with_markup]
    assert list_resumed_files(name, dict(others[MAIN_FORMATS.index(name) % 3 :: 3])) == []


@each_format
def test_chat_templates_round_trip_within_resume_limit(name):
    """Templates are full of markup and, unlike the project's files, pinned, so the resume limit is stable."""
    resumed = list_resumed_files(name, {template: read_public_template(template) for template in MODELS})
    assert len(resumed) <= RESUMED_TEMPLATES.get(name, 0), resumed
