"""The registry of model families, and the selection of one for a checkpoint."""

from dataclasses import replace

from turnwright.checkpoint import Checkpoint, CheckpointFiles
from turnwright.models.detection.round_trip import check_round_trip, find_missing_stops
from turnwright.models.families import (
    deepseek_dsml,
    deepseek_v31,
    generic,
    glm,
    gpt_oss,
    kimi_k2,
    kimi_k3,
    mimo,
    minimax_m2,
    minimax_m3,
    qwen3,
    qwen4,
    qwen_xml,
)
from turnwright.models.family import Family, ModelFormat
from turnwright.models.plugins import load_plugins
from turnwright.types.errors import SetupError
from turnwright.types.settings import TurnSettings

_BUILT_IN = (
    kimi_k3.FAMILY,
    kimi_k2.FAMILY,
    mimo.FAMILY,
    qwen3.FAMILY,
    qwen_xml.FAMILY,
    qwen4.FAMILY,
    glm.FAMILY,
    deepseek_v31.FAMILY,
    deepseek_dsml.V32_FAMILY,
    deepseek_dsml.V4_FAMILY,
    deepseek_dsml.V41_FAMILY,
    minimax_m2.FAMILY,
    minimax_m3.FAMILY,
    gpt_oss.FAMILY,
    generic.FAMILY,
)


def list_families() -> list[Family]:
    """Return all families. Plugins come first, so that one can override a built-in family or its name."""
    plugins = load_plugins()
    names = {family.name for family in plugins}
    return [*plugins, *(family for family in _BUILT_IN if family.name not in names)]


def get_family(name: str) -> Family:
    """Return the family called `name`, or raise SetupError."""
    families = {family.name: family for family in list_families()}
    if name not in families:
        raise SetupError(f"There is no family named {name!r}. Choose one of: {', '.join(families)}.")
    return families[name]


def choose_family(checkpoint: CheckpointFiles, name: str | None = None) -> Family:
    """Select the family for `checkpoint` by `name`, else by `model_type`, else by its chat template.

    A model type names an architecture, which several formats can share. So a family that matches by type is
    skipped if it does not recognize the checkpoint's template and another family does.
    """
    if name is not None:
        return get_family(name)
    families = list_families()
    template = checkpoint.template or ""
    by_type = [family for family in families if checkpoint.model_type in family.model_types]
    by_template = [family for family in families if family.knows_template and family.knows_template(template)]
    by_both = [family for family in by_type if family.knows_template is None or family in by_template]
    return next(iter([*by_both, *by_template, *by_type]), None) or get_family(generic.FAMILY.name)


def resolve_family_and_format(
    checkpoint: Checkpoint, name: str | None, settings: TurnSettings
) -> tuple[Family, ModelFormat]:
    """Return the family and format for `checkpoint`, after a round-trip check against its template.

    A format that fails is replaced by a detected format that fails in fewer parts, unless `name` requested
    the family. A format that `Family.fit` has already checked, such as a detected one, is not checked again.
    """
    family = choose_family(checkpoint, name)
    model_format = family.fit(checkpoint, settings)
    if name is not None and (warning := _build_mismatch_warning(checkpoint, family)):
        model_format = replace(model_format, warnings=(*model_format.warnings, warning))
    if (
        model_format.round_trip_failures is not None
        or family.knows_template is None
        or not checkpoint.template
    ):
        return family, model_format
    model_format = check_round_trip(checkpoint, model_format)
    failures = model_format.round_trip_failures or ()
    # A detected format would hide the warning that the tokenizer belongs to another model.
    if failures and name is None and not find_missing_stops(checkpoint, model_format.syntax):
        derived = generic.FAMILY.fit(checkpoint, settings)
        if {failure.part for failure in derived.round_trip_failures or ()} < {
            failure.part for failure in failures
        }:
            rejected = {"rejected": f"{family.name}, since {failures[0].reason}"}
            return generic.FAMILY, replace(derived, startup_info=derived.startup_info | rejected)
    prefix = f"The checkpoint failed the round-trip check for the family {family.name}"
    warnings = (f"{prefix}: {failure.explanation}" for failure in failures)
    return family, replace(model_format, warnings=(*model_format.warnings, *warnings))


def _build_mismatch_warning(checkpoint: Checkpoint, family: Family) -> str | None:
    """Return a warning if the requested `family` differs from the one detected for `checkpoint`."""
    detected = choose_family(checkpoint)
    if family.knows_template is None or family.knows_template(checkpoint.template or ""):
        return None
    if detected.name in (family.name, generic.FAMILY.name):
        return None
    return f"This checkpoint looks like {detected.name}, not {family.name}. Remove --family {family.name}."
