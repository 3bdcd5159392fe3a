"""Reader for a checkpoint directory in the Hugging Face layout. No checkpoint code is executed."""

import io
import json
import os
from pathlib import Path

import msgspec

from turnwright.checkpoint.files import CheckpointFiles
from turnwright.tokenizer import Vocabulary
from turnwright.tokenizer.tokenizer import AddedToken
from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject

_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# Qwen4 ships a Python encoder, and keeps its Jinja port in a subdirectory.
_COMPAT_TEMPLATE = "tokenizer-compat/chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model")
TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    _TOOL_TEMPLATE,
    _COMPAT_TEMPLATE,
)
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
)


def read_checkpoint_directory(directory: Path, name: str, template: str | None) -> CheckpointFiles:
    """Read the configs and chat templates in `directory`. `template`, if set, overrides its templates."""
    config, tokenizer_config = _read_json(directory / "config.json"), _read_tokenizer_config(directory)
    if not isinstance(config.get("text_config") or {}, dict):
        raise SetupError(
            f"text_config in {directory / 'config.json'} is not a JSON object. "
            "Fix the file or re-download it."
        )
    templates = _read_templates(directory, tokenizer_config) if template is None else {"default": template}
    return CheckpointFiles(
        name=name,
        directory=directory,
        config=config,
        generation_config=_read_json(directory / "generation_config.json"),
        preprocessor_config=_read_preprocessor_config(directory),
        tokenizer_config=tokenizer_config,
        template=templates.get("default"),
        tool_template=templates.get("tool_use"),
    )


def _read_tokenizer_config(directory: Path) -> JsonObject:
    """Return tokenizer_config.json in `directory`, merged with the legacy special_tokens_map.json.

    As in `transformers`, the legacy file takes precedence only if the config has no `added_tokens_decoder`.
    """
    config = _read_json(directory / "tokenizer_config.json")
    special_tokens = _read_json(directory / "special_tokens_map.json")
    return special_tokens | config if "added_tokens_decoder" in config else config | special_tokens


def _read_preprocessor_config(directory: Path) -> JsonObject:
    """Return preprocessor_config.json in `directory`, or else `image_processor` from the newer
    processor_config.json.
    """
    if config := _read_json(directory / "preprocessor_config.json"):
        return config
    nested = _read_json(directory / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else {}


def _read_templates(directory: Path, tokenizer_config: JsonObject) -> dict[str, str]:
    files = {"default": directory / "chat_template.jinja", "tool_use": directory / _TOOL_TEMPLATE}
    if has_directory_entry(files["default"]):
        return {name: read_text_file(path) for name, path in files.items() if has_directory_entry(path)}
    entry = tokenizer_config.get("chat_template") or _read_json(directory / "chat_template.json").get(
        "chat_template"
    )
    if not entry and has_directory_entry(directory / _COMPAT_TEMPLATE):
        return {"default": read_text_file(directory / _COMPAT_TEMPLATE)}
    try:
        parsed = msgspec.convert(entry, str | list[dict[str, str]] | None) or []
        return {"default": parsed} if isinstance(parsed, str) else {t["name"]: t["template"] for t in parsed}
    except (msgspec.ValidationError, KeyError) as error:
        raise SetupError(
            f"chat_template in {directory} must be a string or a list of named templates. "
            "Override it with --chat-template FILE."
        ) from error


def read_directory_vocabulary(directory: Path, tokenizer_config: JsonObject) -> Vocabulary:
    # Each reader is imported only if its file exists, to reduce startup time and memory.
    tiktoken_path, json_path = directory / "tiktoken.model", directory / "tokenizer.json"
    path = json_path if has_directory_entry(json_path) else tiktoken_path
    if not has_directory_entry(path):
        raise SetupError(
            f"{directory} has no tokenizer.json or tiktoken.model, and no GGUF file. "
            "Set MODEL to the checkpoint directory."
        )
    added_tokens = _parse_added_tokens(directory, tokenizer_config)
    try:
        if path == tiktoken_path:
            from turnwright.tokenizer.tiktoken_model import KIMI_RULES, QWEN4_RULES, read_tiktoken_model

            rules = QWEN4_RULES if tokenizer_config.get("tokenizer_class") == "Qwen4Tokenizer" else KIMI_RULES
            return Vocabulary(read_tiktoken_model(read_text_file(path).encode(), added_tokens, rules))
        from turnwright.tokenizer.tokenizer_json import read_tokenizer_json

        return Vocabulary(read_tokenizer_json(read_text_file(path), added_tokens))
    except (ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise SetupError(
            f"{path} cannot be read as a BPE tokenizer ({error}). "
            "If it is truncated or is a Git LFS pointer, re-download it."
        ) from error


def _parse_added_tokens(directory: Path, tokenizer_config: JsonObject) -> list[AddedToken]:
    try:
        by_id = msgspec.convert(tokenizer_config.get("added_tokens_decoder") or {}, dict[str, JsonObject])
        return [msgspec.convert(token | {"id": int(key)}, AddedToken) for key, token in by_id.items()]
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(
            f"added_tokens_decoder in {directory / 'tokenizer_config.json'} is malformed ({error}). "
            "Fix the file or re-download it."
        ) from error


def _read_json(path: Path) -> JsonObject:
    try:
        content = json.loads(read_text_file(path)) if has_directory_entry(path) else {}
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Fix the file or re-download it.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} does not contain a JSON object. Fix the file or re-download it.")
    return content


def has_directory_entry(path: Path) -> bool:
    """Return whether `path` exists, including as a dangling symlink.

    A hub snapshot that was copied without its blobs has dangling symlinks, which must raise an error instead
    of being treated as missing optional files.
    """
    return os.path.lexists(path)


def read_text_file(path: Path) -> str:
    """Read `path` as UTF-8, or as the UTF-16 that PowerShell writes, with newlines normalized to LF."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except FileNotFoundError as error:
        cause = "dangling symlink" if path.is_symlink() else error.strerror
        raise SetupError(f"{path} cannot be read ({cause}). Check the path.") from error
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from error
