"""`Family`, which recognizes checkpoints, and the `ModelFormat` that it builds for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from turnwright.checkpoint import Checkpoint
from turnwright.types.prompt import RenderedPrompt
from turnwright.types.request import Request, RequestDefaults
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Syntax

OutputPart = Literal["answer", "reasoning", "calls"]
_CONSEQUENCES: dict[OutputPart, str] = {
    "answer": "Content may contain markup.",
    "reasoning": "Reasoning arrives as content.",
    "calls": "Requests with tools are rejected.",
}


@dataclass(frozen=True, slots=True)
class RoundTripFailure:
    """A part of a format that failed the round-trip check, with the reason."""

    part: OutputPart
    reason: str

    @property
    def explanation(self) -> str:
        return f"{self.reason}. {_CONSEQUENCES[self.part]}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFormat:
    """The prompt renderer, output syntax and defaults of one checkpoint."""

    syntax: Syntax
    # Returns the request with its thinking settings resolved (`enabled` is a bool, `effort` a supported
    # level) and any sampling that depends on them. Raises RequestError for an unsupported request. It runs
    # after the server's defaults are applied, and before the family's.
    policy: Callable[[Request], Request]
    render: Callable[[Request], RenderedPrompt]
    defaults: RequestDefaults
    context: int | None = None  # used if the checkpoint's config has no context length
    # The vendor's default for a request after `policy`. It is used only on engines that penalize output
    # tokens alone, since penalizing prompt tokens too would degrade the output.
    presence_penalty: Callable[[Request], float | None] = lambda request: None
    always_streams_usage: bool = False
    warnings: tuple[str, ...] = ()  # shown at start-up
    round_trip_failures: tuple[RoundTripFailure, ...] | None = (
        None  # None if the format has not been checked yet
    )
    template_writes_calls: bool = True  # if false, history tool calls are rendered from `syntax`
    startup_info: dict[str, str] = field(default_factory=dict, hash=False)  # start-up lines, by their labels
    schema_in_prompt: bool = True  # false if the vendor's API adds no prompt text for a response format


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """A group of models that share a prompt format and output syntax."""

    name: str
    models: str  # the supported models, for display
    fit: Callable[[Checkpoint, TurnSettings], ModelFormat]
    model_types: tuple[str, ...] = ()
    knows_template: Callable[[str], bool] | None = None  # None for a family that runs no template
    # The remaining fields describe the family's newest model, for use without a checkpoint.
    syntax: Syntax | None = None
    thinking: str = "none"  # its thinking modes and effort levels, for display
    images: str = "none"  # the models that accept images, for display
