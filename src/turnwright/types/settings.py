"""The server settings that control how turns run. Captures store them, so each JSON key is fixed."""

from typing import Literal

from msgspec import Struct, field

from turnwright.types.generation import EngineCapabilities
from turnwright.types.request import RequestDefaults

GrammarMode = Literal["strict", "all", "off"]


class TurnSettings(Struct, frozen=True, kw_only=True):
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    grammar: GrammarMode | None = None  # None is "strict", or "off" if that is the engine's default
    sampling_policy: bool = True  # enforce the vendor's sampling constraints, if any
    effort_hint: bool = False  # add a prompt instruction for high effort, if the model has no effort levels
    schema_in_prompt: bool | None = None  # if the template cannot render it; None is the family's default
    context: int | None = None  # for an engine that reports no context length, or to lower it
    unknown_fields: Literal["ignore", "refuse"] = "ignore"
    reasoning_field: Literal["both", "reasoning_content", "reasoning"] = "both"  # in a Chat response

    repair: bool = True
    resume: Literal["all", "strict", "off"] = "all"  # "strict" forwards invalid non-strict tool calls
    max_resumes: int = 2
    resume_timeout: float = field(name="resume_seconds", default=300.0)  # for a resume's first token
    storm_repeats: int = 16
    max_calls: int = 128

    # A cold million-token prefill can take over an hour.
    first_token_timeout: float = field(name="first_token_seconds", default=7200.0)
    between_tokens_timeout: float = field(name="between_tokens_seconds", default=120.0)
    # For an engine to restart after it failed during generation.
    engine_wait_timeout: float = field(name="engine_wait_seconds", default=10.0)

    def get_grammar_mode(self, engine: EngineCapabilities) -> GrammarMode:
        """Return the effective grammar mode for an engine with the capabilities `engine`."""
        if not engine.grammar:
            return "off"
        return self.grammar or ("strict" if engine.grammar_by_default else "off")
