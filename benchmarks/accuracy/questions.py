"""A seeded sample of the Berkeley Function Calling Leaderboard, read from the `bfcl-eval` package.

The questions and their answers are the work of BFCL's authors, under the Apache License 2.0.
"""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from turnwright.types.request import JsonObject

CATEGORIES = ("simple_python", "multiple", "parallel", "live_simple", "irrelevance")
SINGLE_TURN = (*CATEGORIES, "parallel_multiple", "live_multiple", "live_parallel", "live_irrelevance")
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass(frozen=True)
class BfclQuestion:
    id: str
    messages: list[JsonObject]
    tools: list[JsonObject]
    # The name and accepted argument values of each expected tool call. Empty if no tool applies.
    expected: list[tuple[str, JsonObject]]

    def get_schema(self, tool: str) -> JsonObject | None:
        functions = (entry["function"] for entry in self.tools)
        return next((function["parameters"] for function in functions if function["name"] == tool), None)


def sample_questions(
    count: int, seed: int, characters: int, categories: Sequence[str] = CATEGORIES
) -> list[BfclQuestion]:
    """Return `count` questions of at most `characters` characters, shuffled by `seed`.

    Categories are interleaved, so a smaller sample is a prefix of a larger one with the same seed.
    """
    shuffled = []
    for category in categories:
        short = [q for q in read_category(category) if len(json.dumps([q.messages, q.tools])) <= characters]
        random.Random(f"{seed} {category}").shuffle(short)
        shuffled.append(short)
    return list(filter(None, chain.from_iterable(zip_longest(*shuffled))))[:count]


def read_category(category: str) -> list[BfclQuestion]:
    # Only the package's data is read, so none of its many dependencies need be installed.
    directory = Path(str(distribution("bfcl-eval").locate_file("bfcl_eval/data")))
    name = f"BFCL_v4_{category}.json"
    answers = [] if "irrelevance" in category else _read_lines(directory / "possible_answer" / name)
    expected = {answer["id"]: answer["ground_truth"] for answer in answers}
    return [
        BfclQuestion(
            id=entry["id"],
            messages=entry["question"][0],
            tools=[_to_openai_tool(function) for function in entry["function"]],
            expected=[
                (_to_api_name(n), values)
                for call in expected.get(entry["id"], ())
                for n, values in call.items()
            ],
        )
        for entry in _read_lines(directory / name)
    ]


def _read_lines(path: Path) -> list[JsonObject]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _to_openai_tool(function: JsonObject) -> JsonObject:
    changed = {"name": _to_api_name(function["name"]), "parameters": _to_json_schema(function["parameters"])}
    return {"type": "function", "function": function | changed}


def _to_api_name(name: str) -> str:
    """Replace dots in `name`, which OpenAI's API rejects in tool names."""
    return name.replace(".", "_")


def _to_json_schema(node: Any) -> Any:
    """Convert BFCL's Python type names in `node` to JSON Schema types, such as `float` to `number`."""
    if not isinstance(node, dict):
        return node
    return {
        key: _JSON_TYPES.get(value, value)
        if key == "type" and isinstance(value, str)
        else _to_json_schema(value)
        for key, value in node.items()
        if (key, value) != ("type", "any")
    }
