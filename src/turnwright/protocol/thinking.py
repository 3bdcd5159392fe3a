"""Resolution of all aliases of the thinking switch, effort and budget to one configuration."""

from turnwright.protocol import limits
from turnwright.protocol.json_reader import JsonObjectReader, get_first_non_null
from turnwright.types.request import JsonObject, ThinkingConfig

THINKING_FIELDS = frozenset(
    {
        "chat_template_kwargs",
        "enable_thinking",
        "reasoning",
        "reasoning_effort",
        "think",
        "thinking",
        "thinking_budget",
        "thinking_token_budget",
    }
)

_TEMPLATE_ALIASES = frozenset(
    {
        "enable_thinking",
        "preserve_thinking",
        "reasoning_effort",
        "thinking",
        "thinking_budget",
        "thinking_effort",
    }
)
# The last three let the model decide, so they are also valid for a model without reasoning.
_SWITCH = {"enabled": True, "disabled": False, "adaptive": None, "between_tools": None, "auto": None}
_KEEPS = {"all_turns": True, "current_turn": False, "auto": None}


def read_thinking(
    body: JsonObjectReader, own_effort: str | None = None, own_keep: bool | None = None
) -> ThinkingConfig:
    """Parse the thinking settings in `body`. Among aliases of one setting, the first listed here has
    priority.

    `own_effort` and `own_keep` come from API-specific fields. An effort alone leaves `enabled` unset, so it
    enables thinking only if the model supports it.
    """
    template = body.get_object("chat_template_kwargs")
    reasoning = body.get_object("reasoning")
    thinking, switch = _read_thinking_field(body)
    efforts = [
        effort.lower()
        for effort in (
            template.get_string("thinking_effort"),
            template.get_string("reasoning_effort"),
            thinking.get_string("effort"),
            own_effort,
            body.get_string("reasoning_effort"),
            reasoning.get_string("effort"),
        )
        if effort
    ]
    enabled = get_first_non_null(
        template.get_bool("thinking"),
        template.get_bool("enable_thinking"),
        switch,
        body.get_bool("enable_thinking"),
        body.get_bool("think"),
        reasoning.get_bool("enabled"),
        False if "none" in efforts else None,
    )
    keep = thinking.get_string("keep")
    budget = get_first_non_null(
        _read_budget(template, "thinking_budget"),
        _read_budget(thinking, "budget_tokens"),
        _read_budget(body, "thinking_token_budget"),
        _read_budget(body, "thinking_budget"),
        _read_budget(reasoning, "max_tokens"),
    )
    return ThinkingConfig(
        enabled=enabled,
        effort=next((effort for effort in efforts if effort != "none"), None),
        keep=get_first_non_null(
            template.get_bool("preserve_thinking"),
            None if keep is None or enabled is False else keep == "all",
            _KEEPS[reasoning.get_enum("context", _KEEPS, "auto")],
            None if enabled is False else own_keep,
        ),
        budget=budget,
    )


def read_template_arguments(body: JsonObjectReader) -> JsonObject:
    arguments = body.get_object("chat_template_kwargs").data
    return {
        key: value for key, value in arguments.items() if key not in _TEMPLATE_ALIASES and value is not None
    }


def _read_thinking_field(body: JsonObjectReader) -> tuple[JsonObjectReader, bool | None]:
    if type(switch := body.get("thinking")) is bool:
        return JsonObjectReader({}), switch
    thinking = body.get_object("thinking")
    return thinking, _SWITCH[thinking.get_enum("type", _SWITCH, "auto")]


def _read_budget(fields: JsonObjectReader, key: str) -> int | None:
    """Return the token budget at `key`. -1 means unlimited, and overrides the server's default."""
    budget = fields.get_int(key, -1, limits.MAX_TOKENS)
    return limits.MAX_TOKENS if budget == -1 else budget
