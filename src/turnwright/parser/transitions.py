"""The parser's transition table. A state and symbol with no transition cause a resume.

A well-formed turn visits these states:

    <think>Look.</think>Sure.<tool_call><function=run><parameter=cmd>ls</parameter></function></tool_call>
    OPENING, REASONING, OPENING, ANSWER, ARGUMENTS, VALUE, ARGUMENTS, AFTER_CALL, DONE

Every other transition either tolerates an error and names its fault, or tests whether markup is a tool call.
"""

from enum import Enum, auto
from typing import NamedTuple

from turnwright.parser.lexer import Symbol
from turnwright.types.events import FaultAction


class State(Enum):
    """The states of the output parser."""

    OPENING = auto()  # before the first word of the content
    REASONING = auto()
    ANSWER = auto()
    CLOSED = auto()  # between blocks, where whitespace is padding
    ANSWERED_IN_REASONING = auto()  # the content's end marker occurred inside the reasoning
    SECTION = auto()  # after the start marker of the tool call section
    ARGUMENTS = auto()  # in a call, before or between its arguments
    VALUE = auto()  # in one tagged argument
    BODY = auto()  # in arguments that form one block, such as JSON
    ENVELOPE = auto()  # a JSON call whose name does not come first
    AFTER_CALL = auto()
    LOOKAHEAD = auto()  # in a few characters that may be text, leftover markup or a malformed header
    SPECULATIVE = auto()  # in a possibly quoted call, which is parsed again if it is confirmed
    DONE = auto()

    __hash__ = object.__hash__  # `Enum.__hash__` is Python code, and would run on every lookup


class ToleratedError(NamedTuple):
    """The fault that a transition reports for malformed output which the parser accepts."""

    kind: str
    detail: str
    action: FaultAction = "repaired"
    omitted_part: str = ""  # no fault is reported if the format does not have this part


class Transition(NamedTuple):
    """The next state for one state and symbol, with any error to report."""

    next_state: State
    tolerated_error: ToleratedError | None = None


MARKER_VARIANT = ToleratedError("brittle-parse", "a marker differed from the template, and was accepted")
_NO_SECTION_OPEN = ToleratedError(
    "brittle-parse", "the tool call section had no start marker", omitted_part="section"
)
_NO_SECTION_CLOSE = ToleratedError(
    "brittle-parse", "the tool call section had no end marker", omitted_part="section end"
)
NO_CALL_CLOSE = ToleratedError("brittle-parse", "a tool call had no end marker", omitted_part="call end")
_NO_VALUE_CLOSE = ToleratedError("brittle-parse", "the last argument had no closing tag")
_NAME_NOT_FIRST = ToleratedError("brittle-parse", "`name` was not the first key of a tool call")
_NO_THINK_CLOSE = ToleratedError("reasoning-state", "the content started before the reasoning ended")
_NO_THINKING = ToleratedError("reasoning-state", "the content was generated inside the reasoning")
_SURPLUS = ToleratedError("marker-leak", "the output had an unexpected marker", "dropped")
_UNEXPECTED_TAG = ToleratedError("marker-leak", "the content had a reasoning tag", "dropped")
_MARKUP_AS_DATA = ToleratedError("marker-in-value", "markup in a value was taken as data", "reported")

_DECIDED = {
    Symbol.AS_CONTENT: Transition(State.ANSWER),
    Symbol.AS_REASONING: Transition(State.REASONING),
    Symbol.REPARSE: Transition(State.CLOSED),
}
_OUTSIDE = _DECIDED | {
    Symbol.STOP: Transition(State.DONE),
    Symbol.TRUNCATED: Transition(State.DONE),
    Symbol.THINK_OPEN: Transition(State.REASONING),
    Symbol.CONTENT_OPEN: Transition(State.OPENING),
    Symbol.CONTENT_CLOSE: Transition(State.CLOSED),
    Symbol.MESSAGE_END: Transition(State.CLOSED),
    Symbol.SECTION_OPEN: Transition(State.SECTION),
    Symbol.CALL_OPEN: Transition(State.ARGUMENTS, _NO_SECTION_OPEN),
    Symbol.ENVELOPE_OPEN: Transition(State.ENVELOPE, _NAME_NOT_FIRST),
    Symbol.SPECULATIVE_START: Transition(State.SPECULATIVE),
    Symbol.FRAGMENT: Transition(State.LOOKAHEAD),
}
_CLOSED = _OUTSIDE | {
    Symbol.SPACE: Transition(State.CLOSED),
    Symbol.TEXT: Transition(State.LOOKAHEAD),
    Symbol.THINK_CLOSE: Transition(State.CLOSED),
    Symbol.SECTION_CLOSE: Transition(State.CLOSED),
}

TRANSITIONS: dict[State, dict[Symbol, Transition]] = {
    State.OPENING: _OUTSIDE
    | {
        Symbol.SPACE: Transition(State.OPENING),
        Symbol.TEXT: Transition(State.LOOKAHEAD),
        Symbol.THINK_CLOSE: Transition(State.OPENING),
    },
    State.REASONING: _OUTSIDE
    | {
        Symbol.TEXT: Transition(State.REASONING),
        Symbol.THINK_CLOSE: Transition(State.OPENING),
        Symbol.CONTENT_OPEN: Transition(State.OPENING, _NO_THINK_CLOSE),
        Symbol.CONTENT_CLOSE: Transition(State.ANSWERED_IN_REASONING),
    },
    State.ANSWER: _OUTSIDE
    | {
        Symbol.TEXT: Transition(State.ANSWER),
        Symbol.UNEXPECTED_THINK_TAG: Transition(State.ANSWER, _UNEXPECTED_TAG),
    },
    State.CLOSED: _CLOSED,
    State.ANSWERED_IN_REASONING: _CLOSED
    | {
        Symbol.SPACE: Transition(State.ANSWERED_IN_REASONING),
        Symbol.MESSAGE_END: Transition(State.ANSWERED_IN_REASONING),
        Symbol.STOP: Transition(State.DONE, _NO_THINKING),
    },
    State.SECTION: {
        Symbol.SPACE: Transition(State.SECTION),
        Symbol.SECTION_OPEN: Transition(State.SECTION, _SURPLUS),
        Symbol.CALL_OPEN: Transition(State.ARGUMENTS),
        Symbol.TEXT: Transition(State.LOOKAHEAD),
        Symbol.FRAGMENT: Transition(State.LOOKAHEAD),
        Symbol.TRUNCATED: Transition(State.DONE),
    },
    State.ARGUMENTS: {
        Symbol.SPACE: Transition(State.ARGUMENTS),
        Symbol.ARGUMENT_OPEN: Transition(State.VALUE),
        Symbol.BODY_OPEN: Transition(State.BODY),
        Symbol.CALL_CLOSE: Transition(State.AFTER_CALL),
        Symbol.MISSING_END_MARKER: Transition(State.AFTER_CALL, NO_CALL_CLOSE),
        Symbol.TRUNCATED: Transition(State.DONE),
    },
    State.VALUE: {
        Symbol.TEXT: Transition(State.VALUE),
        Symbol.MARKUP_AS_DATA: Transition(State.VALUE, _MARKUP_AS_DATA),
        Symbol.ARGUMENT_CLOSE: Transition(State.ARGUMENTS),
        Symbol.MISSING_END_MARKER: Transition(State.ARGUMENTS, _NO_VALUE_CLOSE),
        Symbol.TRUNCATED: Transition(State.DONE),
    },
    State.BODY: {
        Symbol.TEXT: Transition(State.BODY),
        Symbol.BRACKETS: Transition(State.BODY),
        Symbol.MARKUP_AS_DATA: Transition(State.BODY, _MARKUP_AS_DATA),
        Symbol.CALL_CLOSE: Transition(State.AFTER_CALL),
        Symbol.MISSING_END_MARKER: Transition(State.AFTER_CALL, NO_CALL_CLOSE),
        Symbol.TRUNCATED: Transition(State.DONE),
    },
    State.ENVELOPE: {
        Symbol.TEXT: Transition(State.ENVELOPE),
        Symbol.CALL_CLOSE: Transition(State.AFTER_CALL),
        Symbol.TRUNCATED: Transition(State.DONE),
    },
    State.AFTER_CALL: _CLOSED
    | {
        Symbol.SPACE: Transition(State.AFTER_CALL),
        Symbol.CALL_OPEN: Transition(State.ARGUMENTS),
        Symbol.CALL_CLOSE: Transition(State.AFTER_CALL, _SURPLUS),
        Symbol.MESSAGE_END: Transition(State.CLOSED, _NO_SECTION_CLOSE),
        Symbol.STOP: Transition(State.DONE, _NO_SECTION_CLOSE),
    },
    State.LOOKAHEAD: _DECIDED
    | {
        Symbol.TEXT: Transition(State.LOOKAHEAD),
        Symbol.LEFTOVER_MARKUP: Transition(State.CLOSED, _SURPLUS),
        Symbol.SPECULATIVE_START: Transition(State.SPECULATIVE),
    },
    State.SPECULATIVE: _DECIDED
    | {Symbol.TEXT: Transition(State.SPECULATIVE), Symbol.CALL_CLOSE: Transition(State.AFTER_CALL)},
}
