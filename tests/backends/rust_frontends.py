"""vLLM's Rust frontend on each vocabulary of the tests, with a scripted core for each rank."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from tests.support.checkpoints import DERIVED_ON_REAL, NAMES, REAL_VOCABULARY, TEST_VOCABULARY, get_checkpoint
from tests.support.vllm_core import ScriptedCore
from tests.support.vllm_rs import ONE_THREAD_EACH, RustFrontend
from turnwright.checkpoint import Checkpoint, build_checkpoint, read_checkpoint_files
from turnwright.models.loaded_model import LoadedModel

CONTEXT = 32768
_RANKS = {"kimi-k3": 2}
_FLAGS = ("--enable-scale-out", "--enable-prompt-tokens-details")
# The checkpoints whose images the frontend can process, with the `model_type` and the image pad of each.
# It has no processor for MiMo's. Only Kimi's configs are in the test data, so the others are written here.
VISION = {
    "kimi-k2.6": ("kimi_k25", "<|media_pad|>"),
    "kimi-k3": ("kimi_k3", "<|media_pad|>"),
    "qwen3.5": ("qwen3_5", "<|image_pad|>"),
    "deepseek-v4.1-flash": ("deepseek_v41", "<｜deepseek_image｜>"),
    "gemma-4": ("gemma4", "<|image|>"),
    "glm-5.3-flash": ("glm5_next", "<|image|>"),
    "minimax-m3": ("minimax_m3_vl", "]<]image[>["),
}
_OTHER_IMAGE_TOKENS = {
    "qwen3.5": {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    "gemma-4": {"boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
}
_PREPROCESSORS = {
    "qwen3.5": {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
}
# Special tokens that the frontend requires, but that are missing from the test vocabularies.
_EXTRA_SPECIAL_TOKENS = {
    "glm-5.3-flash": (
        "<|begin_of_video|>",
        "<|end_of_video|>",
        "<|video|>",
        "<|begin_of_audio|>",
        "<|end_of_audio|>",
    ),
    "minimax-m3": ("]<]start of image[>[", "]<]end of image[>["),
}


def _group_by_vocabulary():
    groups = {}
    for name in (*VISION, *NAMES, *DERIVED_ON_REAL, "smollm3"):
        groups.setdefault((REAL_VOCABULARY | TEST_VOCABULARY).get(name, name), {})[name] = None
    return {next(iter(names)): list(names) for key, names in groups.items() if key != "tiny"}


# A frontend is only sent ids, so the one for a checkpoint serves all others that have its vocabulary.
SERVED_BY_FRONTEND = _group_by_vocabulary()


@dataclass
class ScriptedVllm:
    url: str
    checkpoint: Checkpoint
    cores: list[ScriptedCore]
    process: subprocess.Popen

    @cached_property
    def model(self):
        return LoadedModel(self.checkpoint)

    def set_script(self, script):
        """Set `script` on every core, clear their recorded requests, and return the cores."""
        for core in self.cores:
            core.script, core.recorded_requests, core.disconnect_count = script, [], 0
        return self.cores


@contextmanager
def run_rust_frontend(name, directory):
    vocabulary, ranks = get_checkpoint(name).vocabulary, _RANKS.get(name, 1)
    _write_checkpoint(name, directory)
    with ExitStack() as stack:
        frontend = stack.enter_context(
            RustFrontend(directory, _FLAGS, ranks=ranks, environment=ONE_THREAD_EACH)
        )
        options = {"vocabulary": vocabulary, "context": CONTEXT, "ranks": ranks}
        cores = [ScriptedCore(frontend.core_address, None, rank=rank, **options) for rank in range(ranks)]
        for core in cores:
            stack.enter_context(core)
        frontend.wait_until_ready()
        yield ScriptedVllm(
            frontend.url,
            build_checkpoint(read_checkpoint_files(str(directory)), vocabulary),
            cores,
            frontend.process,
        )


def _write_checkpoint(name, directory):
    source, extra_tokens = get_checkpoint(name), _EXTRA_SPECIAL_TOKENS.get(name, ())
    size, files = source.vocabulary.size, {}
    if "vision_config" not in source.config:
        files["config.json"] = {"model_type": "llama", "vocab_size": size + len(extra_tokens)}
        if name in VISION:
            model_type, pad = VISION[name]
            tokens = {"image_token_id": pad, "image_token_index": pad, **_OTHER_IMAGE_TOKENS.get(name, {})}
            files["config.json"] |= {
                key: source.vocabulary.special_token_ids[token] for key, token in tokens.items()
            }
            files["config.json"] |= {"model_type": model_type, "vision_config": {}}
    if name in _PREPROCESSORS:
        files["preprocessor_config.json"] = _PREPROCESSORS[name]
    if extra_tokens:
        files["tokenizer.json"] = json.loads((source.directory / "tokenizer.json").read_bytes())
        added = files["tokenizer.json"]["added_tokens"]
        added += [added[0] | {"id": id, "content": text} for id, text in enumerate(extra_tokens, size)]
    for file in source.directory.iterdir():
        if file.name not in files:
            (directory / file.name).symlink_to(file)
    for file_name, content in files.items():
        (directory / file_name).write_text(json.dumps(content))
