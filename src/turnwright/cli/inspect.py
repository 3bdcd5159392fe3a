"""The `turnwright inspect` command."""

import argparse
import sys
from pathlib import Path

from turnwright.cli.flags import CliFlag, Commands, make_integer_type
from turnwright.cli.inspector_token import TOKEN_VARIABLE, read_inspector_options
from turnwright.cli.terminal import escape_for_terminal
from turnwright.types.errors import SetupError

_PORT = CliFlag("--port", make_integer_type(0, 65535), "the port to listen on (default: a free one)")


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="open saved captures in the inspector's web page",
        description="Serve the inspector on loopback for saved captures, until Ctrl-C. It needs no model.",
    )
    parser.add_argument("path", metavar="PATH", type=Path, help="a capture, or a directory of them")
    parser.add_argument(_PORT.name, metavar="N", type=_PORT.parse_value, default=0, help=_PORT.help)
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    import asyncio

    from turnwright.inspector.saved_captures import CaptureInspector
    from turnwright.server.capture_viewer import serve_captures

    if (options := read_inspector_options()) is None:
        raise SetupError(f"The page needs a token. Run this in a terminal, or set {TOKEN_VARIABLE}.")
    inspector = CaptureInspector(arguments.path)
    for warning in inspector.warnings:
        print(f"warning: {escape_for_terminal(warning)}", file=sys.stderr)

    def print_url(root_url: str) -> None:
        print(f"Open {options.format_url(root_url)}\nCtrl-C stops the server.", file=sys.stderr, flush=True)

    asyncio.run(serve_captures(inspector, options.token, arguments.port, print_url))
    return 0
