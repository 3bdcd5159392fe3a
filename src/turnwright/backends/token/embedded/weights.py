"""Reader for safetensors files. The `safetensors` library cannot read bfloat16 without torch."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from turnwright.backends.token.embedded.architecture import build_unsupported_model_error
from turnwright.checkpoint import Checkpoint
from turnwright.types.errors import SetupError

FloatArray = NDArray[np.float32]
_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _TensorInfo(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class MappedTensor:
    """A memory-mapped tensor. Only the rows that are read use memory."""

    def __init__(self, path: Path, start: int, entry: _TensorInfo) -> None:
        self.shape = entry.shape
        self._is_bfloat16 = entry.dtype == "BF16"
        self._stored = np.memmap(
            path, _NUMPY_DTYPES[entry.dtype], "r", start + entry.data_offsets[0], entry.shape
        )

    def read_rows(self, row_indices: slice | list[int] = slice(None)) -> FloatArray:
        stored = np.asarray(self._stored[row_indices])
        # A bfloat16 is the upper half of a float32.
        return (
            (stored.astype(np.uint32) << 16).view(np.float32)
            if self._is_bfloat16
            else stored.astype(np.float32)
        )


class WeightIndex:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._entries: dict[str, tuple[Path, int, _TensorInfo]] = {}
        for path in sorted(checkpoint.directory.glob("model*.safetensors")):
            try:
                self._index_file(path)
            except (OSError, ValueError) as error:
                raise SetupError(f"{path} cannot be read ({error}): download it again.") from error
        if not self._entries:
            raise SetupError(
                f"{checkpoint.directory} has no model.safetensors for the embedded engine: "
                "add the weights, or select another engine with --engine."
            )

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> MappedTensor:
        if name not in self._entries:
            raise SetupError(
                f"Tensor {name} is missing from {self._checkpoint.directory}: download all shards."
            )
        path, start, entry = self._entries[name]
        if entry.dtype not in _NUMPY_DTYPES:
            raise build_unsupported_model_error(self._checkpoint.name, f"{name} is stored as {entry.dtype}")
        return MappedTensor(path, start, entry)

    def _index_file(self, path: Path) -> None:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise ValueError("it is not a safetensors file")
            header = msgspec.json.decode(file.read(start - 8), type=dict[str, object])
        header.pop("__metadata__", None)
        for name, entry in msgspec.convert(header, dict[str, _TensorInfo]).items():
            if start + entry.data_offsets[1] > size:
                raise ValueError("the file is truncated")
            self._entries[name] = (path, start, entry)
