"""The repetition detector's false positives on real files, and its detections on a model's greedy loops.

python -m benchmarks.repetition files MODEL DIRECTORY...
python -m benchmarks.repetition loops URL    # a llama-server
"""

import hashlib
import json
import sys
import time
import urllib.request
from collections import Counter
from itertools import batched, cycle, islice
from pathlib import Path

from turnwright.checkpoint import load_checkpoint
from turnwright.turn.repetition import BLOCK_TOKENS, WINDOW_TOKENS, RepetitionDetector, find_periodic_suffix

SUFFIXES = {
    ".csv",
    ".tsv",
    ".dat",
    ".lock",
    ".sum",
    ".json",
    ".jsonl",
    ".yaml",
    ".xml",
    ".svg",
    ".sql",
    ".md",
}
MIN_FILE_BYTES = 8_000
MAX_FILE_CHARS = 64_000
MAX_FILES_PER_SUFFIX = 150
SAMPLE_TOKENS = 800
PROMPTS = (
    "Write a very long story about a lighthouse.",
    "List 200 names for a cat.",
    "Think step by step for as long as you can: is 8191 prime?",
    "Write a long song about rain.",
    "Write the complete documentation of a shell, with every option.",
    "Write a CSV file with 500 rows of customers.",
    "Erzähle eine sehr lange Geschichte über einen Hund.",
    "Write 50 unit tests for a Python stack class.",
)


def count_tokens_until_detection(ids):
    """Return the number of `ids` that the detector reads before it reports a loop, or None."""
    detector = RepetitionDetector()
    blocks = enumerate(batched(ids, BLOCK_TOKENS, strict=False), 1)
    return next((number * BLOCK_TOKENS for number, block in blocks if detector.add_ids(block)), None)


def iter_data_files(directories):
    """Yield the path and the start of distinct data files, sampled by the hash of their paths."""
    paths = [path for root in directories for path in Path(root).rglob("*") if path.suffix in SUFFIXES]
    counts, seen = Counter(), set()
    for path in sorted(paths, key=lambda path: hashlib.sha256(bytes(path)).digest()):
        if counts[path.suffix] < MAX_FILES_PER_SUFFIX and path.is_file():
            with path.open(errors="replace") as file:
                text = file.read(MAX_FILE_CHARS)
            if len(text) >= MIN_FILE_BYTES and text not in seen:
                seen.add(text)
                counts[path.suffix] += 1
                yield path, text


def measure_files(model, *directories):
    vocabulary = load_checkpoint(model).vocabulary
    counts, token_count, cpu_seconds = Counter(), 0, 0.0
    for path, text in iter_data_files(directories):
        if len(ids := vocabulary.encode_output([text])) >= WINDOW_TOKENS:
            counts[path.suffix] += 1
            token_count += len(ids)
            cpu_seconds -= time.process_time()
            detected = count_tokens_until_detection(ids)
            cpu_seconds += time.process_time()
            if detected:
                print(f"false positive: {path} after {detected} tokens")
    print(f"{counts.total()} files, {token_count} tokens, {cpu_seconds / token_count * 1e9:.0f} ns per token")
    print(dict(counts))


def post_json(url, body):
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


def measure_loops(url, max_tokens=SAMPLE_TOKENS, *prompts):
    """Generate greedily. A sample that ends in a cycle and is shorter than the window is extended by it."""
    for prompt in prompts or PROMPTS:
        body = post_json(f"{url}/apply-template", {"messages": [{"role": "user", "content": prompt}]})
        body |= {"temperature": 0, "n_predict": int(max_tokens), "return_tokens": True}
        response = post_json(f"{url}/completion", body)
        ids = response["tokens"]
        if response["stop_type"] == "eos":
            print(f"{prompt} stopped after {len(ids)} tokens", flush=True)
        elif suffix := find_periodic_suffix(ids):
            detected = count_tokens_until_detection(ids) or count_tokens_until_detection(
                [*ids, *islice(cycle(ids[-suffix.period :]), 2 * WINDOW_TOKENS)]
            )
            print(f"{prompt} {suffix} of {len(ids)} tokens, detected at {detected}", flush=True)
        else:
            print(f"{prompt} has no long exact cycle: {response['content'][-300:]!r}", flush=True)


if __name__ == "__main__":
    {"files": measure_files, "loops": measure_loops}[sys.argv[1]](*sys.argv[2:])
