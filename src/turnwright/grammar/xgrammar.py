"""The structural tag printer, for engines that use xgrammar. The tag contains one EBNF grammar.

xgrammar precomputes the tokens that match inside a production, and tests all others at every step, including
any token that crosses a production's end. A string's characters are therefore never a separate production:
each count is a state that continues with whatever follows the string.
"""

from collections.abc import Sequence
from itertools import pairwise

import msgspec

from turnwright.grammar.printer import format_class_ranges
from turnwright.grammar.rules import (
    ANY_CHARACTER,
    make_choice,
    make_optional,
    make_sequence,
    subtract_characters,
)
from turnwright.grammar.scannerless import ScannerlessPrinter
from turnwright.tokenizer import Vocabulary
from turnwright.types.grammar_ast import CharacterClass, FreeTextRule, RepeatRule, Rule, TokenRule

_SURROGATES = CharacterClass(((0xD800, 0xDFFF),))
_RANGE_STARTS = (0, *map(ord, " !0:AN[abcdefghijklmnopqrstuvwxyz{"), 0x80, 0x110000)
_OUTSIDE_EACH_RANGE = [
    subtract_characters(ANY_CHARACTER, CharacterClass(((start, end - 1),)))
    for start, end in pairwise(_RANGE_STARTS)
]


def to_structural_tag(rule: Rule, vocabulary: Vocabulary) -> str:
    """Return `rule` as the JSON text of a structural tag."""
    return _StructuralTagPrinter.format_cached(rule, vocabulary)


def to_text_only_structural_tag(rule: Rule, vocabulary: Vocabulary, stop_ids: tuple[int, ...]) -> str:
    """Return `rule` as a structural tag for xgrammar 0.1.32, which TensorRT-LLM pins.

    That version cannot reference token ids, so special tokens are printed as text. Ordinary tokens can
    produce the same text, so the output must pass through a `SpecialTokenTextDetector`.
    """
    return _TextOnlyStructuralTagPrinter.format_cached(rule, vocabulary, stop_ids)


class SpecialTokenTextDetector:
    """Detects ordinary tokens that decode to a special token's text.

    A text-only grammar treats them as the special token and the parser treats them as text, so from that
    point the grammar would force markup into a value.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._special_token_ids = frozenset(vocabulary.special_token_ids.values())
        self._max_token_bytes = max(
            (len(token_text.encode()) for token_text in vocabulary.special_token_ids), default=1
        )
        self._recent_bytes = b""

    def find_match(self, ids: Sequence[int]) -> int | None:
        """Return the index in `ids` that completes a special token's text, or None. State persists across
        calls.
        """
        for index, token_id in enumerate(ids):
            if token_id in self._special_token_ids:
                self._recent_bytes = b""
                continue
            self._recent_bytes = self._recent_bytes[-self._max_token_bytes :] + self._vocabulary.token_bytes(
                token_id
            )
            segments = self._vocabulary.split(self._recent_bytes.decode(errors="replace"))
            if any(isinstance(segment, int) for segment in segments):
                return index
        return None


class _StructuralTagPrinter(ScannerlessPrinter):
    def format_grammar(self, rule: Rule) -> str:
        grammar = {"type": "grammar", "grammar": super().format_grammar(rule)}
        return msgspec.json.encode({"type": "structural_tag", "format": grammar}).decode()

    def format_token(self, token_id: int) -> str:
        return f"Token({token_id})"

    def format_character_class(self, rule: CharacterClass) -> str:
        # A negated class would accept invalid UTF-8 bytes, and count each as a character.
        return f"[{format_class_ranges(subtract_characters(rule, _SURROGATES))}]"

    def needs_states(self, run: RepeatRule) -> bool:
        return run.in_string

    def format_shared_transition(self, character_class: CharacterClass, state: str) -> str:
        """Format a transition to `state` as a choice among shared productions, one per character range.

        xgrammar tests every token that can start a production, which takes 30 ms if nearly all can. Because
        `[^a] rest` and `[^b] rest` share productions, all such transitions cost one pass over the vocabulary.
        """

        def define_range_production(part: CharacterClass) -> str:
            return self.define_production(
                (part, state, "part"), lambda: f"{self.format_character_class(part)} {state}"
            )

        def format_range_choice() -> str:
            parts = (subtract_characters(character_class, outside) for outside in _OUTSIDE_EACH_RANGE)
            return " | ".join(define_range_production(part) for part in parts if part.ranges)

        return self.define_production((character_class, state), format_range_choice)

    def format_free_text(self, rule: FreeTextRule) -> str:
        if rule.min_length:
            return super().format_free_text(rule)
        return self.define_production(rule, lambda: self._format_exclusion(rule))

    def _format_exclusion(self, rule: FreeTextRule) -> str:
        if not rule.without_text and rule.without_ids:
            return f"ExcludeToken({', '.join(map(str, rule.without_ids))})*"
        return self._format_string_exclusion(rule)

    def _format_string_exclusion(self, rule: FreeTextRule) -> str:
        excludes = ", ".join(map(self.format_literal, self.list_excluded_strings(rule)))
        return f"TagDispatch(excludes=({excludes}), loop_after_dispatch=false)"


class _TextOnlyStructuralTagPrinter(_StructuralTagPrinter):
    def format_grammar(self, rule: Rule) -> str:
        # TensorRT-LLM passes xgrammar only the tokenizer's EOS token, which many models do not use to end a
        # turn. With its own stop token masked, a model would generate another tool call instead.
        stop = make_optional(make_choice(map(TokenRule, self.stop_ids)))
        return super().format_grammar(make_sequence(rule, stop))

    def format_token(self, token_id: int) -> str:
        return self.format_literal(self.vocabulary.decode([token_id]))

    def _format_exclusion(self, rule: FreeTextRule) -> str:
        return self._format_string_exclusion(rule)
