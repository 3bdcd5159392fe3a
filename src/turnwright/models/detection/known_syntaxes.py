"""Selection of a known syntax by the tool-call tags in a checkpoint's prompt or vocabulary."""

import re
from collections.abc import Container, Sequence

from turnwright.types.syntax import Syntax

# A tag up to its first attribute or slot, such as `<tool_call>`, `<function=` or `[ARGS]`.
_TAG = re.compile(r"<[^<>\s{=]+[>=]?|\[[A-Z_]+\]")


def find_syntaxes_in_text(syntaxes: Sequence[Syntax], text: str) -> list[Syntax]:
    """Return those of `syntaxes` whose start tags all occur in `text`.

    A syntax is left out if `text` has a foreign tag between its first and its last tag, since that is an
    example of another format.
    """

    def has_all_tags(tags: list[str]) -> bool:
        examples = re.findall(f"{re.escape(tags[0])}(.*?){re.escape(tags[-1])}", text, re.DOTALL)
        return all(tag in text for tag in tags if tag[1] != "/") and (
            len(tags) == 1 or set(_TAG.findall(" ".join(examples))) <= set(tags)
        )

    return [syntax for syntax in syntaxes if has_all_tags(_list_tags(syntax))]


def find_syntax_in_vocabulary(syntaxes: Sequence[Syntax], special_tokens: Container[str]) -> Syntax | None:
    """Return the one of `syntaxes` that `special_tokens` identify, or None.

    Its start and end tags must both be special tokens, and no other syntax may start with one.
    """
    matches = [syntax for syntax in syntaxes if _list_tags(syntax)[0] in special_tokens]
    if len(matches) != 1:
        return None
    _, *later_tags = _list_tags(matches[0])
    return matches[0] if later_tags and later_tags[-1] in special_tokens else None


def _list_tags(syntax: Syntax) -> list[str]:
    call, section = syntax.call, syntax.section
    markers = (call.open, *call.argument_markers, call.close)
    return _TAG.findall(" ".join((section.open, *markers, section.close) if section else markers))
