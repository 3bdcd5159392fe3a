"""The interface between the server and a backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from turnwright.backends.http.client import EngineHttpClient
from turnwright.backends.runner import EventCallback, GenerationStarter, TurnRunner
from turnwright.captures.chat_turn import ChatTurnSnapshot
from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.turn.attempt import Attempt
from turnwright.turn.turn import Turn
from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject, Request, Sampling
from turnwright.types.settings import TurnSettings

TurnSnapshot = TokenTurnSnapshot | ChatTurnSnapshot


class RequestMetadata(Struct, frozen=True):
    """The properties of a request that are not part of the model's input."""

    request_id: str
    wire: ApiProtocol
    model: str  # the name that the request was routed by; empty if it has none
    stream: bool
    body: JsonObject  # as the client sent it
    headers: dict[str, str]  # for the engine: the request's id and its trace context


class PreparedChoice[AttemptT: Attempt[Any] = Any](Struct, frozen=True):
    """One choice of a request."""

    turn: Turn[AttemptT]
    start_generation: GenerationStarter[AttemptT]
    take_snapshot: Callable[[], TurnSnapshot]

    def start(self, emit: EventCallback) -> TurnRunner[AttemptT]:
        """Start the turn and return its runner, which passes the events to `emit`."""
        return TurnRunner(self.turn, self.start_generation, emit)


class PreparedRequest(Struct, frozen=True):
    """A validated request whose turns have not started."""

    choices: Sequence[PreparedChoice]
    sampling: Sampling  # with the defaults applied
    max_tokens: int | None  # the effective output limit; None if it is the endpoint's own
    prompt_tokens: int = 0  # zero if only the response has the count
    always_streams_usage: bool = False
    extends_prefix: bool | None = None  # None unless this continues a known conversation
    prompt_ids: TokenIds | None = None  # only for `return_token_ids`


class StartupInfo(Struct, frozen=True):
    """The fields and warnings that are printed for one model at start-up."""

    fields: dict[str, str]
    warnings: tuple[str, ...]


class Backend(Protocol):
    """Serves one model, or the models of one chat endpoint."""

    name: str | None  # None if it forwards any model name
    settings: TurnSettings
    client: EngineHttpClient | None  # for the routes that are proxied to the engine

    def list_extra_models(self) -> Mapping[str, bool]:
        """Return the adapters or models that the engine has listed, each with whether it is still listed."""

    def get_engine_model_name(self, name: str) -> str:
        """Return the engine's name for the model that clients call `name`."""

    def get_context_length(self, name: str) -> int | None: ...

    async def refresh_models(self) -> None:
        """Fetch the engine's model list again, ignoring errors."""

    async def check_engine(self) -> None:
        """Raise `EngineError` if the engine is known to be unusable."""

    def parse_request(self, wire: ApiProtocol, body: JsonObject) -> ApiRequest:
        """Parse `body` or raise `RequestError`. This and the next two methods may run in a thread."""

    def prepare_request(self, request: Request, metadata: RequestMetadata) -> PreparedRequest: ...
    def count_tokens(self, request: Request) -> int: ...

    def get_startup_info(self) -> StartupInfo: ...
    async def check_ready(self) -> bool: ...
    async def close(self) -> None: ...
