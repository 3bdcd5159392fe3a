"""Normalization and pre-tokenization rules, keyed by a GGUF's `tokenizer.ggml.pre` name.

A GGUF stores tokens and merges, but not these rules. The vendor's rules are used where they are known,
because llama.cpp approximates some of them.
"""

from typing import Literal

from msgspec import Struct


class PreTokenizer(Struct, frozen=True):
    splits: tuple[str, ...] = ()  # regexes, each applied to the segments from the previous one
    normalizes_nfc: bool = False  # text is normalized to NFC
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, regardless of merges
    # A GGUF has one EOS token where a checkpoint lists several. If it has one of these, all are stop tokens.
    stop_tokens: tuple[str, ...] = ()
    scheme: Literal["byte-level", "sentencepiece", "tiktoken"] = "byte-level"


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _build_word_split_pattern(number: str, marks: str = "") -> str:
    """Return a GPT-4-style split regex, in which a word is a run of letters and `marks`.

    `number` is the regex for a digit group.
    """
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_CONTRACTION}|{_WORD_PREFIX}{letter}+|{number}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _build_cased_word_pattern(suffix: str) -> str:
    return f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{suffix}"


def _build_cased_split_pattern(number: str, suffix: str = "") -> str:
    """Return a GPT-4o-style split regex, in which a capital starts a word that ends with `suffix`.

    `number` is the regex for a digit group.
    """
    return rf"{_build_cased_word_pattern(suffix)}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = _build_word_split_pattern(_THREE_DIGITS)
_GPT4O = _build_cased_split_pattern(_THREE_DIGITS, f"{_CONTRACTION}?")
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_WORD = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_DEEPSEEK = (_THREE_DIGITS, _CJK, rf"{_DEEPSEEK_WORD}|{_SYMBOLS}[\r\n]*|{_SPACES}")
_TRAILING_SPACES = r"\s+(?!\S)|\s+"
# Splits off the leading group of an isolated number, so that groups of three digits align to the right.
# The vendors' patterns look ahead from every group, which takes quadratic time.
_LEADING_DIGITS = r"\A\p{N}{1,2}(?=(?:\p{N}{3})+\z)"
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>", "<|mimo_audio_eod|>")

_BY_NAMES = {
    # smaug-bpe is Llama 3's where no start token is added, as in SmolLM3.
    "llama-bpe llama3 llama-v3 smaug-bpe": PreTokenizer(
        (_GPT4,), ignore_merges=True, stop_tokens=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
    ),
    "llama4": PreTokenizer(
        (_GPT4O,), ignore_merges=True, stop_tokens=("<|end_of_text|>", "<|eom|>", "<|eot|>")
    ),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), normalizes_nfc=True),
    "gpt-2": PreTokenizer((_GPT2,)),
    "dbrx": PreTokenizer((_GPT4,)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(
        (_build_word_split_pattern(_DIGIT),), normalizes_nfc=True, stop_tokens=_QWEN_STOPS
    ),
    "qwen35": PreTokenizer(
        (_build_word_split_pattern(_DIGIT, r"\p{M}"),), normalizes_nfc=True, stop_tokens=_QWEN_STOPS
    ),
    "glm4 glm5": PreTokenizer(
        (_GPT4,), ignore_merges=True, stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>")
    ),
    # The converter names DeepSeek's pre-tokenizer joyai-llm if no BOS token is added.
    "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK),
    "gpt-4o": PreTokenizer(
        (_GPT4O,), ignore_merges=True, stop_tokens=("<|return|>", "<|endoftext|>", "<|call|>")
    ),
    "minimax-m2": PreTokenizer((_GPT4O,), normalizes_nfc=True),
    "tekken pixtral": PreTokenizer((_build_cased_split_pattern(_DIGIT),), ignore_merges=True),
    "kimi-k2": PreTokenizer(scheme="tiktoken", stop_tokens=("<|im_end|>", "<|end_of_msg|>", "[EOS]")),
    "gemma4": PreTokenizer(scheme="sentencepiece", stop_tokens=("<eos>", "<turn|>", "<|tool_response>")),
    # The remaining rules are those of llama.cpp's `llama-vocab.cpp`.
    "bailingmoe bailingmoe2 grok-2 hunyuan solar-open": PreTokenizer((_build_word_split_pattern(_DIGIT),)),
    "cohere2moe tiny_aya": PreTokenizer((r"(?<!\d)\d+\b", _LEADING_DIGITS, _GPT4O)),
    "exaone-moe": PreTokenizer(
        (
            rf"{_CONTRACTION}|{_WORD_PREFIX}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+|{_DIGIT}"
            rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]?|{_SPACES}",
        )
    ),
    "exaone4": PreTokenizer((_GPT2,)),
    "flint": PreTokenizer(
        (_THREE_DIGITS, _CJK, rf"{_build_cased_word_pattern(f'{_CONTRACTION}?')}|{_SYMBOLS}[\r\n]*|{_SPACES}")
    ),
    "hunyuan-dense hy_v4": PreTokenizer(_DEEPSEEK),
    "inkling2": PreTokenizer((_GPT4O,), ignore_merges=True),
    "k2-horizon": PreTokenizer(
        (
            rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}\u200c\u200d]+|{_THREE_DIGITS}"
            rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "kanana2": PreTokenizer((_GPT4O,)),
    "laguna": PreTokenizer((r"\n+", _build_word_split_pattern(_DIGIT))),
    "lfm2": PreTokenizer((_GPT4,), ignore_merges=True),
    "mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _GPT4), ignore_merges=True),
    "seed-coder": PreTokenizer(
        (rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)
    ),
    "spark2_5": PreTokenizer(
        (_THREE_DIGITS, _CJK, rf"{_DEEPSEEK_WORD}|{_SYMBOLS}|[\r\n]|{_TRAILING_SPACES}", _DIGIT)
    ),
    "tekken-num3": PreTokenizer(
        (_build_cased_split_pattern(r"\p{N}+"), _LEADING_DIGITS, _THREE_DIGITS), ignore_merges=True
    ),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
