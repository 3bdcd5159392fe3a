"""The model's forward pass, and the KV cache of one sequence."""

from collections.abc import Sequence

import numpy as np

from turnwright.backends.token.embedded.architecture import build_unsupported_model_error, read_architecture
from turnwright.backends.token.embedded.graph import build_session
from turnwright.backends.token.embedded.weights import FloatArray, WeightIndex
from turnwright.checkpoint import Checkpoint

_CAPACITY_STEP = 256


class KvCache:
    """The token ids that the model has processed, and their attention keys and values."""

    def __init__(self, ids: list[int], values: FloatArray) -> None:
        self.ids = ids
        self.values = values  # [2 * layers, 1, heads, capacity, head size]

    def copy_prefix(self, length: int) -> KvCache:
        return KvCache(self.ids[:length], self.values[..., :length, :].copy())


class TransformerModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        shape = read_architecture(checkpoint)
        weights = WeightIndex(checkpoint)
        self._embeddings = weights["model.embed_tokens.weight"]
        keys = weights["model.layers.0.self_attn.k_proj.weight"]
        if keys.shape != (shape.kv_heads * shape.head_size, shape.hidden_size):
            raise build_unsupported_model_error(checkpoint.name, "its weight shapes do not match config.json")
        self._session = build_session(shape, weights)
        self._empty = np.zeros(
            (2 * shape.num_hidden_layers, 1, shape.kv_heads, 0, shape.padded_head_size), np.float32
        )
        self.context = shape.max_position_embeddings
        self.vocabulary_size = self._embeddings.shape[0]

    def create_kv_cache(self) -> KvCache:
        return KvCache([], self._empty)

    def compute_logits(self, kv_cache: KvCache, ids: Sequence[int]) -> FloatArray:
        """Run the forward pass on `ids`, append them to `kv_cache`, and return the next-token logits."""
        total = len(kv_cache.ids) + len(ids)
        if total > kv_cache.values.shape[3]:
            self._grow_kv_cache(kv_cache, total)
        binding = self._session.io_binding()
        inputs = {
            "hidden": self._embeddings.read_rows(list(ids))[np.newaxis],
            "last": np.array([total - 1], np.int32),
            "total": np.array(total, np.int32),
        }
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for index, cache in enumerate(kv_cache.values):
            # With one buffer as both input and output, the runtime appends in place.
            buffer_spec = ("cpu", 0, np.float32, cache.shape, cache.ctypes.data)
            binding.bind_input(f"past{index}", *buffer_spec)
            binding.bind_output(f"present{index}", *buffer_spec)
        self._session.run_with_iobinding(binding)
        kv_cache.ids += ids
        logits: FloatArray = binding.get_outputs()[0].numpy()
        return logits.reshape(-1).copy()

    def _grow_kv_cache(self, kv_cache: KvCache, total: int) -> None:
        capacity = min(total + total // 4 + _CAPACITY_STEP, self.context)
        old, used = kv_cache.values, len(kv_cache.ids)
        kv_cache.values = np.zeros((*old.shape[:3], capacity, old.shape[4]), np.float32)
        kv_cache.values[..., :used, :] = old[..., :used, :]
