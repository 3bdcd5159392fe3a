"""Receives the parser's callbacks during one attempt, validates tool calls, and decides what to emit."""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.parser.listener import PLAIN_TEXT_CALL, SourceMap, ToolCallOffset, ValueOffset
from turnwright.parser.transitions import NO_CALL_CLOSE
from turnwright.schema.checking import CheckedSchema
from turnwright.schema.strict_json import decode_json
from turnwright.turn.complete_arguments import read_complete_arguments
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.content import StopStringMatcher, StructuredContent
from turnwright.turn.event_buffer import EventBuffer, FaultLog
from turnwright.turn.result import FinishReason, OutputError
from turnwright.turn.stalls import REPEATED_TURN_COUNT, repeats_earlier_turns
from turnwright.turn.tool_calls import ParsedToolCall, PartialToolCall, find_repeated_run
from turnwright.types.events import FaultAction
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import BodyForm, Elements, Json

# A run of calls with this many repeats is reported. At `max_calls`, it counts as a tool-call loop.
_REPORTED_REPEATS = 3


class AbortSignal(Enum):
    """The reasons, other than an `OutputError`, to stop parsing an attempt's output."""

    COMPLETE = auto()  # a stop string or a tool-call loop ended the output
    DISALLOWED_CALL = auto()
    CONTENT_INSTEAD_OF_CALL = auto()
    DIVERGED = auto()  # a resumed call does not extend the arguments that were sent, or is too short
    QUOTED_AFTER_SENDING = auto()
    CALL_SENT_AS_TEXT = auto()
    THINKING_OVER_BUDGET = auto()
    INVALID_TOKEN_ID = auto()  # the id exceeds the model's embedding table


class ArgumentsError(OutputError, frozen=True):
    """The arguments of `call` are invalid or ambiguous."""

    call: PartialToolCall
    invalid: InvalidArguments

    @classmethod
    def from_call(cls, call: PartialToolCall, invalid: InvalidArguments) -> ArgumentsError:
        detail = f"{call.name}: {invalid.detail}"
        return cls(call, invalid, kind=invalid.kind, detail=detail, ambiguities=invalid.ambiguities)

    @property
    def is_well_formed(self) -> bool:
        return self.invalid.text is not None and bool(self.ambiguities)

    @property
    def is_schema_mismatch(self) -> bool:
        """Whether the arguments are well formed, and violate the schema of a tool that is not strict."""
        return self.is_well_formed and self.kind == "bad-arguments"


class HeaderError(OutputError, frozen=True):
    """The tool call at `position` has to be generated again from its start marker."""

    position: ToolCallOffset

    @classmethod
    def from_malformed_name(cls, position: ToolCallOffset) -> HeaderError:
        return cls(position, kind="brittle-parse", detail="a call's header names no tool")

    @property
    def is_well_formed(self) -> bool:
        return any(label.endswith(PLAIN_TEXT_CALL) for label in self.ambiguities)


class EndMarkerError(OutputError, frozen=True):
    """The first `length` characters of `call` were accepted, and the rest may contain further calls."""

    call: PartialToolCall
    length: int


AbortReason = AbortSignal | OutputError


class RequiredToolCall(Struct, frozen=True):
    """A tool call that the attempt must generate at or after `start`. Content in its place aborts the
    attempt.
    """

    start: int = 0
    min_length: int = 0  # of its arguments; shorter ones were probably truncated by the grammar
    is_optional: bool = False  # the model may decline, so content does not abort the attempt


class AmbiguitiesWithoutRetry(frozenset[str]):
    """The ambiguities that are accepted immediately if retries are disabled, as a plain parser would do."""

    def __contains__(self, label: object) -> bool:
        return str(label).endswith(PLAIN_TEXT_CALL) or str(label).startswith(("key ", "described json"))


class OutputProcessor:
    """The `ParserListener` of one attempt. It adds the final output to `events`.

    Complete tool calls are buffered until the turn ends or, with `streams_arguments`, until a later call is
    long enough to stream. `ambiguities` are those that earlier attempts had, and that are now accepted.
    """

    def __init__(
        self,
        constraints: RequestConstraints,
        settings: TurnSettings,
        events: EventBuffer,
        faults: FaultLog,
        ambiguities: frozenset[str],
        *,
        streams_arguments: bool = True,
    ) -> None:
        self._streams_arguments = streams_arguments
        self._constraints, self._settings, self._ambiguities = constraints, settings, ambiguities
        self._events, self._faults = events, faults
        stops = [stop for stop in constraints.request.stop if stop]
        self._stops = StopStringMatcher(stops) if stops else None
        self._prefill_parts: list[str] | None = []  # content in the generation prompt; None after its end
        self.prefill = ""
        self.structured_content: StructuredContent | None = None
        self.calls: list[ParsedToolCall] = []
        self.partial_call: PartialToolCall | None = None
        self._content_after_calls: list[
            tuple[int, str]
        ] = []  # buffered content, with the preceding call count
        self.required_call: RequiredToolCall | None = None
        self.abort_reason: AbortReason | None = None
        self._has_repeats = False
        events.start_replay()

    @property
    def aborted(self) -> bool:
        return self.abort_reason is not None

    @property
    def may_abort_in_text(self) -> bool:
        """Whether plain content can abort the attempt, as a stop string or in place of a required call."""
        return bool(self._stops or (self.required_call and not self.partial_call))

    @property
    def has_content(self) -> bool:
        return bool(
            (self.structured_content.text if self.structured_content else self._events.content.text).strip()
        )

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    @property
    def has_streamed_partial_call(self) -> bool:
        """Whether the client has received the start of a tool call that this attempt has not completed."""
        return self._events.delivered_count + (self._events.arguments is not None) > len(self.calls)

    def end_generation_prompt(self) -> None:
        """Start emitting output. Any content before this is the prefill, which is not sent."""
        self.prefill, self._prefill_parts = "".join(self._prefill_parts or ()), None
        response_format = self._constraints.request.response_format
        if response_format and not self._constraints.requires_tool_call:
            schema, is_json = self._constraints.response_schema, response_format.kind != "text"
            self.structured_content = StructuredContent(schema, self.prefill, is_json=is_json)

    def require_tool_call(self, required_call: RequiredToolCall | None) -> None:
        """Set `required_call`, unless the kept output already contains it."""
        self.required_call = (
            None if required_call and self.has_call_from(required_call.start) else required_call
        )

    def has_call_from(self, offset: int) -> bool:
        """Return whether a complete call starts at or after `offset`."""
        return bool(self.calls) and self.calls[-1].position.start >= offset

    def end_replay(self) -> None:
        """Make the kept output final after it was parsed again, so that no later repair changes it."""
        if self.partial_call:
            self.partial_call.flush_reader()

    def abort(self, reason: AbortReason) -> None:
        self.abort_reason = self.abort_reason or reason

    def report_fault(self, kind: str, action: FaultAction, detail: str) -> None:
        if self.partial_call and action == "repaired":
            self.partial_call.add_fault(kind, action, detail)
        else:
            self._faults.add_once(kind, action, detail)

    def on_reasoning(self, text: str) -> None:
        if self._prefill_parts is None:
            self._events.send_reasoning(text)

    def on_content(self, text: str, end: int | None = None) -> None:
        # Kept text that the parser had buffered precedes the required call, and does not replace it.
        required_call = self.required_call
        if required_call and (end is None or end > required_call.start):
            if text.isspace():
                return
            if not required_call.is_optional:
                return self.abort(AbortSignal.CONTENT_INSTEAD_OF_CALL)
            self.required_call = None
        if self._prefill_parts is not None:
            self._prefill_parts.append(text)
        elif self.calls:
            self._content_after_calls.append((len(self.calls), text))
        elif self._stops or self.structured_content:
            self._send_content(text)
        else:
            self._events.send_content(text)

    def _send_content(self, text: str) -> None:
        if self._stops:
            text = self._stops.feed(text)
            if self._stops.matched is not None:
                self.abort(AbortSignal.COMPLETE)
        self._events.send_content(self.structured_content.feed(text) if self.structured_content else text)

    def flush_stop_buffer(self) -> None:
        if self._stops and (text := self._stops.flush()):
            self._events.send_content(self.structured_content.feed(text) if self.structured_content else text)

    def on_tool_call_start(self, name: str | None, position: ToolCallOffset, arguments_start: int) -> None:
        self.flush_stop_buffer()
        generated_name, name = name, name and self._constraints.resolve_name(name)
        if violation := self._constraints.find_tool_choice_violation(name, len(self.calls)):
            kind, detail = violation
            self._faults.add(kind, "dropped", detail, omitted_offset=position.start)
            self.abort(AbortSignal.DISALLOWED_CALL)
        elif len(self.calls) >= self._settings.max_calls:
            count = find_repeated_run(self.calls, _REPORTED_REPEATS)
            start = position.start if count is None else self.calls[count].position.start
            self._stop_tool_call_loop(f"the model started more than {len(self.calls)} tool calls", start)
            self._drop_calls(count or len(self.calls))
        elif name is None:
            self.abort(HeaderError.from_malformed_name(position))
        elif not self._constraints.is_tool_allowed(name):
            detail = f"the model called {name}, which tool_choice rules out"
            self.abort(HeaderError(position, kind="tool-choice", detail=detail))
        else:
            earlier = [call.arguments for call in self.calls if call.name == name]
            schema, repair = self._constraints.schemas.get(name), self._settings.repair
            self.partial_call = PartialToolCall(
                name, position, arguments_start, schema, repair, earlier, self._ambiguities
            )
            if name not in self._constraints.tools:
                self.partial_call.add_fault("unknown-tool", "forwarded", f"{name} is not a declared tool")
            elif name != generated_name:
                self.partial_call.add_fault(
                    "unknown-tool", "repaired", f"{generated_name} was resolved to {name}"
                )

    def start_parsed_tool_call(self, name: str | None) -> None:
        """Start a tool call with JSON arguments that an endpoint parsed, and that is not in the text."""
        # Faults are deduplicated by offset, so each such call needs one that no other call has.
        self.on_tool_call_start(name, ToolCallOffset(-len(self.calls) - 1, follows_call=False), 0)
        if not self.aborted:
            self.on_body_start(Json(), ValueOffset(0))

    def on_suspected_tool_call(self, position: ToolCallOffset, ambiguity: str) -> None:
        self.flush_stop_buffer()
        detail = "text in the output may be a call"
        self.abort(HeaderError(position, kind="phantom-call", detail=detail, ambiguities=(ambiguity,)))

    def on_body_start(self, form: BodyForm, start: ValueOffset, source_map: SourceMap | None = None) -> None:
        if self.partial_call:
            self.partial_call.open_body(form, start, source_map)

    def on_argument_start(self, key: str, json_type: str | None, start: ValueOffset, cdata: bool) -> None:
        call = self.partial_call
        if (
            call
            and call.name not in self._constraints.tools
            and self._constraints.is_split_name(call.name, key)
        ):
            self.abort(HeaderError.from_malformed_name(call.position))
        elif call and (invalid := call.open_argument(key, json_type, start, cdata)):
            self._reject_call(call, invalid)

    def on_arguments_delta(self, text: str) -> None:
        call = self.partial_call
        if call is None:
            return
        if final := call.feed(text):
            self._events.send_arguments(call.name, final)
        elif call.is_long and not call.is_streaming and self._streams_arguments:
            self._start_streaming(call)

    def _start_streaming(self, call: PartialToolCall) -> None:
        """Emit the earlier calls and start streaming `call`. If they have a duplicate, a loop may follow."""
        events = self._events
        has_unsent_calls = len(self.calls) > events.delivered_count
        if has_unsent_calls and len({earlier.digest for earlier in self.calls}) == len(self.calls):
            self._deliver_calls()
        is_next = len(self.calls) == events.delivered_count and not self.aborted
        if is_next and (not events.arguments or call.name == events.tool_name):
            events.send_arguments(call.name, call.start_streaming())

    def on_closing_brackets(self, text: str) -> None:
        if self.partial_call and not self.partial_call.in_long_string:
            self.on_arguments_delta(text)

    def on_argument_end(self, end: int) -> None:
        if self.partial_call and (invalid := self.partial_call.close_argument(end)):
            self._reject_call(self.partial_call, invalid)

    def on_tool_call_end(self, by_marker: bool, is_marker_missing: bool = False) -> None:
        call = self.partial_call
        if call is None:
            return
        if not by_marker and self._needs_end_marker(call):
            return self._reject_call(call, call.abandon(()))
        tool = self._constraints.tools.get(call.name)
        match call.finish(by_marker):
            case ValidArguments(text) if not tool and self._constraints.is_split_name(
                call.name, next(iter(decode_json(text)), "")
            ):
                self.abort(HeaderError.from_malformed_name(call.position))
            case ValidArguments(text):
                self._accept_call(call, text)
            case InvalidArguments(text=str(text)) as invalid if tool:
                self._forward_or_reject(call, invalid, text, is_strict=tool.strict)
            case InvalidArguments() as invalid:
                if not self._accept_complete_arguments(call, invalid, is_marker_missing, can_continue=True):
                    self._reject_call(call, invalid)

    def _needs_end_marker(self, call: PartialToolCall) -> bool:
        """Return whether `call` is a resumed call whose arguments are tags.

        Tags have no closing bracket, so such a call that stops early may omit an argument that was discarded.
        """
        is_resumed = self.required_call is not None and self.required_call.start == call.position.start
        return is_resumed and (call.body_form is None or isinstance(call.body_form, Elements))

    def _forward_or_reject(
        self, call: PartialToolCall, invalid: InvalidArguments, text: str, is_strict: bool
    ) -> None:
        """Forward well-formed arguments `text` that failed validation, if a resume has not changed that."""
        if not (invalid.ambiguities or is_strict or call.has_malformed_value(text, invalid.missing_keys)):
            # Only the same arguments are a repetition. A streamed call keeps its valid values in any case.
            arguments = "" if call.is_streaming else text
            label = f"schema of {call.name} in call {len(self.calls)}: {arguments}"
            invalid = replace(invalid, ambiguities=(label,))
        is_repeated = invalid.ambiguities and all(label in self._ambiguities for label in invalid.ambiguities)
        if is_repeated or (self._settings.resume == "strict" and not is_strict):
            call.add_fault(invalid.kind, "forwarded", f"{call.name}: {invalid.detail}")
            self._accept_call(call, text)
        else:
            self.abort(ArgumentsError.from_call(call, invalid))

    def on_malformed_tool_call(self, ambiguities: tuple[str, ...]) -> None:
        if call := self.partial_call:
            invalid = call.abandon(ambiguities)
            has_body = call.body_form and not ambiguities
            if not (has_body and self._accept_complete_arguments(call, invalid, True, can_continue=False)):
                self._reject_call(call, invalid)

    def _accept_complete_arguments(
        self, call: PartialToolCall, invalid: InvalidArguments, is_marker_missing: bool, can_continue: bool
    ) -> bool:
        """Accept `call` if its arguments are valid and only its end marker is wrong. Return whether so.

        The attempt is aborted after the call if the parser cannot continue, or if another call may follow.
        """
        if self._needs_end_marker(call):
            return False
        arguments = read_complete_arguments(call, invalid, self._constraints.tools, is_marker_missing)
        if arguments is None:
            return False
        call.faults = [fault for fault in call.faults if fault[2] != NO_CALL_CLOSE.detail]
        detail = f"{call.name}: its end marker was wrong"
        call.add_fault("brittle-parse", "repaired", detail)
        self._accept_call(call, arguments.json_text)
        if arguments.may_precede_call or not can_continue:
            self.abort(EndMarkerError(call, arguments.length, kind="brittle-parse", detail=detail))
        return True

    def _reject_call(self, call: PartialToolCall, invalid: InvalidArguments) -> None:
        # An error directly after the name may have truncated it, so the header is then generated again too.
        is_after_name = invalid.text is None and not (invalid.keep_length or call.value_starts)
        if is_after_name and not self._constraints.is_unambiguous_prefix(call.name):
            self.abort(HeaderError.from_malformed_name(call.position))
        else:
            self.abort(ArgumentsError.from_call(call, invalid))

    def on_leaked_tool_call(self) -> None:
        self.abort(AbortSignal.CALL_SENT_AS_TEXT)

    def on_quoted_tool_calls(self, start: int) -> None:
        self._drop_calls(sum(call.position.start < start for call in self.calls))
        if self.has_streamed_partial_call:
            self.abort(AbortSignal.QUOTED_AFTER_SENDING)

    def on_premature_tool_call_end(self, start: int) -> None:
        kept_count = sum(call.position.start < start for call in self.calls)
        detail = "closing markers followed a closed call"
        self.abort(HeaderError(self.calls[kept_count].position, kind="brittle-parse", detail=detail))
        self._drop_calls(kept_count)

    def reject_all_calls(self, error: OutputError) -> None:
        """Drop the complete tool calls, and replace any abort reason by `error`."""
        self.abort_reason = error
        self.calls.clear()

    def _drop_calls(self, kept_count: int) -> None:
        del self.calls[kept_count:]
        self._content_after_calls = [
            buffered for buffered in self._content_after_calls if buffered[0] <= kept_count
        ]

    def _accept_call(self, call: PartialToolCall, arguments: str) -> None:
        """Buffer the valid `call` for delivery, unless `arguments` differ from the part that was already
        sent.
        """
        required_call = (
            self.required_call
            if self.required_call and call.position.start >= self.required_call.start
            else None
        )
        sent = self._events.arguments if len(self.calls) == self._events.delivered_count else None
        has_diverged = sent and not (call.name == self._events.tool_name and arguments.startswith(sent.text))
        if has_diverged or (required_call and len(arguments) < required_call.min_length):
            return self.abort(AbortSignal.DIVERGED)
        self.partial_call, self.required_call = None, None if required_call else self.required_call
        for fault in call.faults:
            self._faults.add_once(*fault, call.position.start)
        self._report_unchecked_keywords(call.name, self._constraints.schemas.get(call.name))
        self.calls.append(ParsedToolCall.from_arguments(call.name, arguments, call.position))
        self._events.clear_logprobs()
        if (kept_count := find_repeated_run(self.calls, self._settings.storm_repeats)) is not None:
            detail = f"the same tool calls repeated {self._settings.storm_repeats} times in a row"
            self._stop_tool_call_loop(detail, self.calls[kept_count].position.start)
            self._drop_calls(kept_count)
        elif find_repeated_run(self.calls, _REPORTED_REPEATS):
            self._has_repeats = True

    def stop_repeated_calls(self) -> None:
        """Keep one copy of any repeated tool calls. Long ones repeat as text before `storm_repeats`."""
        if (kept_count := find_repeated_run(self.calls, 2)) is not None:
            self._stop_tool_call_loop("the same tool calls repeated", self.calls[kept_count].position.start)
            self._drop_calls(kept_count)

    def _stop_tool_call_loop(self, detail: str, start: int) -> None:
        self._faults.add("storm", "cancelled", f"{detail}; the earlier calls are kept", omitted_offset=start)
        self._has_repeats = False
        self.abort(AbortSignal.COMPLETE)

    def _report_unchecked_keywords(self, owner: str, schema: CheckedSchema | None) -> None:
        for keyword in schema.unchecked_keywords if schema else ():
            self._faults.add_once("unchecked-schema", "reported", f"{owner}: a {keyword} cannot be checked")

    def _deliver_calls(self) -> None:
        """Emit the buffered tool calls and the content between them, up to any stop string in it."""
        buffered, self._content_after_calls = self._content_after_calls[::-1], []
        for number, call in enumerate(self.calls, 1):
            if number > self._events.delivered_count:
                self._events.send_tool_call(call.name, call.arguments)
            while buffered and buffered[-1][0] == number and self.stop_string is None:
                self._send_content(buffered.pop()[1])
            self.flush_stop_buffer()
            if self.stop_string is not None:
                return self._drop_calls(number)

    def close(self, *, truncated: bool) -> FinishReason:
        """Emit all buffered output and return the finish reason. `truncated` means that a limit ended it."""
        unfinished = self.abort_reason if isinstance(self.abort_reason, HeaderError) else self.partial_call
        if truncated and unfinished:
            detail = "the token limit was reached inside a tool call"
            self._faults.add("truncation", "withheld", detail, omitted_offset=unfinished.position.start)
        self.flush_stop_buffer()
        content = self.structured_content
        if content and self.calls and not truncated and self.has_content and content.find_format_error():
            self._faults.add(
                "response-format", "dropped", "the content before the tool calls violated response_format"
            )
        elif content and (truncated or self.has_content or not self.calls):
            self._report_unchecked_keywords("response_format", self._constraints.response_schema)
            self._events.send_content(content.flush())
        self._deliver_calls()
        if self.calls and repeats_earlier_turns(self.calls, self._constraints.request.messages):
            detail = f"{self.calls[0].name}: the last {REPEATED_TURN_COUNT} turns had equal calls and results"
            self._faults.add("repeated-call", "reported", detail)
        if self._has_repeats:
            self._faults.add("storm", "reported", "a run of calls was repeated, and was delivered in full")
        if not (truncated or self.calls or self.has_content or self.prefill.strip() or self.abort_reason):
            self._faults.add("empty-reply", "reported", "the turn ended with no answer and no call")
        return "length" if truncated else "tool_calls" if self.calls else "stop"
