"""Detection of a turn's stop tokens, and of the end markers that precede them."""

from collections.abc import Sequence
from dataclasses import replace

from turnwright.models.detection.arguments import ARGUMENTS, BODY
from turnwright.models.detection.probes import ANSWER, CONTENT_TURN, TurnProber, build_tool_call_turn
from turnwright.models.detection.tool_calls import HistoryCallMarkup, add_tolerated_markers, insert_slots
from turnwright.types.syntax import SLOT, Block, Call, Syntax


def add_stop_tokens(
    syntax: Syntax, markup: HistoryCallMarkup | None, prober: TurnProber, configured_stops: Sequence[str]
) -> Syntax:
    r"""Return `syntax` with its stop tokens, its end markers and the tool-call `markup`, if any.

    A stop token is a special token that follows a turn's content and occurs nowhere inside a turn:
    `<|im_end|>` in `zq7answer<|im_end|>\n<|im_start|>user`. `configured_stops` is not enough, because configs
    often omit a stop token and sometimes list a token that the turn itself needs.
    """
    after_content = prober.render_turn(*CONTENT_TURN).partition(ANSWER)[2]
    after_calls = markup.suffix if markup else ""
    inside = set(
        prober.find_special_tokens(
            syntax.build_reasoning_end() + (markup.markup_before_suffix if markup else "")
        )
    )
    configured_stops = [stop for stop in configured_stops if stop not in inside]

    end_tokens = [token for token in prober.find_special_tokens(after_content) if token not in inside]
    if (
        syntax.content
        and end_tokens[1:]
        and end_tokens[0] not in configured_stops
        and end_tokens[0] not in after_calls
    ):
        del end_tokens[0]  # the end marker of the content block
    stops = [*end_tokens[:1], *configured_stops]
    content_end = (
        _truncate_at_stop(after_content, stops)
        if end_tokens
        else _truncate_after_first_tag(prober, after_content)
    )
    if not any(stop in after_calls for stop in stops):
        # A turn with tool calls has its own stop token, such as the one that starts the tool results.
        stops += [c for c in prober.find_special_tokens(after_calls) if c not in inside and c[1:2] != "/"][:1]
    syntax = replace(syntax, stops=tuple(dict.fromkeys(stops)))
    if markup:
        return _add_call_markup(syntax, markup, content_end, prober)
    if syntax.content:
        return replace(syntax, content=replace(syntax.content, close=content_end), writes_empty_content=False)
    return replace(syntax, end=content_end if content_end.strip() else "")


def _add_call_markup(
    syntax: Syntax, markup: HistoryCallMarkup, content_end: str, prober: TurnProber
) -> Syntax:
    r"""Return `syntax` with each part of the text around the tool calls assigned to its field.

    In `Hi</answer>\n<calls>...</calls></turn><stop>`, where content has a start marker, `</answer>` is
    `content.close`, the line feed is `content_separator`, `<calls>` and `</calls>` are `section`, and
    `</turn>` is `end`.
    """
    call, content, prefix, suffix = (
        markup.call,
        syntax.content,
        markup.prefix,
        _truncate_at_stop(markup.suffix, syntax.stops),
    )
    turn = insert_slots(BODY.split(prober.render_turn(*build_tool_call_turn(ARGUMENTS, answer=ANSWER)))[0])
    before_content, has_content, gap = turn.partition(ANSWER)
    writes_empty_content = content is None or prefix.startswith(content.open)
    if content:
        close = prober.find_common_prefix(content_end, gap) or content_end.removesuffix(
            prober.find_common_suffix(content_end, suffix)
        )
        prefix, gap, content_end = (
            prefix.removeprefix(content.open + close),
            gap.removeprefix(close),
            content_end.removeprefix(close),
        )
        # Some templates use a different start marker for content that accompanies a tool call.
        known = (content.open, syntax.reasoning.open if syntax.reasoning else content.open)
        tolerated_starts = (
            (before_content,) if has_content and not any(o in before_content for o in known) else ()
        )
        content = Block(content.open, close, tolerated_opens=tolerated_starts)

    end = content_end if content_end.strip() else ""
    suffix = suffix.partition(end.strip())[0] if end else suffix
    if not markup.is_repeated:
        call, suffix = replace(call, close=suffix.rstrip()), ""
    if prefix == " ":  # The space separates the start marker from the role name, as in `assistant to=`.
        call = replace(call, open=prefix + call.open, separator=call.separator.removesuffix(prefix))
    if not prefix.strip():
        call = _remove_prefilled_token(call, prober)
    first_marker = SLOT.split(prefix.lstrip() + call.open)[0].rstrip()
    separator = gap[: max(0, gap.find(first_marker or "{name}"))]
    if content and not has_content and syntax.reasoning and syntax.reasoning.close.startswith(content.close):
        # The template drops content that accompanies tool calls. Each block is a message, and ends like the
        # reasoning block.
        separator = syntax.reasoning.close.removeprefix(content.close)
    return replace(
        syntax,
        call=add_tolerated_markers(call),
        section=Block(prefix.lstrip(), suffix.rstrip()) if (prefix + suffix).strip() else None,
        content=content,
        content_separator=separator,
        writes_empty_content=writes_empty_content,
        end=end,
    )


def _remove_prefilled_token(call: Call, prober: TurnProber) -> Call:
    """Move the first token of `call.open` to `call.separator` if the prompt already ends with it.

    That special token begins each message, so the model generates it only for later tool calls.
    """
    first = prober.split_units(call.open)[0]
    if not (prober.find_special_tokens(first) and prober.header.endswith(first)):
        return call
    return replace(call, open=call.open.removeprefix(first), separator=call.separator + first)


def _truncate_at_stop(text: str, stops: Sequence[str]) -> str:
    return min((text.partition(stop)[0] for stop in stops), key=len, default=text)


def _truncate_after_first_tag(prober: TurnProber, text: str) -> str:
    tags = (unit for unit in prober.split_units(text) if prober.is_tag(unit))
    return next((text.partition(tag)[0] + tag for tag in tags), "")
