"""Matchers that run our grammars in the real compilers, to test acceptance and to sample from token masks."""

import os
import random
from functools import cache
from itertools import takewhile

import llguidance
import numpy as np

from tests.support import old_xgrammar
from tests.support.scripted import encode_output_text
from turnwright.backends.token.embedded.grammar_mask import build_llguidance_tokenizer
from turnwright.grammar.lark import to_lark
from turnwright.grammar.xgrammar import to_structural_tag, to_text_only_structural_tag

# If set, tests sample many more sequences, and use real vocabularies instead of small ones.
SWEEP = bool(os.environ.get("TURNWRIGHT_GRAMMAR_SWEEP"))


class GrammarMatcher:
    """A grammar matcher. Subclasses implement `reset`, `compute_token_mask` and `consume_token_id`."""

    def __init__(self, vocabulary, stop_ids):
        self.vocabulary = vocabulary
        self.stop_ids = tuple(stop_ids)

    def _unpack_bitmask(self, bitmask):
        return np.unpackbits(np.frombuffer(bitmask, np.uint8), count=self.vocabulary.size, bitorder="little")

    def consume_allowed_prefix(self, ids):
        """Reset the matcher, and consume and return the longest prefix of `ids` that the masks allow."""
        self.reset()
        return list(
            takewhile(lambda token: self.compute_token_mask()[token] and self.consume_token_id(token), ids)
        )

    def accepts_ids(self, ids):
        return len(self.consume_allowed_prefix(ids)) == len(ids) and self.is_stop_allowed(
            self.compute_token_mask()
        )

    def is_stop_allowed(self, mask):
        return bool(mask[self.stop_ids[0]])

    def sample_allowed_ids(self, seed, limit=2048, phrases=(), start=()):
        """Return random allowed token ids, without the stop token, or None if `limit` is reached.

        It uses only the masks. It samples uniformly at first, then increasingly prefers tokens that may close
        a construct: a special token, a quote, a bracket or one of `phrases`. The result begins with the
        longest allowed prefix of `start`, and ends there if that is all of `start` and a stop is allowed.
        """
        rng = random.Random(seed)
        groups = _get_closing_tokens(self.vocabulary)
        ids = self.consume_allowed_prefix(start)
        if start and len(ids) == len(start) and self.is_stop_allowed(self.compute_token_mask()):
            return ids
        phrase, [line_break] = [], self.vocabulary.encode("\n")
        while len(ids) < limit:
            mask = self.compute_token_mask().astype(bool)
            prefers_closing = rng.random() < min(0.9, 0.1 + len(ids) / 100)
            may_stop = self.is_stop_allowed(mask)
            mask[list(self.stop_ids)] = False
            if may_stop and (prefers_closing or not mask.any()):
                return ids
            assert mask.any(), f"no token is allowed after {self.vocabulary.decode(ids)!r}"
            # If no line break is allowed, this may be a JSON string, in which a complete end marker is
            # ambiguous.
            if not phrase and phrases and prefers_closing and mask[line_break] and rng.random() < 0.5:
                phrase = encode_output_text(self.vocabulary, rng.choice(phrases))
            if phrase and mask[phrase[0]]:
                ids.append(phrase.pop(0))
            else:
                phrase = []
                pools = [found for group in groups if prefers_closing and len(found := group[mask[group]])]
                ids.append(int(rng.choice(rng.choice(pools) if pools else np.flatnonzero(mask))))
            assert self.consume_token_id(ids[-1]), (
                f"the mask allowed a rejected token: {self.vocabulary.decode(ids)!r}"
            )
        return None


class XGrammarMatcher(GrammarMatcher):
    """A matcher that uses xgrammar. `rule` is a grammar rule or a serialized structural tag."""

    def __init__(self, rule, vocabulary, stop_ids):
        import xgrammar  # imports torch, which takes seconds

        super().__init__(vocabulary, stop_ids)
        tag = rule if isinstance(rule, str) else to_structural_tag(rule, vocabulary)
        compiler = _get_xgrammar_compiler(vocabulary, self.stop_ids)
        self._matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(tag))
        self._bitmask = xgrammar.allocate_token_bitmask(1, vocabulary.size)

    def reset(self):
        self._matcher.reset()

    def compute_token_mask(self):
        self._matcher.fill_next_token_bitmask(self._bitmask)
        return self._unpack_bitmask(self._bitmask.numpy().tobytes())

    def consume_token_id(self, token):
        return self._matcher.accept_token(token)


class OldXGrammarMatcher(GrammarMatcher):
    """A matcher configured as in TensorRT-LLM: special tokens are text, and only `eos_id` stops."""

    def __init__(self, rule, vocabulary, stop_ids, eos_id):
        super().__init__(vocabulary, stop_ids)
        tag = rule if isinstance(rule, str) else to_text_only_structural_tag(rule, vocabulary, self.stop_ids)
        self._eos_id = eos_id
        compiler_index = _get_old_xgrammar_compiler(vocabulary, eos_id)
        self._matcher_index = old_xgrammar.call_worker("create_matcher", compiler_index, tag)

    def reset(self):
        old_xgrammar.call_worker("reset_matcher", self._matcher_index)

    def compute_token_mask(self):
        return self._unpack_bitmask(old_xgrammar.call_worker("compute_bitmask", self._matcher_index))

    def consume_token_id(self, token):
        return old_xgrammar.call_worker("accept_token", self._matcher_index, token)

    def is_stop_allowed(self, mask):
        """Return whether `mask` allows `eos_id`. Other stop tokens also match inside free text."""
        return bool(mask[self._eos_id])


class LLGuidanceMatcher(GrammarMatcher):
    def __init__(self, rule, vocabulary, stop_ids):
        super().__init__(vocabulary, stop_ids)
        self._initial_matcher = llguidance.LLMatcher(
            _get_guidance_tokenizer(vocabulary, self.stop_ids), to_lark(rule, vocabulary), log_level=0
        )
        assert not self._initial_matcher.is_error(), self._initial_matcher.get_error()
        self.reset()

    def reset(self):
        self._matcher = self._initial_matcher.deep_copy()

    def compute_token_mask(self):
        bitmask = self._matcher.compute_bitmask()
        assert not self._matcher.is_error(), self._matcher.get_error()
        return self._unpack_bitmask(bitmask)

    def consume_token_id(self, token):
        return self._matcher.consume_token(token)


COMPILERS = (XGrammarMatcher, LLGuidanceMatcher)
_get_guidance_tokenizer = cache(build_llguidance_tokenizer)


@cache
def _get_xgrammar_compiler(vocabulary, stop_ids):
    import xgrammar

    tokens = [vocabulary.token_bytes(token) for token in range(vocabulary.size)]
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo(tokens, stop_token_ids=list(stop_ids)), max_threads=1
    )


@cache
def _get_old_xgrammar_compiler(vocabulary, eos_id):
    tokens = list(map(vocabulary.token_bytes, range(vocabulary.size)))
    return old_xgrammar.call_worker("create_compiler", tokens, eos_id)


@cache
def _get_closing_tokens(vocabulary):
    punctuation = [token for character in '"]},' for token in vocabulary.encode(character)]
    # DeepSeek has over a thousand placeholder tokens, among which sampling would never find the end marker.
    special_ids = (token for text, token in vocabulary.special_token_ids.items() if "holder" not in text)
    return np.array(sorted(special_ids)), np.array(punctuation)
