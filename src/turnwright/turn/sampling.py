"""The sampling parameters of a choice and of its retries."""

from msgspec.structs import asdict, replace

from turnwright.types.generation import SamplingParams
from turnwright.types.request import Request

_SEED_MODULUS = 2**63
RETRY_TEMPERATURE = 0.7


def build_sampling_params(request: Request, choice_index: int) -> SamplingParams:
    """Return the explicit parameters of `request`. Each `choice_index` gets a different seed."""
    params = SamplingParams(
        **{name: value for name, value in asdict(request.sampling).items() if value is not None}
    )
    if params.seed is None or not choice_index:
        return params
    return replace(params, seed=(params.seed + choice_index) % _SEED_MODULUS)


def reseed_for_retry(params: SamplingParams, attempt_count: int) -> SamplingParams:
    """Return `params` with a new seed and a non-zero temperature, so that a retry samples other tokens."""
    if params.temperature and params.seed is None:
        return params
    seed = ((params.seed or 0) + 7919 * attempt_count) % _SEED_MODULUS
    return replace(params, seed=seed, temperature=params.temperature or RETRY_TEMPERATURE)


def raise_temperature(params: SamplingParams) -> SamplingParams:
    """Return `params` with at least `RETRY_TEMPERATURE`. At a lower one, a loop would start again."""
    return replace(params, temperature=max(params.temperature, RETRY_TEMPERATURE))
