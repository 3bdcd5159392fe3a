"""Parsing of the file, audio and video parts of all three APIs."""

import codecs
import re
from binascii import a2b_base64
from contextlib import suppress
from mimetypes import guess_file_type
from urllib.parse import unquote_to_bytes

from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.types.request import Attachment, ContentPart, Image, JsonObject

_MAX_KIND_CHARACTERS = 60
_DATA_URL_HEADER = re.compile(r"data:([^,]{0,256}),", re.IGNORECASE)
# A URL or a path has a colon or a period. An endpoint would fetch it, bypassing `--image-hosts`.
_BASE64_START = re.compile(r"[A-Za-z0-9+/=\s]{256}|[A-Za-z0-9+/=\s]+\Z")
_IMAGE_TYPE = re.compile(r"image/(png|jpeg|webp|gif)\b")
_BINARY_TYPE = re.compile(r"application/pdf|audio/|video/(?!mp2t)")  # Browsers label `.ts` files video/mp2t.
# Python's other codecs can return lone surrogates, which are reserved for special tokens.
_CHARSET = re.compile(
    r"charset=\"?(utf-16[lb]e|iso-8859-\d+|windows-125\d|shift_jis|euc-(?:jp|kr)|gb(?:k|2312|18030)|big5|koi8-r)"
)


def read_attachment(part: JsonObjectReader) -> ContentPart:
    """Parse `part`, a Chat Completions or Responses content part that is neither text nor an image URL."""
    match kind := part.require_string("type"):
        case "file" | "input_file":
            file = part.get_object("file") if kind == "file" else part
            if data := file.get_string("file_data") or file.get_string("file_url"):
                return read_file(part, data, file.get_string("filename"))
            if file_id := file.get_string("file_id"):
                return build_attachment(part, {"type": "file", "file": {"file_id": file_id}})
        case "input_audio" if _is_inline((audio := part.get_object(kind)).get_string("data")):
            return build_attachment(part, {"type": kind, kind: audio.data})
        case "audio_url" | "video_url":
            media = {"url": url} if type(url := part.get(kind)) is str else part.get_object(kind).data
            if _DATA_URL_HEADER.match(str(media.get("url"))):
                return build_attachment(part, {"type": kind, kind: media})
    return build_attachment(part)


def read_file(part: JsonObjectReader, data: str, filename: str | None) -> ContentPart:
    """Return the file in `part` as text, an `Image` or an `Attachment`. `data` is a `data:` URL or base64."""
    if not _is_inline(data):
        return build_attachment(part)
    header = _DATA_URL_HEADER.match(data)
    media_type = header[1].lower() if header else f"{guess_file_type(filename or '')[0] or ''};base64"
    if _IMAGE_TYPE.match(media_type):
        return Image(data if header else f"data:{media_type},{data}")
    if not _BINARY_TYPE.match(media_type):
        text = _decode_text(data[header.end() :] if header else data, media_type)
        if text is not None:
            return f"\n[File: {filename}]\n{text}\n" if filename else text
    file = {"filename": filename or "document.pdf", "file_data": data}
    return build_attachment(part, {"type": "file", "file": file})


def build_attachment(part: JsonObjectReader, chat_part: JsonObject | None = None) -> Attachment:
    """Return the `Attachment` for `part`. `chat_part` is its Chat Completions form, if it has one."""
    kind = part.require_string("type")[:_MAX_KIND_CHARACTERS]
    return Attachment(kind, part.get_field_path("type"), chat_part)


def _is_inline(data: str | None) -> bool:
    return bool(data and (_DATA_URL_HEADER.match(data) or _BASE64_START.match(data)))


def _decode_text(payload: str, media_type: str) -> str | None:
    """Return the text in a `data:` URL's `payload`, or None if it is binary or malformed."""
    with suppress(ValueError, LookupError):
        data = a2b_base64(f"{payload}==") if media_type.endswith(";base64") else unquote_to_bytes(payload)
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16")
        if charset := _CHARSET.search(media_type):
            return data.decode(charset[1], "replace")
        if b"\0" in data or data.startswith(b"%PDF-"):
            return None
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
        if media_type.startswith("text/"):
            return data.decode("windows-1252", "replace")
    return None
