"""Distinguishes the start of a malformed tool call from leftover markup and from text about markup."""

import re
from typing import Literal

from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.lexer import CALL_START_SYMBOLS, Lexeme, Symbol
from turnwright.parser.listener import ParserContext
from turnwright.parser.recovery.markers import (
    get_call_evidence_regex,
    get_markup_only_regex,
    get_markup_words,
)
from turnwright.parser.recovery.quoted_calls import ToolCallGroup
from turnwright.parser.transitions import State
from turnwright.types.syntax import Keywords

# The maximum number of characters examined to classify a header.
_MAX_HEADER_LENGTH = 256
_WORD_OR_SYMBOL = re.compile(r"(\w[\w.-]{0,128})|\S")
_OUTSIDE_A_TAG = re.compile(r"(?:\A|[>\n])[^<>\n]* \Z")
_KEYWORD_ARGUMENTS_START = re.compile(r"\w(?:\(|=['\"])\Z")
_MARKUP_CHARACTERS = frozenset("<>/=:.,|｜\"'{}[]")
# In order: a call's special token, `<` or `[`, the start of arguments, a markup word, a tool name, another
# word.
_Evidence = Literal["special_token", "bracket", "json", "markup", "name", "word"]


class MalformedCallDetector:
    """Collects evidence word by word from the lexeme `first`, which followed `before` in `state`."""

    def __init__(
        self,
        compiled: CompiledSyntax,
        context: ParserContext,
        group: ToolCallGroup,
        first: Lexeme,
        before: str,
        state: State,
    ) -> None:
        self._compiled, self._tools, self._group = compiled, context.tools, group
        self._json_may_be_call = (
            context.tools and (group.allows_trailing_text or group.calls) and not context.expects_json
        )
        # Represents preceding text that ends like arguments, since an end marker may then end a missed call.
        self._prefix = "}" if before.rstrip().endswith(compiled.layout.argument_endings) else ""
        self._has_keyword_arguments = isinstance(compiled.syntax.call.arguments[0], Keywords)
        self.start = first.start
        self.length = 0  # the number of characters examined
        is_tag = first.text.lstrip()[:1] in {"<", *compiled.argument_tokens, *"`" * compiled.has_fences}
        follows_call = state is State.AFTER_CALL and compiled.syntax.section and is_tag
        follows_section_start = group.start < first.start and not group.calls
        self._in_section = group.trusted and bool(follows_call or follows_section_start)
        self._requires_call = group.trusted and compiled.layout.requires_call(state)
        self.evidence: set[_Evidence] = {"special_token"} if self._in_section else set()

    def classify_prefix(self, text: str, complete: bool) -> Symbol | None:
        """Return AS_CONTENT or MALFORMED_CALL for `text`, or None if more text is needed.

        `<tool_call>function=run>` is malformed, `<tool_call> and more` is content, and `<tool_call>fun` is
        undecided.
        """
        if self._requires_call:  # only a call is valid at this position
            return Symbol.MALFORMED_CALL
        evidence = self.evidence
        if self._compiled.header_is_name and not self.length:
            header = text.lstrip().removeprefix(self._compiled.syntax.content_separator.strip())
            # The line feed after the name may have been swapped with the name's last token.
            name_start, has_line_feed, rest = header.partition("\n")
            names = [name for name in self._tools if name.startswith(name_start)]
            if has_line_feed and any((name_start + rest).startswith(name) for name in names):
                evidence.add("name")
                return Symbol.MALFORMED_CALL
            if not complete and any(name.startswith(name_start + rest) for name in names):
                return None
        for atom in _WORD_OR_SYMBOL.finditer(text, self.length):
            if atom[1] and atom.end() == len(text) and not complete:  # the word may be incomplete
                if evidence - {"bracket", "json"} or self._may_become_markup(atom[0]):
                    return None
                is_text = True
            else:
                is_text = self._record_word(atom) if atom[1] else self._record_symbol(atom)
            self.length = atom.end()
            if is_text or self.length > _MAX_HEADER_LENGTH:
                return Symbol.AS_CONTENT
            if self._is_call(text[: self.length], atom[0]):
                return Symbol.MALFORMED_CALL
        if len(text) > _MAX_HEADER_LENGTH + self.length:
            self.length = len(text)
            return Symbol.AS_CONTENT
        return None

    def classify_complete_text(self, text: str, following: Symbol) -> Symbol:
        """Return the symbol for `text`, which the symbol `following` ended while it was still undecided.

        Before a call, a lone `</function>` is LEFTOVER_MARKUP. At the end of the turn, `<tool_call>` is
        MALFORMED_CALL.
        """
        compiled, evidence, group = self._compiled, self.evidence, self._group
        # After a possibly quoted call, even a period is part of the sentence.
        is_leftover = "word" not in evidence and (group.trusted or not text.strip("<>/\n"))
        is_tag = evidence >= {"bracket", "markup"} and (group.calls or not self._ends_sentence(text))
        is_markup = "special_token" in evidence or is_tag or (group.calls and is_leftover)
        if following in CALL_START_SYMBOLS and "word" in evidence and "special_token" not in evidence:
            return Symbol.AS_CONTENT  # such as `<function handler at 0x7f3a2c>`, which names no tool
        if following in CALL_START_SYMBOLS and (
            is_markup or (evidence == {"markup"} and compiled.syntax.header)
        ):
            if not group.trusted:
                return Symbol.SPECULATIVE_START
            return Symbol.MALFORMED_CALL if "word" in evidence else Symbol.LEFTOVER_MARKUP
        began_call = compiled.call_start_tokens.intersection(text) or (self._in_section and not group.calls)
        if group.trusted and following is Symbol.STOP and began_call:
            return Symbol.MALFORMED_CALL
        if not is_markup or ("word" in evidence and not (group.calls or following is Symbol.TRUNCATED)):
            return Symbol.AS_CONTENT
        is_surplus = group.trusted and ("special_token" in evidence or following is Symbol.TRUNCATED)
        is_unexpected = is_surplus or group.calls or compiled.detokenizer.has_hidden_special_token(text)
        return Symbol.LEFTOVER_MARKUP if is_unexpected else Symbol.AS_CONTENT

    def _ends_sentence(self, text: str) -> bool:
        """Return whether `text` mentions markup at the end of a sentence: `It is closed by </parameter>.`"""
        return self._group.looks_quoted and text.rstrip(" \n").endswith(tuple(".:!?"))

    def _is_call(self, text: str, last: str) -> bool:
        compiled, evidence = self._compiled, self.evidence
        return bool(
            ("name" in evidence and evidence & {"special_token", "bracket", "json"})
            or evidence >= {"special_token", "json"}
            or get_call_evidence_regex(compiled).search(self._prefix + text)
            or (self._in_section and "word" in evidence and last in compiled.call_tokens)
            # Ordinary text never has three of the special tokens that occur only in a call header.
            or len(compiled.call_start_tokens.intersection(text)) > 2
        )

    def _may_become_markup(self, word: str) -> bool:
        """Return whether the incomplete `word` is a prefix of a tool name or a markup word."""
        markup = None if word[0].isdigit() else get_markup_only_regex(self._compiled).match(word)
        starts = (word, word[markup.end() if markup else 0 :])
        is_possible = (word[1:] or self.evidence) and (self._tools or self._compiled.syntax.content)
        words = get_markup_words(self._compiled) if is_possible else ()
        return any(known.startswith(starts) for known in (*self._tools, *words))

    def _record_symbol(self, atom: re.Match[str]) -> bool:
        """Record the non-word character `atom` as evidence, and return whether it proves the text is not a
        call.
        """
        character, evidence, compiled = atom[0], self.evidence, self._compiled
        if character in compiled.call_tokens:
            evidence.add("special_token")
        elif (
            evidence
            and self._has_keyword_arguments
            and _KEYWORD_ARGUMENTS_START.search(atom.string, 0, atom.end())
        ):
            evidence.add("json")
        elif character == "`" and evidence and compiled.has_fences:
            return False
        elif character in "{[" and not (evidence or self._json_may_be_call):
            return True
        elif character in "<[{" or (character == "(" and evidence == {"name"}):
            evidence.add("json" if character == "{" else "bracket")
        else:
            return character == "`" or (
                character not in _MARKUP_CHARACTERS and not evidence & {"special_token", "json", "markup"}
            )
        return False

    def _record_word(self, atom: re.Match[str]) -> bool:
        """Record the word `atom` as evidence, and return whether it proves the text is not a call."""
        word, text, evidence = atom[0], atom.string, self.evidence
        only_markup = get_markup_only_regex(self._compiled).fullmatch
        in_markup = evidence & {"special_token", "markup", "name"}
        if any(name in word and only_markup(word.replace(name, "")) for name in self._tools):
            evidence.add("name")
        elif only_markup(word) and (in_markup or not word[0].isdigit()):
            evidence.add("markup")
        else:
            ends_clause = word.endswith(".") or text[atom.end() : atom.end() + 1] in " ,"
            in_sentence = not word.isascii() or (_OUTSIDE_A_TAG.search(text, 0, atom.start()) and ends_clause)
            evidence.add("word")
            return not in_markup or bool(in_sentence and "json" not in evidence)
        return False
