"""Resolution of a request's thinking switch and effort against the modes that a model supports."""

from dataclasses import dataclass

from msgspec.structs import replace

from turnwright.types.errors import RequestError
from turnwright.types.request import Request

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingModes:
    on: bool = True
    off: bool = True
    on_by_default: bool = True
    adaptive: bool = False  # with no switch given, the prompt is a third one, and the model chooses
    efforts: tuple[str, ...] = ()
    default_effort: str | None = None

    def resolve_request(self, request: Request) -> Request:
        """Return `request` with its thinking settings resolved. Any effort value is accepted.

        Raise RequestError if thinking is enabled and the model does not support it.
        """
        enabled, effort = request.thinking.enabled, request.thinking.effort
        if enabled is None:
            enabled = self.on and (self.on_by_default or effort is not None)
        if enabled and not self.on:
            raise RequestError(
                "`thinking` is enabled, but this model cannot think. Disable it or omit it.",
                "thinking",
            )
        thinking = replace(request.thinking, enabled=enabled)
        if self.adaptive and request.thinking.enabled is None and effort is None:
            thinking = replace(thinking, left_to_model=True)
        if not enabled and not self.off:
            # Clients disable thinking for titles and summaries with any model, so this must not fail.
            thinking = replace(thinking, enabled=True, hidden=True)
            effort = EFFORTS[0] if self.efforts else None
        if self.efforts:
            effort = find_nearest_effort(effort, self.efforts) or self.default_effort
        return replace(request, thinking=replace(thinking, effort=effort))


def find_nearest_effort(effort: str | None, levels: tuple[str, ...]) -> str | None:
    """Return the entry of `levels` nearest to `effort`, preferring the higher, or None if `effort` is
    unknown.
    """
    normalized = (effort or "").lower()
    if normalized not in EFFORTS:
        return None
    requested_index = EFFORTS.index(normalized)
    return min(levels, key=lambda level: (abs(EFFORTS.index(level) - requested_index), -EFFORTS.index(level)))
