import asyncio
import base64
import io
import random
import struct
import zlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image as pillow

from turnwright.renderer.images.loading import MAX_IMAGES, ImageLimits, load_images, load_inline_images
from turnwright.types.errors import RequestError
from turnwright.types.request import Image, Message, Request


def encode_blank_image(width=30, height=20, kind="PNG"):
    file = io.BytesIO()
    pillow.new("RGB", (width, height)).save(file, kind)
    return file.getvalue()


def to_data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def build_png_with_declared_size(width, height):
    """Return a small PNG whose header declares `width` and `height`."""
    small = encode_blank_image()
    header = b"IHDR" + struct.pack(">II", width, height) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


async def load_urls(*urls, **limits):
    request = Request((Message("user", ("Look.", *map(Image, urls))),))
    return (await load_images(request, ImageLimits(**limits))).images


@pytest.fixture
async def host():
    """Yield a loopback HTTP server that records each requested path."""
    asked = []

    async def handle_request(request):
        asked.append(request.path)
        if request.path == "/away":
            raise web.HTTPFound(request.query["to"])
        if request.path == "/loop":
            raise web.HTTPFound("/loop")
        if request.path == "/missing":
            raise web.HTTPNotFound()
        if request.path == "/silent":
            await asyncio.Event().wait()
        if request.path == "/endless":
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(bytes(65536))
        return web.Response(body=encode_blank_image(), content_type="text/plain")

    app = web.Application()
    app.router.add_get("/{path:.*}", handle_request)
    async with TestServer(app, host="127.0.0.1") as server:
        server.recorded_requests = asked
        server.root = f"http://127.0.0.1:{server.port}"
        yield server


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
async def test_load_images_detects_size_and_type_from_bytes(kind):
    data = encode_blank_image(kind=kind)
    assert await load_urls(to_data_url(data, "png")) == (Image(to_data_url(data, kind.lower()), 30, 20),)


async def test_load_images_preserves_part_order():
    wide, tall = Image(to_data_url(encode_blank_image(9, 1))), Image(to_data_url(encode_blank_image(1, 9)))
    request = Request(
        (Message("user", ("a", wide, "b")), Message("assistant", ("c",)), Message("tool", (tall,)))
    )
    loaded = await load_images(request, ImageLimits())
    assert [message.parts for message in loaded.messages] == [
        ("a", Image(wide.url, 9, 1), "b"),
        ("c",),
        (Image(tall.url, 1, 9),),
    ]


async def test_load_images_normalizes_wrapped_unpadded_and_uppercase_urls():
    data = encode_blank_image() + b"\0" * (1 - len(encode_blank_image()) % 3 + 3)
    wrapped = base64.encodebytes(data).decode().replace("\n", " \r\n\t")
    urls = (f"data:image/png;base64,{wrapped}", to_data_url(data).rstrip("="), "DATA:;BASE64," + wrapped)
    assert await load_urls(*urls) == (Image(to_data_url(data), 30, 20),) * 3


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png,raw", "malformed"),
        ("data:image/png;base64,@@@@", "malformed"),
        ("data:image/png;base64,é", "malformed"),
        ("data:image/png;base64,", "cannot be read"),
        (to_data_url(b"<svg/>", "svg+xml"), "cannot be read"),
        (to_data_url(encode_blank_image(kind="TIFF")), "cannot be read"),
        (to_data_url(encode_blank_image()[:20]), "cannot be read"),
        (to_data_url(build_png_with_declared_size(9000, 9000)), "pixels"),
        (to_data_url(build_png_with_declared_size(60000, 60000)), "pixels"),
        ("", "must start with"),
        ("http://[", "must start with"),
    ],
    ids=lambda value: value[:30],
)
async def test_load_images_rejects_invalid_image_with_cause(url, cause):
    with pytest.raises(RequestError, match=cause):
        await load_urls(url)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
async def test_load_images_rejects_truncated_file(kind):
    file = io.BytesIO()
    # The comment holds a JPEG's end marker, as a thumbnail does.
    pillow.effect_noise((24, 24), 80).save(file, kind, comment=b"\xff\xd9")
    data = file.getvalue()
    assert await load_urls(to_data_url(data + b"\r\nbytes after the end"))
    # The last bytes of a PNG and a GIF say nothing about the picture.
    for length in range(0, len(data) - 4, 5):
        with pytest.raises(RequestError, match=r"cannot be read|truncated"):
            await load_urls(to_data_url(data[:length]))


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("I;16", "PNG", {}),
        ("P", "PNG", {"transparency": 0}),
        *(("RGB", kind, {"save_all": True}) for kind in ("PNG", "GIF", "WEBP", "MPO")),
    ],
)
async def test_load_images_accepts_uncommon_encodings(mode, kind, options):
    file, frames = io.BytesIO(), [pillow.new("RGB", (30, 20), "red")] if "save_all" in options else []
    pillow.new(mode, (30, 20)).save(file, kind, append_images=frames, **options)
    [image] = await load_urls(to_data_url(file.getvalue()))
    assert (image.width, image.height) == (30, 20)


async def test_load_images_rejects_corrupt_png():
    data = encode_blank_image()
    with pytest.raises(RequestError, match="PNG image is truncated or corrupt"):
        await load_urls(to_data_url(data[:45] + bytes([data[45] ^ 1]) + data[46:]))


async def test_load_images_rejects_file_paths(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(encode_blank_image())
    for url in (str(path), path.as_uri(), f"file://127.0.0.1{path}"):
        with pytest.raises(RequestError, match="Files are never read"):
            await load_urls(url, hosts=("127.0.0.1",))


async def test_image_limits_accept_boundary_and_reject_excess():
    data = encode_blank_image()
    assert await load_urls(to_data_url(data), max_bytes=len(data), max_pixels=600)
    with pytest.raises(RequestError, match="larger than"):
        await load_urls(to_data_url(data), max_bytes=len(data) - 1)
    with pytest.raises(RequestError, match="pixels"):
        await load_urls(to_data_url(data), max_pixels=599)
    with pytest.raises(RequestError, match="Send fewer"):
        await load_urls(*[to_data_url(data)] * (MAX_IMAGES + 1))


async def test_load_images_fetches_duplicate_url_once(host):
    url = f"{host.root}/away?to=/a.png"
    assert (
        await load_urls(url, url, hosts=("127.0.0.1",))
        == (Image(to_data_url(encode_blank_image()), 30, 20),) * 2
    )
    assert host.recorded_requests == ["/away", "/a.png"]


async def test_load_images_never_contacts_unlisted_host(host):
    for hosts in [(), ("localhost",), ("27.0.0.1",), ("*.127.0.0.1",), (f"127.0.0.1:{host.port + 1}",)]:
        for url in (f"{host.root}/a.png", f"http://localhost@127.0.0.1:{host.port}/a.png"):
            with pytest.raises(RequestError, match="--image-hosts"):
                await load_urls(url, hosts=hosts)
    assert host.recorded_requests == []


async def test_load_images_rejects_redirect_to_unlisted_host(host, tmp_path):
    for target, cause in [
        (f"http://localhost:{host.port}/a.png", "redirects to a host"),
        (tmp_path.as_uri(), "Files"),
    ]:
        with pytest.raises(RequestError, match=cause):
            await load_urls(f"{host.root}/away?to={target}", hosts=(f"127.0.0.1:{host.port}",))
    assert host.recorded_requests == ["/away", "/away"]


@pytest.mark.parametrize(
    ("paths", "limits", "cause"),
    [
        (["/missing"], {}, "status 404"),
        (["/loop"], {}, "redirects more than"),
        (["/endless"], {"max_bytes": 100_000}, "larger than"),
        (["/silent"], {"fetch_timeout": 0.05}, "timed out"),
        (["/a", "/b"], {"fetch_bytes": len(encode_blank_image()) + 1}, "bytes in total"),
    ],
)
async def test_image_download_failure_or_limit_raises_request_error(host, paths, limits, cause):
    with pytest.raises(RequestError, match=cause):
        await load_urls(*(host.root + path for path in paths), hosts=("127.0.0.1",), **limits)


def test_load_inline_images_preserves_large_image_bytes():
    url = to_data_url(encode_blank_image() + random.Random(0).randbytes(2_000_001))
    request = Request((Message("user", (Image(url.rstrip("=")),)),))
    assert load_inline_images(request).images[0].url == url
