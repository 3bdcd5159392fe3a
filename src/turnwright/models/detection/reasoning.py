"""Detection of the reasoning markers, and of the start marker of the content."""

import re
from collections.abc import Iterator

from turnwright.models.detection.arguments import ARGUMENTS
from turnwright.models.detection.probes import (
    ANSWER,
    CONTENT_TURN,
    QUESTION,
    REASONING,
    REASONING_TURN,
    TurnProber,
    build_tool_call_turn,
)
from turnwright.renderer.template import ChatTemplate
from turnwright.types.syntax import Block

_THINK_TAG = re.compile(r"[<\[][\w:|]*?(?:think|thought|reason|inner)[\w:|]*[>\]]", re.IGNORECASE)
_SPLIT_AT = re.compile(r"""split\(['"](</[^<>]+>(?=['"]\)\[-?1\])|<\|\w+>(?=['"]\)\[0\]))""")
# Gemma 4's first templates contain the reasoning tags, but not the channel name that follows.
_COMPLETE_START_MARKERS = {"<|channel>": "<|channel>thought\n"}
_OPPOSITES = {"start": "end", "begin": "end", "START": "END", "BEGIN": "END", "prefix": "suffix"}


def detect_content_start_marker(prober: TurnProber, plain_prober: TurnProber) -> str:
    """Return the start marker of the content, or "" if there is none, as in most formats.

    The turns `<say>Hi` and `<think>Hm</think><say>Hi` return `<say>`. `prober` renders with thinking on, and
    `plain_prober` with thinking off.
    """
    without_reasoning = prober.render_turn(*CONTENT_TURN).partition(ANSWER)[0]
    after_reasoning = _get_text_after_reasoning(prober.render_turn(*REASONING_TURN)).partition(ANSWER)[0]
    before_call = _get_text_after_reasoning(
        prober.render_turn(*build_tool_call_turn(ARGUMENTS, reasoning=REASONING))
    )
    if not after_reasoning:
        # The prefix may include an empty reasoning block, but a tool-call turn would then have it too.
        call = prober.render_turn(*build_tool_call_turn(ARGUMENTS))
        start_marker = (
            without_reasoning.removeprefix(prober.find_common_prefix(without_reasoning, call)) if call else ""
        )
    elif (
        shared := prober.find_common_suffix(without_reasoning, after_reasoning)
    ).strip() != after_reasoning.strip():
        start_marker = shared if without_reasoning.strip() == shared.strip() else ""
    else:
        start_marker = after_reasoning.removeprefix(
            prober.find_common_prefix(after_reasoning, before_call or after_reasoning)
        )
        start_marker = start_marker or _find_marker_with_thinking_off(prober, plain_prober, after_reasoning)
    return start_marker if start_marker.strip() else ""


def _find_marker_with_thinking_off(
    thinking_prober: TurnProber, plain_prober: TurnProber, after_reasoning: str
) -> str:
    """Return the content start marker that ends the prompt when thinking is off, or "".

    This finds the boundary between the two blocks in templates that render both in every turn.
    """
    on, off = thinking_prober.render_prompt(), plain_prober.render_prompt()
    ends = (end for end in _iter_tag_suffixes(thinking_prober, after_reasoning) if not on.endswith(end))
    start_marker = next(ends, "")
    return (
        start_marker if off.endswith(start_marker) and start_marker.strip() != after_reasoning.strip() else ""
    )


def detect_reasoning_block(
    thinking_prober: TurnProber,
    plain_prober: TurnProber,
    content_open: str,
    template: ChatTemplate,
    declared_block: Block | None,
) -> Block | None:
    """Return the reasoning markers, or None.

    The sources, in order, are a rendered turn with reasoning, `declared_block` from the checkpoint's
    `response_template`, and a pair of tags in the source of `template`.
    """
    if rendered_block := _detect_block_in_history(thinking_prober, content_open):
        return rendered_block
    block = declared_block or _detect_block_in_source(thinking_prober, plain_prober, template)
    if block is None or not block.close.startswith("</") or thinking_prober.prefill.endswith(block.open):
        return block
    # Most models put such tags on separate lines, and the parser tolerates absent padding whitespace.
    return Block(f"{block.open.strip()}\n", f"\n{block.close.strip()}\n\n")


def _detect_block_in_history(prober: TurnProber, content_open: str) -> Block | None:
    """Return the reasoning markers of a turn that `prober` renders, or None.

    `<think>zq7thought</think>zq7answer` returns `Block("<think>", "</think>")`.
    """
    turn = prober.render_turn(*REASONING_TURN)
    if ANSWER in _get_text_after_reasoning(turn):
        close = _get_text_after_reasoning(turn).partition(ANSWER)[0].removesuffix(content_open)
    else:
        # Gemma 4 renders reasoning only with a tool call, so compare with a tool call that has none.
        turn, without_reasoning = (
            prober.render_turn(*build_tool_call_turn(ARGUMENTS, reasoning=text)) for text in (REASONING, "")
        )
        rest = _get_text_after_reasoning(turn)
        close = rest.removesuffix(prober.find_common_suffix(rest, without_reasoning))
        # the turn without reasoning has an empty block, including the end marker
        if rest.strip() and not close.strip():
            close = _get_first_marker(prober, rest)
    if not close.strip():
        return None
    start_marker = turn.partition(REASONING)[0]
    if not start_marker.strip():
        start_marker = (
            prober.prefill if prober.prefill.strip() else _find_header_marker(prober, turn) + start_marker
        )
    return Block(start_marker, close) if start_marker.strip() else None


def _get_text_after_reasoning(turn: str) -> str:
    return turn.partition(REASONING)[2]


def _get_first_marker(prober: TurnProber, text: str) -> str:
    return text[: len(text) - len(text.lstrip())] + prober.split_units(text.lstrip())[0]


def _find_header_marker(prober: TurnProber, turn: str) -> str:
    """Return the shortest tag suffix of the header that does not occur in `turn` before its content.

    This is the reasoning start marker in templates that open the reasoning block in every turn.
    """
    turn_prefix = turn.partition(ANSWER)[0]
    return next(
        (end for end in _iter_tag_suffixes(prober, prober.header) if end.strip() not in turn_prefix), ""
    )


def _iter_tag_suffixes(prober: TurnProber, text: str) -> Iterator[str]:
    """Yield each suffix of `text` that starts at a tag: for `<a>b<c>d`, `<c>d` and then `<a>b<c>d`."""
    units = prober.split_units(text)
    for start in reversed(range(len(units))):
        if prober.is_tag(units[start]):
            yield "".join(units[start:])


def _detect_block_in_source(
    thinking_prober: TurnProber, plain_prober: TurnProber, template: ChatTemplate
) -> Block | None:
    """Return the reasoning markers found in the source of `template`, or None.

    Most templates that drop earlier reasoning still contain its tags, to prefill or to strip them.
    """
    source = " ".join((template.source, *template.literals))
    on, off = thinking_prober.render_prompt(), plain_prober.render_prompt()
    shared = thinking_prober.find_common_prefix(on, off)
    # Candidates: the prompt suffix that depends on thinking, and the tags at which the template splits
    # content.
    candidates = [
        thinking_prober.prefill,
        *(text.removeprefix(shared) for text in (on, off) if QUESTION in shared),
    ]
    candidates += [*_SPLIT_AT.findall(source), *_THINK_TAG.findall(_remove_tag_slashes(source))]
    tags = filter(
        thinking_prober.is_tag, thinking_prober.split_units(_remove_tag_slashes(" ".join(candidates)))
    )
    closed = (tag for tag in tags if _derive_end_marker(tag) in source)
    start_marker = next(iter([*_THINK_TAG.findall(thinking_prober.prefill), *closed]), None)
    return (
        Block(_COMPLETE_START_MARKERS.get(start_marker, start_marker), _derive_end_marker(start_marker))
        if start_marker
        else None
    )


def _derive_end_marker(start_marker: str) -> str:
    """Return the end marker that mirrors `start_marker`.

    `<think>` returns `</think>`, `<|channel>` returns `<channel|>`, and `<START_X>` returns `<END_X>`.
    """
    mirrored = re.sub("|".join(_OPPOSITES), lambda word: _OPPOSITES[word[0]], start_marker)
    mirrored = re.sub(r"<\|(\w+)>", r"<\1|>", mirrored)
    return mirrored if mirrored != start_marker else f"{start_marker[0]}/{start_marker[1:]}"


def _remove_tag_slashes(text: str) -> str:
    return re.sub(r"(?<=[<\[])/", "", text)
