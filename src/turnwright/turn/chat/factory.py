"""Creates chat-mode attempts: the sampling parameters, the tools and the retry note of each request."""

import json

from msgspec.structs import replace

from turnwright.turn.attempt import TurnState
from turnwright.turn.chat.attempt import (
    NOTE_PREFIX,
    STREAM_INTERRUPTED,
    Candidate,
    ChatAttempt,
    EndpointRequest,
    RetryHistory,
)
from turnwright.turn.chat.syntax_registry import SyntaxRegistry
from turnwright.turn.chat.text_parser import RepeatedAmbiguities, ValidationContext
from turnwright.turn.chat.validation import MISSING_CALL, validate_response
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.event_buffer import EventBuffer, FaultLog
from turnwright.turn.output_processor import AmbiguitiesWithoutRetry, ArgumentsError
from turnwright.turn.repetition import REPETITION
from turnwright.turn.result import EMPTY_OUTPUT, AttemptResult, OutputError
from turnwright.turn.retry import CHAT_MODE_RULES, RetryPolicy
from turnwright.turn.sampling import RETRY_TEMPERATURE, build_sampling_params, reseed_for_retry
from turnwright.turn.stalls import LEAD_IN
from turnwright.types.errors import EngineError
from turnwright.types.request import Message, Request
from turnwright.types.settings import TurnSettings

_CONTINUATION_INSTRUCTION = "Continue your last reply with valid tool calls, and write no other text."
_ERRORS_WITHOUT_NOTE = (EMPTY_OUTPUT, LEAD_IN, REPETITION, STREAM_INTERRUPTED)


class ChatAttemptFactory:
    """The `AttemptFactory` of the choice at `choice_index` in chat mode.

    `streams` is whether the client receives text before the turn ends. `starts_in_reasoning` is whether an
    earlier response has shown that the endpoint's prompt opens the reasoning.
    """

    def __init__(
        self,
        registry: SyntaxRegistry,
        constraints: RequestConstraints,
        settings: TurnSettings,
        choice_index: int = 0,
        *,
        streams: bool = True,
        starts_in_reasoning: bool = False,
    ) -> None:
        request, policy = constraints.request, RetryPolicy(settings, CHAT_MODE_RULES)
        self.state = TurnState(settings, EventBuffer(hides_reasoning=False), FaultLog(), policy)
        if not choice_index:
            self.state.faults.extend(request.omissions)
        ambiguities = RepeatedAmbiguities() if policy.can_retry else AmbiguitiesWithoutRetry()
        self._context = ValidationContext(registry, constraints, settings, ambiguities, starts_in_reasoning)
        sampling = replace(request.sampling, seed=build_sampling_params(request, choice_index).seed)
        self._request = replace(request, sampling=sampling, choices=1)
        self._history = RetryHistory()
        self._streams = streams

    def create_first(self) -> ChatAttempt:
        return self._create_attempt(EndpointRequest(self._request))

    def create_retry(self, previous: ChatAttempt) -> ChatAttempt:
        error, attempt_count = previous.error, self.state.attempt_count
        assert error
        # A retry that still violates the schema never replaces the fallback, even if it is repeated.
        if not (self._history.fallback and isinstance(error, ArgumentsError) and error.is_schema_mismatch):
            ambiguities = RepeatedAmbiguities({*self._context.ambiguities, *error.ambiguities})
            self._context = replace(self._context, ambiguities=ambiguities)
        if previous.is_fallback_candidate:
            self._history.fallback = self._history.fallback or self._validate_as_fallback(previous)
        request = replace(self._request, max_tokens=previous.remaining_tokens)
        request = _remove_disallowed_tools(_reseed_request(request, attempt_count))
        if error is REPETITION and (temperature := request.sampling.temperature) is not None:
            sampling = replace(request.sampling, temperature=max(temperature, RETRY_TEMPERATURE))
            request = replace(request, sampling=sampling)
        note = _build_retry_note(request, error, attempt_count)
        if content := self.state.events.content.text:
            # Some endpoints reject or ignore a final assistant message, so a second retry asks in words.
            is_repeated = bool(previous.emitter.continued_content)
            note = f"{NOTE_PREFIX} after its text ({error.detail}).]" if is_repeated else ""
            request = _add_continuation(request, content, with_instruction=is_repeated)
        return self._create_attempt(EndpointRequest(request, note))

    def create_fallback(self, previous: ChatAttempt) -> ChatAttempt:
        assert self._history.fallback
        previous.early_result = AttemptResult(previous.deliver_candidate(self._history.fallback))
        return previous

    def create_recovery(self, previous: ChatAttempt, error: EngineError) -> ChatAttempt:
        """Return `previous` as failed, because an endpoint cannot continue a partial response."""
        previous.early_result = previous.fail(error)
        return previous

    def _validate_as_fallback(self, attempt: ChatAttempt) -> Candidate | None:
        """Return the response of `attempt` with each well-formed call accepted, or None if one is not."""
        context, received = self._context, attempt.received
        while True:
            validated = validate_response(
                context, received.build_response(), received.content_before_calls, truncated=False
            )
            error = validated.error
            if not (error and error.is_well_formed) or context.ambiguities.issuperset(error.ambiguities):
                return None if error else Candidate(attempt.emitter, validated)
            ambiguities = RepeatedAmbiguities({*context.ambiguities, *error.ambiguities})
            context = replace(context, ambiguities=ambiguities)

    def _create_attempt(self, request: EndpointRequest) -> ChatAttempt:
        return ChatAttempt(self.state, self._context, self._history, request, streams=self._streams)


def _add_continuation(request: Request, content: str, *, with_instruction: bool) -> Request:
    """Return `request` with the streamed `content` as the start of the assistant's message."""
    *messages, last = request.messages
    if last.partial:
        return replace(request, messages=(*messages, replace(last, parts=(last.text + content,))))
    messages += last, Message("assistant", (content,))
    if with_instruction:
        messages.append(Message("user", (_CONTINUATION_INSTRUCTION,)))
    return replace(request, messages=tuple(messages))


def _reseed_request(request: Request, attempt_count: int) -> Request:
    """Return `request` with a new seed and a non-zero temperature, if its sampling was deterministic."""
    sampling, params = request.sampling, build_sampling_params(request, 0)
    if params.temperature and sampling.seed is None:
        return request
    params = reseed_for_retry(params, attempt_count)
    seed = (params.seed or 0) % 2**31  # Ollama and others accept only a 32-bit seed
    temperature = params.temperature if sampling.temperature == 0 else sampling.temperature
    return replace(request, sampling=replace(sampling, seed=seed, temperature=temperature))


def _remove_disallowed_tools(request: Request) -> Request:
    """Return `request` with only the tools that `tool_choice` allows, since some endpoints ignore it."""
    choice = request.tool_choice
    if not (choice.name or choice.mode == "none"):
        return request
    tools = tuple(tool for tool in request.all_tools if tool.name == choice.name)
    return replace(
        request, tools=tools, messages=tuple(replace(message, tools=()) for message in request.messages)
    )


def _build_retry_note(request: Request, error: OutputError, attempt_count: int) -> str:
    """Return a note that describes `error` to the model, if it ignored a request field or failed twice."""
    if error.kind == "response-format" and (response_format := request.response_format):
        advice = "Answer with nothing but a JSON object"
        advice += (
            f" that fits this schema: {json.dumps(response_format.schema)}" if response_format.schema else "."
        )
    elif error.kind == MISSING_CALL.kind:
        advice = f"Reply with a call to {request.tool_choice.name or 'one of the tools'}."
    elif attempt_count > 1 and error not in _ERRORS_WITHOUT_NOTE and not error.ambiguities:
        advice = "None of its calls was run. Reply again in full, with valid calls."
    else:
        return ""
    return f"{NOTE_PREFIX} ({error.detail}). {advice}]"
