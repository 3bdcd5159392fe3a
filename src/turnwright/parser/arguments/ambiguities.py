"""Decides whether ambiguous markup in arguments causes a resume or is accepted as data."""

from collections.abc import Collection
from typing import NamedTuple

from turnwright.parser.lexer import Lexeme, Lexer, Symbol

# The label of markup that is accepted as data without a retry, but is reported.
ONLY_REPORTED = "closers in mid-text"
# The label of an unpaired start marker of a missing argument. It is never accepted as data.
EMBEDDED_ARGUMENT = "swallowed argument"


class AmbiguityTracker(NamedTuple):
    """Distinguishes new ambiguities from those that an earlier attempt already retried."""

    scope: str  # the label prefix that identifies the value
    retried: Collection[str]

    def release_text(self, lexer: Lexer, start: int, end: int, found: dict[str, int]) -> list[Lexeme]:
        """Return lexemes for the text from `start` to `end`, truncated at the first new ambiguity.

        `found` maps each ambiguity's label to its offset.
        """
        labels = {f"{self.scope} {label}": at for label, at in found.items() if label != ONLY_REPORTED}
        new = [offset for label, offset in labels.items() if label not in self.retried]
        if EMBEDDED_ARGUMENT in found:
            new.append(found[EMBEDDED_ARGUMENT])
        if new:
            truncation_offset = max(start, min(new))
            text = Lexeme(Symbol.TEXT, start, lexer.get_text(start, truncation_offset))
            return [text, Lexeme(Symbol.AMBIGUITY, truncation_offset, ambiguities=tuple(labels))]
        return [Lexeme(Symbol.MARKUP_AS_DATA if found else Symbol.TEXT, start, lexer.get_text(start, end))]
