"""Grammar rules for a syntax's markers: special tokens by id, and everything else as literal text."""

from collections.abc import Iterable

from turnwright.grammar.rules import EMPTY, make_sequence
from turnwright.tokenizer import Vocabulary
from turnwright.types.grammar_ast import FreeTextRule, LiteralRule, Rule, TokenRule
from turnwright.types.syntax import SLOT, Syntax, fill_marker_slots


class MarkerRuleBuilder:
    """Builds marker rules for one syntax and vocabulary."""

    def __init__(self, syntax: Syntax, vocabulary: Vocabulary) -> None:
        self._escapes = syntax.call.escapes
        self._vocabulary = vocabulary
        self._stop_ids = {
            vocabulary.special_token_ids[stop]
            for stop in syntax.stops
            if stop in vocabulary.special_token_ids
        }
        markers = [syntax.end, syntax.content_separator, syntax.call.separator, *syntax.call.argument_markers]
        for block in (syntax.reasoning, syntax.content, syntax.section, syntax.call):
            markers += [block.open, block.close] if block else []
        self.special_token_ids = self.list_special_token_ids(*markers)

    def list_special_token_ids(self, *markers: str) -> tuple[int, ...]:
        """Return the sorted ids of the special tokens in `markers`, excluding stop tokens."""
        segments = {segment for marker in markers for segment in self._vocabulary.split(marker)}
        return tuple(sorted(segment for segment in segments - self._stop_ids if isinstance(segment, int)))

    def has_stop_token(self, marker: str) -> bool:
        return not self._stop_ids.isdisjoint(self._vocabulary.split(marker))

    def starts_with_special_token(self, marker: str) -> bool:
        return any(isinstance(segment, int) for segment in self._vocabulary.split(marker.lstrip())[:1])

    def build_rule(self, marker: str, **slots: str | Rule) -> Rule:
        """Return the rule for `marker` with its `slots` filled, truncated before any stop token.

        With `name="f"`, `<tool_call><function={name}>` is a token followed by the literal `<function=f>`.
        """
        parts: list[Rule] = []
        for position, part in enumerate(SLOT.split(marker)):
            if position % 2:
                value = slots[part]
                parts.append(LiteralRule(self.escape_name(value)) if isinstance(value, str) else value)
                continue
            for segment in self._vocabulary.split(part):
                if segment in self._stop_ids:
                    return make_sequence(*parts)
                parts.append(LiteralRule(segment) if isinstance(segment, str) else TokenRule(segment))
        return make_sequence(*parts) if parts else EMPTY

    def get_identifying_prefix(self, marker: str) -> str:
        """Return the text of `marker` through its first special token, without surrounding whitespace."""
        segments = self._vocabulary.split(marker.strip())
        end = next(
            (index + 1 for index, segment in enumerate(segments) if isinstance(segment, int)), len(segments)
        )
        return "".join(
            segment if isinstance(segment, str) else self._vocabulary.decode([segment])
            for segment in segments[:end]
        )

    def escape_name(self, name: str) -> str:
        return "".join(text for text, _ in fill_marker_slots("{name}", self._escapes, name=name))

    def build_free_text(
        self, without_text: Iterable[str] = (), without_ids: Iterable[int] = ()
    ) -> FreeTextRule:
        texts, excluded_ids = tuple(dict.fromkeys(without_text)), {*without_ids}
        data = {*self.special_token_ids} - excluded_ids - {*self.list_special_token_ids(*texts)}
        return FreeTextRule(texts, tuple(sorted(excluded_ids)), tuple(sorted(data)))

    def build_text_before(self, *markers: str, without_ids: Iterable[int] = ()) -> FreeTextRule:
        """Return a rule for free text that ends at any of `markers`.

        The text consumes the marker's leading whitespace, since one token may span both. The caller must
        follow it with the marker without that whitespace.
        """
        texts, ids = [], list(without_ids)
        for marker in filter(str.strip, markers):
            first = self._vocabulary.split(marker.lstrip())[0]
            if isinstance(first, str):
                texts += get_literal_prefix(marker).split()[:1]
            elif first not in self._stop_ids:
                ids.append(first)
        return self.build_free_text(texts, ids)


def get_literal_prefix(marker: str) -> str:
    """Return the text of `marker` before its first slot, without surrounding whitespace."""
    return SLOT.split(marker)[0].strip()
