"""The effective sampling values and limits of a request, and the source of each."""

from msgspec import Struct
from msgspec.structs import asdict

from turnwright.backends.backend import TurnSnapshot
from turnwright.captures.chat_turn import ChatTurnSnapshot
from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.types.generation import SamplingParams
from turnwright.types.request import Request, RequestDefaults, Sampling, get_options

REQUEST, REMAINING_CONTEXT = "the request", "the remaining context"
_SERVER, _MODEL, _ENGINE = "the server's --defaults", "the model's defaults", "the engine's defaults"


class Parameter(Struct, frozen=True):
    name: str
    value: object
    source: str
    requested: object = None  # the request's value, if it was overridden


def list_parameters(turn: TurnSnapshot, request: Request) -> list[Parameter]:
    """Return the parameters of the first attempt of `turn`. `request` has only the client's values."""
    if not turn.attempts:
        return []
    requested = _flatten_options(get_options(request))
    if isinstance(turn, ChatTurnSnapshot):
        return _list_chat_parameters(turn, requested) + _list_request_fields(request)
    return _list_token_parameters(turn, requested) + _list_request_fields(request)


def _list_token_parameters(turn: TokenTurnSnapshot, requested: dict[str, object]) -> list[Parameter]:
    context, attempt = turn.context, turn.attempts[0]
    model, engine = context.model, context.engine
    layers = {
        _SERVER: _flatten_options(model.settings.defaults),
        _MODEL: _flatten_options(model.format.defaults),
        _ENGINE: _flatten_options(RequestDefaults(engine.default_sampling or Sampling())),
    }
    neutral, sent = asdict(SamplingParams()), asdict(attempt.sampling)
    parameters = []
    for name, value in (_flatten_options(context.options) | sent).items():
        layer = next((source for source, values in layers.items() if values[name] is not None), None)
        if name == "max_tokens" and not (isinstance(value, int) and value <= context.remaining_tokens):
            parameter = Parameter(name, context.remaining_tokens, REMAINING_CONTEXT, requested[name])
        elif value in (None, {}):
            continue
        elif requested[name] is not None:
            is_overridden = value != requested[name]
            source = "the vendor's policy, or merged defaults" if is_overridden else REQUEST
            parameter = Parameter(name, value, source, requested[name] if is_overridden else None)
        elif layer and layers[layer][name] == value:
            parameter = Parameter(name, value, layer)
        else:
            is_neutral = value == neutral.get(name)
            parameter = Parameter(name, value, "not set: the neutral value" if is_neutral else _MODEL)
        parameters.append(parameter)
    if (length := context.context_length) is None:
        return parameters
    sources = {engine.context: "the engine", model.settings.context: "the server's --max-model-len"}
    return [*parameters, Parameter("context length", length, sources.get(length, "the model"))]


def _list_chat_parameters(turn: ChatTurnSnapshot, requested: dict[str, object]) -> list[Parameter]:
    return [
        Parameter(name, value, REQUEST if value == requested[name] else _SERVER)
        if value is not None
        else Parameter(name, None, "not sent: the endpoint's default")
        for name, value in _flatten_options(turn.attempts[0].options).items()
        if value is not None or name in ("max_tokens", "temperature", "top_p")
    ]


def _list_request_fields(request: Request) -> list[Parameter]:
    """Return the other fields of `request` that limit its output, if they are set."""
    choice = request.tool_choice
    values = {
        "stop": request.stop,
        "tool_choice": choice.name or (choice.mode != "auto" and choice.mode),
        "response_format": request.response_format and request.response_format.kind,
        "min_tokens": request.min_tokens,
        "ignore_eos": request.ignore_eos,
    }
    return [Parameter(name, value, REQUEST) for name, value in values.items() if value]


def _flatten_options(options: RequestDefaults) -> dict[str, object]:
    return {
        "max_tokens": options.max_tokens,
        **asdict(options.sampling),
        "thinking": options.thinking.enabled,
        "reasoning_effort": options.thinking.effort,
        "thinking_budget": options.thinking.budget,
        "chat_template_kwargs": options.template_arguments or None,
    }
