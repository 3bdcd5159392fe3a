"""SmolVLM as the two GGUF files that llama-server runs: the language model, and its vision projector."""

import json
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

from tests.support.gguf_files import finalize_gguf
from tests.support.real_engines import write_gguf
from turnwright.checkpoint import load_checkpoint
from turnwright.checkpoint.hub import configure_hub_client

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_smolvlm(directory):
    """Write SmolVLM to `directory`, and return the paths of the language model and the projector."""
    configure_hub_client()
    source = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
    config = json.loads((source / "config.json").read_bytes())
    weights = safe_open(source / "model.safetensors", "torch")
    _write_language_model(source, config, weights, directory)
    _write_projector(config, weights, directory / "mmproj.gguf")
    return directory / "smolvlm.gguf", directory / "mmproj.gguf"


def _write_language_model(source, config, weights, directory):
    """Write the language model as a GGUF. Apart from its tensor names, it has SmolLM2's layout."""
    text = directory / "text"
    text.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        (text / name).symlink_to(source / name)
    (text / "config.json").write_text(json.dumps(config["text_config"]))
    names = [name for name in weights.offset_keys() if name.startswith(("model.text_model.", "lm_head."))]
    tensors = {name.replace("text_model.", ""): weights.get_tensor(name) for name in names}
    save_file(tensors, text / "model.safetensors")
    write_gguf(load_checkpoint(str(text)), directory / "smolvlm.gguf")
    (text / "model.safetensors").unlink()


def _write_projector(config, weights, path):
    """Write the vision projector to `path`, with one tile per image instead of 17 to save CPU time."""
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name in weights.offset_keys():
        if name.startswith(("model.vision_model.", "model.connector.")):
            tensor = weights.get_tensor(name).float().numpy()
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    finalize_gguf(writer)
