"""The configuration of one model and its engine."""

from pathlib import Path

from msgspec import Struct, field

from turnwright.types.settings import TurnSettings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ModelConfig(Struct, frozen=True, kw_only=True):
    """One model's checkpoint, names and engine. `settings` controls its turns."""

    model: str | None = None  # None for the engine's own model, or the demo model on the embedded engine
    revision: str | None = None
    served_model_name: str | None = None  # None for the checkpoint's name
    aliases: tuple[str, ...] = ()
    is_default: bool = True  # it serves any name that no other model has
    key: str = ""  # its key path in the config file, if any
    family: str | None = None
    chat_template: Path | None = None
    engine: str | None = None
    engine_api_key: str | None = None
    engine_args: tuple[str, ...] = ()  # for the llama-server that is started for a GGUF
    check_seconds: float = 10.0
    observe: bool = False
    settings: TurnSettings = field(default_factory=TurnSettings)
