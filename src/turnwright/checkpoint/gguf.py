"""Conversion of GGUF metadata to the configs and vocabulary of the original Hugging Face checkpoint."""

from typing import Any

import msgspec

from turnwright.checkpoint.files import CheckpointFiles
from turnwright.checkpoint.gguf_header import GgufHeader
from turnwright.tokenizer import Vocabulary
from turnwright.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from turnwright.types.errors import SetupError, UnknownTokenizerError
from turnwright.types.request import JsonObject

# llama.cpp architecture names that differ from `model_type` by more than hyphens for underscores.
_MODEL_TYPES = {
    "deepseek32": "deepseek_v32",
    "deepseek4": "deepseek_v4",
    "deepseek41": "deepseek_v41",
    "glm-dsa": "glm_moe_dsa",
    "glm4moe": "glm4_moe",
    "mimo2": "mimo_v2",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
}
# Other vendors' models also use the `deepseek2` architecture; only the pre-tokenizer distinguishes them.
_DEEPSEEK2_BY_TOKENIZER = {"kimi-k2": "kimi_k2", "glm4": "glm4_moe_lite"}
# Their special tokens strip adjacent whitespace, which a GGUF does not record.
_STRIPPING_ARCHITECTURES = ("phi3", "phimoe")

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_gguf_checkpoint_files(header: GgufHeader, name: str, template: str | None) -> CheckpointFiles:
    """Build `CheckpointFiles` from the metadata in `header`. `template`, if set, overrides its templates."""
    architecture = _get_architecture(header)
    tokens = _get_tokenizer_array(header, "tokens", str)
    if not tokens:
        is_later_shard = header.metadata.get("split.no")
        cause = "not the first shard of a split GGUF" if is_later_shard else "not a language model"
        raise SetupError(
            f"{header.name} has no vocabulary, so it is {cause}. Set MODEL to the first or only GGUF file."
        )
    ids = {key: _get_token_id(header, key, tokens) for key in (*_NAMED_TOKENS.values(), "eot", "eom")}
    stop_ids = [token_id for key in ("eos", "eot", "eom") if (token_id := ids[key]) is not None]
    stops = PRE_TOKENIZERS.get(_get_pre_tokenizer_name(header), PreTokenizer()).stop_tokens
    if any(tokens[token_id] in stops for token_id in stop_ids):
        stop_ids += [token_id for token_id, token in enumerate(tokens) if token in stops]
    default_template = _get_metadata(header, "tokenizer.chat_template", str)
    tool_template = _get_metadata(header, "tokenizer.chat_template.tool_use", str)
    return CheckpointFiles(
        name=name,
        directory=header.path.parent,
        gguf=header.path,
        config={
            "model_type": _get_model_type(header),
            "max_position_embeddings": _get_metadata(header, f"{architecture}.context_length", int),
            "vocab_size": len(tokens),
        },
        generation_config={"eos_token_id": list(dict.fromkeys(stop_ids)), **_read_sampling_defaults(header)},
        preprocessor_config={},
        tokenizer_config={
            f"{role}_token": tokens[token_id]
            for role, key in _NAMED_TOKENS.items()
            if (token_id := ids[key]) is not None
        },
        template=default_template if template is None else template,
        tool_template=tool_template if template is None else None,
    )


def read_gguf_vocabulary(header: GgufHeader) -> Vocabulary:
    """Build a `Vocabulary` from `header`, and clear `header.metadata` to free its large arrays."""
    from turnwright.tokenizer.gguf_tokenizer import read_gguf_tokenizer

    pre_tokenizer = _select_pre_tokenizer(header)
    arrays = (
        _get_tokenizer_array(header, "tokens", str),
        _get_tokenizer_array(header, "token_type", int),
        _get_tokenizer_array(header, "merges", str),
    )
    header.metadata.clear()
    try:
        return Vocabulary(read_gguf_tokenizer(*arrays, pre_tokenizer))
    except (ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise SetupError(f"{header.name} has a corrupt tokenizer ({error}). Re-download it.") from error


def _select_pre_tokenizer(header: GgufHeader) -> PreTokenizer:
    name, architecture = _get_pre_tokenizer_name(header), _get_architecture(header)
    if architecture in _STRIPPING_ARCHITECTURES:
        name = architecture
    if name not in PRE_TOKENIZERS:
        source = _get_metadata(header, "general.base_model.0.repo_url", str)
        raise UnknownTokenizerError(
            f"{header.name} has the tokenizer {name[:80]!r}, which cannot be reproduced exactly from a GGUF. "
            "Set MODEL to the directory or hub id of the original checkpoint"
            + (f" (its base model is {source[:200]})." if source else ".")
        )
    if _get_metadata(header, "tokenizer.ggml.normalizer.nfc", bool):
        return msgspec.structs.replace(PRE_TOKENIZERS[name], normalizes_nfc=True)
    return PRE_TOKENIZERS[name]


def _get_pre_tokenizer_name(header: GgufHeader) -> str:
    """Return `tokenizer.ggml.pre` from `header` for byte-level BPE ("gpt2" in llama.cpp), or else the
    tokenizer type.
    """
    model = _get_metadata(header, "tokenizer.ggml.model", str) or "none"
    if model == "gpt2":
        return _get_metadata(header, "tokenizer.ggml.pre", str) or "gpt2 with no pre-tokenizer"
    return "llama (SentencePiece)" if model == "llama" else model


def _get_architecture(header: GgufHeader) -> str:
    return _get_metadata(header, "general.architecture", str) or ""


def _get_model_type(header: GgufHeader) -> str:
    architecture = _get_architecture(header)
    if architecture == "deepseek2":
        return _DEEPSEEK2_BY_TOKENIZER.get(_get_pre_tokenizer_name(header), architecture)
    return _MODEL_TYPES.get(architecture) or architecture.replace("-", "_")


def _read_sampling_defaults(header: GgufHeader) -> JsonObject:
    stored = {
        name: _get_metadata(header, f"general.sampling.{key}", float) for name, key in _SAMPLING_KEYS.items()
    }
    # Round away float32 error: 0.6 is stored as 0.6000000238.
    rounded = {name: float(f"{value:.6g}") for name, value in stored.items() if value is not None}
    return {name: int(value) if value.is_integer() else value for name, value in rounded.items()}


def _get_token_id(header: GgufHeader, key: str, tokens: list[str]) -> int | None:
    """Return the token id for `key`, or None if it is missing or out of range (some converters write -1)."""
    token_id = _get_metadata(header, f"tokenizer.ggml.{key}_token_id", int)
    return token_id if token_id is not None and 0 <= token_id < len(tokens) else None


def _get_tokenizer_array[Value](header: GgufHeader, key: str, expected_type: type[Value]) -> list[Value]:
    items: list[Any] = _get_metadata(header, f"tokenizer.ggml.{key}", list) or []
    # GGUF arrays are homogeneous, so checking the first item suffices.
    if items and not isinstance(items[0], expected_type):
        raise _build_type_error(header, f"tokenizer.ggml.{key}")
    return items


def _get_metadata[Value](header: GgufHeader, key: str, expected_type: type[Value]) -> Value | None:
    value = header.metadata.get(key)
    if expected_type is float and isinstance(value, int):
        value = float(value)
    if value is None or isinstance(value, expected_type):
        return value
    raise _build_type_error(header, key)


def _build_type_error(header: GgufHeader, key: str) -> SetupError:
    return SetupError(f"{header.name} is corrupt: {key[:80]} has the wrong type. Re-download it.")
