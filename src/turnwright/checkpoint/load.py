"""Resolution of the MODEL argument (a directory, GGUF file or hub id) to a checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from turnwright.checkpoint import gguf_names, hub
from turnwright.checkpoint.directory import (
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    has_directory_entry,
    read_checkpoint_directory,
    read_directory_vocabulary,
    read_text_file,
)
from turnwright.checkpoint.files import Checkpoint, CheckpointFiles, build_checkpoint
from turnwright.checkpoint.gguf import read_gguf_checkpoint_files, read_gguf_vocabulary
from turnwright.checkpoint.gguf_header import GgufHeader, read_local_header
from turnwright.types.errors import SetupError


def load_checkpoint(
    model: str, *, chat_template: Path | None = None, revision: str | None = None
) -> Checkpoint:
    """Load `model`, which is a directory, a GGUF file or a hub id. No weights are read or downloaded."""
    files, header = _read_files_and_header(model, chat_template, revision, TOKENIZER_FILES)
    if header:
        return build_checkpoint(files, read_gguf_vocabulary(header))
    return build_checkpoint(files, read_directory_vocabulary(files.directory, files.tokenizer_config))


def read_checkpoint_files(
    model: str, *, chat_template: Path | None = None, revision: str | None = None
) -> CheckpointFiles:
    """Read the configs and chat templates of `model`, without loading its tokenizer."""
    return _read_files_and_header(model, chat_template, revision, (*TOKENIZER_FILES, *TEMPLATE_FILES))[0]


def find_gguf(model: str, revision: str | None) -> Path | None:
    """Return the file that holds the GGUF header of `model`, or None if `model` is not a GGUF."""
    source = _open_source(model, revision, TOKENIZER_FILES)
    return source.path if isinstance(source, GgufHeader) else None


def fetch_gguf(model: str, header_path: Path) -> Path:
    """Return the complete GGUF for the `header_path` from `find_gguf`, downloading it for a hub id."""
    return hub.download_gguf(model, header_path) if _is_hub_id(model) else header_path


def fetch_image_encoder(model: str, header_path: Path) -> Path | None:
    """Return the downloaded image encoder for the `header_path` from `find_gguf`, if `model` is a hub id."""
    return hub.download_image_encoder(model, header_path) if _is_hub_id(model) else None


def _is_hub_id(model: str) -> bool:
    return not os.path.exists(os.path.expanduser(model)) and hub.HUB_ID.fullmatch(model) is not None


def _open_source(model: str, revision: str | None, expected_files: tuple[str, ...]) -> Path | GgufHeader:
    if _is_hub_id(model):
        return hub.fetch_metadata(model, expected_files, revision)
    path = Path(os.path.expanduser(model))
    if revision and os.path.exists(path):
        raise SetupError(f"--revision requires a hub id, but {path} is a local path. Remove --revision.")
    return _open_local_source(path, expected_files)


def _read_files_and_header(
    model: str, chat_template: Path | None, revision: str | None, expected_files: tuple[str, ...]
) -> tuple[CheckpointFiles, GgufHeader | None]:
    """Return the checkpoint files of `model`, and its header if it is a GGUF.

    A directory or repository is searched for a GGUF only if it has none of `expected_files`.
    """
    template = read_text_file(chat_template) if chat_template else None
    source = _open_source(model, revision, expected_files)
    if isinstance(source, GgufHeader):
        files = read_gguf_checkpoint_files(source, gguf_names.get_model_name(source.path.name), template)
    else:
        files = read_checkpoint_directory(source, os.path.basename(os.path.abspath(source)), template)
    files = replace(files, has_template_override=template is not None)
    if _is_hub_id(model):
        files = replace(files, name=model, hub_id=model)
    return files, source if isinstance(source, GgufHeader) else None


def _open_local_source(path: Path, expected_files: tuple[str, ...]) -> Path | GgufHeader:
    if gguf_names.is_gguf(path):
        return read_local_header(_find_first_shard(path))
    if not os.path.isdir(path):
        cause = "is not a directory or a GGUF file" if os.path.exists(path) else "does not exist"
        raise SetupError(
            f"{path} {cause}. Set MODEL to a checkpoint directory, a GGUF file, or a hub id such as org/name."
        )
    if not os.access(path, os.X_OK):
        raise SetupError(f"{path} cannot be opened by this user. Check its permissions.")
    if any(has_directory_entry(path / name) for name in expected_files):
        return path
    models = gguf_names.list_model_paths(sorted(file.name for file in path.glob("*.*")))
    if len(models) > 1:
        raise SetupError(f"{path} contains several GGUF models. Set MODEL to one of: {', '.join(models)}.")
    return read_local_header(_find_first_shard(path / models[0])) if models else path


def _find_first_shard(path: Path) -> Path:
    first = path.with_name(gguf_names.get_first_shard_name(path.name))
    if not os.path.exists(first):
        raise SetupError(f"{path} is a shard of a split GGUF, but the first shard, {first.name}, is missing.")
    return first
