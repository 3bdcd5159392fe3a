"""Moonshot's Kimi K3 and K3.1, based on K3's revised encoder. The `syntax` module has a sample output."""

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.kimi_k3.contract import (
    TOP_P,
    apply_fixed_sampling,
    check_contract,
    check_sampling,
)
from turnwright.models.families.kimi_k3.encoder import KimiK3Encoder
from turnwright.models.families.kimi_k3.syntax import SYNTAX
from turnwright.models.family import Family, ModelFormat
from turnwright.renderer.thinking import ThinkingModes
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.request import Request, RequestDefaults, Sampling
from turnwright.types.settings import TurnSettings

# The system note lists `medium` for both models, but K3's encoder rejects it.
_K3_THINKING = ThinkingModes(efforts=("low", "high", "max"), default_effort="max")
_K31_THINKING = ThinkingModes(efforts=("low", "medium", "high", "max"), default_effort="max")
_DEFAULTS = RequestDefaults(sampling=Sampling(temperature=1.0, top_p=TOP_P))


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    if settings.sampling_policy:
        try:
            check_sampling(settings.defaults.sampling)
        except RequestError as error:
            raise SetupError(f"--defaults would fail every request: {error}") from error

    thinking = _K31_THINKING if checkpoint.model_type == "kimi_k31" else _K3_THINKING

    def apply_policy(request: Request) -> Request:
        check_contract(request)
        return thinking.resolve_request(
            apply_fixed_sampling(request) if settings.sampling_policy else request
        )

    return ModelFormat(
        syntax=SYNTAX,
        policy=apply_policy,
        render=KimiK3Encoder(checkpoint).render,
        defaults=_DEFAULTS,
        context=1_048_576,
        always_streams_usage=True,
        warnings=("Kimi K3 runs no chat template, so this one is unused.",) if checkpoint.template else (),
    )


FAMILY = Family(
    name="kimi-k3",
    models="Kimi K3 and K3.1",
    fit=_build_format,
    model_types=("kimi_k3", "kimi_k31"),
    syntax=SYNTAX,
    thinking="on or off; low, high, max; K3.1 also medium",
    images="all",
)
