"""llama.cpp's collection of real templates, each with a small vocabulary inferred from its markers."""

import codecs
import re
from dataclasses import replace
from functools import cache

from tests.support.checkpoints import _get_temp_directory, _load_first_merges, write_checkpoint
from tests.support.real_vocabularies import get_llama_cpp_template_directory
from turnwright.checkpoint import load_checkpoint

_SPECIAL_TOKEN = re.compile(
    r"""<[|｜][^\s<>'{}]+?>|<\w+\|>|｜DSML｜(?=\W?\w)|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]|\]~!b\[|\]<\]minimax\[>\[
    |</?(?:\w+[:|])?(?:think|tool_calls?|tool_response|arg_key|arg_value|tool_sep|[be]os)(?::\w+)?>
    |<SPECIAL_\d+>|<sep>|</assistant>|<(?:start|end|beginning)_of_(?:turn|sentence)>""",
    re.VERBOSE,
)
# Each template that renders history tool calls, with the display name of its models.
MODELS = {
    "Apertus-8B-Instruct": "Apertus",
    "Apriel-1.6-15b-Thinker-fixed": "Apriel 1.6 Thinker",
    "Bielik-11B-v3.0-Instruct": "Bielik 3",
    "ByteDance-Seed-OSS": "Seed-OSS",
    "Cohere2MoE": "Cohere2 MoE",
    "CohereForAI-c4ai-command-r-plus-tool_use": "Command R+",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "Command R7B",
    "GLM-4.6": "GLM-4.6",
    "GLM-4.7-Flash": "GLM-4.7-Flash",
    "GigaChat3-10B-A1.8B": "GigaChat 3",
    "GigaChat3.1-10B-A1.8B": "GigaChat 3.1",
    "IFM-K2-Horizon": "IFM K2 Horizon",
    "Kimi-K2-Instruct": "Kimi K2 Instruct",
    "Kimi-K2-Thinking": "Kimi K2 Thinking",
    "Kimi-K3": "Kimi K3, as a template",
    "LFM2.5-8B-A1B": "LFM2.5-8B-A1B",
    "LFM2.5-VL": "LFM2.5-VL",
    "LFM3": "LFM3",
    "MiMo-VL": "MiMo-VL",
    "MiniMax-M1": "MiniMax M1",
    "MiniMax-M2": "MiniMax M2",
    "MiniMax-M3": "MiniMax M3",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral Small 3.2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Nemotron 3 Nano",
    "NVIDIA-Nemotron-Nano-v2": "Nemotron Nano 2",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "Hermes 2 Pro",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes 3",
    "Qwen-QwQ-32B": "QwQ",
    "Qwen-Qwen2.5-7B-Instruct": "Qwen2.5",
    "Qwen-Qwen3-0.6B": "Qwen3",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3.5-4B": "Qwen3.5",
    "Reka-Edge": "Reka Edge",
    "Spark2.5": "Spark 2.5",
    "StepFun3.5-Flash": "Step 3.5 Flash",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek R1 Distill Qwen",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "DeepSeek V4 Flash 0731",
    "google-gemma-4-31B-it": "Gemma 4",
    "ibm-granite-granite-4.0": "Granite 4.0",
    "ibm-granite-granite-4.1": "Granite 4.1",
    "inclusionai-ling-3.0-flash": "Ling 3.0 Flash",
    "llm-jp-llm-jp-4.1-8b-thinking": "LLM-jp 4.1 Thinking",
    "meetkai-functionary-medium-v3.1": "Functionary 3.1",
    "meetkai-functionary-medium-v3.2": "Functionary 3.2",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3.1",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3.2",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama 3.3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Ministral 3 Reasoning",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral Nemo",
    "moonshotai-Kimi-K2": "Kimi K2",
    "muse-glimmer": "Muse Glimmer",
    "muse-spark": "Muse Spark",
    "openai-gpt-oss-120b": "gpt-oss",
    "openbmb-MiniCPM5-1B": "MiniCPM5",
    "poolside-Laguna-S-2.1": "Laguna S 2.1",
    "poolside-Laguna-XS-2.1": "Laguna XS 2.1",
    "poolside-Laguna-XS.2": "Laguna XS.2",
    "tencent-Hy3": "Hunyuan Hy3",
    "thinkingmachines-Inkling": "Inkling",
    "thinkingmachines-Inkling-2-Small": "Inkling 2 Small",
    "unsloth-Apriel-1.5": "Apriel 1.5",
    "unsloth-mistral-Devstral-Small-2507": "Devstral Small",
    "upstage-Solar-Open-100B": "Solar Open",
}
# One template for each distinct format that no built-in family has.
DERIVED = [
    f"public/{name}"
    for name in (
        "Apertus-8B-Instruct",
        "Apriel-1.6-15b-Thinker-fixed",
        "Bielik-11B-v3.0-Instruct",
        "ByteDance-Seed-OSS",
        "Cohere2MoE",
        "CohereForAI-c4ai-command-r-plus-tool_use",
        "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
        "GigaChat3-10B-A1.8B",
        "GigaChat3.1-10B-A1.8B",
        "IFM-K2-Horizon",
        "Kimi-K3",
        "LFM2.5-8B-A1B",
        "LFM3",
        "MiniMax-M1",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "NVIDIA-Nemotron-Nano-v2",
        "Spark2.5",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "google-gemma-4-31B-it",
        "llm-jp-llm-jp-4.1-8b-thinking",
        "meetkai-functionary-medium-v3.1",
        "meetkai-functionary-medium-v3.2",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "muse-glimmer",
        "muse-spark",
        "openbmb-MiniCPM5-1B",
        "tencent-Hy3",
        "thinkingmachines-Inkling",
        "thinkingmachines-Inkling-2-Small",
        "unsloth-Apriel-1.5",
        "upstage-Solar-Open-100B",
    )
]
# Hy3's template inserts a suffix into each of its special tokens.
_SUFFIX = re.compile(r"HYTK = '([^']+)'")


def read_public_template(name):
    return (get_llama_cpp_template_directory() / f"{name}.jinja").read_text(encoding="utf-8")


def guess_special_tokens(template):
    if suffix := _SUFFIX.search(template):
        template = template.replace("{}", suffix[1])
    found = ("｜DSML｜" if "DSML" in token else token for token in _SPECIAL_TOKEN.findall(template))
    return list(dict.fromkeys(("</s>", "<s>", *found)))


def build_guessed_checkpoint(directory, template, special_tokens=None):
    """Write and load a checkpoint for `template`, with no `model_type` and an unused EOS token."""
    token_text = " ".join(special_tokens or guess_special_tokens(template))
    loaded = load_checkpoint(
        str(write_checkpoint(directory, template, token_text, merges=_load_first_merges()))
    )
    return replace(loaded, tokenizer_config=loaded.tokenizer_config | {"bos_token": "<s>"})


@cache
def get_public_checkpoint(name):
    return build_guessed_checkpoint(_get_temp_directory() / "public" / name, read_public_template(name))


@cache
def get_renamed_checkpoint(name):
    """Return a checkpoint for the template `name` with ROT13 markers, so that no family matches it."""
    template = read_public_template(name)
    special_tokens = [token for token in guess_special_tokens(template) if token not in ("<s>", "</s>")]
    if suffix := _SUFFIX.search(template):
        template = template.replace("{}", suffix[1])
    tags = re.findall(r"</?(?:\w+:)?(?:function|parameter|param|invoke|tool_calls|TOOLCALL)\b", template)
    # IFM's template concatenates its reasoning tags from strings defined elsewhere.
    old = sorted(
        {marker for marker in (*special_tokens, *tags) if "ifm|think" not in marker}, key=len, reverse=True
    )
    new = {
        marker: re.sub(r"(?<!\\)[A-Za-z]+", lambda word: codecs.encode(word[0], "rot13"), marker)
        for marker in old
    }
    template = re.sub("|".join(map(re.escape, old)) or "(?!)", lambda found: new[found[0]], template)
    special_tokens = ["</s>", "<s>", *(new.get(token, token) for token in special_tokens)]
    return build_guessed_checkpoint(_get_temp_directory() / "renamed" / name, template, special_tokens)
