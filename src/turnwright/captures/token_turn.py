"""Capture and replay of a faulty turn on a token engine, without the engine or the checkpoint.

A capture contains the template, the special tokens and the bytes of each generated id, which is all that a
turn reads from a checkpoint. docs/deployment.md describes the fields.
"""

import re
import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.renderer.images.token_counts import compute_reserved_length
from turnwright.tokenizer import Vocabulary
from turnwright.tokenizer.tokenizer import AddedToken, Tokenizer
from turnwright.turn.token.attempt import TokenAttempt
from turnwright.turn.turn import Turn
from turnwright.types.errors import EngineError, EngineErrorKind, SetupError
from turnwright.types.events import Event, Fault, Finish
from turnwright.types.generation import EngineCapabilities, EngineFinish, SamplingParams
from turnwright.types.prompt import EncodedPrompt, TokenIds
from turnwright.types.request import JsonObject, Request, RequestDefaults, get_options
from turnwright.types.settings import TurnSettings

FORMAT = "turnwright-capture"
VERSION = 1

ATTEMPT_BYTES = 512  # the objects of one attempt in a snapshot

_UNLIMITED_CONTEXT = 2**40


class CapturedAttempt(Struct, frozen=True):
    text: str  # for human readers; a replay reads `ids`
    ending: Literal["stop", "length"] | EngineErrorKind | None
    ids: list[int]


class CapturedCheckpoint(Struct, frozen=True, kw_only=True):
    model_type: str | None
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]
    template: str | None
    tool_template: str | None
    vocabulary_size: int
    controls: dict[str, int]
    special_ids: frozenset[int]
    token_bytes: dict[int, bytes]


class TokenCapture(Struct, frozen=True, kw_only=True):
    format: str
    version: int
    time: int
    request_id: str
    model: str
    family: str
    outcome: str
    faults: tuple[Fault, ...]
    attempts: list[CapturedAttempt]
    api: str
    request: JsonObject
    room_tokens: int  # the context tokens remaining after the prompt
    settings: TurnSettings
    engine: EngineCapabilities
    checkpoint: CapturedCheckpoint


class CaptureContext(Struct, frozen=True, kw_only=True):
    """The data shared by all turns of one request. It has no reference to the request's messages."""

    request_id: str
    api: str
    model: LoadedModel
    engine: EngineCapabilities
    options: RequestDefaults  # with the family's policy and all defaults applied
    prompt_ids: TokenIds
    generation_prompt_tokens: int
    context_length: int | None  # None in a replay, if the engine reported none
    remaining_tokens: int  # of the context, after the prompt

    @classmethod
    def from_prompt(
        cls, request_id: str, api: str, model: LoadedModel, engine: EngineCapabilities, prompt: EncodedPrompt
    ) -> CaptureContext:
        length = model.get_context_length(engine)
        return cls(
            request_id=request_id,
            api=api,
            model=model,
            engine=engine,
            options=get_options(prompt.request),
            prompt_ids=prompt.ids,
            generation_prompt_tokens=model.vocabulary.encode_segments(
                prompt.opening, prompt.request.cache_salt
            ).count,
            context_length=length,
            remaining_tokens=length - compute_reserved_length(prompt, engine, length),
        )


class TokenAttemptSnapshot(Struct, frozen=True):
    prefix_ids: TokenIds  # the kept and injected output that it continues
    injected_indices: tuple[int, ...]  # in `prefix_ids`
    ids: TokenIds
    end_reason: Literal["stop", "length"] | EngineErrorKind | None
    max_tokens: int
    sampling: SamplingParams
    has_grammar: bool


class TokenTurnSnapshot(Struct, frozen=True):
    """The token ids of a turn, without its parser state. Captures and the inspector are built from it."""

    context: CaptureContext
    attempts: list[TokenAttemptSnapshot]
    output_ids: TokenIds  # the output that the turn ended with

    @classmethod
    def from_turn(cls, context: CaptureContext, turn: Turn[TokenAttempt]) -> TokenTurnSnapshot:
        attempts = [
            TokenAttemptSnapshot(
                attempt.request.kept,
                tuple(attempt.reader.injected_indices),
                TokenIds.from_ids(attempt.received_ids),
                attempt.ending,
                attempt.request.max_tokens,
                attempt.request.sampler,
                attempt.has_grammar,
            )
            for attempt in turn.attempts
        ]
        return cls(context, attempts, TokenIds.from_ids(turn.attempt.reader.ids))

    @property
    def model_name(self) -> str:
        return self.context.model.name

    def count_bytes(self, *, includes_prompt: bool) -> int:
        """Return the approximate size in memory. All choices of a request share one prompt."""
        size_bytes = len(self.output_ids.joined) + includes_prompt * len(self.context.prompt_ids.joined)
        for attempt in self.attempts:
            size_bytes += ATTEMPT_BYTES + len(attempt.prefix_ids.joined) + len(attempt.ids.joined)
        return size_bytes

    def build_capture(self, body: JsonObject, finish: Finish) -> TokenCapture:
        return _build_capture(self, body, finish)


def get_outcome(finish: Finish) -> str:
    """Return the failure code of `finish`, or its finish reason if it did not fail."""
    return finish.failure.code if finish.failure else finish.reason


def _build_capture(turn: TokenTurnSnapshot, body: JsonObject, finish: Finish) -> TokenCapture:
    context, model = turn.context, turn.context.model
    checkpoint, vocabulary = model.checkpoint, model.vocabulary
    attempts = [
        CapturedAttempt(vocabulary.decode(ids := attempt.ids.tolist()), attempt.end_reason, ids)
        for attempt in turn.attempts
    ]
    generated = {token_id for attempt in attempts for token_id in attempt.ids}
    return TokenCapture(
        format=FORMAT,
        version=VERSION,
        time=int(time.time()),
        request_id=context.request_id,
        model=model.name,
        family=model.family.name,
        outcome=get_outcome(finish),
        faults=finish.faults,
        attempts=attempts,
        api=context.api,
        request=body,
        room_tokens=context.remaining_tokens,
        settings=model.settings,
        engine=context.engine,
        checkpoint=CapturedCheckpoint(
            model_type=checkpoint.model_type,
            special_tokens=checkpoint.special_tokens,
            stop_ids=checkpoint.stop_ids,
            template=checkpoint.template,
            tool_template=checkpoint.tool_template,
            vocabulary_size=vocabulary.size,
            controls=dict(vocabulary.special_token_ids),
            special_ids=vocabulary.flagged_special_ids,
            token_bytes={token_id: vocabulary.token_bytes(token_id) for token_id in generated},
        ),
    )


def read_capture(text: str) -> TokenCapture | None:
    """Decode `text` as a token capture, or return None if it is not one.

    Raise SetupError if it is malformed or has an unsupported version.
    """
    return decode_capture(text, TokenCapture, FORMAT, VERSION)


def decode_capture[Record: Struct](
    text: str, record_type: type[Record], format: str, version: int
) -> Record | None:
    # Match before decoding, so that a truncated capture is not parsed as raw model output.
    if not (text.lstrip().startswith("{") and re.search(rf'"format"\s*:\s*"{format}"', text)):
        return None
    try:
        fields = msgspec.json.decode(text)
        if fields.get("format") != format:
            return None
        if fields.get("version") != version:
            raise SetupError(
                f"The capture has version {fields.get('version')}, but only version {version} is supported. "
                "Use the release of Turnwright that wrote it."
            )
        return msgspec.convert(fields, record_type, str_keys=True)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"The capture is malformed ({error}). Copy the file again.") from None


def rebuild_prompt(
    capture: TokenCapture, request: Request, family: str | None = None
) -> tuple[LoadedModel, EncodedPrompt]:
    """Return a model built from `capture`, and its prompt for `request`, with one token per byte of text.

    `request` is the parsed `capture.request`, and `family` overrides the captured family.
    """
    model = LoadedModel(
        _rebuild_checkpoint(capture), family or capture.family, replace(capture.settings, context=None)
    )
    # Images affect only the prompt, and remote ones cannot be loaded again.
    messages = tuple(replace(message, parts=(message.text,)) for message in request.messages)
    return model, model.encode_prompt(replace(request, messages=messages), capture.engine)


def replay_token_turn(
    capture: TokenCapture, request: Request, family: str | None = None
) -> tuple[TokenTurnSnapshot, list[Event]]:
    """Replay the token ids of `capture`, and return the turn and its events. See `rebuild_prompt`."""
    model, prompt = rebuild_prompt(capture, request, family)
    context = replace(
        CaptureContext.from_prompt(capture.request_id, capture.api, model, capture.engine, prompt),
        context_length=capture.engine.context,
        remaining_tokens=capture.room_tokens,
    )
    prompt = replace(prompt, length=_UNLIMITED_CONTEXT - capture.room_tokens)
    turn = model.create_turns(prompt, replace(capture.engine, context=_UNLIMITED_CONTEXT))[0]
    events = _feed_attempts(turn, capture)
    return TokenTurnSnapshot.from_turn(context, turn), events


def _feed_attempts(turn: Turn[TokenAttempt], capture: TokenCapture) -> list[Event]:
    events: list[Event] = []
    recorded = capture.attempts[::-1]
    kept_counts = iter(_count_kept_tokens(capture))
    previous_ids: list[int] = []  # the output that the recorded resume kept
    while running := turn.start_attempt():
        if not recorded:
            return events + turn.fail(
                EngineError("rejected", "The capture has no further entry in `attempts`.")
            )
        attempt = recorded.pop()
        # The release that wrote the capture may have kept tokens that this one generates again.
        kept_ids = running.request.kept.tolist()
        missing_ids = previous_ids[len(kept_ids) :] if previous_ids[: len(kept_ids)] == kept_ids else []
        events += running.feed(missing_ids + attempt.ids)
        kept_count = next(kept_counts, -1)
        previous_ids = kept_ids + missing_ids + attempt.ids[:kept_count] if kept_count >= 0 else []
        match attempt.ending:
            case None:
                events += turn.end(None)
            case "stop" | "length":
                events += turn.end(EngineFinish(attempt.ending))
            case error_kind:
                error = EngineError(error_kind, f"The engine failed ({error_kind}).")
                events += turn.recover(error) if recorded else turn.fail(error)
    return events + turn.take_events()


def _count_kept_tokens(capture: TokenCapture) -> list[int]:
    """Return how many of each attempt's tokens its resume kept. Negative if the cut preceded them all."""
    resumes = [fault for fault in capture.faults if fault.action in ("resumed", "forced")]
    if len(resumes) != len(capture.attempts) - 1:
        return []
    last_indexes = [-1, *(fault.token_index for fault in resumes)]
    return [
        fault.token_index - previous_index - fault.discarded_tokens
        for fault, previous_index in zip(resumes, last_indexes, strict=False)
    ]


def _rebuild_checkpoint(capture: TokenCapture) -> Checkpoint:
    """Build a minimal checkpoint from `capture`.

    Text that the turn injects is encoded as one id per byte, numbered after the real vocabulary.
    """
    saved = capture.checkpoint
    size = saved.vocabulary_size
    token_bytes = saved.token_bytes | {size + byte: bytes([byte]) for byte in range(256)}
    tokenizer = Tokenizer(
        encode=lambda text: [[size + byte for byte in text.encode()]],
        token_bytes=lambda token_id: token_bytes.get(token_id, b""),
        size=size + 256,
        special_tokens=tuple(
            AddedToken(token_id, token_text, token_id in saved.special_ids)
            for token_text, token_id in saved.controls.items()
        ),
    )
    return Checkpoint(
        name=capture.model,
        directory=Path(),
        config={"model_type": saved.model_type},
        generation_config={"eos_token_id": list(saved.stop_ids)},
        preprocessor_config={},
        tokenizer_config=saved.special_tokens,
        template=saved.template,
        tool_template=saved.tool_template,
        vocabulary=Vocabulary(tokenizer),
    )
