"""Compare the embedded engine with transformers: python benchmarks/embedded_parity.py MODEL

The engine generates greedily. transformers then evaluates the same ids in float32, and the two
distributions are compared at each output token.
"""

import resource
import sys
import time

import numpy as np

from turnwright.backends.token.connect import fetch_embedded_weights
from turnwright.backends.token.embedded.model import TransformerModel
from turnwright.backends.token.embedded.prefix_cache import BLOCK_TOKENS
from turnwright.checkpoint import load_checkpoint

PROMPT = "<|im_start|>user\nExplain in detail why the sky is blue.<|im_end|>\n<|im_start|>assistant\n"
TOKENS = 100


def generate_logits(checkpoint, ids):
    """Append greedy output tokens to `ids` and return the logits of each step."""
    started = time.process_time()
    network = TransformerModel(checkpoint)
    loaded = time.process_time()
    attention = network.create_kv_cache()
    for start in range(0, len(ids), BLOCK_TOKENS):
        logits = [network.compute_logits(attention, ids[start : start + BLOCK_TOKENS])]
    read = time.process_time()
    while len(logits) < TOKENS:
        ids.append(int(logits[-1].argmax()))
        logits.append(network.compute_logits(attention, ids[-1:]))
    tokens_per_second = (TOKENS - 1) / (time.process_time() - read)
    print(
        f"Loading: {loaded - started:.0f} CPU seconds. Writing: {tokens_per_second:.1f} tokens per CPU second"
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB", flush=True)
    return np.stack(logits)


def compare_logits(checkpoint, ids, logits):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint.directory, dtype="auto")
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        part.float()
    # Each layer is converted to float32 only while it runs, since a 3B model in float32 takes 12 GB.
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
    with torch.no_grad():
        reference_logprobs = model(torch.tensor([ids]), logits_to_keep=TOKENS).logits[0].log_softmax(-1)
    engine_logprobs = torch.from_numpy(logits).log_softmax(-1)
    match_count = int((engine_logprobs.argmax(-1) == reference_logprobs.argmax(-1)).sum())
    divergence = float((reference_logprobs.exp() * (reference_logprobs - engine_logprobs)).sum(-1).mean())
    print(f"The same top token: {match_count} of {TOKENS}. Mean KL divergence: {divergence:.4f}")


def main(model):
    checkpoint = load_checkpoint(model)
    fetch_embedded_weights(checkpoint)
    ids = checkpoint.vocabulary.encode_output(checkpoint.vocabulary.split(PROMPT))
    compare_logits(checkpoint, ids, generate_logits(checkpoint, ids))


main(sys.argv[1])
