"""Generates the state diagram in CONTRIBUTING.md from the parser's transitions. Run this file to print it."""

from tests.support.data import ROOT
from turnwright.parser.lexer import Symbol
from turnwright.parser.transitions import TRANSITIONS, State

# These symbols have a transition in nearly every state, so each is drawn only from the listed states.
DRAWN_FROM = {
    Symbol.THINK_OPEN: {State.OPENING},
    Symbol.THINK_CLOSE: {State.REASONING},
    Symbol.CONTENT_OPEN: set(),
    Symbol.CONTENT_CLOSE: {State.REASONING, State.ANSWER},
    Symbol.MESSAGE_END: set(),
    Symbol.SECTION_OPEN: {State.ANSWER, State.CLOSED},
    Symbol.SECTION_CLOSE: {State.AFTER_CALL},
    Symbol.CALL_OPEN: {State.ANSWER, State.SECTION, State.AFTER_CALL},
    Symbol.ENVELOPE_OPEN: {State.ANSWER},
    Symbol.SPECULATIVE_START: {State.REASONING, State.ANSWER, State.LOOKAHEAD},
    Symbol.FRAGMENT: {State.ANSWER},
    Symbol.AS_CONTENT: {State.LOOKAHEAD, State.SPECULATIVE},
    Symbol.AS_REASONING: {State.SPECULATIVE},
    Symbol.REPARSE: {State.SPECULATIVE},
    Symbol.STOP: {State.ANSWER, State.CLOSED, State.AFTER_CALL, State.ANSWERED_IN_REASONING},
    Symbol.TRUNCATED: set(),
}


def render_diagram():
    lines = ["```mermaid", "stateDiagram-v2", "  [*] --> OPENING"]
    for state, transitions in TRANSITIONS.items():
        labels = {}
        for symbol, transition in transitions.items():
            if transition.next_state is not state and state in DRAWN_FROM.get(symbol, {state}):
                is_fault = (
                    transition.tolerated_error
                    and not transition.tolerated_error.omitted_part.startswith("section")
                )
                labels.setdefault(transition.next_state, []).append(
                    symbol.name.lower().replace("_", " ") + "*" * bool(is_fault)
                )
        lines += (
            f"  {state.name} --> {next_state.name}: {', '.join(names)}"
            for next_state, names in labels.items()
        )
    return "\n".join([*lines, "```"])


def test_contributing_diagram_matches_transitions():
    assert render_diagram() in (ROOT / "CONTRIBUTING.md").read_text("utf-8")


def test_faults_doc_lists_every_tolerated_error_kind():
    page = (ROOT / "docs/faults.md").read_text("utf-8")
    kinds = {
        transition.tolerated_error.kind
        for transitions in TRANSITIONS.values()
        for transition in transitions.values()
        if transition.tolerated_error
    }
    assert kinds
    assert all(f"| `{kind}` |" in page for kind in kinds)


if __name__ == "__main__":
    print(render_diagram())
