"""Generation of a corrected chat template and generation config.

The vendor's template is not modified. A prefix normalizes the messages before it runs, and a suffix appends
the reasoning start marker, so the same corrections apply to any template and are easy to review.
"""

import json
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from turnwright.doctor.checkpoint_checks import CLIENT_FIELDS, CheckpointUnderTest
from turnwright.types.errors import SetupError

_TEMPLATE_FILE = "chat_template.jinja"
_CONFIG_FILE = "generation_config.json"

_TEMPLATE_PREFIX = """\
{#- Added by `turnwright doctor --fix`: tidies the messages for the vendor's template below. -#}
{%- set tidied = namespace(messages=[], message=none, has_begun=false) -%}
{%- for message in messages -%}
    {%- set tidied.message = message -%}
STEPS    {%- set tidied.messages = tidied.messages + [tidied.message] -%}
{%- endfor -%}
{%- set messages = tidied.messages -%}
{#- The vendor's template. #}
"""
# A message is copied only when necessary, because some engines' Jinja has no dict().
_REASONING = """\
    {#- Clients send earlier reasoning under either name. -#}
    {%- set thought = message.reasoning_content or message.reasoning -%}
    {%- if thought is string and thought and not message.FIELD -%}
        {%- set tidied.message = dict(message, FIELD=thought) -%}
    {%- endif -%}
"""
_SYSTEM_NOTES = """\
    {#- A late system message stays where it stands, as user text. -#}
    {%- if message.role != 'system' -%}
        {%- set tidied.has_begun = true -%}
    {%- elif tidied.has_begun -%}
        {%- set tidied.message = {'role': 'user', 'content': message.content} -%}
    {%- endif -%}
"""
_HISTORY_TOOL_CALLS = """\
    {#- Earlier calls become text, in the form that the declaration of the tools asks for. -#}
    {%- if message.tool_calls -%}
        {%- set written = namespace(text=message.content if message.content is string else '') -%}
        {%- for call in message.tool_calls -%}
            {%- set given = call.function.arguments -%}
            {%- set written.text = written.text ~ ('\\n' if written.text else '') ~ OPENER
                ~ '{"name": ' ~ (call.function.name | tojson)
                ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}' ~ CLOSER -%}
        {%- endfor -%}
        {%- set tidied.message = dict(tidied.message, content=written.text) -%}
    {%- endif -%}
"""
_CALL_FORMAT_EXAMPLE = re.compile(
    r"""(<([\w:]+)>\s*)\{["']name["']:[^{}]*["']arguments["']:[^\n]*?\}(\s*</\2>)"""
)
_TEMPLATE_SUFFIX = """\
{# Added by `turnwright doctor --fix`: opens the thinking, so that no parser has to guess from history. -#}
{%- if CONDITION -%}
    {{- OPENER -}}
{%- endif -%}
"""


def _build_template_prefix(files: CheckpointUnderTest, failed: Collection[str]) -> str:
    steps = ""
    if any(f"reasoning-replay.{field}" in failed for field in CLIENT_FIELDS):
        steps += _REASONING.replace("FIELD", files.reasoning_fields[0])
    if "call-ids.past-calls" in failed:
        steps += _build_tool_call_step(files)
    if "prefix-drift.system-note" in failed:
        steps += _SYSTEM_NOTES
    return _TEMPLATE_PREFIX.replace("STEPS", steps) if steps else ""


def _build_tool_call_step(files: CheckpointUnderTest) -> str:
    """Return Jinja that renders history tool calls, or "" unless `files` uses JSON between tags."""
    match = _CALL_FORMAT_EXAMPLE.search(files.template.render(files.template.build_tool_loop()[:1]) or "")
    if match is None:
        return ""
    return _HISTORY_TOOL_CALLS.replace("OPENER", json.dumps(match[1])).replace("CLOSER", json.dumps(match[3]))


def _build_template_suffix(files: CheckpointUnderTest) -> str:
    template, question = files.template, files.template.build_tool_loop()[:1]
    conditions = ["add_generation_prompt"]
    for on, off in files.thinking_switches:
        [(name, value)] = off.items()
        if template.render(question) == template.render(question, off):  # it is off unless turned on
            conditions.append(f"{name} is defined and {name} == {json.dumps(on[name])}")
        else:
            conditions.append(f"not ({name} is defined and {name} == {json.dumps(value)})")
    start_marker = json.dumps(files.tags.start_marker + files.tags.padding, ensure_ascii=False)
    return _TEMPLATE_SUFFIX.replace("CONDITION", " and ".join(conditions)).replace("OPENER", start_marker)


def build_corrected_files(files: CheckpointUnderTest, failed: Collection[str]) -> dict[str, str]:
    """Return file contents by file name, corrected for each fixable check id in `failed`."""
    config = dict(files.generation_config)
    if "output-budget.generation-config" in failed:
        del config["max_new_tokens"]  # engines then default to the remaining context
    corrected = {_CONFIG_FILE: json.dumps(config, indent=2) + "\n"}
    if files.stock:
        source = files.stock.source
        if "reasoning-state.template" in failed:
            source = source.removesuffix("\n") + _build_template_suffix(
                files
            )  # Jinja drops a file's last newline
        corrected[_TEMPLATE_FILE] = _build_template_prefix(files, failed) + source
    return corrected


def write_files(contents: dict[str, str], output_directory: Path, source: Path) -> None:
    """Write `contents` to `output_directory`. Raise `SetupError` if that would modify `source`."""
    try:
        # A hub snapshot is a directory of symlinks, whose targets also belong to the source.
        targets = {(source / name).resolve() for name in contents}
        if output_directory.resolve().is_relative_to(source.resolve()) or targets & {
            output_directory.resolve() / n for n in contents
        }:
            raise SetupError(
                f"--fix never changes the checkpoint itself. Pass a directory other than {output_directory}, "
                "outside the checkpoint."
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (output_directory / name).unlink(missing_ok=True)  # it may be a link to the source's file
            (output_directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(
            f"Cannot write to {output_directory}: {error.strerror}. Pass another directory to --fix."
        ) from error


def build_engine_commands(contents: dict[str, str], output_directory: Path) -> list[str]:
    """Return a command line for each engine that loads the corrected files from `output_directory`."""
    config, template = (
        shlex.quote(str(path.absolute())) for path in (output_directory, output_directory / _TEMPLATE_FILE)
    )
    if _TEMPLATE_FILE not in contents:
        return [f"vllm serve MODEL --generation-config {config}"]
    return [
        f"vllm serve MODEL --chat-template {template} --generation-config {config}",
        f"python -m sglang.launch_server --model-path MODEL --chat-template {template}",
        f"llama-server -m MODEL.gguf --jinja --chat-template-file {template}",
    ]
