"""The `turnwright parse` command."""

import argparse
import json

from turnwright.cli.files import read_request, read_text
from turnwright.cli.flags import Commands
from turnwright.cli.model_flags import REVISION
from turnwright.cli.terminal import escape_for_terminal
from turnwright.types.events import Event, Finish


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "parse",
        help="parse a model's raw output, or replay a capture",
        description="Print the message, the faults and the repairs as JSON. A capture needs no flags.",
    )
    parser.add_argument("file", metavar="FILE", help="raw output, a JSON array of its ids, a capture, or -")
    parser.add_argument("--family", metavar="NAME", help="the family of the model that generated the output")
    parser.add_argument(
        "--checkpoint", metavar="MODEL", help="the model's checkpoint: a directory, a GGUF file or a hub id"
    )
    parser.add_argument(REVISION.name, metavar="REV", type=REVISION.parse_value, help=REVISION.help)
    parser.add_argument(
        "--tools", metavar="FILE", help="a JSON array of tools, or a Chat Completions request"
    )
    parser.add_argument(
        "--thinking",
        choices=("on", "off"),
        help="whether the output starts in a reasoning block (default: on if it has the end marker)",
    )
    parser.add_argument(
        "--finish", choices=("stop", "length"), default="stop", help="the finish reason (default: stop)"
    )
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from turnwright.captures.chat_turn import read_chat_capture, replay_chat_capture
    from turnwright.captures.token_turn import read_capture, replay_token_turn
    from turnwright.cli.raw_output import read_raw_output

    text = read_text(arguments.file)
    if capture := read_capture(text):
        _, events = replay_token_turn(capture, read_request(capture.api, capture.request), arguments.family)
    elif chat := read_chat_capture(text):
        events = replay_chat_capture(
            chat, read_request(chat.api, chat.request, leniently=True), arguments.family
        )
    else:
        events = read_raw_output(text, arguments)
    print(escape_for_terminal(json.dumps(_build_report(events), ensure_ascii=False, indent=2)))
    return 0


def _build_report(events: list[Event]) -> dict[str, object]:
    import msgspec

    from turnwright.protocol.chat_completions.writer import build_assistant_message

    [finish] = (event for event in events if isinstance(event, Finish))
    message = build_assistant_message(events)
    return {
        "message": {key: value for key, value in message.items() if key not in ("refusal", "reasoning")},
        "finish_reason": finish.reason,
        "faults": msgspec.to_builtins(finish.faults),
    } | ({"error": msgspec.to_builtins(finish.failure)} if finish.failure else {})
