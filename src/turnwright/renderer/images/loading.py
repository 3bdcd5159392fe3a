"""Conversion of a request's image URLs to validated `data:` URLs with pixel sizes.

An engine is sent only the bytes. It would read a path or a remote URL with its own permissions.
"""

import asyncio
import base64
import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, AnyStr

from msgspec import Struct
from msgspec.structs import replace

from turnwright.renderer.attachments import find_new_message_index, replace_history_media
from turnwright.types.errors import RequestError
from turnwright.types.events import Fault
from turnwright.types.request import Image, Request

if TYPE_CHECKING:
    from aiohttp import ClientSession
    from PIL.ImageFile import ImageFile
    from yarl import URL

MAX_IMAGES = 2000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SLICE_LENGTH = 12 << 16  # a multiple of both 3 bytes and 4 digits
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


class ImageLimits(Struct, frozen=True, kw_only=True):
    hosts: tuple[str, ...] = ()  # each is `host`, `host:port` or `*.domain`
    max_bytes: int = 20 * 2**20  # of one image
    max_pixels: int = 80_000_000
    fetch_bytes: int = 64 * 2**20  # of all of a request's remote images
    fetch_timeout: float = 30.0  # for all of them together


async def load_images(request: Request, limits: ImageLimits) -> Request:
    """Return `request` with its images downloaded and validated.

    An image that is disallowed, unreadable or exceeds `limits` raises RequestError if it is in the new user
    message, and is otherwise replaced with a note.
    """
    urls = _list_image_urls(request)
    if not urls:
        return request
    fetched = await _fetch_images([url for url in urls if url[:5].lower() != "data:"], limits)
    return await asyncio.to_thread(_replace_images, request, [fetched.get(url, url) for url in urls], limits)


def load_inline_images(request: Request) -> Request:
    """Return `request` with its `data:` URL images validated, and raise RequestError for any other URL."""
    urls = _list_image_urls(request)
    if any(url[:5].lower() != "data:" for url in urls):
        raise _build_image_error("Only data: URLs are supported here. Pass the image as a data: URL.")
    return _replace_images(request, urls, ImageLimits()) if urls else request


def _list_image_urls(request: Request) -> list[str]:
    images = request.images
    if len(images) > MAX_IMAGES:
        raise _build_image_error(
            f"The request has {len(images)} images, and the limit is {MAX_IMAGES}. Send fewer."
        )
    return [image.url for image in images]


def _replace_images(
    request: Request, sources: Iterable[str | bytes | RequestError], limits: ImageLimits
) -> Request:
    """Return `request` with each image loaded from the next of `sources`, or replaced if that fails."""
    remaining, new_index = iter(sources), find_new_message_index(request.messages)
    faults: dict[Fault, None] = {}

    def load_next_image(image: Image, is_required: bool) -> Image:
        try:
            if isinstance(source := next(remaining), RequestError):
                raise source
            return _load_image(source, limits)
        except RequestError as error:
            if is_required:
                raise
            faults[Fault("skipped-input", "reported", f"an image was left out: {error}")] = None
            return Image(image.url)

    messages = [
        replace(
            message,
            parts=tuple(
                load_next_image(part, index == new_index or message.partial) if type(part) is Image else part
                for part in message.parts
            ),
        )
        for index, message in enumerate(request.messages)
    ]
    if faults:
        messages, _ = replace_history_media(messages, lambda _, part: type(part) is Image and not part.width)
    return replace(request, messages=tuple(messages), omissions=(*request.omissions, *faults))


def _build_image_error(message: str) -> RequestError:
    return RequestError(message, "image_url", "invalid_image")


def _build_size_error(limits: ImageLimits) -> RequestError:
    return _build_image_error(
        f"An image is larger than the limit of {limits.max_bytes} bytes. Scale it down."
    )


def _load_image(source: str | bytes, limits: ImageLimits) -> Image:
    from PIL import Image as pillow

    data = _decode_data_url(source, limits) if isinstance(source, str) else source
    too_many_pixels = f"An image has more than {limits.max_pixels} pixels. Scale it down."
    try:
        # No pixel is ever decoded here.
        with pillow.open(io.BytesIO(data), formats=_FORMATS) as picture:
            width, height = picture.size
            # Cameras write JPEGs with a second frame, which Pillow calls MPO.
            kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()
            is_complete = _is_complete_file(picture, kind, data)
    except pillow.DecompressionBombError:
        raise _build_image_error(too_many_pixels) from None
    except OSError, ValueError:
        raise _build_image_error("An image cannot be read. Send a PNG, JPEG, WebP or GIF file.") from None
    if width * height > limits.max_pixels:
        raise _build_image_error(too_many_pixels)
    if not is_complete:
        raise _build_image_error(f"A {kind.upper()} image is truncated or corrupt. Send the complete file.")
    digits = (base64.b64encode(part).decode() for part in _iter_slices(data))
    return Image("".join([f"data:image/{kind};base64,", *digits]), width, height)


def _iter_slices[AnyStr: (bytes, str)](data: AnyStr) -> Iterator[AnyStr]:
    """Split `data` into slices, since converting a large image in one call holds the GIL and stalls all
    streams.
    """
    return (data[start : start + _SLICE_LENGTH] for start in range(0, len(data), _SLICE_LENGTH))


def _is_complete_file(picture: ImageFile, kind: str, data: bytes) -> bool:
    """Return whether the file structure of `picture` is complete in `data`. Trailing bytes are allowed."""
    if kind == "webp":
        return True  # opening it has checked its length
    try:
        if kind == "png":
            picture.verify()  # each chunk's checksum
        elif kind == "jpeg":
            # Search from the current offset, since a thumbnail in the header has its own end marker.
            data.index(b"\xff\xd9", picture.fp.tell() if picture.fp else 0)
        else:
            # A GIF's first frame is a sequence of length-prefixed blocks, ending with an empty one.
            offset = picture.tile[0].offset
            while length := data[offset]:
                offset += length + 1
    except OSError, SyntaxError, ValueError, IndexError:
        return False
    return True


def _decode_data_url(url: str, limits: ImageLimits) -> bytes:
    header, _, payload = url.partition(",")
    malformed = "An image's data: URL is malformed. Write it as data:image/png;base64,<base64>."
    if not header.lower().endswith(";base64"):
        raise _build_image_error(malformed)
    # As in a browser, whitespace is ignored and the padding is optional.
    for space in "\n\r\t ":
        payload = payload.replace(space, "")
    digits = payload.rstrip("=")
    if len(digits) * 3 // 4 > limits.max_bytes:
        raise _build_size_error(limits)
    if "=" in digits:
        raise _build_image_error(malformed)
    try:
        parts = (part + "=" * (-len(part) % 4) for part in _iter_slices(digits))
        return b"".join([base64.b64decode(part, validate=True) for part in parts])
    except ValueError:
        raise _build_image_error(malformed) from None


async def _fetch_images(urls: list[str], limits: ImageLimits) -> dict[str, bytes | RequestError]:
    """Return the data or the error for each of `urls`. The newest is fetched first, in case of a limit."""
    if not urls:
        return {}
    import aiohttp

    fetched: dict[str, bytes | RequestError] = {}
    total_bytes = 0
    reason = f"Image downloads exceed {limits.fetch_bytes} bytes in total. Send fewer."
    try:
        async with (
            asyncio.timeout(limits.fetch_timeout),
            aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"}) as session,
        ):
            for url in dict.fromkeys(reversed(urls)):
                try:
                    data = await _fetch_image(session, parse_allowed_url(url, limits), limits)
                except RequestError as error:
                    fetched[url] = error
                except aiohttp.ClientError, ValueError:
                    fetched[url] = _build_image_error(
                        "The connection to an image's host failed. Check the URL, or send a data: URL."
                    )
                else:
                    if (total_bytes := total_bytes + len(data)) > limits.fetch_bytes:
                        break
                    fetched[url] = data
    except TimeoutError:
        reason = f"Image download timed out after {limits.fetch_timeout:g} s. Send the images as data: URLs."
    return dict.fromkeys(urls, _build_image_error(reason)) | fetched


async def _fetch_image(session: ClientSession, url: URL, limits: ImageLimits) -> bytes:
    for _ in range(_MAX_REDIRECTS + 1):
        async with session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = parse_allowed_url(response.headers["Location"], limits, base=url)
                continue
            if response.status != 200:
                raise _build_image_error(
                    f"An image's host returned HTTP status {response.status}. Check the URL."
                )
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > limits.max_bytes:
                    raise _build_size_error(limits)
            return bytes(data)
    raise _build_image_error(
        f"An image's URL redirects more than {_MAX_REDIRECTS} times. Send its final URL."
    )


def parse_allowed_url(text: str, limits: ImageLimits, base: URL | None = None) -> URL:
    """Parse `text`, relative to `base`, and raise RequestError unless its host is in `limits.hosts`.

    The HTTP client's own parser is used, so that the host checked is the host reached.
    """
    from yarl import URL

    try:
        url = base.join(URL(text)) if base else URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise _build_image_error(
            "An image's URL must start with data:, http: or https:. Files are never read."
        )
    names = (url.raw_host, f"{url.host_subcomponent}:{url.port}", url.host_subcomponent or "")
    for host in map(str.lower, limits.hosts):
        if any(name.endswith(host[1:]) if host.startswith("*") else name == host for name in names):
            return url
    raise _build_image_error(
        f"An image's URL {'redirects to' if base else 'is on'} a host that this server may not fetch from. "
        "Send a data: URL, or add the host to the server's --image-hosts."
    )
