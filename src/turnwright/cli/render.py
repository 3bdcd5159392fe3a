"""The `turnwright render` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from turnwright.cli.files import APIS, read_file, read_request
from turnwright.cli.flags import Commands, add_flags
from turnwright.cli.model_flags import MODEL_FLAGS, read_prompt_settings
from turnwright.cli.terminal import escape_for_terminal
from turnwright.types.errors import SetupError

if TYPE_CHECKING:
    from turnwright.tokenizer import Vocabulary

_BRACKETS = str.maketrans({"⟦": "\\u27e6", "⟧": "\\u27e7"})


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "render",
        help="print the prompt for a request",
        description="Print a request's prompt, with each special token between ⟦ and ⟧, and its token count.",
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a checkpoint directory, a GGUF file or a hub id; optional for a capture",
    )
    parser.add_argument(
        "request", metavar="REQUEST.json", help="a request's body, a capture, or - for standard input"
    )
    parser.add_argument("--ids", action="store_true", help="print the token ids as a JSON array")
    parser.add_argument("--api", choices=APIS, default="chat", help="the body's API")
    add_flags(parser, "as for serve", MODEL_FLAGS)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from turnwright.captures.chat_turn import read_chat_capture
    from turnwright.captures.token_turn import read_capture, rebuild_prompt
    from turnwright.models.loaded_model import LoadedModel
    from turnwright.protocol.body import decode_body
    from turnwright.renderer.images.loading import load_inline_images

    data = read_file(arguments.request)
    text = data.decode(json.detect_encoding(data), errors="replace")
    token_capture = read_capture(text)
    capture = token_capture or read_chat_capture(text)
    request = read_request(
        *((capture.api, capture.request) if capture else (arguments.api, decode_body(data)))
    )
    if arguments.model is None:
        if token_capture is None or arguments.ids:
            raise SetupError("MODEL is missing. Only the text of a token-mode capture renders without it.")
        model, prompt = rebuild_prompt(token_capture, request, arguments.family)
        print(format_prompt(prompt.ids.tolist(), model.vocabulary))
        return 0
    model = LoadedModel.load(
        arguments.model,
        family=arguments.family,
        chat_template=arguments.chat_template,
        revision=arguments.revision,
        settings=capture.settings if capture and not arguments.given else read_prompt_settings(arguments),
    )
    prompt = model.encode_prompt(load_inline_images(request))
    for warning in (*model.warnings, *(omission.detail for omission in prompt.request.omissions)):
        print(f"warning: {escape_for_terminal(warning)}", file=sys.stderr)
    count = f"{prompt.ids.count} tokens"
    if prompt.billed_tokens != prompt.ids.count:
        count += f", reported in usage as {prompt.billed_tokens}"
    if arguments.ids:
        print(prompt.ids.tolist())
        print(count, file=sys.stderr)
    else:
        print(format_prompt(prompt.ids.tolist(), model.vocabulary), count, sep="\n\n")
    return 0


def format_prompt(ids: Sequence[int], vocabulary: Vocabulary) -> str:
    """Decode `ids` with each special token in brackets. Brackets in ordinary text are escaped."""
    special_tokens = {token_id: token_text for token_text, token_id in vocabulary.special_token_ids.items()}
    runs = (
        "".join(f"⟦{special_tokens[token_id]}⟧" for token_id in run)
        if is_special
        else vocabulary.decode(run).translate(_BRACKETS)
        for is_special, run in groupby(ids, special_tokens.__contains__)
    )
    return escape_for_terminal("".join(runs))
