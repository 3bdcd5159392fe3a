"""Test checkpoints: the vendors' files, or their templates with a real or a test vocabulary."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support.data import get_data_path, skip_missing_dependency
from tests.support.real_vocabularies import get_real_checkpoint_directory, read_real_template
from turnwright.checkpoint import build_checkpoint, load_checkpoint, read_checkpoint_files
from turnwright.types.errors import SetupError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
HUB_CHECKPOINTS = {"smollm2": SMOLLM2, "smollm3": SMOLLM3}

# Each family's special tokens. The first is the end-of-sequence token.
QWEN = """<|im_end|> <|endoftext|> <|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"""
GLM = """<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <|begin_of_image|>
    <|end_of_image|> <|image|> <think> </think> <tool_call> </tool_call> <tool_response> </tool_response>
    <arg_key> </arg_key> <arg_value> </arg_value> /nothink"""
DEEPSEEK = """<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜> <｜tool▁calls▁begin｜>
    <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <｜tool▁output▁begin｜>
    <｜tool▁output▁end｜> <think> </think>"""
DSML = DEEPSEEK + " ｜DSML｜ <｜System｜> <｜latest_reminder｜> <｜deepseek_image｜>"
HARMONY = "<|return|> <|endoftext|> <|constrain|> <|channel|> <|start|> <|end|> <|message|> <|call|>"
MINIMAX = "[e~[ ]~!b[ ]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>"
MINIMAX_M3 = "[e~[ ]~!b[ ]~b] ]<]minimax[>[ ]<]image[>[ <mm:think> </mm:think> <tool_call> </tool_call>"

VENDOR_CHECKPOINTS = ("mimo-v2.6", "kimi-k3", "kimi-k2.6")
QWEN3 = ("qwen3", "qwen3-instruct-2507", "qwen3-thinking-2507", "qwen3-coder", "qwen3-coder-next")
# These have no template, so only `model_type` identifies their family.
NO_TEMPLATE = {"deepseek-v3.2": "deepseek_v32", "deepseek-v4": "deepseek_v4"}
# Maps each name to the real checkpoint that supplies its vocabulary. DeepSeek V4's only adds special tokens
# to V3's.
REAL_VOCABULARY = {
    **dict.fromkeys(QWEN3, "qwen3"),
    **dict.fromkeys(("qwen3.5", "qwen3.6", "qwen3.8"), "qwen3.5"),
    **dict.fromkeys(("deepseek-v3.1", *NO_TEMPLATE), "deepseek-v4"),
    **dict.fromkeys(("deepseek-v4.1-flash", "deepseek-v4.1-flash-1017"), "deepseek-v4.1"),
    "gpt-oss": "gpt-oss",
}
TEST_VOCABULARY = {
    **dict.fromkeys(("glm-4.5", "glm-4.7", "glm-5", "glm-5.1", "glm-5.2", "glm-5.3", "glm-5.3-flash"), GLM),
    **dict.fromkeys(("minimax-m2", "minimax-m2.5", "minimax-m2.7"), MINIMAX),
    "minimax-m3": MINIMAX_M3,
}
# xgrammar takes minutes on the real vocabularies, so `get_small_variant` uses a test vocabulary with these
# special tokens.
_SMALL = {
    **dict.fromkeys(("qwen3.5", "qwen3.6", "qwen3.8"), QWEN),
    **dict.fromkeys((*NO_TEMPLATE, "deepseek-v4.1-flash", "deepseek-v4.1-flash-1017"), DSML),
    "deepseek-v3.1": DEEPSEEK,
    "gpt-oss": HARMONY,
}
DERIVED_ON_REAL = ("gemma-4", "llama-3")
NAMES = ("tiny", "mimo-v2.5", "smollm2", *VENDOR_CHECKPOINTS, *REAL_VOCABULARY, *TEST_VOCABULARY)
_FAMILY_BY_PREFIX = {
    "tiny": "mimo",
    "smollm2": "generic",
    "qwen3-coder": "qwen-xml",
    "qwen3.": "qwen-xml",
    **{family: family for family in ("mimo", "kimi-k3", "kimi-k2", "qwen3", "glm", "gpt-oss")},
    **{family: family for family in ("deepseek-v3.1", "deepseek-v3.2", "deepseek-v4.1", "deepseek-v4")},
    **{family: family for family in ("minimax-m2", "minimax-m3")},
}
FAMILY_OF = {
    name: next(f for start, f in _FAMILY_BY_PREFIX.items() if name.startswith(start)) for name in NAMES
}

TINY_TEMPLATE = """\
{%- macro declare(tools) -%}
  Tools:{% for tool in tools %}{{ '\\n' ~ tool | tojson }}{% endfor %}
{%- endmacro -%}
{%- if tools %}<|im_start|>system{{ '\\n' ~ declare(tools) }}<|im_end|>{% endif -%}
{%- for message in messages -%}
  <|im_start|>{{ message.role ~ '\\n' }}
  {%- if message.role == 'assistant' %}<think>{{ message.reasoning_content }}</think>{% endif -%}
  {%- for part in ([{'text': message.content}] if message.content is string else message.content) -%}
    {{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}
  {%- endfor -%}
  {%- if message.tools %}{{ declare(message.tools) }}{% endif -%}
  {%- for call in message.tool_calls or [] -%}
    <tool_call><function={{ call.function.name }}>
    {%- if call.function.arguments is string %}{{ call.function.arguments }}
    {%- else %}{% for key, value in call.function.arguments | items -%}
      <parameter={{ key }}>{{ value if value is string else value | tojson }}</parameter>
    {%- endfor %}{% endif -%}
    </function></tool_call>
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|im_start|>assistant{{ '\\n' }}{{ '<think></think>' if enable_thinking is false }}
{%- endif -%}
"""
# MiMo V2.5's template is not in the test data. This substitute renders its tool calls, with their line feeds.
MIMO_V25_TEMPLATE = "{# MiMo #}" + (
    TINY_TEMPLATE.replace("<tool_call><function=", "{{ '<tool_call>\\n<function=' }}")
    .replace("name }}>", "name }}>{{ '\\n' }}")
    .replace("</parameter>", "</parameter>{{ '\\n' }}")
    .replace("</function>", "</function>{{ '\\n' }}")
)
# A few merges that cross marker boundaries, as in real vocabularies.
TINY_MERGES = [
    "> <",
    "< /",
    "> {",
    '" }',
    '" :',
    "= g",
    "e r",
    "i n",
    "o n",
    "a r",
    "t h",
    "Ġ a",
    "> Ċ",
    "Ċ Ċ",
]


def get_small_variant(name):
    """Return the name of the small-vocabulary variant of checkpoint `name`, or `name` if it has none."""
    return f"{name}/small" if name in _SMALL else name


def build_byte_level_tokenizer(merges, special_tokens):
    """Return the content of a tokenizer.json with all 256 bytes, then `merges`, then `special_tokens`."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = [*map(chr, printable), *map(chr, range(0x100, 0x200 - len(printable)))]
    tokens = [*alphabet, *("".join(merge) for merge in merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = {"Regex": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\p{L}*[\r\n]*|\s+"}
    split = {"type": "Split", "pattern": words, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        # As in vendors' files, tags that a parser must see are not flagged `special`.
        "added_tokens": [
            {
                "id": token_id,
                "content": special_token,
                "special": not special_token.strip("</>").isidentifier(),
                **flags,
            }
            for token_id, special_token in enumerate(special_tokens, len(tokens))
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges},
    }


def write_checkpoint(directory, template, special_tokens=QWEN, *, config=None, merges=None):
    """Write a checkpoint with `template` and a test vocabulary to `directory`, and return `directory`."""
    special_tokens = special_tokens.split()
    merges = merges or [merge.split() for merge in TINY_MERGES]
    begin = next((special_token for special_token in special_tokens if "begin▁of" in special_token), None)
    files = {
        "tokenizer.json": build_byte_level_tokenizer(merges, special_tokens),
        "tokenizer_config.json": {"eos_token": special_tokens[0], "bos_token": begin},
        "config.json": {"max_position_embeddings": 131072} | (config or {}),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    if template is not None:
        (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
    return directory


@cache
def _get_temp_directory():
    directory = Path(tempfile.mkdtemp(prefix="turnwright-checkpoints-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


@cache
def _load_first_merges():
    return json.loads((get_real_checkpoint_directory("qwen3") / "tokenizer.json").read_bytes())["model"][
        "merges"
    ][:4000]


@cache
def _load_real_vocabulary(name):
    """Load the vocabulary of the real checkpoint `name`. It is large, so all checkpoints share one copy."""
    return load_checkpoint(str(get_real_checkpoint_directory(name))).vocabulary


@cache
def get_checkpoint_directory(name):
    """Return the directory of checkpoint `name`. Skip the running test if its files are unavailable."""
    if name in ("tiny", "mimo-v2.5"):
        return write_checkpoint(
            _get_temp_directory() / name, TINY_TEMPLATE if name == "tiny" else MIMO_V25_TEMPLATE
        )
    if name in HUB_CHECKPOINTS:
        return get_checkpoint(name).directory
    if name in VENDOR_CHECKPOINTS:
        return get_data_path(f"checkpoints/{name}")
    if name.startswith("public/") or name in DERIVED_ON_REAL:
        return get_checkpoint(name).directory
    name, is_small, _ = name.partition("/small")
    template = None if name in NO_TEMPLATE else read_real_template(name)
    directory = write_checkpoint(
        _get_temp_directory() / (f"{name}-small" if is_small else name),
        template,
        (TEST_VOCABULARY | _SMALL).get(name, QWEN),
        config={"model_type": NO_TEMPLATE.get(name)},
        merges=_load_first_merges(),
    )
    if name in REAL_VOCABULARY and not is_small:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            (directory / file).unlink()
            (directory / file).symlink_to(get_real_checkpoint_directory(REAL_VOCABULARY[name]) / file)
    return directory


@cache
def get_checkpoint(name):
    """Return the loaded checkpoint `name`, cached. Skip the running test if its files are unavailable."""
    if name in HUB_CHECKPOINTS:
        try:
            return load_checkpoint(HUB_CHECKPOINTS[name])
        except SetupError as error:
            skip_missing_dependency(f"needs {HUB_CHECKPOINTS[name]}: {error}")
    if name in DERIVED_ON_REAL:
        return load_checkpoint(str(get_real_checkpoint_directory(name)))
    if name.startswith("public/"):
        from tests.support.public_templates import get_public_checkpoint

        return get_public_checkpoint(name.removeprefix("public/"))
    directory = get_checkpoint_directory(name)
    if name in REAL_VOCABULARY:
        return build_checkpoint(
            read_checkpoint_files(str(directory)), _load_real_vocabulary(REAL_VOCABULARY[name])
        )
    return load_checkpoint(str(directory))
