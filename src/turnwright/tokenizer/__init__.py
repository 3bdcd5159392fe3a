"""Tokenization and detokenization. Plain text is never encoded as a special token."""

from turnwright.tokenizer.vocabulary import Vocabulary

__all__ = ["Vocabulary"]
