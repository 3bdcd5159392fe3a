"""Plans a resume: where to truncate the output, what to inject there, and what the model must generate next.

output    <tool_call>{"name": "run", "arguments": {"cwd": "/"}}</tool_call>      `cmd` is missing
kept      <tool_call>{"name": "run", "arguments": {"cwd": "/"
then      a grammar for the rest or, without a grammar, the fallback prefix `, "cmd":`

Output that may be correct is resumed with no grammar and no injected text, so the model can repeat it.
"""

import json
import re
from bisect import bisect_left, bisect_right

from msgspec import Struct
from msgspec.structs import replace

from turnwright.grammar.spec import BeforeToolCall, InContent, InStructuredContent, InToolCall, Position
from turnwright.parser.arguments.results import InvalidArguments
from turnwright.parser.channels import ChannelTracker
from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.detokenizer import THROUGH_FIRST_PLACEHOLDER, Detokenizer, IncrementalDetokenizer
from turnwright.parser.recovery.end_markers import is_corrupted_end_marker
from turnwright.turn.complete_arguments import iter_valid_tool_calls, list_absent_keys, split_object
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.content import StructuredContent
from turnwright.turn.output_processor import (
    AbortSignal,
    ArgumentsError,
    EndMarkerError,
    HeaderError,
    OutputProcessor,
    RequiredToolCall,
)
from turnwright.turn.result import SingleRetry
from turnwright.turn.tool_calls import PartialToolCall
from turnwright.types.partial_json import OpenObject, PartialJsonState
from turnwright.types.syntax import (
    UNQUOTED_KEY,
    ArgumentForm,
    Braced,
    Elements,
    Json,
    Keywords,
    Tagged,
    build_call_slots,
    fill_marker_slots,
)

# If more characters than this are discarded, the resumed arguments must regenerate half of them.
_MAX_UNCHECKED_DISCARD_CHARS = 40
_NAME_MEMBER = re.compile(r'"name"\s*:\s*"([^"]+)"')


class ResumePlan(Struct, frozen=True, kw_only=True):
    """How to continue the output after the error described by `kind` and `detail`."""

    kind: str
    detail: str
    offset: int  # where the placeholder text is truncated
    position: Position | None  # where the grammar starts, after `forced_prefix`; None for no grammar
    forced_prefix: str = ""  # placeholder text that is injected at `offset`
    fallback_prefix: str = ""  # injected after `forced_prefix` if there is no grammar
    required_call: RequiredToolCall | None = None  # the turn fails without this call
    suppresses_calls: bool = False
    single_retry: SingleRetry | None = None
    ambiguities: tuple[str, ...] = ()

    @property
    def is_unconstrained(self) -> bool:
        """Whether `offset` precedes the required call, and no injected text or grammar starts that call."""
        is_before_call = self.required_call is not None and self.required_call.start == self.offset
        return is_before_call and not (self.forced_prefix or self.fallback_prefix or self.position)


class ResumePlanner:
    """Plans the resume of one attempt. `text` is the placeholder text of the generation prompt and the
    output.
    """

    def __init__(
        self,
        compiled: CompiledSyntax,
        constraints: RequestConstraints,
        channels: ChannelTracker,
        output: OutputProcessor,
        text: str,
    ) -> None:
        self._compiled, self._syntax, self._detokenizer = compiled, compiled.syntax, compiled.detokenizer
        self._constraints, self._channels, self._output, self._text = constraints, channels, output, text
        self._call_count = len(output.calls)

    def plan_resume(self, last: ResumePlan | None, sent_content: str) -> ResumePlan | None:
        """Return the resume that the ended attempt needs, or None. `last` is the resume that started it."""
        output, has_prefill = self._output, bool(self._output.prefill.strip())
        # If the last resume did not produce its tool call, it is repeated without a grammar.
        repeated_plan = (
            replace(last, position=None, required_call=replace(last.required_call, min_length=0))
            if last and last.required_call and output.required_call
            else None
        )
        was_unconstrained = repeated_plan and repeated_plan.is_unconstrained
        match output.abort_reason:
            case ArgumentsError(call, invalid) as error if invalid.ambiguities:
                return self._plan_ambiguous_arguments_resume(error)
            case ArgumentsError(call, invalid):
                plan = self._plan_arguments_resume(call, invalid, from_start=False)
                # If the error recurs at the same offset, the kept arguments may be what misleads the model.
                is_stuck = (
                    repeated_plan
                    and plan.offset <= repeated_plan.offset
                    and not output.has_streamed_partial_call
                )
                return self._plan_arguments_resume(call, invalid, from_start=True) if is_stuck else plan
            case EndMarkerError() as error:
                return self._plan_end_marker_resume(error)
            case HeaderError() as header if not repeated_plan or header.ambiguities:
                return self._plan_header_resume(header, may_decline=True)
            case HeaderError() as header if self._is_lone_start_marker(header.position.start):
                # A repeated start marker with no call after it is no reason to force one.
                has_output = output.calls or output.has_content
                return None if has_output else self._plan_header_resume(header, may_decline=True)
            case HeaderError() as header if repeated_plan and (
                was_unconstrained or header.position.start < repeated_plan.offset <= self._channels.markup_end
            ):
                return self._plan_header_resume(header, may_decline=False)
            case AbortSignal.THINKING_OVER_BUDGET:
                return self.plan_reasoning_end(
                    "output-budget", "the reasoning reached the thinking budget", at_end=True
                )
            case _ if repeated_plan and not self._has_declined():
                return repeated_plan
            case AbortSignal.DIVERGED if output.partial_call:
                changed = InvalidArguments("bad-json", "the arguments diverge from those already sent")
                return self._plan_arguments_resume(output.partial_call, changed, from_start=True)
            case AbortSignal.CONTENT_INSTEAD_OF_CALL:
                return self.plan_required_call(
                    "the model generated content instead of a tool call", after_content=has_prefill
                )
        if output.calls:
            return None
        if self._constraints.requires_tool_call:
            detail = "the turn ended without the required call"
            return self.plan_required_call(detail, after_content=output.has_content or has_prefill)
        if output.abort_reason is AbortSignal.DISALLOWED_CALL and not (output.has_content or has_prefill):
            return self._plan_content_instead_of_call()
        if self._channels.in_reasoning and not output.has_content:
            return self.plan_reasoning_end(
                "reasoning-state", "the turn ended inside the reasoning", at_end=False
            )
        if output.structured_content and (violation := output.structured_content.find_format_error()):
            return self._plan_structured_content_resume(
                output.structured_content, violation, after_prefill=has_prefill
            )
        diverged = output.structured_content and not output.structured_content.text.startswith(sent_content)
        return replace(last, position=None) if last and diverged else None

    def plan_reasoning_end(self, kind: str, detail: str, *, at_end: bool) -> ResumePlan:
        """Plan a resume that injects the reasoning's end marker, at the output's end if `at_end`."""
        offset = len(self._text) if at_end else self._channels.reasoning_end
        prefix = self._detokenizer.to_placeholders(self._syntax.build_reasoning_end())
        return ResumePlan(
            kind=kind, detail=detail, offset=offset, forced_prefix=prefix, position=InContent(empty=True)
        )

    def _plan_content_instead_of_call(self) -> ResumePlan:
        """Plan a resume that generates content, for an output that has only a disallowed tool call."""
        kind, detail, start = (
            "empty-reply",
            "the output was only a disallowed tool call",
            self._channels.content_start,
        )
        if self._channels.reasoning_end > start:
            return replace(self.plan_reasoning_end(kind, detail, at_end=False), suppresses_calls=True)
        reasoning = self._syntax.reasoning
        start, _ = self._complete_marker(
            start, reasoning.close[len(reasoning.close.rstrip()) :] if reasoning else ""
        )
        prefix = self._render_missing_content_marker(start)
        return ResumePlan(
            kind=kind,
            detail=detail,
            offset=start,
            forced_prefix=prefix,
            position=InContent(),
            suppresses_calls=True,
        )

    def plan_required_call(self, detail: str, *, after_content: bool) -> ResumePlan:
        """Plan a resume that starts the required tool call, after the content or in its place."""
        syntax, channels, to_placeholders = self._syntax, self._channels, self._detokenizer.to_placeholders
        offset, prefix = channels.content_end if after_content else channels.content_start, ""
        if not after_content and syntax.reasoning and channels.reasoning_start is not None:
            offset, prefix = self._complete_marker(
                channels.reasoning_end, to_placeholders(syntax.reasoning.close)
            )
        prefix += self._render_calls_prefix(self._text[:offset] + prefix, after_content)
        return self._plan_new_call("tool-choice", detail, offset, prefix)

    def _is_lone_start_marker(self, start: int) -> bool:
        """Return whether the output from `start` is only a start marker, and no call is required."""
        section, call = self._syntax.section, self._syntax.call
        marker = self._detokenizer.to_placeholders((section.open if section else "") + call.open)
        is_marker = marker.strip().startswith(self._text[start:].strip())
        return is_marker and not self._constraints.requires_tool_call

    def _has_declined(self) -> bool:
        """Return whether the model ended a non-empty turn instead of making a call that was optional."""
        output = self._output
        is_optional = output.required_call and output.required_call.is_optional
        return bool(is_optional and not output.aborted and (output.calls or output.has_content))

    def _plan_ambiguous_arguments_resume(self, error: ArgumentsError) -> ResumePlan:
        """Plan a resume after which the model can repeat the arguments in `error`, or correct them.

        A well-formed call that is not yet streamed is generated again, so that the model can decline it.
        """
        call, invalid = error.call, error.invalid
        is_committed = self._output.has_streamed_partial_call or self._constraints.requires_tool_call
        if call.header_is_last or (error.is_well_formed and not is_committed):
            return ResumePlan(
                kind=error.kind,
                detail=error.detail,
                offset=call.position.start,
                position=None,
                required_call=RequiredToolCall(
                    call.position.start, is_optional=not self._constraints.requires_tool_call
                ),
                ambiguities=invalid.ambiguities,
            )
        plan = self._plan_arguments_resume(call, invalid, from_start=False)
        # A streamed or required call cannot be declined, and the model would omit the key again by itself.
        if error.is_well_formed and invalid.missing_keys:
            return plan
        # A strict tool's arguments were generated under its grammar, which therefore accepts them again.
        tool = self._constraints.tools.get(call.name)
        return replace(plan, position=plan.position if tool and tool.strict else None, fallback_prefix="")

    def _plan_end_marker_resume(self, error: EndMarkerError) -> ResumePlan:
        """Plan a resume after complete arguments. Inject the end marker and the valid calls that followed."""
        call, syntax = error.call, self._syntax.call
        if call.source_map:
            offset, _ = call.source_map.get_source_offset(error.length)
        else:
            offset = self._to_placeholder_offset(self._complete_marker(*call.text_start)[0], error.length)
        end_marker = (call.body_form.close if isinstance(call.body_form, Json) else "") + syntax.close
        offset, prefix = self._complete_marker(
            offset, self._fill_marker(end_marker, **self._get_index_slots(-1))
        )
        separator = self._detokenizer.to_placeholders(syntax.separator)
        parts = split_object(
            self._detokenizer.expand_placeholders(self._text[call.text_start.offset :]),
            self._constraints.tools,
        )
        later_calls = self._render_valid_calls(parts[1]) if parts else []
        return ResumePlan(
            kind=error.kind,
            detail=error.detail,
            offset=offset,
            position=None,
            forced_prefix=prefix + "".join(separator + later for later in later_calls),
            required_call=RequiredToolCall(offset, is_optional=True),
        )

    def _render_valid_calls(self, text: str) -> list[str]:
        """Return the valid calls in `text`, whose markers are malformed, in the model's own format."""
        call, form = self._syntax.call, self._syntax.call.arguments[0]
        if not isinstance(form, Json) or call.close in self._syntax.stops:
            return []
        return [
            self._fill_marker(call.open + form.open, name=name, **self._get_index_slots(index))
            + arguments
            + self._fill_marker(form.close + call.close, **self._get_index_slots(index))
            for index, (name, arguments) in enumerate(iter_valid_tool_calls(text, self._constraints))
        ]

    def _get_index_slots(self, index: int) -> dict[str, str]:
        """Return the `{index}` and `{id}` slots of the call at `index`, where 0 is the turn's next call."""
        call = self._syntax.call
        history = self._constraints.request.messages if call.index_counts_history else ()
        earlier_count = self._call_count + sum(len(message.calls) for message in history)
        return build_call_slots(call.first_index + earlier_count + index)

    def _plan_header_resume(self, error: HeaderError, *, may_decline: bool) -> ResumePlan:
        """Plan a resume from before the call. Its start marker is injected unless the model `may_decline`."""
        (start, follows_call), channels = error.position, self._channels
        after_content = bool(self._text[channels.content_start : min(channels.content_end, start)].strip())
        separator = self._detokenizer.to_placeholders(self._syntax.call.separator)
        prefix = separator if follows_call else self._render_calls_prefix(self._text[:start], after_content)
        unconstrained = ResumePlan(
            kind=error.kind,
            detail=error.detail,
            offset=start,
            position=None,
            required_call=RequiredToolCall(start, is_optional=not error.is_well_formed),
            ambiguities=error.ambiguities,
        )
        # Text that ends like arguments may be an earlier call, which the later ones must not overtake.
        follows_arguments = not follows_call and self._text[:start].rstrip().endswith("}")
        is_marker_malformed = (
            error == HeaderError.from_malformed_name(error.position) and not follows_arguments
        )
        discarded = self._detokenizer.expand_placeholders(self._text[start:]) if is_marker_malformed else ""
        if calls := self._render_valid_calls(discarded):
            return replace(unconstrained, forced_prefix=prefix + separator.join(calls))
        if error.ambiguities or (may_decline and not self._constraints.requires_tool_call):
            return unconstrained
        plan = self._plan_new_call(error.kind, error.detail, start, prefix)
        # The start marker is injected up to its first special token, even if there is a grammar.
        start_marker = THROUGH_FIRST_PLACEHOLDER.match(plan.fallback_prefix)
        if not (start_marker and isinstance(plan.position, BeforeToolCall)):
            return plan
        position = replace(
            plan.position, marker_prefix=self._detokenizer.expand_placeholders(start_marker[0])
        )
        return replace(
            plan,
            forced_prefix=prefix + start_marker[0],
            fallback_prefix=plan.fallback_prefix[start_marker.end() :],
            position=position,
        )

    def _render_calls_prefix(self, kept: str, after_content: bool) -> str:
        """Return the markers that are required between the text `kept` and the first tool call."""
        syntax, to_placeholders = self._syntax, self._detokenizer.to_placeholders
        content, prefix = syntax.content, syntax.content_separator if after_content else ""
        close = content and next(filter(None, (content.close, *content.tolerated_closes)), "")
        if content and close and not kept.rstrip().endswith(to_placeholders(close)):
            if after_content or kept.endswith(to_placeholders(content.open)):
                prefix = close + prefix
            elif syntax.content_precedes_calls:
                prefix = content.open + close
        return to_placeholders(prefix + (syntax.section.open if syntax.section else ""))

    def _plan_new_call(self, kind: str, detail: str, offset: int, prefix: str) -> ResumePlan:
        """Plan a resume that starts a call at `offset`. If only one tool is allowed, inject its header."""
        call, name = self._syntax.call, self._constraints.forced_tool_name
        plan = ResumePlan(
            kind=kind,
            detail=detail,
            offset=offset,
            forced_prefix=prefix,
            position=None,
            required_call=RequiredToolCall(offset),
        )
        if name is None:
            # The punctuation before a name is left to the model, as it often shares the name's first token.
            stem = self._fill_marker(call.open).rstrip('=.:" ')
            return replace(plan, fallback_prefix=stem, position=BeforeToolCall(self._call_count, None))
        return self._plan_from_first_argument(
            plan, name, self._fill_marker(call.open, name=name, **self._get_index_slots(0))
        )

    def _plan_from_first_argument(self, plan: ResumePlan, name: str, rest_of_header: str) -> ResumePlan:
        form = self._syntax.call.arguments[0]
        prefix = (
            plan.forced_prefix
            + rest_of_header
            + (self._detokenizer.to_placeholders(form.open) if isinstance(form, Json) else "")
        )
        return replace(
            plan,
            forced_prefix=prefix,
            position=InToolCall(self._call_count, name, form, PartialJsonState()),
        )

    def _plan_arguments_resume(
        self, call: PartialToolCall, invalid: InvalidArguments, *, from_start: bool
    ) -> ResumePlan:
        """Plan a resume inside `call`, after the valid prefix in `invalid`, or after the header if
        `from_start`.

        For `<parameter=a>1</parameter><parameter=b>x</parameter>` with an invalid `b`, the offset follows the
        first end marker. In JSON it may be inside a string.
        """
        detail = f"{call.name}: {invalid.detail}"
        required_call, offset = RequiredToolCall(call.position.start), call.arguments_start
        plan = ResumePlan(
            kind=invalid.kind,
            detail=detail,
            offset=offset,
            position=None,
            required_call=required_call,
            ambiguities=invalid.ambiguities,
        )
        if call.header_is_last:
            error = HeaderError(call.position, kind=invalid.kind, detail=detail)
            return self._plan_header_resume(error, may_decline=True)
        if not from_start and (value_plan := self._plan_for_last_tagged_value(plan, call)):
            return value_plan
        discarded, remainder = call.text_length - invalid.keep_length, invalid.remainder
        if call.source_map:
            kept_until, quote = call.source_map.get_source_offset(invalid.keep_length)
            discarded, remainder = call.source_map.unread_until - kept_until, replace(remainder, quote=quote)
        elif call.body_form:
            discarded = self._measure_until_next_call(
                self._to_placeholder_offset(call.text_start.offset, invalid.keep_length), discarded
            )
        if call.body_form and invalid.kind == "bad-json" and discarded > _MAX_UNCHECKED_DISCARD_CHARS:
            # A grammar reads an unescaped quote as the string's end, so the call is valid but truncated.
            plan = replace(
                plan, required_call=replace(required_call, min_length=invalid.keep_length + discarded // 2)
            )
        form = call.body_form or self._compiled.tagged
        has_prefix = call.body_form or invalid.keep_length or invalid.value_keep_length or remainder.in_string
        keeps_nothing = not (remainder.containers and has_prefix)
        if from_start or keeps_nothing or form is None:
            header = self._syntax.call.open
            offset, prefix = self._complete_marker(call.arguments_start, header[len(header.rstrip()) :])
            plan = self._plan_from_first_argument(replace(plan, offset=offset), call.name, prefix)
            tagged = self._compiled.tagged
            return replace(
                plan,
                fallback_prefix=self._render_missing_key(tagged, invalid) if tagged and keeps_nothing else "",
            )
        if call.source_map:
            offset, prefix = kept_until, ""
        elif invalid.value_keep_length:
            start, _ = self._complete_marker(*call.value_starts[invalid.keep_length])
            offset, prefix = self._to_placeholder_offset(start, invalid.value_keep_length), ""
        elif isinstance(form, Tagged) and not remainder.in_string:
            offset, prefix = self._complete_marker(
                call.value_ends[invalid.keep_length - 1], self._detokenizer.to_placeholders(form.close)
            )
        else:
            start, _ = self._complete_marker(*call.text_start)
            length = invalid.keep_length if call.body_form else call.text_length
            offset, prefix = self._to_placeholder_offset(start, length), ""
        if invalid.escaped_quote and call.body_form and not call.source_map:
            prefix = invalid.escaped_quote
        fallback_prefix = self._render_missing_key(Json() if invalid.value_keep_length else form, invalid)
        remainder = _exclude_optional_keys(remainder, self._list_omitted_keys(call))
        position = InToolCall(
            self._call_count, call.name, form, remainder, only_required=bool(invalid.missing_keys)
        )
        return replace(
            plan, offset=offset, forced_prefix=prefix, fallback_prefix=fallback_prefix, position=position
        )

    def _list_omitted_keys(self, call: PartialToolCall) -> list[str]:
        """Return the absent keys of `call` if only an unexpected token follows its complete JSON arguments.

        The model has then ended the arguments, and the resume only decides whether a value has that token.
        """
        if not (parts := split_object(call.body_text, self._constraints.tools)):
            return []
        absent_keys = list_absent_keys(call, parts[0])
        return absent_keys if is_corrupted_end_marker(parts[1], absent_keys) else []

    def _plan_for_last_tagged_value(self, plan: ResumePlan, call: PartialToolCall) -> ResumePlan | None:
        """Return `plan` at the end of the open value, if only an unexpected token precedes the call's end.

        The resume decides whether the value has that token. Its grammar allows no further optional key.
        """
        form, schema = self._compiled.tagged, self._constraints.schemas.get(call.name)
        if not (form and schema and len(call.value_starts) > len(call.value_ends)):
            return None
        offset = self._to_placeholder_offset(self._complete_marker(*call.text_start)[0], call.text_length)
        markers = (form.close, self._syntax.call.close)
        value_end, call_end = (re.escape(self._fill_marker(marker).strip()) for marker in markers)
        match = re.match(rf"\s*{value_end}(.*?){call_end}", self._text[offset:], re.DOTALL)
        absent_keys = [key for key in call.declared_keys if key not in call.keys]
        names = (*absent_keys, *self._constraints.tools)
        if not (match and is_corrupted_end_marker(self._detokenizer.expand_placeholders(match[1]), names)):
            return None
        state = PartialJsonState((OpenObject(schema.root_node.schema, tuple(call.keys)),), in_string=True)
        position = InToolCall(self._call_count, call.name, form, _exclude_optional_keys(state, absent_keys))
        return replace(plan, offset=offset, position=position)

    def _measure_until_next_call(self, start: int, length: int) -> int:
        """Return how many of the `length` characters at `start` precede any later call in the same text."""
        names = _NAME_MEMBER.finditer(self._text, start, start + length)
        return next((name.start() - start for name in names if name[1] in self._constraints.tools), length)

    def _plan_structured_content_resume(
        self, content: StructuredContent, detail: str, *, after_prefill: bool
    ) -> ResumePlan:
        """Plan a resume for `content` that violates its format. Only streamed content keeps a prefix."""
        start = self._channels.content_start
        plan = ResumePlan(kind="response-format", detail=detail, offset=start, position=None)
        if after_prefill:
            return plan
        valid_prefix = content.find_valid_prefix()
        if valid_prefix and valid_prefix[1].remainder.containers:
            length, invalid = valid_prefix
            fallback_prefix = self._render_missing_key(Json(), invalid)
            return replace(
                plan,
                offset=self._to_placeholder_offset(start, length),
                fallback_prefix=fallback_prefix,
                position=InStructuredContent(invalid.remainder),
            )
        response_format = self._constraints.request.response_format
        is_object = response_format is not None and (
            response_format.schema is None or response_format.schema.get("type") == "object"
        )
        fallback_prefix = "{" if is_object else ""
        return replace(
            plan,
            forced_prefix=self._render_missing_content_marker(start),
            position=InContent(empty=True),
            fallback_prefix=fallback_prefix,
        )

    def _render_missing_content_marker(self, content_start: int) -> str:
        """Return the content's start marker if the model omitted it at `content_start`, or else `""`."""
        syntax, to_placeholders = self._syntax, self._detokenizer.to_placeholders
        kept = self._text[:content_start]
        follows_reasoning = syntax.reasoning and kept.endswith(to_placeholders(syntax.reasoning.close))
        return (
            to_placeholders(syntax.content.open) if syntax.content and (follows_reasoning or not kept) else ""
        )

    def _render_missing_key(self, form: ArgumentForm, invalid: InvalidArguments) -> str:
        """Return the start of the first missing member, such as `, "cmd":`. The model would omit it again."""
        if not invalid.missing_keys or invalid.remainder.in_string:
            return ""
        key = invalid.missing_keys[0]
        if isinstance(form, Tagged):
            return self._fill_marker(form.open, key=key)
        if isinstance(form, Elements):
            return f"{self._detokenizer.to_placeholders(form.tag_prefix)}<{key}>"
        innermost = invalid.remainder.containers[-1]
        has_members = isinstance(innermost, OpenObject) and bool(innermost.keys)
        if isinstance(form, Braced):
            return f"{',' * has_members}{key}:" if UNQUOTED_KEY.fullmatch(key) else ""
        if isinstance(form, Keywords) and len(invalid.remainder.containers) == 1:
            return f"{form.separator * has_members}{key}=" if UNQUOTED_KEY.fullmatch(key) else ""
        quoted = repr(key) if isinstance(form, Keywords) else json.dumps(key, ensure_ascii=False)
        return f"{', ' * has_members}{quoted}:"

    def _to_placeholder_offset(self, start: int, decoded_length: int) -> int:
        return start + self._detokenizer.to_placeholder_length(self._text[start:], decoded_length)

    def _complete_marker(self, offset: int, marker: str) -> tuple[int, str]:
        """Return the offset after the prefix of `marker` that is at `offset`, and the rest of `marker`."""
        length = max(n for n in range(len(marker) + 1) if self._text.startswith(marker[:n], offset))
        return offset + length, marker[length:]

    def _fill_marker(self, marker: str, **slots: str) -> str:
        runs = fill_marker_slots(marker, self._syntax.call.escapes, **slots)
        return "".join(
            text if is_value else self._detokenizer.to_placeholders(text) for text, is_value in runs
        )


def _exclude_optional_keys(state: PartialJsonState, keys: list[str]) -> PartialJsonState:
    """Return `state` with the optional ones of `keys` listed as present, so that a grammar omits them."""
    if not (keys and isinstance(root := state.containers[0], OpenObject)):
        return state
    optional_keys = (key for key in keys if key not in root.schema.get("required", ()))
    return replace(
        state, containers=(replace(root, keys=(*optional_keys, *root.keys)), *state.containers[1:])
    )


class TruncatedOutput(Struct, frozen=True):
    """The `ids` before `offset`, which a resume keeps."""

    offset: int
    ids: list[int]
    partial_token_text: str  # if `offset` is inside a token, that token's placeholder text before it


class TokenOffsetMap:
    """Maps the parser's offsets to token indices. It is built only for a fault, at no per-token cost."""

    def __init__(
        self, detokenizer: Detokenizer, generation_prompt: str, ids: list[int], injected: list[int]
    ) -> None:
        decoder = IncrementalDetokenizer(detokenizer)
        parts = [generation_prompt]
        self._ids = ids
        self._injected = injected
        # The token boundaries that are also character boundaries.
        self._offsets, self._counts = [len(generation_prompt)], [0]
        length = len(generation_prompt)
        for count, token_id in enumerate(ids, 1):
            parts.append(decoder.decode(token_id))
            length += len(parts[-1])
            if not decoder.pending:
                self._offsets.append(length)
                self._counts.append(count)
        self.text = "".join(parts)

    def truncate(self, offset: int) -> TruncatedOutput:
        """Return the ids before `offset`. Encoding the text again could change them and miss the engine's
        cache.
        """
        offset = max(offset, self._offsets[0])
        boundary = bisect_right(self._offsets, offset) - 1
        return TruncatedOutput(
            offset, self._ids[: self._counts[boundary]], self.text[self._offsets[boundary] : offset]
        )

    def get_offset(self, token_count: int) -> int:
        """Return the first character boundary that follows at least `token_count` tokens."""
        return self._offsets[min(bisect_left(self._counts, token_count), len(self._offsets) - 1)]

    def count_tokens_from(self, offset: int) -> int:
        """Return the number of tokens from `offset` to the end, excluding injected ones."""
        count = self._counts[max(0, bisect_right(self._offsets, offset) - 1)]
        return len(self._ids) - count - (len(self._injected) - bisect_left(self._injected, count))
