"""Downloads from the Hugging Face Hub: a checkpoint's metadata files, its weights, or a GGUF header.

`huggingface_hub` is slow to import, so each function imports it lazily.
"""

import io
import logging
import os
import re
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from turnwright.checkpoint.directory import METADATA_FILES
from turnwright.checkpoint.files import CheckpointFiles
from turnwright.checkpoint.gguf_header import GgufHeader, read_header
from turnwright.checkpoint.gguf_names import choose_image_encoder, choose_quant, list_model_paths, list_shards
from turnwright.types.errors import SetupError

# `org/name` or `org/name:quant`. `org/name.gguf` is excluded, because it is a mistyped local path.
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:(?<!\.gguf)|:([\w./-]+))")

_WEIGHT_PATTERNS = ("model*.safetensors", "model.safetensors.index.json")
_FIRST_FILE = "tokenizer_config.json"
_RANGE_BYTES = 4 << 20
_MAX_CAUSE_CHARS = 600
# The HTTP client passes timeouts to the selector, which raises OverflowError above 2**31 ms.
_MAX_TIMEOUT_SECONDS = 86_400
_COMMIT = re.compile(r"[0-9a-f]{7,40}")


class _HubUnavailableError(SetupError):
    """The hub was unreachable or rejected the request."""


def fetch_metadata(hub_id: str, expected_files: tuple[str, ...], revision: str | None) -> Path | GgufHeader:
    """Download the metadata files of `hub_id`, and return their directory.

    Return the GGUF header instead if `hub_id` has a quantization or the repository has none of
    `expected_files`.
    """
    repository, _, quant = hub_id.partition(":")
    if quant:
        return _fetch_gguf_header(hub_id, revision)
    try:
        directory = _download_metadata_files(repository, revision)
    except _HubUnavailableError as error:
        try:
            return _fetch_gguf_header(hub_id, revision)
        except _HubUnavailableError:
            raise error from error.__cause__
    if not any((directory / name).exists() for name in expected_files):
        with suppress(_HubUnavailableError):
            return _fetch_gguf_header(hub_id, revision)
    return directory


def download_weights(checkpoint: CheckpointFiles) -> None:
    """Download the safetensors files into the directory of `checkpoint`, if it came from the hub."""
    if checkpoint.hub_id:
        with _translate_hub_errors(checkpoint.hub_id):
            from huggingface_hub import snapshot_download

            snapshot_download(
                checkpoint.hub_id, revision=checkpoint.directory.name, allow_patterns=list(_WEIGHT_PATTERNS)
            )


def download_gguf(hub_id: str, header_path: Path) -> Path:
    """Download all shards of the GGUF whose header is cached at `header_path`, and return the first."""
    repository = hub_id.partition(":")[0]
    with _translate_hub_errors(hub_id):
        from huggingface_hub import hf_hub_download

        commit, name = _parse_cache_path(repository, header_path)
        paths = [hf_hub_download(repository, shard, revision=commit) for shard in list_shards(name)]
    return Path(paths[0])


def download_image_encoder(hub_id: str, header_path: Path) -> Path | None:
    """Download the image encoder of the GGUF whose header is cached at `header_path`, if it has one."""
    repository = hub_id.partition(":")[0]
    commit, model_name = _parse_cache_path(repository, header_path)
    try:
        names, _ = _list_repository(hub_id, commit)
    except _HubUnavailableError:
        names = list(_find_cached_ggufs(repository, commit))
    if not (name := choose_image_encoder(names, model_name)):
        return None
    with _translate_hub_errors(hub_id):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, name, revision=commit))


def configure_hub_client() -> None:
    """Disable the telemetry of `huggingface_hub`, and cap its timeouts at `_MAX_TIMEOUT_SECONDS`."""
    # The client reads this as it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    # These constants come from environment variables, and override the `etag_timeout` parameter.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    logging.getLogger("huggingface_hub.utils._http").addFilter(_should_log_record)


@contextmanager
def _translate_hub_errors(hub_id: str, revision: str | None = None) -> Iterator[None]:
    """Configure the hub client, and convert its exceptions to a one-line error that names `hub_id`."""
    configure_hub_client()
    from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]

    try:
        yield
    except (HTTPError, OSError, ValueError) as error:
        target = f"its revision {revision}" if revision else "it"
        raise _HubUnavailableError(
            f"{hub_id} is not a directory, and downloading {target} from the hub failed "
            f"({_describe_hub_error(error)}). "
            "Check the name and the network, or set HF_TOKEN for a gated model."
        ) from error


def _describe_hub_error(error: Exception) -> str:
    """Return the hub's status and message for `error`, or else the first line of the exception text.

    For a gated model, the hub's message explains how to request access.
    """
    from huggingface_hub.errors import HfHubHTTPError

    for raised in (error, error.__cause__):
        if isinstance(raised, HfHubHTTPError) and raised.server_message:
            message = " ".join(raised.server_message.split())[:_MAX_CAUSE_CHARS]
            return f"{raised.response.status_code}: {message.rstrip('.')}"
    return str(error).strip().partition("\n")[0].rstrip(".")


def _should_log_record(record: logging.LogRecord) -> bool:
    """Return False if `record` is the warning about unauthenticated requests, which public models allow."""
    return "unauthenticated requests" not in record.getMessage()


def _download_metadata_files(repository: str, revision: str | None) -> Path:
    with _translate_hub_errors(repository, revision):
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            try:
                # Resolve the commit from a download, as transformers does. A mirror may list a different one.
                commit = Path(hf_hub_download(repository, _FIRST_FILE, revision=revision)).parent.name
            except LocalEntryNotFoundError:
                if not (commit := _find_cached_commit(repository, revision)):
                    raise
            return Path(snapshot_download(repository, revision=commit, allow_patterns=list(METADATA_FILES)))


def _find_cached_commit(repository: str, revision: str | None) -> str:
    """Return the cached commit of `repository` that starts with `revision`, or "" if there is none.

    A cache populated by commit has no branch refs, so the hub client cannot resolve it offline.
    """
    files = _get_cache_directory(repository).glob(f"snapshots/*/{_FIRST_FILE}")
    commits = sorted(file.parent.name for file in files if file.parent.name.startswith(revision or ""))
    if len(commits) > 1:
        raise SetupError(
            f"The hub is unreachable, and the cache has several commits of {repository}. "
            f"Set --revision to the engine's commit: {', '.join(commits)}."
        )
    return "".join(commits)


def _get_cache_directory(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _list_repository(hub_id: str, revision: str | None) -> tuple[list[str], str]:
    """Return the file names and the commit of the repository of `hub_id` at `revision`."""
    with _translate_hub_errors(hub_id, revision):
        from huggingface_hub import constants, model_info

        repository = hub_id.partition(":")[0]
        listing = model_info(repository, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return [file.rfilename for file in listing.siblings or ()], listing.sha or "main"


def _fetch_gguf_header(hub_id: str, revision: str | None) -> GgufHeader:
    repository, _, quant = hub_id.partition(":")
    try:
        names, commit = _list_repository(hub_id, revision)
    except _HubUnavailableError:
        # Headers are cached by commit, so only the hub can resolve a branch or tag.
        if revision and not _COMMIT.fullmatch(revision):
            raise
        cached = _find_cached_ggufs(repository, f"{revision or ''}*")
        if not (name := choose_quant(cached, quant)):
            raise
        return _read_cached_header(cached[name], hub_id)
    if not (name := choose_quant(names, quant)):
        if models := list_model_paths(names):
            raise SetupError(
                f"{repository} has no GGUF with quantization {quant}. It has {', '.join(models)}."
            )
        raise _HubUnavailableError(
            f"{repository} has no GGUF file. Remove :{quant} from MODEL, or use a repository that has one."
        )
    commit = quote(commit, safe="").replace(".", "")
    if path := _find_cached_ggufs(repository, commit).get(name):
        return _read_cached_header(path, hub_id)
    with _translate_hub_errors(hub_id), closing(_iter_file_chunks(repository, commit, name)) as chunks:
        path, download = (
            _get_header_cache_directory(repository) / commit / quote(name, safe=""),
            _RecordingStream(chunks),
        )
        header = read_header(io.BufferedReader(download), path, f"{name} of {repository}")
    _write_cache(path, download.received)
    return header


def _get_header_cache_directory(repository: str) -> Path:
    """Return the directory that caches the GGUF headers of `repository`.

    It is outside the hub cache, where other programs would mistake a header for the complete file.
    """
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "turnwright", "gguf-headers", repository.replace("/", "--"))


def _list_gguf_roots(repository: str) -> tuple[Path, Path]:
    """Return the cache directories for the complete files and the headers of `repository`. Each has a
    directory per commit.
    """
    return _get_cache_directory(repository) / "snapshots", _get_header_cache_directory(repository)


def _parse_cache_path(repository: str, path: Path) -> tuple[str, str]:
    """Return the commit and the name in `repository` of the cached GGUF or header at `path`."""
    root = next(filter(path.is_relative_to, _list_gguf_roots(repository)))
    commit, *parts = path.relative_to(root).parts
    return commit, unquote("/".join(parts))


def _find_cached_ggufs(repository: str, commit: str) -> dict[str, Path]:
    """Map each GGUF name to its newest cached header or complete file. `commit` is a glob pattern."""
    copies = [
        (path.stat().st_mtime, unquote("/".join(path.relative_to(root).parts[1:])), path)
        for root in _list_gguf_roots(repository)
        for path in root.glob(f"{commit}/**/*.gguf")
        if path.is_file()
    ]
    return {name: path for _, name, path in sorted(copies)}


def _read_cached_header(path: Path, hub_id: str) -> GgufHeader:
    with _translate_hub_errors(hub_id), path.open("rb") as stream:
        return read_header(stream, path, str(path))


def _write_cache(path: Path, content: bytearray) -> None:
    """Write `content` to `path` atomically, since workers may start concurrently. Ignore write errors."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            partial = Path(directory, "partial")
            partial.write_bytes(content)
            partial.replace(path)


def _iter_file_chunks(repository: str, commit: str, name: str) -> Generator[bytes]:
    """Yield the bytes of the file `name` from offset 0, sending each range request on demand."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url, start = hf_hub_url(repository, name, revision=commit), 0
    while True:
        end = start + _RANGE_BYTES
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            if response.status_code == 416:  # the previous range ended exactly at EOF
                return
            hf_raise_for_status(response)
            if start and response.status_code != 206:
                raise OSError(f"a range request returned HTTP {response.status_code}, expected 206")
            for chunk in response.iter_bytes(1 << 16):
                start += len(chunk)
                yield chunk
        # A mirror without range support sends the complete file. The reader closes it after the header.
        if response.status_code != 206 or start < end:
            return


class _RecordingStream(io.RawIOBase):
    """A readable stream over an iterator of chunks, which accumulates all of them in `received`."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.received = bytearray()
        self._chunks = chunks
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._offset == len(self.received):
            self.received += next(self._chunks, b"")
        chunk = self.received[self._offset : self._offset + len(buffer)]
        buffer[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)
