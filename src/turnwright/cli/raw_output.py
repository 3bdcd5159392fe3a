"""Parsing of raw model output for `turnwright parse`, with no prompt and an optional checkpoint."""

import argparse
import re

from msgspec.structs import replace

from turnwright.cli.files import read_request, read_text
from turnwright.models.loaded_model import LoadedModel
from turnwright.models.registry import get_family
from turnwright.parser.compiled_syntax import CompiledSyntax, guess_special_tokens
from turnwright.protocol.body import decode_body
from turnwright.protocol.tools import build_function_tool
from turnwright.tokenizer import Vocabulary
from turnwright.turn.token.offline import parse_offline
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.events import Event, Finish
from turnwright.types.request import Request
from turnwright.types.syntax import Syntax

# With no tool declared, a tool call would be parsed as quoted text.
_ANY_TOOL = build_function_tool("any_tool", None, None, None)


def read_raw_output(text: str, arguments: argparse.Namespace) -> list[Event]:
    syntax, vocabulary, stop_ids = _load_syntax_and_vocabulary(
        arguments.family, arguments.checkpoint, arguments.revision
    )
    ids = _to_token_ids(text, vocabulary, takes_ids=arguments.checkpoint is not None)
    request = _read_tools_file(arguments.tools) if arguments.tools else Request((), (_ANY_TOOL,))
    is_thinking = request.thinking.enabled if arguments.thinking is None else arguments.thinking == "on"
    generation_prompt = _infer_generation_prompt(syntax, vocabulary.decode(ids), is_thinking)
    events = parse_offline(
        CompiledSyntax(syntax, vocabulary), stop_ids, request, generation_prompt, ids, arguments.finish
    )
    if not arguments.tools and isinstance(finish := events[-1], Finish):
        events[-1] = replace(finish, faults=tuple(f for f in finish.faults if f.kind != "unknown-tool"))
    return events


def _load_syntax_and_vocabulary(
    family: str | None, checkpoint: str | None, revision: str | None
) -> tuple[Syntax, Vocabulary, tuple[int, ...]]:
    if checkpoint is not None:
        model = LoadedModel.load(checkpoint, family=family, revision=revision)
        return model.format.syntax, model.vocabulary, model.stop_ids
    if revision:
        raise SetupError("--revision requires a hub id. Pass one with --checkpoint MODEL.")
    if family is None:
        raise SetupError(
            "Raw output needs --family NAME or --checkpoint MODEL. `turnwright families` lists names."
        )
    syntax = get_family(family).syntax
    if syntax is None:
        raise SetupError(f"--family {family} reads its markers from a checkpoint. Pass --checkpoint MODEL.")
    vocabulary = Vocabulary.from_byte_tokens([*syntax.stops, *guess_special_tokens(syntax)])
    return syntax, vocabulary, tuple(vocabulary.special_token_ids[stop] for stop in syntax.stops)


def _to_token_ids(text: str, vocabulary: Vocabulary, takes_ids: bool) -> list[int]:
    if takes_ids and re.fullmatch(r"\s*\[[\d,\s]+\]\s*", text):
        return [int(digits) for digits in re.findall(r"\d+", text)]
    # CRLF line endings and the final newline come from an editor, not from the model.
    if text.count("\n") == text.count("\r\n"):
        text = text.replace("\r\n", "\n")
    return vocabulary.encode_output(vocabulary.split(text.removesuffix("\n")))


def _read_tools_file(file: str) -> Request:
    text = read_text(file)
    try:
        body = decode_body((f'{{"tools":{text}}}' if text.lstrip().startswith("[") else text).encode())
        if "function" in body:
            body = {"tools": [body]}
        return read_request("chat", {"messages": [{"role": "user", "content": ""}]} | body)
    except RequestError as error:
        raise SetupError(f"--tools {file}: {error}") from None


def _infer_generation_prompt(syntax: Syntax, output: str, is_thinking: bool | None) -> str:
    """Return the generation prompt that `output` follows, or "" if `output` begins with a start marker.

    If `is_thinking` is None, infer it from whether `output` contains a reasoning end marker.
    """
    reasoning = syntax.reasoning
    content_start_marker = syntax.content.open if syntax.content else ""
    start_markers = (reasoning.open if reasoning else "", content_start_marker)
    if any(marker.strip() and output.lstrip().startswith(marker.strip()) for marker in start_markers):
        return ""
    if reasoning is None:
        return content_start_marker
    if is_thinking is None:
        is_thinking = any(close.strip() in output for close in (reasoning.close, *reasoning.tolerated_closes))
    return reasoning.open if is_thinking else reasoning.open + syntax.build_reasoning_end()
