"""Compare chat layers on a sample of BFCL, using one engine. See docs/evidence.md."""

import argparse
import asyncio
import json
import os
import re
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import aiohttp
import time_machine

from benchmarks.accuracy.arms import (
    CALL_PATTERN,
    Arm,
    BenchmarkContext,
    ChatModeArm,
    EngineChatArm,
    StructuredOutputArm,
    TransformersArm,
    TurnwrightArm,
)
from benchmarks.accuracy.grading import ArmOutput, Grade, grade_output
from benchmarks.accuracy.loops import HEADER, LOOPS, run_loop
from benchmarks.accuracy.questions import CATEGORIES, SINGLE_TURN, BfclQuestion, sample_questions
from benchmarks.accuracy.recording import ResponseCache
from benchmarks.accuracy.report import format_report, format_table
from benchmarks.accuracy.wordings import WORDINGS, load_model_with_wording
from turnwright.backends.token.connect import connect_engine
from turnwright.checkpoint import load_checkpoint
from turnwright.types.errors import EngineError, RequestError, SetupError
from turnwright.types.request import JsonObject

SaveCallback = Callable[[JsonObject], None]

ARMS: dict[str, Callable[[BenchmarkContext, argparse.Namespace], Arm]] = {
    "recipe": lambda context, flags: TransformersArm(
        context, flags.tokenizer or flags.model, flags.call_pattern
    ),
    "engine": lambda context, flags: EngineChatArm(context),
    "chat": lambda context, flags: ChatModeArm(context),
    "turnwright": lambda context, flags: TurnwrightArm(context, context.load_model()),
    "grammar-all": lambda context, flags: TurnwrightArm(context, context.load_model(grammar="all")),
    "schema-hidden": lambda context, flags: StructuredOutputArm(context, schema_in_prompt=False),
    "schema-shown": lambda context, flags: StructuredOutputArm(context, schema_in_prompt=True),
    **{
        f"wording-{name}": lambda context, flags, name=name: TurnwrightArm(
            context, load_model_with_wording(context, name)
        )
        for name in WORDINGS
    },
}


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_call_pattern(text: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(text, re.DOTALL)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a valid regular expression ({error})") from error
    if compiled.groups != 1:
        raise argparse.ArgumentTypeError(f"expected 1 group for the tool call JSON, got {compiled.groups}")
    return compiled


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/accuracy", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a checkpoint directory or a hub id")
    add("--engine", required=True, metavar="[KIND=]URL", help="as for `turnwright serve`")
    add("--engine-api-key", metavar="KEY", help="the API key of the engine")
    add("--family", metavar="NAME", help="as for `turnwright serve`")
    add("--out", type=Path, default=Path("accuracy-run"), help="output directory for one model's generations")
    add("--name", default="run", help="writes results to NAME.jsonl and the report to NAME.md in --out")
    add("--arms", nargs="+", choices=ARMS, default=["recipe", "engine", "turnwright"], metavar="ARM",
        help=f"from {', '.join(ARMS)}; the rest are compared with the first")  # fmt: skip
    add("--loops", action="store_true", help="run five tool loops through Turnwright instead of BFCL")
    add("--questions", type=parse_positive_int, default=120, help="the size of the sample")
    add("--categories", nargs="+", choices=SINGLE_TURN, default=CATEGORIES, metavar="NAME", help="BFCL's own")
    add(
        "--characters",
        type=parse_positive_int,
        default=1200,
        help="maximum question length, as JSON including tools",
    )
    add("--seed", type=int, default=0, help="for the sample and for sampling")
    add("--temperature", type=float, default=0.0, help="with no top-p or top-k")
    add("--thinking", action="store_true", help="turn thinking on")
    add(
        "--max-tokens",
        type=parse_positive_int,
        default=256,
        help="output limit per response, including resumes",
    )
    add("--parallel", type=parse_positive_int, default=4, help="number of concurrent questions")
    add("--tokenizer", help="the recipe's source for `transformers`, where MODEL is a GGUF file")
    add(
        "--call-pattern",
        type=parse_call_pattern,
        default=CALL_PATTERN,
        help="the recipe's parser: its group is a call's JSON",
    )
    return parser.parse_args(arguments)


def build_request_fields(flags: argparse.Namespace, name: str) -> JsonObject:
    """Return explicit sampling fields, so that no arm applies its defaults. The seed depends on `name`."""
    return {
        "max_tokens": flags.max_tokens,
        "temperature": flags.temperature,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "seed": zlib.crc32(f"{flags.seed} {name}".encode()),
        "chat_template_kwargs": {"enable_thinking": flags.thinking},
    }


async def run_loops(context: BenchmarkContext, flags: argparse.Namespace, save: SaveCallback) -> str:
    arm = TurnwrightArm(context, context.load_model())
    rows = (run_loop(arm, loop, build_request_fields(flags, loop.name), save) for loop in LOOPS)
    return format_table(HEADER, await asyncio.gather(*rows))


async def compare_arms(context: BenchmarkContext, flags: argparse.Namespace, save: SaveCallback) -> str:
    arms = {name: ARMS[name](context, flags) for name in flags.arms}
    questions = sample_questions(flags.questions, flags.seed, flags.characters, flags.categories)
    if not questions:
        raise SetupError(f"No question has at most {flags.characters} characters. Increase --characters.")
    graded: dict[str, dict[str, tuple[Grade, ArmOutput]]] = {name: {} for name in arms}
    semaphore, started = asyncio.Semaphore(flags.parallel), time.monotonic()

    async def evaluate_question(question: BfclQuestion) -> None:
        body = {"messages": question.messages, "tools": question.tools} | build_request_fields(
            flags, question.id
        )
        async with semaphore:
            for name, arm in arms.items():
                output = await arm(body)
                graded[name][question.id] = (verdict := grade_output(question, output), output)
                save({"question": question.id, "arm": name, "grade": verdict} | vars(output))
        grades = ", ".join(f"{arm} {graded[arm][question.id][0]}" for arm in arms)
        progress = f"{len(graded[name])}/{len(questions)} {time.monotonic() - started:.0f} s"
        print(f"{progress} {question.id}: {grades}", file=sys.stderr)

    await asyncio.gather(*map(evaluate_question, questions))
    return format_report(graded)


async def run_benchmark(flags: argparse.Namespace) -> str:
    checkpoint = load_checkpoint(flags.model)
    engine = await connect_engine(flags.engine, checkpoint, api_key=flags.engine_api_key)
    context = BenchmarkContext(checkpoint, engine, ResponseCache(flags.out / "generations"), flags.family)
    # Some templates render the date. Freeze it, so that a resumed run renders the same prompts.
    started = flags.out / "started"
    if not started.exists():
        started.write_text(str(time.time()))
    try:
        with (
            time_machine.travel(float(started.read_text()), tick=False),
            (flags.out / f"{flags.name}.jsonl").open("w") as saved,
        ):
            benchmark = run_loops if flags.loops else compare_arms
            return await benchmark(
                context, flags, lambda line: print(json.dumps(line), file=saved, flush=True)
            )
    finally:
        await engine.close()


def main() -> None:
    flags = parse_arguments()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        text = asyncio.run(run_benchmark(flags))
    except (SetupError, RequestError, EngineError, aiohttp.ClientError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")
    (flags.out / f"{flags.name}.md").write_text(f"{text}\n")
    print(text)


if __name__ == "__main__":
    main()
