"""Enforcement of `--image-hosts` on proxied bodies, so that the engine fetches no URL and reads no file."""

import json
from collections.abc import Callable
from typing import Any

from turnwright.protocol.body import check_value_count
from turnwright.renderer.images.loading import ImageLimits, load_images, parse_allowed_url
from turnwright.types.errors import RequestError
from turnwright.types.request import Image, JsonObject, Message, Request

# The fields of vLLM's, SGLang's, OpenAI's and Anthropic's APIs that hold media, and those that contain them.
_IMAGE_FIELDS = frozenset({"image", "images", "image_url", "image_data"})
_OTHER_MEDIA_FIELDS = frozenset(
    {"audio", "audio_url", "audio_data", "video", "video_url", "video_data", "file_url"}
)
_TOP_LEVEL_CONTAINERS = frozenset({"messages", "input", "prompt", "query", "documents"})
_NESTED_CONTAINERS = frozenset({"content", "output"})
# A data: URL, or the raw base64 of a JPEG, PNG, GIF or WebP file.
_INLINE_PREFIXES = ("data:", "/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")

type _Replace = Callable[[str, str], str]


def find_remote_media(fields: JsonObject) -> dict[str, str]:
    """Return each media URL or path in the request body `fields`, with the name of its field."""
    found: dict[str, str] = {}

    def collect_url(field: str, url: str) -> str:
        found[url] = field
        return url

    _replace_in_container(fields, collect_url, _TOP_LEVEL_CONTAINERS)
    return found


def check_media_hosts(fields: JsonObject, body_bytes: bytes, limits: ImageLimits) -> None:
    """Raise RequestError unless each media URL in a request is on one of `limits.hosts`.

    `fields` is empty if our decoder rejected `body_bytes`. An engine may still accept it, as with a NaN.
    """
    try:
        media = find_remote_media(fields or _decode_permissively(body_bytes))
    except RecursionError:
        raise RequestError("The body is nested too deeply to be checked against --image-hosts.") from None
    for url in media:
        parse_allowed_url(url, limits)


def _decode_permissively(body_bytes: bytes) -> Any:
    """Return the JSON value of `body_bytes`, or None if it is not JSON."""
    check_value_count(body_bytes)
    try:
        text = body_bytes.decode(json.detect_encoding(body_bytes), errors="replace")
        return json.loads(text, parse_int=float)  # `int` limits the number of digits
    except ValueError:
        return None


async def inline_images(fields: JsonObject, media: dict[str, str], limits: ImageLimits) -> JsonObject:
    """Return a copy of `fields` in which each URL in `media` is downloaded and replaced by a data: URL."""
    for field in media.values():
        if field not in _IMAGE_FIELDS:
            message = f"`{field}` must be a data: URL. Only images are fetched, from --image-hosts."
            raise RequestError(message, field)
    request = await load_images(Request((Message("user", tuple(map(Image, media))),)), limits)
    data_urls = dict(zip(media, (image.url for image in request.images), strict=True))
    remaining_bytes = 2 * limits.fetch_bytes  # base64 adds a third

    def get_data_url(field: str, url: str) -> str:
        nonlocal remaining_bytes
        remaining_bytes -= len(data_urls[url])
        if remaining_bytes < 0:
            raise RequestError(f"The remote images exceed {limits.fetch_bytes} bytes. Send fewer.", field)
        return data_urls[url]

    inlined: JsonObject = _replace_in_container(fields, get_data_url, _TOP_LEVEL_CONTAINERS)
    return inlined


def _replace_in_container(value: Any, replace: _Replace, containers: frozenset[str]) -> Any:
    """Return a copy of `value` with its media replaced. Tool schemas and arguments are not searched."""
    if isinstance(value, list):
        return [_replace_in_container(item, replace, _NESTED_CONTAINERS) for item in value]
    if not isinstance(value, dict):
        return value
    copy = dict(value)
    for key, item in value.items():
        if key in _IMAGE_FIELDS or key in _OTHER_MEDIA_FIELDS:
            copy[key] = _replace_in_media(key, item, replace)
        elif key == "source" and isinstance(item, dict):
            copy[key] = _replace_in_media(str(value.get("type")), item, replace)
        elif key in containers:
            copy[key] = _replace_in_container(item, replace, _NESTED_CONTAINERS)
    return copy


def _replace_in_media(field: str, value: Any, replace: _Replace) -> Any:
    if isinstance(value, list):
        return [_replace_in_media(field, item, replace) for item in value]
    if isinstance(value, dict) and "url" in value:
        return value | {"url": _replace_in_media(field, value["url"], replace)}
    if not isinstance(value, str) or not value:
        return value
    # "/9j/" could also begin a path, but base64 has no dots.
    is_inline = value.startswith(_INLINE_PREFIXES) and (value.startswith("data:") or "." not in value)
    return value if is_inline else replace(field, value)
