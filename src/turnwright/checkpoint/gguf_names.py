"""GGUF file name parsing and quantization selection, following llama.cpp's `-hf` flag."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from turnwright.checkpoint.gguf_header import MAGIC

_SUFFIX = re.compile(r"(?:-\d{5}(-of-\d{5}))?(\.gguf)$", re.IGNORECASE)
# Image encoders, draft models and calibration data are published beside a model, in the same format.
_AUXILIARY_FILE = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
_FLOAT16 = re.compile(r"[-._]fp?16[-._]", re.IGNORECASE)
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")


def is_gguf(path: str | Path) -> bool:
    """Return whether `path` is a GGUF file, by extension or magic bytes, as stores name files by hash."""
    if not os.path.isfile(path):
        return False
    if _SUFFIX.search(str(path)):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def get_first_shard_name(name: str) -> str:
    """Return the name of the first shard of `name`, which is the only one with metadata.

    For `m-00002-of-00003.gguf`, that is `m-00001-of-00003.gguf`.
    """
    return _SUFFIX.sub(lambda end: f"-00001{end[1]}{end[2]}" if end[1] else end[0], name)


def list_shards(name: str) -> list[str]:
    """Return the names of all files of the GGUF `name`, which is one file unless it is split."""
    if not ((suffix := _SUFFIX.search(name)) and suffix[1]):
        return [name]
    numbers = range(1, int(suffix[1].removeprefix("-of-")) + 1)
    return [f"{name[: suffix.start()]}-{number:05}{suffix[1]}{suffix[2]}" for number in numbers]


def get_model_name(name: str) -> str:
    return _SUFFIX.sub("", name)


def list_model_paths(paths: Iterable[str]) -> list[str]:
    """Return one path per GGUF model in `paths`: the file itself, or its first shard."""
    gguf_paths = (path for path in paths if _SUFFIX.search(path))
    # macOS writes a hidden AppleDouble file beside each file on a non-native file system.
    visible_paths = (path for path in gguf_paths if not PurePosixPath(path).name.startswith("."))
    models = (path for path in visible_paths if not _AUXILIARY_FILE.search(PurePosixPath(path).name))
    return list(dict.fromkeys(map(get_first_shard_name, models)))


def choose_quant(paths: Iterable[str], quant: str) -> str | None:
    """Return the first model in `paths` that has `quant` as a delimited word, or None.

    `f16` matches `m-F16.gguf` but not `m-BF16.gguf`. If `quant` is empty, try `_DEFAULT_QUANTS` and then fall
    back to the first model.
    """
    models = list_model_paths(paths)
    for candidate in (quant,) if quant else _DEFAULT_QUANTS:
        pattern = re.compile(rf"(^|[-./]){re.escape(candidate)}([.-]|$)", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    return None if quant else next(iter(models), None)


def choose_image_encoder(paths: Iterable[str], model_path: str) -> str | None:
    """Return the `mmproj` file in `paths` for the model at `model_path`, or None.

    It is in the model's directory, or else in the nearest parent that has one. F16 is preferred.
    """
    encoders = [path for path in paths if _SUFFIX.search(path) and "mmproj" in PurePosixPath(path).name]
    for directory in PurePosixPath(model_path).parents:
        if candidates := [path for path in encoders if PurePosixPath(path).parent == directory]:
            return next(filter(_FLOAT16.search, candidates), candidates[0])
    return None
