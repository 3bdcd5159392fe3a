"""The K3-specific request validation of Moonshot's API."""

import re

from msgspec.structs import replace

from turnwright.types.errors import RequestError
from turnwright.types.request import Message, Request, Sampling

TOP_P = 0.95
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")
_POLICY_OFF_HINT = "or serve with --sampling-policy off"


def check_contract(request: Request) -> None:
    """Raise RequestError if Moonshot's API would reject the messages or response format of `request`."""
    declared = {tool.name for tool in request.tools}
    for index, message in enumerate(request.messages):
        if message.tools:
            _check_added_tools(message, f"messages[{index}]", declared)
        if message.role == "tool" and not message.call_id:
            raise _build_field_error(
                f"messages[{index}].tool_call_id", "is missing. Set it to the tool call's id."
            )
    response_format = request.response_format
    if response_format and response_format.kind == "json_schema" and not response_format.name:
        raise _build_field_error(
            "response_format.json_schema.name", "is missing or empty. Set a non-empty name."
        )


def _check_added_tools(message: Message, path: str, declared: set[str]) -> None:
    """Validate the tools of `message`, whose request path is `path`, and add their names to `declared`."""
    if any(message.parts):
        raise _build_field_error(
            f"{path}.content", "must be empty if `tools` is set. Move the text to a separate system message."
        )
    for index, tool in enumerate(message.tools):
        field = f"{path}.tools[{index}].function.name"
        if not _TOOL_NAME.fullmatch(tool.name):
            raise _build_field_error(
                field, "must be up to 256 letters, digits, `_` and `-`, and start with a letter or `_`."
            )
        if tool.name in declared:
            raise _build_field_error(
                field, f"declares {tool.name!r} a second time. Rename or remove one of the two."
            )
        declared.add(tool.name)


def apply_fixed_sampling(request: Request) -> Request:
    """Validate the sampling parameters of `request`, and return it with the vendor's fixed `top_p`."""
    if request.choices != 1:
        raise _build_field_error(
            "n", f"must be 1 for Kimi K3, not {request.choices}. Omit it, {_POLICY_OFF_HINT}."
        )
    check_sampling(request.sampling)
    return replace(request, sampling=replace(request.sampling, top_p=TOP_P))


def check_sampling(sampling: Sampling) -> None:
    """Raise RequestError if Moonshot's API would reject a value in `sampling`."""
    if sampling.temperature is not None and not 0 <= sampling.temperature <= 1:
        raise _build_field_error(
            "temperature",
            f"must be from 0 to 1 for Kimi K3, not {sampling.temperature}. Change it, {_POLICY_OFF_HINT}.",
        )
    # Many clients send 1.0 to mean that they have no preference.
    if sampling.top_p not in (None, TOP_P, 1):
        raise _build_field_error(
            "top_p", f"must be {TOP_P} for Kimi K3, not {sampling.top_p}. Omit it, {_POLICY_OFF_HINT}."
        )
    penalties = {
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }
    for field, penalty in penalties.items():
        if penalty:
            raise _build_field_error(
                field, f"must be 0 for Kimi K3, not {penalty}. Omit it, {_POLICY_OFF_HINT}."
            )


def _build_field_error(field: str, detail: str) -> RequestError:
    return RequestError(f"{field} {detail}", field)
