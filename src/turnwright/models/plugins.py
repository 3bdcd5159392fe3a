"""Loading and validation of plugin families, so that an error in one is reported at start-up."""

from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from types import UnionType

from turnwright.checkpoint import Checkpoint
from turnwright.models.family import Family, ModelFormat, RoundTripFailure
from turnwright.types.errors import SetupError
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import ArgumentForm, Block, Call, Syntax, Tagged

ENTRY_POINTS = "turnwright.families"


@cache
def load_plugins() -> tuple[Family, ...]:
    """Return the families registered under the entry-point group `ENTRY_POINTS`."""
    return tuple(map(_load_entry_point, metadata.entry_points(group=ENTRY_POINTS)))


def _load_entry_point(entry: metadata.EntryPoint) -> Family:
    package = entry.dist.name if entry.dist else entry.module
    try:
        family = entry.load()
        if not isinstance(family, Family):
            raise TypeError(f"{entry.value} is not a Family")
        _check_tuple("model_types", family.model_types, str)
        if family.syntax:
            _check_syntax(family.syntax)
    except Exception as error:  # another package's code may raise anything
        raise _build_load_error(entry.name, package, error) from error
    return replace(family, fit=partial(_build_validated_format, family, package))


def _build_validated_format(
    family: Family, package: str, checkpoint: Checkpoint, settings: TurnSettings
) -> ModelFormat:
    try:
        model_format = family.fit(checkpoint, settings)
        _check_syntax(model_format.syntax)
    except SetupError:
        raise
    except Exception as error:
        raise _build_load_error(family.name, package, error) from error
    if model_format.syntax.stops and checkpoint.vocabulary.special_token_ids.keys().isdisjoint(
        model_format.syntax.stops
    ):
        warning = (
            f"None of the `stops` of the family {family.name}, {model_format.syntax.stops}, is a "
            "special token of this checkpoint. Correct `Syntax.stops`."
        )
        # No turn can end, so the round-trip check would fail in every part and hide the cause.
        failure = RoundTripFailure("answer", "none of its `stops` is a special token")
        startup_fields = model_format.startup_info | {"unchecked": "reasoning and calls (no turn can end)"}
        return replace(
            model_format,
            warnings=(*model_format.warnings, warning),
            round_trip_failures=(failure,),
            startup_info=startup_fields,
        )
    return model_format


def _build_load_error(name: str, package: str, error: Exception) -> SetupError:
    return SetupError(f"The family {name!r} cannot be loaded ({error!r}). Upgrade or uninstall {package}.")


def _check_syntax(syntax: Syntax) -> None:
    call = syntax.call
    blocks = [block for block in (syntax.reasoning, syntax.content, syntax.section) if block is not None]
    if not isinstance(call, Call) or not all(isinstance(block, Block) for block in blocks):
        raise TypeError("call must be a Call, and reasoning, content and section each a Block or None")
    _check_tuple("stops", syntax.stops, str)
    _check_tuple("call.arguments", call.arguments, ArgumentForm)
    owners: list[Block | Call] = [call, *blocks]
    for owner in owners:
        _check_tuple("tolerated_opens", owner.tolerated_opens, str)
        _check_tuple("tolerated_closes", owner.tolerated_closes, str)
    if not call.arguments or not all("{name}" in marker for marker in (call.open, *call.tolerated_opens)):
        raise ValueError("call.arguments must not be empty, and call.open must contain {name}")
    if any(isinstance(form, Tagged) and form.open.count("{key}") != 1 for form in call.arguments):
        raise ValueError("Tagged.open must contain {key} exactly once")


def _check_tuple(field: str, value: object, kind: type | UnionType) -> None:
    """Raise TypeError unless `value` is a tuple or list of `kind`. `field` names it in the message.

    Without its comma, `("a")` is a string, which would be iterated one character at a time.
    """
    if not isinstance(value, tuple | list) or not all(isinstance(item, kind) for item in value):
        raise TypeError(f"{field} must be a tuple, such as (x,), of the documented types, not {value!r}")
