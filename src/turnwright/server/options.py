"""Configuration of the HTTP server and its workers. Per-model settings are in `ModelConfig`."""

from pathlib import Path

from msgspec import Struct, field

from turnwright.backends.model_config import ModelConfig
from turnwright.renderer.images.loading import ImageLimits
from turnwright.server.store.config import StoreConfig


class InspectorOptions(Struct, frozen=True):
    token: str
    is_generated: bool = False  # only if standard error is a terminal, which is where it is printed
    socket_directory: Path | None = None  # set by the supervisor of several workers

    def format_url(self, root_url: str) -> str:
        """Return the page's URL. A generated token goes in the fragment, which a browser never sends."""
        return f"{root_url}/inspector" + (f"#token={self.token}" if self.is_generated else "")


class ServerOptions(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"  # as given in --host, which may be a name
    api_key: str | None = None
    tenant_keys: dict[str, str] = field(default_factory=dict)  # `[api-keys]`: each tenant's key, by its name
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    otlp_endpoint: str | None = None

    max_body_bytes: int = 64 * 2**20  # as sent, and again once decompressed
    max_body_memory_bytes: int = 512 * 2**20  # total for all request bodies in one worker
    max_requests: int = 2048  # in progress at once, in each worker
    images: ImageLimits = ImageLimits()

    heartbeat_interval: float = 10.0
    client_timeout: float = 600.0  # for a client that stops sending its request or reading its response
    drain_timeout: float = 300.0

    store: StoreConfig = StoreConfig()
    capture: Path | None = None
    capture_bytes: int = 256 * 2**20
    inspector: InspectorOptions | None = None
    inspector_bytes: int = 128 * 2**20  # in each worker

    @property
    def requires_key(self) -> bool:
        return self.api_key is not None or bool(self.tenant_keys)


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """The picklable configuration that a worker process starts with."""

    models: tuple[ModelConfig, ...]
    host: str
    port: int
    workers: int
    startup_timeout: float  # for an engine to load; the server already listens meanwhile
    json_logs: bool
    log_level: str
    options: ServerOptions

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}/v1"
