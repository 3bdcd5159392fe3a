"""The `Checkpoint` data classes, whose fields mirror the files of a Hugging Face repository."""

from dataclasses import dataclass, fields
from pathlib import Path

from turnwright.tokenizer import Vocabulary
from turnwright.types.request import JsonObject


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointFiles:
    """A checkpoint's configs and chat templates, without its vocabulary. A missing config is empty."""

    name: str  # the hub id, or the name of the directory or GGUF file
    directory: Path
    config: JsonObject
    generation_config: JsonObject
    preprocessor_config: JsonObject
    tokenizer_config: JsonObject
    template: str | None
    tool_template: str | None = None  # some vendors ship a second template, for requests with tools
    has_template_override: bool = False  # True if `--chat-template` overrides it
    hub_id: str | None = None
    gguf: Path | None = None  # the GGUF file whose header supplied these fields

    @property
    def model_type(self) -> str | None:
        return self.config.get("model_type")

    @property
    def context_length(self) -> int | None:
        lengths = (config.get("max_position_embeddings") for config in self._model_configs)
        return next((length for length in lengths if type(length) is int and length > 0), None)

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of each special token that is a template variable, such as `bos_token`, by name."""
        candidates = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self.tokenizer_config.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in candidates.items() if isinstance(text, str)}

    @property
    def _model_configs(self) -> tuple[JsonObject, JsonObject]:
        """The nested `text_config` of a multimodal model, followed by the top-level config."""
        return self.config.get("text_config") or {}, self.config


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint(CheckpointFiles):
    vocabulary: Vocabulary

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The EOS token ids of all configs, deduplicated. The value -1, which means "none", is excluded."""
        candidates = [config.get("eos_token_id") for config in (self.generation_config, *self._model_configs)]
        candidates.append(self.vocabulary.special_token_ids.get(self.special_tokens.get("eos_token", "")))
        ids = [
            token_id for entry in candidates for token_id in (entry if isinstance(entry, list) else [entry])
        ]
        return tuple(dict.fromkeys(token_id for token_id in ids if type(token_id) is int and token_id >= 0))


def build_checkpoint(files: CheckpointFiles, vocabulary: Vocabulary) -> Checkpoint:
    """Return a `Checkpoint` that combines the fields of `files` with `vocabulary`."""
    return Checkpoint(
        **{f.name: getattr(files, f.name) for f in fields(CheckpointFiles)}, vocabulary=vocabulary
    )
