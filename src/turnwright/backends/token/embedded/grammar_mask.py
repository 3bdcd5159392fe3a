"""Token masks for grammar-constrained decoding, computed by llguidance."""

import llguidance
import numpy as np
from numpy.typing import NDArray

from turnwright.grammar.lark import to_lark
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import EngineError
from turnwright.types.grammar_ast import Rule


class _TokenizerAdapter:
    """Adapter from `Vocabulary` to the interface that `llguidance.TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, stop_id: int) -> None:
        self.eos_token_id = stop_id
        self.tokens = [vocabulary.token_bytes(id) for id in range(vocabulary.size)]
        self.special_token_ids = list(vocabulary.special_token_ids.values())
        self._encode = vocabulary.encode
        self._byte_ids = {token[0]: id for id, token in enumerate(self.tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize grammar-forced `text`, falling back to byte tokens if normalization would alter it."""
        ids = self._encode(text.decode())
        exact = b"".join(self.tokens[id] for id in ids) == text
        return ids if exact else [self._byte_ids[byte] for byte in text]


def build_llguidance_tokenizer(vocabulary: Vocabulary, stop_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
    wrapper = llguidance.TokenizerWrapper(_TokenizerAdapter(vocabulary, stop_ids[0]))
    return llguidance.LLTokenizer(wrapper, eos_token=list(stop_ids))


class GrammarMask:
    def __init__(self, rule: Rule, vocabulary: Vocabulary, tokenizer: llguidance.LLTokenizer) -> None:
        self._matcher = llguidance.LLMatcher(tokenizer, to_lark(rule, vocabulary), log_level=0)
        self._raise_if_error()

    def compute_allowed_tokens(self, size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_error()
        return np.unpackbits(bits, count=size, bitorder="little").view(bool)

    def consume_token(self, id: int) -> None:
        self._matcher.consume_token(id)

    def _raise_if_error(self) -> None:
        # llguidance's message is omitted, because it quotes the grammar and thus the client's schema.
        if self._matcher.is_error():
            raise EngineError("grammar", "The embedded engine failed to compile or apply the grammar.")
