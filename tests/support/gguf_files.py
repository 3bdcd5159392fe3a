"""Writers of GGUF headers that match llama.cpp's converter, using that project's `gguf` package."""

import base64
import json

import gguf
import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode


def _read_tokens(directory):
    """Return the ordinary tokens of `directory`, and its added tokens with `special` flags, by id."""
    if (directory / "tokenizer.json").exists():
        tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
        added = {token["id"]: (token["content"], token["special"]) for token in tokenizer["added_tokens"]}
        return {id: token for token, id in tokenizer["model"]["vocab"].items()}, added
    alphabet = bytes_to_unicode()
    lines = (line.split() for line in (directory / "tiktoken.model").read_text().splitlines())
    ordinary = {int(id): "".join(map(alphabet.get, base64.b64decode(token))) for token, id in lines}
    named = json.loads((directory / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    ids = range(len(ordinary), len(ordinary) + 256)
    return ordinary, {
        id: (named.get(str(id), {}).get("content", f"<|reserved_token_{id}|>"), True) for id in ids
    }


def add_tokenizer(writer, directory, pre, padding=0):
    ordinary, added = _read_tokens(directory)
    tokens, types = [], []
    for id in range(max(ordinary | added) + 1 + padding):
        if id in added:
            token, special = added[id]
            kind = (
                gguf.TokenType.CONTROL if special or token.startswith("<|") else gguf.TokenType.USER_DEFINED
            )
        elif id in ordinary:
            token, kind = ordinary[id], gguf.TokenType.NORMAL
        else:
            token, kind = f"[PAD{id}]", gguf.TokenType.UNUSED
        tokens.append(token)
        types.append(kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer, quiet=True)


def finalize_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_header(path, directory, pre="qwen2", architecture="llama", *, shards=1, edit=lambda writer: None):
    """Write a GGUF to `path` with the tokenizer and template of `directory`, and one tensor per shard."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=int(shards > 1))
    writer.add_context_length(4096)
    add_tokenizer(writer, directory, pre, padding=40)
    edit(writer)
    for number in range(shards):
        writer.add_tensor(f"tensor{number}", np.zeros((64, 64), np.float32))
    finalize_gguf(writer)
    return path
