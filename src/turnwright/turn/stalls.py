"""Detects well-formed turns that leave an agent without progress."""

from collections.abc import Iterator, Sequence
from itertools import islice

from turnwright.parser.channels import find_open_fence
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.result import OutputError
from turnwright.turn.tool_calls import ParsedToolCall, compute_call_digest
from turnwright.types.request import ContentPart, Message, ToolCall

REPEATED_TURN_COUNT = 3
_MAX_LEAD_IN_CHARS = 500


class LeadInError(OutputError, frozen=True):
    """The content announces a tool call, and the turn ends without one."""

    @property
    def is_well_formed(self) -> bool:
        return True


LEAD_IN = LeadInError(kind="announced-call", detail="the content ends in a colon, and no tool call follows")


def is_lead_in(content: str, constraints: RequestConstraints) -> bool:
    """Return whether `content` is short and ends in a colon, and `constraints` allow a tool call after it."""
    request = constraints.request
    return (
        len(content) <= _MAX_LEAD_IN_CHARS
        and content.rstrip().rstrip("*").endswith((":", "\N{FULLWIDTH COLON}"))
        and bool(constraints.tools)
        and request.tool_choice.mode == "auto"
        and not (request.response_format or request.messages[-1].partial or find_open_fence(content))
    )


def repeats_earlier_turns(calls: Sequence[ParsedToolCall], messages: Sequence[Message]) -> bool:
    """Return whether the last `REPEATED_TURN_COUNT` turns in `messages` made `calls`, with equal results."""
    turns = list(islice(_iter_turns_backwards(messages), REPEATED_TURN_COUNT))
    if len(turns) < REPEATED_TURN_COUNT or any(results != turns[0][1] for _, results in turns):
        return False
    digests = [call.digest for call in calls]
    return all(
        [compute_call_digest(call.name, call.arguments) for call in earlier_calls] == digests
        for earlier_calls, _ in turns
    )


def _iter_turns_backwards(
    messages: Sequence[Message],
) -> Iterator[tuple[Sequence[ToolCall], list[ContentPart]]]:
    """Yield the tool calls and the results of each assistant message, starting with the last."""
    results: list[ContentPart] = []
    for message in reversed(messages):
        if message.role == "tool":
            results += message.parts
        elif message.role == "assistant":
            yield message.calls, results
            results = []
