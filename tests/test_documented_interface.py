"""Every Python name, command, route and metric that the manual shows exists.

The manual defines the public interface, so a name can be removed only by a visible change to it.
tests/cli/test_commands.py checks the tables of flags and variables.
"""

import inspect
import re
import shlex

import aiohttp
import pytest

import turnwright
from tests.support.data import ROOT
from tests.support.scripted import ScriptedEngine
from tests.support.serving import serve_on_current_loop
from tests.support.turns import get_model
from turnwright.cli import build_parser

MANUAL = "\n".join(
    page.read_text("utf-8") for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
)
LIBRARY_PAGE = (ROOT / "docs/library.md").read_text("utf-8")
PYTHON_PAGES = LIBRARY_PAGE + (ROOT / "docs/families/adding.md").read_text("utf-8")
SHELL_LINES = "\n".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", "").splitlines()
COMMANDS = [found[1] for line in SHELL_LINES if (found := re.match(r"(?:\w+=\S+ )*turnwright (.*)", line))]


def find_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def iter_table_rows(page, header):
    """Yield the cells of each row in the Markdown table that starts with `header`."""
    rows = page[page.index(header) :].split("\n\n")[0].splitlines()[2:]
    assert rows
    for row in rows:
        yield row.strip("|").split("|")


@pytest.fixture
async def client():
    served = get_model("tiny")
    engine = ScriptedEngine(served.vocabulary, lambda request: "Hm.</think>Hi")
    async with serve_on_current_loop(served, engine) as url, aiohttp.ClientSession(url) as session:
        yield session


def test_package_exports_exactly_the_documented_names():
    without_code_blocks = re.sub(r"```.*?```", "", PYTHON_PAGES, flags=re.DOTALL)
    class_names = set(re.findall(r"`([A-Z][a-z]+(?:[A-Z][a-z]+)*)[`.]", without_code_blocks))
    function_names = set(re.findall(r"`([a-z_]+)\(", without_code_blocks))
    assert class_names | function_names <= set(turnwright.__all__)
    assert [name for name in turnwright.__all__ if not re.search(rf"\b{name}\b", PYTHON_PAGES)] == []


def test_model_has_documented_keywords_and_methods():
    keywords = find_code_spans(re.search(r"`Model` takes (.*?), which", LIBRARY_PAGE, re.DOTALL)[1])
    assert {"checkpoint", *keywords} == set(inspect.signature(turnwright.Model).parameters)
    assert set(re.findall(r"`Model\.(\w+)", LIBRARY_PAGE)) <= set(dir(turnwright.Model))


def test_events_have_documented_fields():
    for names, description in iter_table_rows(LIBRARY_PAGE, "| Event |"):
        fields = set(find_code_spans(re.split(r", each with| if ", description)[0]))
        for name in find_code_spans(names):
            assert fields <= set(dir(getattr(turnwright, name))), name


@pytest.mark.parametrize("command", COMMANDS)
def test_argument_parser_accepts_documented_command(command):
    words = shlex.split(command, comments=True)
    own_words = words[: words.index("--")] if "--" in words else words
    assert build_parser().parse_args(own_words).command == words[0]


async def test_server_has_documented_routes(client):
    async def is_routed(method, path):
        async with client.request(method, path.format(id="resp_1"), json={}) as response:
            return response.status != 405 and "no such route" not in await response.text()

    for routes, _ in iter_table_rows((ROOT / "docs/api.md").read_text("utf-8"), "| Route |"):
        for method in re.findall(r"GET|POST|DELETE", routes):
            assert not await is_routed(method, "/v1/absent")
            for path in re.findall(r"/[\w/{}]+", routes):
                assert await is_routed(method, path), f"{method} {path}"


async def test_server_has_documented_metrics(client):
    documented = set(re.findall(r"`(?:turnwright_)?(\w+_(?:total|seconds))`", MANUAL))
    async with client.get("/metrics") as response:
        exported = set(re.findall(r"# TYPE turnwright_(\w+)", await response.text()))
    assert documented
    assert documented <= exported
