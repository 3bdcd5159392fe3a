"""In-memory ONNX graph builder for a Llama model, with matrices quantized to 8 bits.

Inputs: `hidden` [1, tokens, hidden size], `last` and `total` (the index of the last position and the
number of positions, both counting these tokens), and `past0`, `past1`, ...: each layer's keys, then its
values. Outputs: `logits` for the last token, and `present0`, `present1`, ...
"""

from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from turnwright.backends.token.embedded.architecture import ArchitectureConfig
from turnwright.backends.token.embedded.weights import MappedTensor, WeightIndex

_QUANTIZATION_BLOCK_SIZE = 32  # weights that share one scale
_ROWS_PER_BATCH = 2048


class _GraphBuilder:
    def __init__(self, shape: ArchitectureConfig, weights: WeightIndex) -> None:
        self.nodes: list[NodeProto] = []
        self.arrays: dict[str, NDArray[Any]] = {}
        self._config = shape
        self._weights = weights
        angles = shape.compute_rope_angles()
        self._rotation = [
            self.add_constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)
        ]

    def add_constant(self, array: NDArray[Any]) -> str:
        name = f"constant{len(self.arrays)}"
        self.arrays[name] = array
        return name

    def add_node(
        self, operator: str, *inputs: str, more_outputs: tuple[str, ...] = (), **attributes: Any
    ) -> str:
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output, *more_outputs], **attributes))
        return output

    def add_gather(self, value: str, indices: NDArray[np.int64], axis: int) -> str:
        return self.add_node("Gather", value, self.add_constant(indices), axis=axis)

    def add_rms_norm(self, value: str, name: str) -> str:
        scale = self.add_constant(self._weights[f"{name}.weight"].read_rows())
        return self.add_node(
            "SimplifiedLayerNormalization", value, scale, axis=-1, epsilon=self._config.rms_norm_eps
        )

    def add_linear(self, value: str, *names: str) -> str:
        """Add a quantized linear layer on `value`. The weight matrices of `names` are concatenated."""
        tensors = [self._weights[f"{name}.weight"] for name in names]
        quantized, scales = _quantize_tensors(tensors)
        product = self.add_node(
            "MatMulNBits",
            value,
            self.add_constant(quantized),
            self.add_constant(scales),
            domain="com.microsoft",
            K=tensors[0].shape[1],
            N=len(quantized),
            bits=8,
            block_size=_QUANTIZATION_BLOCK_SIZE,
            accuracy_level=4,  # also quantizes the input to 8 bits, for speed
        )
        if f"{names[0]}.bias" not in self._weights:
            return product
        bias = np.concatenate([self._weights[f"{name}.bias"].read_rows() for name in names])
        return self.add_node("Add", product, self.add_constant(bias))

    def add_attention(self, stacked: str, index: int) -> str:
        shape = self._config
        half, padded_half = shape.head_size // 2, shape.padded_head_size // 2
        if half != padded_half:
            # Zero-padding each half of a head changes neither its rotation nor its dot products.
            halves, offsets = np.divmod(
                np.arange((shape.num_attention_heads + 2 * shape.kv_heads) * 2 * padded_half), padded_half
            )
            real = offsets < half
            spread = self.add_gather(stacked, (halves * half + offsets) * real, axis=2)
            stacked = self.add_node("Mul", spread, self.add_constant(real.astype(np.float32)))
        caches = (2 * index, 2 * index + 1)
        rotation = self._rotation if shape.uses_rope(index) else []
        attended = self.add_node(
            "GroupQueryAttention",
            *(stacked, "", "", *(f"past{n}" for n in caches), "last", "total", *rotation),
            more_outputs=tuple(f"present{n}" for n in caches),
            domain="com.microsoft",
            num_heads=shape.num_attention_heads,
            kv_num_heads=shape.kv_heads,
            scale=shape.head_size**-0.5,
            do_rotary=int(bool(rotation)),
        )
        if half == padded_half:
            return attended
        return self.add_gather(
            attended, np.flatnonzero(real)[: shape.num_attention_heads * shape.head_size], axis=2
        )

    def add_decoder_layer(self, hidden: str, index: int) -> str:
        name = f"model.layers.{index}"
        normed = self.add_rms_norm(hidden, f"{name}.input_layernorm")
        attended = self.add_attention(
            self.add_linear(normed, *(f"{name}.self_attn.{projection}_proj" for projection in "qkv")), index
        )
        hidden = self.add_node("Add", hidden, self.add_linear(attended, f"{name}.self_attn.o_proj"))
        normed = self.add_rms_norm(hidden, f"{name}.post_attention_layernorm")
        gate = self.add_linear(normed, f"{name}.mlp.gate_proj")
        activated = self.add_node("Mul", gate, self.add_node("Sigmoid", gate))
        gated = self.add_node("Mul", activated, self.add_linear(normed, f"{name}.mlp.up_proj"))
        return self.add_node("Add", hidden, self.add_linear(gated, f"{name}.mlp.down_proj"))


def build_session(shape: ArchitectureConfig, weights: WeightIndex) -> onnxruntime.InferenceSession:
    graph = _GraphBuilder(shape, weights)
    hidden = "hidden"
    for index in range(shape.num_hidden_layers):
        hidden = graph.add_decoder_layer(hidden, index)
    final = graph.add_rms_norm(graph.add_gather(hidden, np.array([-1]), axis=1), "model.norm")
    tied = shape.tie_word_embeddings and "lm_head.weight" not in weights
    graph.add_linear(final, "model.embed_tokens" if tied else "lm_head")
    graph.nodes[-1].output[0] = "logits"

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Threads spin between the small steps of one token, but not between tokens or requests.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Pass the weights as external initializers, because a serialized model cannot exceed 2 GB.
    external = {name: array for name, array in graph.arrays.items() if array.dtype != np.int64}
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in external.values()]
    options.add_external_initializers(list(external), values)
    constants = [
        _build_external_tensor(name, array) if name in external else numpy_helper.from_array(array, name)
        for name, array in graph.arrays.items()
    ]
    return onnxruntime.InferenceSession(
        _serialize_model(shape, graph.nodes, constants), options, ["CPUExecutionProvider"]
    )


def _serialize_model(
    shape: ArchitectureConfig, nodes: list[NodeProto], constants: list[TensorProto]
) -> bytes:
    make_value_info = helper.make_tensor_value_info
    cache_shape: list[int | str] = [1, shape.kv_heads, "capacity", shape.padded_head_size]
    caches = range(2 * shape.num_hidden_layers)
    inputs = [
        make_value_info("hidden", TensorProto.FLOAT, [1, "tokens", shape.hidden_size]),
        make_value_info("last", TensorProto.INT32, [1]),
        make_value_info("total", TensorProto.INT32, []),
        *(make_value_info(f"past{n}", TensorProto.FLOAT, cache_shape) for n in caches),
    ]
    outputs = [
        make_value_info("logits", TensorProto.FLOAT, None),
        *(make_value_info(f"present{n}", TensorProto.FLOAT, cache_shape) for n in caches),
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "llama", inputs, outputs, constants),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
    )
    return bytes(model.SerializeToString())


def _build_external_tensor(name: str, array: NDArray[Any]) -> TensorProto:
    tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(array.dtype), dims=array.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="in-memory")
    return tensor


def _quantize_tensors(tensors: list[MappedTensor]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Quantize `tensors` blockwise to uint8 with zero point 128. Return the values and the block scales."""
    quantized, scales = [], []
    for tensor in tensors:
        for start in range(0, tensor.shape[0], _ROWS_PER_BATCH):
            rows = tensor.read_rows(slice(start, start + _ROWS_PER_BATCH))
            blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _QUANTIZATION_BLOCK_SIZE))).reshape(
                len(rows), -1, _QUANTIZATION_BLOCK_SIZE
            )
            scale = np.abs(blocks).max(axis=2, keepdims=True) / 127
            blocks /= np.where(scale > 0, scale, 1)
            quantized.append((np.rint(blocks) + 128).astype(np.uint8))
            scales.append(scale[..., 0])
    return np.concatenate(quantized), np.concatenate(scales)
