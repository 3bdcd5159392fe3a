"""A `Syntax` compiled against a vocabulary, with the properties that several parser modules share."""

import re
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from turnwright.parser.call_layout import create_call_layout
from turnwright.parser.detokenizer import PLACEHOLDERS, Detokenizer
from turnwright.parser.syntax_patterns import SyntaxPatterns, list_end_markers, list_start_markers
from turnwright.tokenizer import Vocabulary
from turnwright.types.syntax import SLOT, Elements, Json, Syntax, Tagged

# The forms of vendors' special tokens. Any other part of a marker is matched as text, which is sufficient.
_SPECIAL_TOKEN_TEXT = re.compile(
    r"""<\|[\w"]+\|?>|<\w+\|>|<｜[^｜]+｜>|</?(?:\w+:)?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"""
)


def iter_markers(syntax: Syntax) -> Iterator[str]:
    """Yield every marker of `syntax`, including tolerated variants."""
    for block in (syntax.reasoning, syntax.content, syntax.section, syntax.call):
        yield from list_start_markers(block) + list_end_markers(block)
    yield from (*syntax.call.argument_markers, syntax.call.separator, syntax.content_separator, syntax.end)


def guess_special_tokens(syntax: Syntax) -> list[str]:
    """Return the parts of the markers of `syntax` that look like special tokens, without a vocabulary."""
    return _SPECIAL_TOKEN_TEXT.findall(" ".join(iter_markers(syntax)))


class CompiledSyntax:
    """One model's syntax, shared by all its turns. Special tokens are stored as their placeholders."""

    def __init__(self, syntax: Syntax, vocabulary: Vocabulary) -> None:
        self.syntax = syntax
        self.detokenizer = Detokenizer(vocabulary, iter_markers(syntax))
        self.patterns = SyntaxPatterns(syntax, self.detokenizer)
        self.layout = create_call_layout(self.patterns)
        self.cache: dict[tuple[object, ...], Any] = {}  # see `cache_per_syntax`

        call, section, forms = syntax.call, syntax.section, syntax.call.arguments
        self.tagged = next((form for form in forms if isinstance(form, Tagged)), None)
        self.json = next((form for form in forms if isinstance(form, Json)), None)
        # The argument format that starts directly after a call's header, with no marker of its own.
        self.unmarked_form = forms[0] if isinstance(forms[0], Elements) or not forms[0].open else None
        self.call_ends_with_json = self.unmarked_form == Json() and not call.close.strip()
        parts = {
            "section": section,
            "section end": section and section.close.strip(),
            "call end": call.close and call.close not in syntax.stops,
        }
        self.absent_parts = {name for name, part in parts.items() if not part}

        find_tokens = self.patterns.find_special_tokens
        start_markers = list_start_markers(section) + list_start_markers(call)
        end_markers = list_end_markers(section) + list_end_markers(call)
        text_markers = [
            marker
            for block in (syntax.reasoning, syntax.content)
            for marker in list_start_markers(block) + list_end_markers(block)
        ]
        self.argument_tokens = find_tokens(call.argument_markers)
        self.call_tokens = find_tokens((*start_markers, *end_markers, call.separator)) | self.argument_tokens
        # These occur only at the start of a call.
        self.call_start_tokens = find_tokens(start_markers) - find_tokens((*end_markers, *text_markers))
        self._has_special_start_marker = bool(find_tokens(start_markers))
        self.has_special_end_marker = bool(find_tokens((call.close, section.close if section else "")))
        self.has_fences = "```" in " ".join((*start_markers, *call.argument_markers))

        # True in harmony, where one marker ends every kind of message.
        content_ends = (*list_end_markers(syntax.content), syntax.content_separator.strip())
        think_close = syntax.reasoning.close if syntax.reasoning else ""
        self.think_close_ends_content = any(end and think_close.startswith(end) for end in content_ends)

        literal_prefix = SLOT.split(self.layout.start_marker.lstrip().removeprefix("{name}"))[0]
        stem = self.detokenizer.to_placeholders(literal_prefix).strip()
        # The start marker through its first tag or special token, as a client's own prompt would quote it.
        first_tag = re.split(f"(?<=[{PLACEHOLDERS}>])", stem)[0]
        self.start_marker_text = self.detokenizer.expand_placeholders(first_tag)
        # True for GLM's `<tool_call>run`, where a call without its start marker begins with a plain word.
        self.name_follows_special_token = len(stem) == 1 and self.detokenizer.has_special_token(stem)
        # True for Functionary's `>>>run`, where a call's header is only a name on its own line.
        self.header_is_name = call.open == "{name}\n" and not section

    def has_structural_marker(self, markup: str) -> bool:
        """Return whether `markup` has a special token or, in a syntax without one, the syntax's own tag."""
        has_start_marker = not self._has_special_start_marker and self.start_marker_text.rstrip(">") in markup
        has_start_marker &= bool(self.start_marker_text) or not markup.lstrip().startswith(("[", "{", "<"))
        return (
            has_start_marker
            or self.detokenizer.has_special_token(markup)
            or any(tag in markup for tag in self.layout.structural_end_tags)
        )

    def starts_new_message(self, start_marker: str) -> bool:
        """Return whether a call's `start_marker` includes the special tokens that begin a new message."""
        separator = self.detokenizer.to_placeholders(self.syntax.content_separator.strip())
        return self.detokenizer.has_special_token(separator) and separator in start_marker

    def unescape_name(self, text: str) -> str:
        """Return the tool name or key `text` with the syntax's escape sequences decoded."""
        for character, escape in reversed(self.syntax.call.escapes):
            text = text.replace(escape, character)
        return text


def cache_per_syntax[*Arguments, Result](
    build: Callable[[CompiledSyntax, *Arguments], Result],
) -> Callable[[CompiledSyntax, *Arguments], Result]:
    """Cache the results of `build` in the `CompiledSyntax` that is its first argument.

    Regexes are then compiled on first use, which keeps start-up short, and are freed with their model.
    """

    @wraps(build)
    def get_cached(compiled: CompiledSyntax, *arguments: *Arguments) -> Result:
        key = (build, arguments)
        result: Result | None = compiled.cache.get(key)
        if result is None:
            result = compiled.cache[key] = build(compiled, *arguments)
        return result

    return get_cached
