"""Tests that the documentation's links, symbol names and README example match the code."""

import ast
import json
import re

import pytest

from tests.accuracy.test_real_outputs import ROWS, load_cached_model, load_questions
from tests.support.data import ROOT
from tests.support.scripted import script_outputs
from tests.support.turns import run_turn
from turnwright.protocol.api import ResponseMetadata
from turnwright.protocol.chat_completions import CHAT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
SOURCE = ROOT / "src/turnwright"


def read_without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_definitions(path):
    """Yield the functions and classes of the module at `path`, and each method as `Class.method`."""
    kinds = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, kinds):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{member.name}" for member in node.body if isinstance(member, kinds))


def project_keys(value, shape):
    """Return `value` with only the keys that `shape` has, at every depth."""
    if isinstance(shape, dict):
        return {key: project_keys(value[key], shape[key]) for key in shape}
    if isinstance(shape, list):
        return [project_keys(*pair) for pair in zip(value, shape, strict=True)]
    return value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_docs_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", read_without_code_blocks(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_docs_pages_cited_in_source_exist():
    paths = [*SOURCE.rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    cited = {page for path in paths for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert cited
    assert [page for page in cited if not (ROOT / page).exists()] == []


def test_request_path_page_references_existing_files_and_symbols():
    text = read_without_code_blocks(ROOT / "docs/request-path.md")
    located = re.findall(r"`([\w.]+)`\s+\(`([\w/]+\.py)`\)", text)
    assert located
    assert [name for name, path in located if name not in iter_definitions(SOURCE / path)] == []

    spans = re.findall(r"`([^`]+)`", text)
    paths = [span for span in spans if "/" in span]
    assert [path for path in paths if not (SOURCE / path).exists() and not (ROOT / path).exists()] == []
    defined = {name for path in SOURCE.rglob("*.py") for name in iter_definitions(path)}
    assert {span for span in spans if "/" not in span and not span.startswith("TURNWRIGHT_")} <= defined


def test_readme_example_matches_recorded_output_and_response():
    generated, received = re.findall(r"```(?:text|json)\n(.*?)\n```", PAGES[0].read_text("utf-8"), re.DOTALL)
    [row] = [row for row in ROWS if row["attempts"][0] == f"{generated}<|im_end|>"]
    question = load_questions(row["question"].rpartition("_")[0])[row["question"]]
    body = {"messages": question.messages, "tools": question.tools, "enable_thinking": row["thinking"]}
    turn_result = run_turn(load_cached_model("smollm3"), body, script_outputs(*row["attempts"]))
    response = CHAT.read(body).writer(ResponseMetadata("smollm3")).build_response([turn_result.events])
    documented = json.loads(received)
    assert project_keys(json.loads(response.body), documented) == documented
