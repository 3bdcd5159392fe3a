"""The `turnwright` command. Each subcommand imports what it needs only when it runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from turnwright.cli import doctor, families, inspect, launch, parse, render, serve
from turnwright.cli.terminal import escape_for_terminal
from turnwright.types.errors import RequestError, SetupError


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would break as soon as a new flag shared its prefix.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_for_terminal(message)} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="turnwright",
        description="The chat layer for self-hosted open models: exact prompts in, complete tool calls out.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(run=None)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for command in (launch, serve, render, parse, inspect, doctor, families):
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    # argparse would parse the agent's first argument as MODEL.
    end = argv.index("--") if argv[:1] == ["launch"] and "--" in argv else len(argv)
    arguments, unknown = parser.parse_known_args(argv[:end])
    arguments.agent_arguments = argv[end + 1 :]
    if unknown:
        # The value of a misspelled flag may be an API key, so it is not printed.
        parser.prog += f" {arguments.command}" if arguments.command else ""
        hint = ". The agent's arguments go after `--`" if arguments.command == "launch" else ""
        parser.error(f"unrecognized argument: {unknown[0].partition('=')[0]}{hint}")
    if arguments.version:
        from importlib.metadata import version

        print(f"turnwright {version('turnwright')}")
        return 0
    if arguments.run is None:
        parser.print_help(sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except (SetupError, RequestError) as error:
        print("turnwright:", escape_for_terminal(" ".join(str(error).split())), file=sys.stderr)
        for note in getattr(error, "__notes__", ()):
            print(" ", escape_for_terminal(note), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
