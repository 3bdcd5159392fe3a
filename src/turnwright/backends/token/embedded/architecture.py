"""Hyperparameters of a Llama-architecture model, parsed from its `config.json`."""

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from turnwright.checkpoint import Checkpoint
from turnwright.types.errors import SetupError

# Dynamic scaling changes nothing within `max_position_embeddings`.
_ROPE_KINDS = ("default", "dynamic", "linear", "llama3")
# The supported model types, each with the defaults that differ from Llama's.
_DEFAULTS: dict[str, dict[str, object]] = {
    "llama": {},
    "smollm3": {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    },
}


class _RopeConfig(Struct, frozen=True):
    rope_type: str | None = None
    type: str | None = None  # the older name
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class ArchitectureConfig(Struct, frozen=True):
    """Model hyperparameters, with the field names and defaults of transformers' `LlamaConfig`."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: _RopeConfig | None = None
    rope_parameters: _RopeConfig | None = None  # replaces both fields above since transformers 5
    quantization_config: object = None
    # SmolLM3 disables RoPE in some layers. Despite its name, the list has 1 for layers that use RoPE.
    no_rope_layers: tuple[int, ...] | None = None
    no_rope_layer_interval: int = 0
    use_sliding_window: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def padded_head_size(self) -> int:
        """`head_size` rounded up to a multiple of 16, which ONNX Runtime's rotary embedding requires."""
        return self.head_size + -self.head_size % 16

    @property
    def rope(self) -> _RopeConfig:
        return self.rope_scaling or self.rope_parameters or _RopeConfig()

    def uses_rope(self, layer: int) -> bool:
        if self.no_rope_layers is not None:
            return bool(self.no_rope_layers[layer])
        return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval != 0

    def compute_rope_angles(self) -> NDArray[np.float64]:
        """Return the RoPE angles, with shape `[max_position_embeddings, padded_head_size // 2]`."""
        rope = self.rope
        frequencies = (rope.rope_theta or self.rope_theta) ** -(
            np.arange(0, self.head_size, 2) / self.head_size
        )
        if rope.kind == "linear":
            frequencies /= rope.factor
        elif rope.kind == "llama3":
            # Scale low frequencies, keep high frequencies, and interpolate between them.
            rotations = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
            blend = np.clip(
                (rotations - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1
            )
            frequencies *= blend + (1 - blend) / rope.factor
        padding = (self.padded_head_size - self.head_size) // 2
        return np.outer(
            np.arange(self.max_position_embeddings, dtype=float), np.pad(frequencies, (0, padding))
        )


def read_architecture(checkpoint: Checkpoint) -> ArchitectureConfig:
    if str(checkpoint.model_type) not in _DEFAULTS:
        found = (
            f"its model_type is {checkpoint.model_type!r}"
            if checkpoint.model_type
            else "it has no model_type"
        )
        raise build_unsupported_model_error(
            checkpoint.name, f"{found}, not {' or '.join(map(repr, _DEFAULTS))}"
        )
    try:
        config = msgspec.convert(
            _DEFAULTS[str(checkpoint.model_type)] | checkpoint.config, ArchitectureConfig
        )
    except msgspec.ValidationError as error:
        raise build_unsupported_model_error(checkpoint.name, f"config.json: {error}") from error
    unsupported_features = {
        "its weights are quantized": config.quantization_config is not None,
        f"its activation is {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"its rope scaling is {config.rope.kind!r}": config.rope.kind not in _ROPE_KINDS,
        "its attention has a sliding window": config.use_sliding_window,
        "its no_rope_layers is too short": config.no_rope_layers is not None
        and len(config.no_rope_layers) < config.num_hidden_layers,
    }
    for feature, present in unsupported_features.items():
        if present:
            raise build_unsupported_model_error(checkpoint.name, feature)
    return config


def build_unsupported_model_error(name: str, cause: str) -> SetupError:
    return SetupError(
        f"The embedded engine cannot run {name} ({cause}): start another engine and set --engine."
    )
