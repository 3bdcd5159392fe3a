"""Detection of the checkpoint that an engine serves, for use when MODEL is omitted.

The engine's model name is tried first, as a local GGUF file, a local directory or a hub id. The fallback is
the tokenizer of a known checkpoint, if the engine encodes test texts to the same ids.
"""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.connect import parse_engine_spec
from turnwright.backends.token.llamacpp.router import fetch_props
from turnwright.backends.token.probes import fetch_first_json, fetch_model_cards, get_positive_int, send_probe
from turnwright.checkpoint import HUB_ID, Checkpoint, load_checkpoint
from turnwright.types.errors import SetupError, UnknownTokenizerError
from turnwright.types.request import JsonObject

log = logging.getLogger(__name__)

_SMOLLM2_SIZE = 49_152
# Checkpoints with widely shared tokenizers, by the size of the embedding table, which llama-server states.
_KNOWN_TOKENIZERS = {
    _SMOLLM2_SIZE: "HuggingFaceTB/SmolLM2-135M-Instruct",
    128_256: "HuggingFaceTB/SmolLM3-3B",
    129_280: "deepseek-ai/DeepSeek-V3.1",
    151_552: "zai-org/GLM-4.5-Air",
    151_936: "Qwen/Qwen3-0.6B",
    154_880: "zai-org/GLM-4.7-Flash",
    200_064: "MiniMaxAI/MiniMax-M2",
    201_088: "openai/gpt-oss-20b",
    248_320: "Qwen/Qwen3.5-9B",
}
# Input that tokenizers split differently: digits, contractions, capitals, whitespace and non-Latin scripts.
_TEST_TEXT = (
    "It's 1234567.89 o'clock, HTTPServer doesn't parseJSON({\"a\": [1, 22]});\n\n    return x//2\n"
    "\tnaïve Привет, мир 世界你好 こんにちは 안녕하세요 🦩"
)
_HUB_CACHE_PATH = re.compile(r"models--(.+?)--([^/]+)/snapshots/[^/]+(?:/(.+\.gguf))?/?$")


async def detect_served_checkpoint(
    spec: str,
    api_key: str | None,
    chat_template: Path | None,
    revision: str | None = None,
    router_model_id: str | None = None,
) -> Checkpoint:
    """Return the checkpoint that the engine `spec` serves, or that its router has as `router_model_id`.

    Raises `SetupError`, which explains how to set MODEL, if the checkpoint cannot be identified. It is an
    `UnknownTokenizerError` if no MODEL is likely to help, so that chat mode is the only option.
    """
    pool = ConnectionPool(parse_engine_spec(spec)[1], api_key)
    try:
        # A LoRA adapter's card has its base model as its parent.
        cards = [card for card in await fetch_model_cards(pool) if not card.get("parent")]
        cards = [card for card in cards if router_model_id in (None, card.get("id"))]
        card = next(iter(cards), {})
        details = await fetch_props(pool, card) or await fetch_first_json(
            pool, "/model_info", "/get_model_info"
        )
        model_names = _filter_unique_strings(*(entry.get("root") or entry.get("id") for entry in cards))
        names = _filter_unique_strings(details.get("model_path"), card.get("root"), card.get("id"))
        template = next(iter(_filter_unique_strings(details.get("chat_template"))), None)
        errors = []
        for source in _iter_model_sources(names) if len(model_names) <= 1 else ():
            try:
                loaded = load_checkpoint(source, chat_template=chat_template, revision=revision)
                return replace(loaded, template=loaded.template or template)
            except SetupError as error:
                errors.append(error)
        # A revision is a commit of the engine's own model, so no other checkpoint can substitute for it.
        if not revision and (
            known := await _find_checkpoint_with_same_tokenizer(pool, card, template, chat_template)
        ):
            if not template or template.strip() == (known.template or "").strip():
                return known
            return _build_tokenizer_only_checkpoint(
                known, card, details, has_template_override=chat_template is not None
            )
    finally:
        pool.close()
    if errors and isinstance(errors[0], UnknownTokenizerError):
        raise errors[0]
    if router_model_id:
        raise UnknownTokenizerError(f"The GGUF of {router_model_id} cannot be read from this machine.")
    if len(model_names) > 1:
        cause = f"it lists several: {', '.join(model_names)}"
    elif names:
        causes = (str(error).partition(". ")[0] for error in errors)
        cause = next(causes, f"it reports {names[0]}, which was not found on this machine")
    else:
        cause = "it reports no model name"
    raise SetupError(
        f"Cannot determine which model the engine at {pool.url} serves ({cause}). Specify its GGUF file, "
        f"directory or hub id: turnwright serve MODEL --engine {pool.url}"
    )


def _filter_unique_strings(*values: object) -> list[str]:
    return list(dict.fromkeys(value for value in values if isinstance(value, str) and value))


def _iter_model_sources(names: list[str]) -> Iterator[str]:
    """Yield the MODEL values that the engine's model `names` may refer to.

    A path in another machine's hub cache, `.../models--org--name/snapshots/1f2e/m-Q8_0.gguf`, yields the hub
    id `org/name:m-Q8_0.gguf`. A remote directory with the name of a known checkpoint yields that hub id.
    """
    for name in names:
        if os.path.exists(name) or HUB_ID.fullmatch(name):
            yield name
        elif cached := _HUB_CACHE_PATH.search(name.replace("\\", "/")):
            yield f"{cached[1]}/{cached[2]}" + (f":{cached[3]}" if cached[3] else "")
        else:
            yield from (known for known in _KNOWN_TOKENIZERS.values() if Path(known).name == Path(name).name)


async def _find_checkpoint_with_same_tokenizer(
    pool: ConnectionPool, card: JsonObject, template: str | None, chat_template: Path | None
) -> Checkpoint | None:
    # Only llama-server reports its template. For other engines, only the demo model is tried.
    size = (template and get_positive_int(card, "meta", "n_vocab")) or _SMOLLM2_SIZE
    if size not in _KNOWN_TOKENIZERS:
        return None
    try:
        known = load_checkpoint(_KNOWN_TOKENIZERS[size], chat_template=chat_template)
    except SetupError:
        return None
    vocabulary = known.vocabulary
    for text in _filter_unique_strings(_TEST_TEXT, "".join(vocabulary.special_token_ids), template):
        # Each engine ignores the others' fields.
        body = {"model": card.get("id"), "content": text, "add_special": False, "parse_special": True}
        response = await send_probe(pool, "/tokenize", body | {"prompt": text, "add_special_tokens": False})
        if response.fields.get("tokens") != vocabulary.encode_output(vocabulary.split(text)):
            return None
    return known


def _build_tokenizer_only_checkpoint(
    known: Checkpoint, card: JsonObject, details: JsonObject, has_template_override: bool
) -> Checkpoint:
    log.warning(
        "The engine's GGUF file was not found locally, so the identical tokenizer of %s is used, and the "
        "model's default sampling is unknown. Set MODEL to the GGUF file to use its defaults.",
        known.name,
    )
    checkpoint = replace(
        known,
        name=os.path.basename(str(card.get("id"))),
        config={"vocab_size": get_positive_int(card, "meta", "n_vocab")},
        generation_config={},
        preprocessor_config={},
        tokenizer_config={name: details.get(name) for name in ("bos_token", "eos_token")},
    )
    if has_template_override:
        return checkpoint
    tool_template = next(iter(_filter_unique_strings(details.get("chat_template_tool_use"))), None)
    return replace(checkpoint, template=details["chat_template"], tool_template=tool_template)
