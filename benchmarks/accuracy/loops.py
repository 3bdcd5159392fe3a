"""Three-step tool loops: a tool call, a second call that depends on its result, and the final response."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.accuracy.arms import TurnwrightArm
from benchmarks.accuracy.grading import grade_output
from benchmarks.accuracy.questions import BfclQuestion
from turnwright.types.request import JsonObject

HEADER = ("Loop", "Steps right", "Prompts that extend the last", "And its reply", "Output tokens")


@dataclass(frozen=True)
class ToolLoopStep:
    tool: str
    description: str
    arguments: JsonObject
    result: JsonObject

    @property
    def declaration(self) -> JsonObject:
        types = {
            key: "integer" if isinstance(value, int) else "string" for key, value in self.arguments.items()
        }
        properties = {key: {"type": kind} for key, kind in types.items()}
        parameters = {"type": "object", "properties": properties, "required": list(types)}
        function = {"name": self.tool, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolLoop:
    name: str
    request: str
    steps: tuple[ToolLoopStep, ToolLoopStep]
    answer: str  # text that the final response must contain


LOOPS = (
    ToolLoop(
        "order",
        "What is the status of the latest order of ada@example.com?",
        (
            ToolLoopStep(
                "latest_order",
                "Gives the id of a customer's latest order.",
                {"email": "ada@example.com"},
                {"order_id": 4417},
            ),
            ToolLoopStep(
                "order_status", "Gives the status of an order.", {"order_id": 4417}, {"status": "shipped"}
            ),
        ),
        "shipped",
    ),
    ToolLoop(
        "weather",
        "How warm is it in the city where the user mira lives?",
        (
            ToolLoopStep(
                "home_city", "Gives the city in which a user lives.", {"user": "mira"}, {"city": "Tartu"}
            ),
            ToolLoopStep(
                "temperature", "Gives a city's temperature now.", {"city": "Tartu"}, {"celsius": 17}
            ),
        ),
        "17",
    ),
    ToolLoop(
        "file",
        "Find the file named settings.toml and tell me which port it sets.",
        (
            ToolLoopStep(
                "find_file",
                "Gives the path of the file with a name.",
                {"name": "settings.toml"},
                {"path": "/srv/shop/settings.toml"},
            ),
            ToolLoopStep(
                "read_file",
                "Gives the text of the file at a path.",
                {"path": "/srv/shop/settings.toml"},
                {"text": "port = 8443"},
            ),
        ),
        "8443",
    ),
    ToolLoop(
        "ticket",
        "Get me the phone extension of whoever owns ticket 902.",
        (
            ToolLoopStep(
                "ticket_owner", "Gives the login of a ticket's owner.", {"ticket": 902}, {"login": "jkowal"}
            ),
            ToolLoopStep(
                "extension",
                "Gives the phone extension for a login.",
                {"login": "jkowal"},
                {"extension": 5821},
            ),
        ),
        "5821",
    ),
    ToolLoop(
        "stock",
        "How many of the product called Blue Kettle are in stock?",
        (
            ToolLoopStep(
                "product_code",
                "Gives the code of the product with a name.",
                {"name": "Blue Kettle"},
                {"code": "K-2291"},
            ),
            ToolLoopStep(
                "stock_level",
                "Gives the number in stock for a product code.",
                {"code": "K-2291"},
                {"count": 38},
            ),
        ),
        "38",
    ),
)


async def run_loop(
    arm: TurnwrightArm, loop: ToolLoop, fields: JsonObject, save: Callable[[JsonObject], None]
) -> list[object]:
    """Run `loop` on `arm` and return a table row for `HEADER`.

    As in an agent, every tool call gets a result, and the loop continues after an incorrect step.
    """
    tools = [step.declaration for step in loop.steps]
    messages: list[JsonObject] = [{"role": "user", "content": loop.request}]
    turns, correct_count = [], 0
    for step in (*loop.steps, None):
        turn = await arm.run_turn({"messages": messages, "tools": tools} | fields)
        turns.append(turn)
        expected = [(step.tool, {key: [value] for key, value in step.arguments.items()})] if step else []
        is_correct = grade_output(BfclQuestion(loop.name, messages, tools, expected), turn.answer) == "right"
        correct_count += is_correct and (step is not None or loop.answer in turn.answer.content)
        save({"loop": loop.name, "step": len(turns)} | vars(turn.answer))
        if not turn.answer.calls:
            break
        messages = [
            *messages,
            turn.message,
            *(_build_tool_result(loop, call) for call in turn.message["tool_calls"]),
        ]
    pairs = list(pairwise(turns))
    return [
        loop.name,
        f"{correct_count} of 3",
        f"{sum(_has_prefix(now.prompt, last.prompt) for last, now in pairs)} of {len(pairs)}",
        f"{sum(_has_prefix(now.prompt, last.prompt + last.output) for last, now in pairs)} of {len(pairs)}",
        sum(turn.answer.completion_tokens for turn in turns),
    ]


def _build_tool_result(loop: ToolLoop, call: JsonObject) -> JsonObject:
    actual = (call["function"]["name"], json.loads(call["function"]["arguments"]))
    result = next((s.result for s in loop.steps if (s.tool, s.arguments) == actual), {"error": "Not found."})
    return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}


def _has_prefix(ids: list[int], start: list[int]) -> bool:
    return ids[: len(start)] == start
