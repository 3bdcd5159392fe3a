"""The GBNF printer, for llama-server."""

from turnwright.grammar.printer import format_quantifier
from turnwright.grammar.scannerless import ScannerlessPrinter
from turnwright.tokenizer import Vocabulary
from turnwright.types.grammar_ast import FreeTextRule, RepeatRule, Rule


def to_gbnf(rule: Rule, vocabulary: Vocabulary) -> str:
    """Return `rule` as GBNF source."""
    return _GbnfPrinter.format_cached(rule, vocabulary)


class _GbnfPrinter(ScannerlessPrinter):
    def format_repeat(self, rule: RepeatRule) -> str:
        # llama-server multiplies the counts of nested repetitions in one production, and rejects a large
        # product. A named production resets the count.
        return self.define_production(rule.rule, lambda: self.format_body(rule.rule)) + format_quantifier(
            rule
        )

    def format_free_text(self, rule: FreeTextRule) -> str:
        # A negation takes at most one token id, so multiple tokens are excluded by their text.
        if rule.without_text or rule.min_length or len(rule.without_ids) != 1:
            return super().format_free_text(rule)
        return self.define_production(rule, lambda: "!" + self.format_token(rule.without_ids[0])) + "*"
