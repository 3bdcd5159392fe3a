"""The round-trip check: the parser must recover exactly the turns that the checkpoint's template renders."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from turnwright.checkpoint import Checkpoint
from turnwright.models.detection.probes import (
    ANSWER,
    CONTENT_TURN,
    NAME,
    REASONING,
    REASONING_TURN,
    TurnProber,
    build_tool_call_turn,
)
from turnwright.models.family import ModelFormat, OutputPart, RoundTripFailure
from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.transitions import MARKER_VARIANT
from turnwright.turn.token.offline import collect_stop_ids, parse_offline
from turnwright.types.errors import RequestError
from turnwright.types.events import CallArguments, CallEnd, Content, Event, Fault, Finish, Reasoning
from turnwright.types.request import JsonObject, Message
from turnwright.types.syntax import Json, Keywords, Syntax

_PROBE_WORD = re.compile(r"zq7[a-z]+")
_MARKUP = "zq7code if a < b && c > d:\n    print(<i>&amp;</i>, é, 字)"
_ESCAPES = 'zq7say "it\'s" C:\\new'
_PADDED = "\n zq7padded \n"
# The keys are in alphabetical order, since some templates sort them.
_EDGE_CASE_ARGUMENTS: JsonObject = {
    "code": _MARKUP,
    "digits": "007",
    "empty": "",
    "escapes": _ESCAPES,
    "flag": False,
    "nested": {"names": ["a, b", "true"], "ratio": -1.5},
    "padded": _PADDED,
    "size": 42,
}
_ALTERED_VALUES = {
    "padded": "whitespace around a value (the template changes it)",
    "escapes": "quotes and backslashes in a value (the template does not escape them)",
}
_SIMPLE_ARGUMENTS: JsonObject = {"code": "zq7again", "flag": True}


class _TurnContents(NamedTuple):
    """The reasoning, content and tool calls of an assistant turn, without markup."""

    reasoning: str
    answer: str
    calls: list[JsonObject]  # the arguments of each tool call


def check_round_trip(checkpoint: Checkpoint, model_format: ModelFormat) -> ModelFormat:
    """Return `model_format` with each part's first failure, and an `unchecked` line for skipped parts."""
    checker = _RoundTripChecker(checkpoint, model_format)
    failures: dict[OutputPart, RoundTripFailure] = {}
    for failure in checker.iter_failures():
        failures.setdefault(failure.part, failure)
    unchecked = "; ".join(checker.iter_unchecked_parts())
    startup_fields = model_format.startup_info | ({"unchecked": unchecked} if unchecked else {})
    return replace(model_format, round_trip_failures=tuple(failures.values()), startup_info=startup_fields)


def find_missing_stops(checkpoint: Checkpoint, syntax: Syntax) -> list[str]:
    """Return the `syntax.stops` that occur in the template but are not special tokens of the tokenizer.

    Any such stop shows that the template belongs to another model.
    """
    template, special_tokens = checkpoint.template or "", checkpoint.vocabulary.special_token_ids
    return [stop for stop in syntax.stops if stop in template and stop not in special_tokens]


class _RoundTripChecker:
    def __init__(self, checkpoint: Checkpoint, model_format: ModelFormat) -> None:
        self._model_format, self._vocabulary = model_format, checkpoint.vocabulary
        self._compiled_syntax = CompiledSyntax(model_format.syntax, checkpoint.vocabulary)
        self._stop_ids = collect_stop_ids(self._compiled_syntax, checkpoint.stop_ids)
        self._prober = self._create_prober(enable_thinking=True)
        try:
            model_format.policy(self._prober.request)
        except RequestError:  # the model does not support thinking
            self._prober = self._create_prober(enable_thinking=None)

    def _create_prober(self, enable_thinking: bool | None) -> TurnProber:
        model_format = self._model_format
        return TurnProber(
            lambda request: model_format.render(model_format.policy(request)),
            self._vocabulary,
            _EDGE_CASE_ARGUMENTS,
            enable_thinking,
        )

    def iter_failures(self) -> Iterator[RoundTripFailure]:
        yield from self._check_part("answer", {"an answer": CONTENT_TURN})
        yield from self._check_part("reasoning", {"reasoning and an answer": REASONING_TURN})
        if self._prober.request.tools:
            preserved = {
                key: value for key, value in _EDGE_CASE_ARGUMENTS.items() if key not in self._altered_keys
            }
            turns = {
                "a call with no arguments": build_tool_call_turn({}),
                "two calls with edge-case values": build_tool_call_turn(preserved, _SIMPLE_ARGUMENTS),
                "an answer and a call": build_tool_call_turn(_SIMPLE_ARGUMENTS, answer=ANSWER),
                "reasoning and a call": build_tool_call_turn(_SIMPLE_ARGUMENTS, reasoning=REASONING),
            }
            yield from self._check_part("calls", turns)

    def iter_unchecked_parts(self) -> Iterator[str]:
        """Yield each part that the template's rendered turns cannot verify, with the reason."""
        checks_calls = self._model_format.template_writes_calls and bool(self._prober.request.tools)
        turns = (
            (REASONING_TURN, build_tool_call_turn(_SIMPLE_ARGUMENTS, reasoning=REASONING))
            if checks_calls
            else (REASONING_TURN,)
        )
        if self._model_format.syntax.reasoning and not any(
            self._is_part_rendered("reasoning", turn) for turn in turns
        ):
            yield "reasoning (the template writes none in past turns)"
        if checks_calls:
            yield from (_ALTERED_VALUES[key] for key in self._altered_keys)
        else:
            yield "calls (the template writes none in this format)"

    @cached_property
    def _altered_keys(self) -> list[str]:
        """The keys of the probe values that the template itself changes."""
        turn = self._prober.render_turn(*build_tool_call_turn(_EDGE_CASE_ARGUMENTS))
        altered = []
        if _PADDED not in turn and json.dumps(_PADDED) not in turn and repr(_PADDED) not in turn:
            altered.append("padded")
        if isinstance(self._model_format.syntax.call.arguments[0], Json | Keywords) and _ESCAPES in turn:
            altered.append("escapes")
        return altered

    def _check_part(
        self, part: OutputPart, turns: Mapping[str, Sequence[Message]]
    ) -> Iterator[RoundTripFailure]:
        """Yield the failures of `part` for `turns`, which maps a description to its messages.

        A template may reject or omit some of the turns, but a part that it never renders fails. Reasoning is
        exempt, since most templates deliberately omit it from history.
        """
        expected = {
            description: messages
            for description, messages in turns.items()
            if self._is_part_rendered(part, messages)
        }
        if not expected and part != "reasoning":
            yield RoundTripFailure(
                part, f"its chat template renders no {part} in history to check the parser on"
            )
        for description, messages in expected.items():
            if failure := next(self._iter_mismatches(part, messages), None):
                failed_part, difference = failure
                yield RoundTripFailure(failed_part, f"in a rendered turn with {description}, {difference}")

    def _is_part_rendered(self, part: OutputPart, messages: Sequence[Message]) -> bool:
        word = {"answer": ANSWER, "reasoning": REASONING, "calls": NAME}[part]
        return word in self._prober.render_after_question(*messages)

    def _iter_mismatches(
        self, part: OutputPart, messages: Sequence[Message]
    ) -> Iterator[tuple[OutputPart, str]]:
        """Yield `(part, description)` for each difference between `messages` and their parsed text."""
        if not (output := self._render_output(messages)):
            yield part, "the start of the assistant's text cannot be found"
            return
        events = self._parse_output(output)
        finish = events[-1]
        assert isinstance(finish, Finish)
        parsed, expected = _collect_parsed_contents(events), self._get_expected_contents(messages[0], output)
        if finish.failure or len(parsed.calls) != len(expected.calls):
            count_message = f"{len(parsed.calls)} of {len(expected.calls)} tool calls were parsed"
            yield "calls", count_message if expected.calls else "content was parsed as a tool call"
        for parsed_call, expected_call in zip(parsed.calls, expected.calls, strict=False):
            for key in expected_call | parsed_call:
                if (actual_value := _format_value(parsed_call.get(key))) != (
                    expected_value := _format_value(expected_call.get(key))
                ):
                    yield "calls", f"the value {expected_value} was parsed as {actual_value}"
        if parsed.reasoning != expected.reasoning:
            yield "reasoning", f"the reasoning was parsed as {_format_value(parsed.reasoning)}"
        if parsed.answer != expected.answer:
            yield part, f"the content was parsed as {_format_value(parsed.answer)}"
        yield from ((part, fault.detail) for fault in finish.faults if _is_marker_mismatch(fault))

    def _get_expected_contents(self, message: Message, output: str) -> _TurnContents:
        """Return the parts of `message` that the template rendered in `output`.

        Many templates render only one tool call, or drop content that accompanies a tool call.
        """
        calls = [
            json.loads(call.arguments)
            for call in message.calls
            if any(word in output for word in _PROBE_WORD.findall(call.arguments) or [call.name])
        ]
        block = self._model_format.syntax.reasoning
        if calls and block and block.open + ANSWER in output:
            # gpt-oss's template renders content that accompanies a tool call as reasoning.
            return _TurnContents(ANSWER, "", calls)
        return _TurnContents(
            REASONING if REASONING in output else "", ANSWER if ANSWER in output else "", calls
        )

    def _parse_output(self, output: str) -> list[Event]:
        """Parse `output` and return its events.

        The prompt may open the reasoning block, and a history turn may repeat or omit that start marker.
        """
        generation_prompt = self._prober.generation_prompt
        if output.startswith(generation_prompt):
            output = output.removeprefix(generation_prompt)
        elif REASONING not in output or generation_prompt.strip() in output:
            generation_prompt = ""
        ids = self._vocabulary.encode_output(self._vocabulary.split(output))
        return parse_offline(
            self._compiled_syntax, self._stop_ids, self._prober.request, generation_prompt, ids, "stop"
        )

    def _render_output(self, messages: Sequence[Message]) -> str:
        """Return `messages` as model output, including the stop token if the template renders one."""
        turn, syntax = self._prober.render_turn(*messages), self._model_format.syntax
        stops = [self._vocabulary.decode([stop]) for stop in self._stop_ids]
        ends = [turn.index(stop) + len(stop) for stop in stops if stop and stop in turn]
        # A stop that is not a token of this vocabulary has a separate warning.
        ends += [turn.index(stop) for stop in syntax.stops if stop in turn and stop not in stops]
        if not messages[0].calls and ANSWER in turn and (not ends or len(messages) == 1):
            return turn[: turn.index(ANSWER) + len(ANSWER)]
        if not ends and syntax.end and syntax.end in turn:
            return turn[: turn.rindex(syntax.end) + len(syntax.end)]
        # the next message's header follows the tool calls rendered from the syntax
        if not (ends or self._model_format.template_writes_calls):
            return "".join(turn.rpartition((syntax.section or syntax.call).close or turn)[:2])
        return turn[: min(ends, default=len(turn))]


def _collect_parsed_contents(events: Sequence[Event]) -> _TurnContents:
    calls = [
        json.loads("".join(e.text for e in events if isinstance(e, CallArguments) and e.index == end.index))
        for end in events
        if isinstance(end, CallEnd)
    ]
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    answer = "".join(event.text for event in events if isinstance(event, Content))
    return _TurnContents(reasoning.strip(), answer.strip(), calls)


def _is_marker_mismatch(fault: Fault) -> bool:
    """Return whether `fault` indicates a wrong marker in the syntax.

    Some templates render a tolerated marker, or JSON that needs an exact repair. Neither counts.
    """
    kinds = ("brittle-parse", "marker-leak", "reasoning-state", "call-in-reasoning")
    return fault.kind in kinds and fault.detail != MARKER_VARIANT.detail


def _format_value(value: object) -> str:
    """Return `value` as JSON, without the prefix of the probe sentinels."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True).replace("zq7", "")
