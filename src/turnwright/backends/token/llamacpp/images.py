"""Image prompts for llama-server, which accepts images only with a prompt string.

The server parses special tokens in that string, so client text could inject one. A string is therefore sent
only after the server's tokenizer has encoded it to the expected ids.
"""

import asyncio
import base64
import io
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from turnwright.backends.http.json_body import build_shared_text
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.probes import send_probe
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import EngineError
from turnwright.types.generation import GenerationRequest
from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject

# The first and last special token of each template's image placeholder. The server's media marker replaces
# the entire span, because the server adds the model's image markers itself.
_PLACEHOLDERS = (
    ("<|vision_start|>", "<|vision_end|>"),  # Qwen, MiMo
    ("<|begin_of_image|>", "<|end_of_image|>"),  # GLM
    ("<|media_begin|>", "<|media_end|>"),  # Kimi
    ("<|image|>", "<|image|>"),  # Gemma 4, Llama 4
    ("<start_of_image>", "<start_of_image>"),  # Gemma 3
    ("]<]image[>[", "]<]image[>["),  # MiniMax
    ("<｜deepseek_image｜>", "<｜deepseek_image｜>"),
    ("<｜image｜>", "<｜image｜>"),  # DeepSeek
    ("[IMG]", "[IMG]"),  # Mistral
    ("<image>", "<image>"),  # SmolVLM
)
# Represents an image in a list of ids. /tokenize returns integers unchanged.
_IMAGE_SENTINEL = -1


class ImagePrompt(NamedTuple):
    field: JsonObject  # the value of the body's `prompt`
    text_ids: TokenIds  # the prompt's ids, without its images
    surplus_tokens: int  # extra tokens from the server's retokenization of the retained output


class ImagePromptBuilder:
    def __init__(self, pool: ConnectionPool, vocabulary: Vocabulary, model: str, marker: str) -> None:
        """Initialize the builder. `marker` is the media marker that the server generates at startup."""
        self._pool, self._vocabulary, self._model, self._marker = pool, vocabulary, model, marker
        self._special_ids = frozenset(vocabulary.special_token_ids.values())
        self._pending: dict[object, asyncio.Task[ImagePrompt]] = {}

    async def get_verified_prompt(self, request: GenerationRequest) -> ImagePrompt:
        """Return the prompt for `request`, or raise `EngineError` if the server would tokenize it
        differently.

        The choices of one request share a single verification.
        """
        key = (id(request.prompt), request.kept)
        if key not in self._pending:
            self._pending[key] = asyncio.create_task(self._build_verified_prompt(request))
            self._pending[key].add_done_callback(lambda task: self._pending.pop(key))
        return await asyncio.shield(self._pending[key])

    async def _build_verified_prompt(self, request: GenerationRequest) -> ImagePrompt:
        # The server prepends these ids to any string: the BOS token, if the model has one.
        prefix_ids = await self._tokenize_parts([""])
        prompt, expected_ids, texts = await asyncio.to_thread(self._decode_prompt, request, prefix_ids)
        server_ids = await self._tokenize_parts(
            [part for text in texts for part in (_IMAGE_SENTINEL, text)][1:]
        )
        if server_ids != expected_ids and not (
            request.kept.count and self._is_equivalent_tokenization(prompt, expected_ids, server_ids)
        ):
            raise _build_image_prompt_error(
                "its tokenizer encodes that string to different token ids than the prompt's"
            )
        try:
            urls = await asyncio.to_thread(
                lambda: [transcode_image_url(image.url) for image in request.images]
            )
        except Exception:  # Pillow has no common exception for corrupt files and EXIF data
            raise EngineError(
                "rejected", "An image is corrupt: llama-server cannot decode its `data:` URL."
            ) from None
        field = {
            "prompt_string": self._marker.join(texts),
            "multimodal_data": [build_shared_text(url, start=url.index(",") + 1) for url in urls],
        }
        return ImagePrompt(
            field,
            TokenIds.from_ids([id for id in prompt if id != _IMAGE_SENTINEL]),
            len(server_ids) - len(expected_ids),
        )

    def _decode_prompt(
        self, request: GenerationRequest, prefix_ids: list[int]
    ) -> tuple[list[int], list[int], list[str]]:
        """Return the prompt ids, those ids plus the retained output, and the text segments around images.

        `prefix_ids` are excluded from the text, because the server prepends them.
        """
        prompt = self._replace_image_placeholders(request.prompt.tolist(), len(request.images))
        ids = prompt + request.kept.tolist()
        segments: list[list[int]] = [[]]
        for id in ids[len(prefix_ids) :]:
            if id == _IMAGE_SENTINEL:
                segments.append([])
            else:
                segments[-1].append(id)
        texts = list(map(self._vocabulary.decode, segments))
        if len(texts) != len(request.images) + 1 or self._marker.join(texts).split(self._marker) != texts:
            raise _build_image_prompt_error("the text contains the server's media marker")
        if any("\0" in text for text in texts):
            # Some releases truncate the prompt at a NUL, although their /tokenize does not.
            raise _build_image_prompt_error("the text contains a NUL character")
        return prompt, ids, texts

    def _replace_image_placeholders(self, ids: list[int], image_count: int) -> list[int]:
        """Replace each of the `image_count` placeholder spans in `ids` with `_IMAGE_SENTINEL`.

        For example, the span `<|vision_start|> <|image_pad|> <|vision_end|>` becomes one sentinel.
        """
        for markers in _PLACEHOLDERS:
            first, last = (
                self._vocabulary.special_token_ids.get(marker_text, _IMAGE_SENTINEL)
                for marker_text in markers
            )
            if ids.count(first) == ids.count(last) == image_count:
                result, offset = [], 0
                for _ in range(image_count):
                    start = ids.index(first, offset)
                    result += [*ids[offset:start], _IMAGE_SENTINEL]
                    offset = ids.index(last, start) + 1
                return result + ids[offset:]
        raise _build_image_prompt_error("this model's image placeholder is not supported")

    def _is_equivalent_tokenization(
        self, prompt: list[int], expected_ids: list[int], server_ids: list[int]
    ) -> bool:
        """Return whether `expected_ids` and `server_ids` differ only in how the output text is tokenized.

        A model may generate a non-canonical tokenization, so only bytes and special tokens are compared after
        the last special token of `prompt`, where the output's first text segment starts.
        """
        start = next(end for end in range(len(prompt), 0, -1) if not self._is_text_token(prompt[end - 1]))
        return expected_ids[:start] == server_ids[:start] and self._merge_text_tokens(
            expected_ids[start:]
        ) == self._merge_text_tokens(server_ids[start:])

    def _merge_text_tokens(self, ids: Sequence[int]) -> list[bytes | list[int]]:
        return [
            b"".join(map(self._vocabulary.token_bytes, run)) if is_text else list(run)
            for is_text, run in groupby(ids, self._is_text_token)
        ]

    def _is_text_token(self, id: int) -> bool:
        return 0 <= id < self._vocabulary.size and id not in self._special_ids

    async def _tokenize_parts(self, parts: Sequence[str | int]) -> list[int]:
        """Tokenize `parts` on the server. Each string is encoded separately, like the text between images."""
        body = {"model": self._model, "content": parts, "add_special": True, "parse_special": True}
        response = await send_probe(self._pool, "/tokenize", body)
        if response.status == 0 or response.status >= 500:
            raise EngineError("unavailable", "The engine's /tokenize request failed.", reached=False)
        if not isinstance(ids := response.fields.get("tokens"), list):
            raise _build_image_prompt_error(
                f"/tokenize returned no tokens to verify that string (HTTP {response.status})"
            )
        return ids


def transcode_image_url(url: str) -> str:
    """Return the data URL `url`, re-encoded if it is WebP or a JPEG with an EXIF orientation.

    llama-server cannot decode WebP, and ignores EXIF orientation.
    """
    if not url.startswith(("data:image/webp;", "data:image/jpeg;")):
        return url
    from PIL import ExifTags, Image, ImageOps

    file = io.BytesIO()
    with Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=["WEBP", "JPEG"]) as image:
        image_format = "png" if image.format == "WEBP" else "jpeg"
        if image_format == "jpeg" and image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9):
            return url
        ImageOps.exif_transpose(image).convert("RGB").save(file, image_format, compress_level=1, quality=95)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"


def _build_image_prompt_error(cause: str) -> EngineError:
    return EngineError(
        "rejected",
        f"llama-server accepts images only with a prompt string, and {cause}. Remove the images, or run "
        "Turnwright in chat mode (--engine chat=URL), in which llama-server builds the prompt.",
    )
