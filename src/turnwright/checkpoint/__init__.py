"""Checkpoint loading from a directory, a GGUF file or the hub. No checkpoint code is executed."""

from turnwright.checkpoint.files import Checkpoint, CheckpointFiles, build_checkpoint
from turnwright.checkpoint.gguf_names import is_gguf
from turnwright.checkpoint.hub import HUB_ID, download_weights
from turnwright.checkpoint.load import (
    fetch_gguf,
    fetch_image_encoder,
    find_gguf,
    load_checkpoint,
    read_checkpoint_files,
)

__all__ = [
    "HUB_ID",
    "Checkpoint",
    "CheckpointFiles",
    "build_checkpoint",
    "download_weights",
    "fetch_gguf",
    "fetch_image_encoder",
    "find_gguf",
    "is_gguf",
    "load_checkpoint",
    "read_checkpoint_files",
]
