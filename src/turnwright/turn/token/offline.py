"""Parses a complete output without an engine or a prompt."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.tokenizer.vocabulary import MAX_PADDING_TOKENS
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.token.context import TokenTurnConfig
from turnwright.turn.token.factory import TokenAttemptFactory
from turnwright.turn.turn import Turn
from turnwright.types.events import Event
from turnwright.types.generation import EngineFinish
from turnwright.types.prompt import EncodedPrompt, TokenIds
from turnwright.types.request import Request, ThinkingConfig
from turnwright.types.settings import TurnSettings


def collect_stop_ids(compiled: CompiledSyntax, checkpoint_stop_ids: Iterable[int]) -> tuple[int, ...]:
    """Return the syntax's stop ids and `checkpoint_stop_ids`, without any that is a marker inside a turn."""
    special_tokens = compiled.detokenizer.vocabulary.special_token_ids
    syntax_stop_ids = {special_tokens[stop] for stop in compiled.syntax.stops if stop in special_tokens}
    return tuple(sorted(syntax_stop_ids | (set(checkpoint_stop_ids) - compiled.detokenizer.marker_ids)))


def parse_offline(
    compiled: CompiledSyntax,
    stop_ids: tuple[int, ...],
    request: Request,
    generation_prompt: str,
    ids: Sequence[int],
    finish_reason: Literal["stop", "length"],
) -> list[Event]:
    """Return the events for `ids`. `generation_prompt` is the text of the markers that end the prompt."""
    vocabulary = compiled.detokenizer.vocabulary
    request = replace(request, thinking=ThinkingConfig(), max_tokens=None)
    config = TokenTurnConfig(
        compiled=compiled,
        stop_ids=stop_ids,
        settings=TurnSettings(max_resumes=0),
        engine=None,
        context=len(ids) + 1,
        id_limit=vocabulary.size + MAX_PADDING_TOKENS,
    )
    prompt = EncodedPrompt(request, TokenIds(0, b""), tuple(vocabulary.split(generation_prompt)), (), 0, 0)
    turn = Turn(TokenAttemptFactory(config, prompt, RequestConstraints.from_request(request)))
    turn.start_attempt()
    return turn.attempt.feed(ids) + turn.end(EngineFinish(finish_reason))
