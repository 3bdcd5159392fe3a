"""The `turnwright families` command."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from turnwright.cli.flags import Commands, add_flags
from turnwright.cli.model_flags import CHAT_TEMPLATE, FAMILY, REVISION
from turnwright.cli.terminal import escape_for_terminal
from turnwright.types.errors import SetupError
from turnwright.types.syntax import Block, Braced, Call, Elements, Json, Keywords, Syntax, Tagged

if TYPE_CHECKING:
    from turnwright.models.loaded_model import LoadedModel

_PASSED = "its own past turns are read back exactly"
_ARGUMENT_FORMAT_NAMES = {
    Json: "JSON",
    Tagged: "tags",
    Elements: "nested tags",
    Keywords: "Python's keywords",
    Braced: "bare keys and raw strings",
}


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "families", help="list the installed model families, or show the format of one model"
    )
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="a checkpoint directory, a GGUF file or a hub id"
    )
    parser.add_argument(
        "--plug-in", metavar="DIR", type=Path, help="write MODEL's format to DIR as an editable package"
    )
    add_flags(parser, "as for serve", (REVISION, FAMILY, CHAT_TEMPLATE))
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    from turnwright.models.loaded_model import LoadedModel

    if arguments.model is None:
        if arguments.plug_in:
            raise SetupError("--plug-in requires a MODEL argument, whose format it writes.")
        return _list_families()
    model = LoadedModel.load(
        arguments.model,
        family=arguments.family,
        chat_template=arguments.chat_template,
        revision=arguments.revision,
    )
    _print_section(model.name, _describe_format(model))
    for warning in model.warnings:
        print(f"warning: {escape_for_terminal(warning)}", file=sys.stderr)
    if arguments.plug_in:
        _write_plugin(model, arguments.plug_in)
    return 0


def _list_families() -> int:
    from turnwright.models.registry import list_families

    for family in list_families():
        argument_formats = (
            _format_argument_formats(family.syntax) if family.syntax and family.name != "generic" else ""
        )
        fields = {
            "models": family.models,
            "calls": argument_formats or "as the checkpoint has them",
            "thinking": family.thinking,
            "images": family.images,
        }
        _print_section(family.name, fields)
    print("\nEvery family has streamed tool calls, grammars, repair and resume.")
    return 0


def _describe_format(model: LoadedModel) -> dict[str, str]:
    """Return the detected format of `model` as labeled lines of text."""
    model_format, syntax = model.format, model.format.syntax
    failed = ", ".join(failure.part for failure in model_format.round_trip_failures or ())
    passed = "passed for the other parts" if "unchecked" in model_format.startup_info else _PASSED
    round_trip_result = f"failed for {failed}" if failed else passed
    fields = {
        "family": model.family.name,
        **{label: value for label, value in model_format.startup_info.items() if label != "unchecked"},
        "reasoning": _format_markers(syntax.reasoning),
        "answer": syntax.content and _format_markers(syntax.content),
        "section": syntax.section and _format_markers(syntax.section),
        "call": _format_markers(syntax.call),
        "arguments": " ".join(
            (_format_argument_formats(syntax), *map(repr, filter(None, syntax.call.argument_markers)))
        ),
        "stops": " ".join(repr(model.vocabulary.decode([stop])) for stop in model.stop_ids) or "none",
        "unchecked": model_format.startup_info.get("unchecked"),
        "proof": "not run, since no template is used"
        if model_format.round_trip_failures is None
        else round_trip_result,
    }
    return {name: value for name, value in fields.items() if value}


def _write_plugin(model: LoadedModel, directory: Path) -> None:
    from turnwright.models.plugin_generator import generate_plugin_files

    template = model.checkpoint.template
    if not template or model.format.syntax.header or "tools" in model.format.startup_info:
        raise SetupError(
            "--plug-in supports only formats that use the checkpoint's template unchanged, and this model's "
            "does not. To change its format, edit a copy of the template and pass --chat-template FILE."
        )
    files = generate_plugin_files(model.format.syntax, model.name, template)
    if existing_names := [name for name in files if (directory / name).exists()]:
        raise SetupError(
            f"{directory / existing_names[0]} exists and may hold your edits. Choose another --plug-in."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(
            f"Cannot write to {directory}: {error.strerror}. Pass another directory to --plug-in."
        ) from None
    install = f"pip install --editable {shlex.quote(str(directory.absolute()))}"
    print(escape_for_terminal(f"\nWrote {directory / next(iter(files))}. To use it: {install}"))


def _print_section(title: str, fields: dict[str, str]) -> None:
    print(
        escape_for_terminal("\n".join([title, *(f"  {name:<9} {value}" for name, value in fields.items())]))
    )


def _format_argument_formats(syntax: Syntax) -> str:
    return " or ".join(
        _ARGUMENT_FORMAT_NAMES[type(argument_format)] for argument_format in syntax.call.arguments
    )


def _format_markers(block: Block | Call | None) -> str:
    return f"{block.open!r} ... {block.close!r}" if block else "none"
