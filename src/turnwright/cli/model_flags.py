"""Flags that determine a model's prompt, shared by the commands that load a model."""

import argparse
from pathlib import Path

from turnwright.cli.flags import SWITCH, CliFlag, FlagType, make_text_type
from turnwright.types.request import RequestDefaults
from turnwright.types.settings import TurnSettings

_DEFAULT_SETTINGS = TurnSettings()

FAMILY = CliFlag(
    "--family", make_text_type("NAME"), "the model family, overriding detection from the checkpoint"
)
REVISION = CliFlag(
    "--revision", make_text_type("REV"), "a hub id's branch, tag or commit, which should match the engine's"
)
CHAT_TEMPLATE = CliFlag(
    "--chat-template", FlagType("FILE", "a path", Path), "a Jinja template that overrides the checkpoint's"
)
MODEL_FLAGS = (
    REVISION,
    FAMILY,
    CHAT_TEMPLATE,
    CliFlag(
        "--defaults",
        make_text_type("JSON"),
        "default sampling, output limit and thinking, as Chat Completions fields",
    ),
    CliFlag(
        "--sampling-policy", SWITCH, "enforce the vendor's sampling rules", _DEFAULT_SETTINGS.sampling_policy
    ),
    CliFlag(
        "--effort-hint",
        SWITCH,
        "at effort max, add a prompt instruction to reason thoroughly",
        _DEFAULT_SETTINGS.effort_hint,
    ),
    CliFlag(
        "--schema-in-prompt",
        SWITCH,
        "add the response_format schema if the template omits it (default: on; off for Kimi K2, MiMo)",
    ),
)


def read_prompt_settings(arguments: argparse.Namespace) -> TurnSettings:
    from turnwright.protocol.options import read_defaults

    return TurnSettings(
        defaults=read_defaults(arguments.defaults) if arguments.defaults else RequestDefaults(),
        sampling_policy=arguments.sampling_policy,
        effort_hint=arguments.effort_hint,
        schema_in_prompt=arguments.schema_in_prompt,
    )
