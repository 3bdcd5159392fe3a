"""Real llama-server and Ollama processes, on a GGUF converted from a checkpoint directory."""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from functools import cache
from pathlib import Path

import pytest

from tests.support.checkpoints import get_checkpoint
from tests.support.data import skip_missing_dependency
from turnwright.checkpoint import download_weights


@cache
def get_smollm2_with_weights():
    download_weights(get_checkpoint("smollm2"))
    return get_checkpoint("smollm2")


@cache
def get_smollm2_gguf():
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    write_gguf(get_smollm2_with_weights(), directory / "smollm2.gguf")
    return directory / "smollm2.gguf"


def write_gguf(checkpoint, path):
    """Convert a Llama-type `checkpoint` to an 8-bit GGUF at `path`. llama.cpp packages no converter."""
    import gguf
    from safetensors import safe_open

    from tests.support.gguf_files import add_tokenizer, finalize_gguf
    from turnwright.backends.token.embedded.weights import WeightIndex

    directory, config = checkpoint.directory, checkpoint.config
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
    writer.add_vocab_size(config["vocab_size"])
    add_tokenizer(writer, directory, "smollm")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights = WeightIndex(checkpoint)
    for name in safe_open(directory / "model.safetensors", "numpy").offset_keys():
        tensor = weights[name].read_rows()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows together, where transformers rotates a head's two halves.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(tensor, kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    finalize_gguf(writer)


def find_llama_server():
    program = os.environ.get("TURNWRIGHT_LLAMA_SERVER") or shutil.which("llama-server")
    if not program:
        skip_missing_dependency(
            "needs llama-server: put it on PATH, or set TURNWRIGHT_LLAMA_SERVER to its path"
        )
    return program


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_healthy(url, process):
    while process.poll() is None:
        try:
            return urllib.request.urlopen(url, timeout=60).close()
        except OSError:
            time.sleep(0.05)
    raise RuntimeError(f"{process.args[0]} exited with status {process.returncode}")


class LlamaServer:
    """A loopback llama-server, by default on SmolLM2, which can be killed and restarted on the same port."""

    def __init__(self, gguf_path=None, slots=2, flags=()):
        program, gguf_path, port = find_llama_server(), gguf_path or get_smollm2_gguf(), find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [program, "-m", str(gguf_path), "--alias", "smol", "--host", "127.0.0.1"]
        self._command += ["--port", str(port), "-c", "4096", "-np", str(slots), "-t", "1", "--poll", "0"]
        self._command += ["--cache-ram", "256", "--offline", "--no-ui", *flags]
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self, *flags):
        self._process = subprocess.Popen(
            [*self._command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until_healthy(f"{self.url}/health", self._process)

    def kill(self):
        self._process.kill()
        self._process.wait()


def get_sglang_url():
    """Return the URL of a running tests/support/sglang_server.py on SmolLM2, or skip the running test."""
    return os.environ.get("TURNWRIGHT_SGLANG_URL") or pytest.skip("needs SGLang: set TURNWRIGHT_SGLANG_URL")


def get_vllm_url():
    """Return the URL of a vLLM on SmolLM2 with --enable-prompt-tokens-details, or skip the running test."""
    return os.environ.get("TURNWRIGHT_VLLM_URL") or pytest.skip("needs a vLLM: set TURNWRIGHT_VLLM_URL")


class OllamaServer:
    """A loopback Ollama with a temporary home directory and cloud features off, serving a GGUF as `smol`."""

    def __init__(self, gguf_path=None, template=None, context_length=4096):
        self._program = os.environ.get("TURNWRIGHT_OLLAMA") or pytest.skip(
            "needs Ollama: set TURNWRIGHT_OLLAMA"
        )
        self._modelfile = f"FROM {gguf_path or get_smollm2_gguf()}\nPARAMETER num_thread 1\n"
        self._modelfile += f"PARAMETER num_ctx {context_length}\n"
        self._modelfile += f'TEMPLATE """{template}"""\n' if template else ""
        self.url = f"http://127.0.0.1:{find_free_port()}"

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        settings = {
            "PATH": os.environ["PATH"],
            "HOME": self._home.name,
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
        }
        quiet = {"env": settings, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([self._program, "serve"], **quiet)
        try:
            wait_until_healthy(self.url, self._process)
            modelfile = Path(self._home.name, "Modelfile")
            modelfile.write_text(self._modelfile)
            subprocess.run([self._program, "create", "smol", "-f", modelfile], check=True, **quiet)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        # Ollama stops its model subprocess only on a graceful shutdown.
        self._process.terminate()
        self._process.wait()
        self._home.cleanup()
