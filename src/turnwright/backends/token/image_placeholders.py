"""Rewriting of a prompt's image markers to the placeholder form that the engine expands.

A prompt has the vendor's start and end markers around one pad token, and most engines only repeat the pad. If
the checkpoint's config has `image_placeholder`, the marked span includes the image size and the engine
generates all of it. vLLM's Python frontend then expects that placeholder, while its Rust frontend and SGLang
expect a single pad token.
"""

import re
from functools import lru_cache

from turnwright.backends.http.json_body import build_shared_token_ids
from turnwright.checkpoint import Checkpoint
from turnwright.types.generation import GenerationRequest
from turnwright.types.prompt import TokenIds

_IMAGE_MARKERS = ("<|media_begin|>", "<|media_pad|>", "<|media_end|>")


class ImagePlaceholderRewriter:
    def __init__(self, checkpoint: Checkpoint, *, use_placeholder: bool) -> None:
        """Replace each image span with `image_placeholder` if `use_placeholder`, or else with a pad token."""
        vocabulary = checkpoint.vocabulary
        placeholder = checkpoint.config.get("image_placeholder")
        # A request's choices are built consecutively, so a one-entry cache lets them share the result.
        self._rewrite_cached = lru_cache(maxsize=1)(self._rewrite_ids)
        self._replacements: list[tuple[re.Pattern[bytes], bytes]] = []
        if not isinstance(placeholder, str) or not vocabulary.special_token_ids.keys() >= set(_IMAGE_MARKERS):
            return
        begin, pad, end = (b"%d" % vocabulary.special_token_ids[name] for name in _IMAGE_MARKERS)
        replacement_ids = pad
        if use_placeholder:
            replacement_ids = vocabulary.encode_segments(vocabulary.split(placeholder)).joined
            # Client text equal to the placeholder would consume an image, so encode it per character.
            self._add_replacement(replacement_ids, vocabulary.encode_segments(list(placeholder)).joined)
        self._add_replacement(rb"%b(?:,\d+){0,32}?,%b,%b" % (begin, pad, end), replacement_ids)

    def build_prompt_ids(self, request: GenerationRequest) -> object:
        """Return the `JsonBody` value for the prompt ids of `request` followed by its retained output ids."""
        if not request.images or not self._replacements:
            return build_shared_token_ids(request.prompt, request.kept)
        return build_shared_token_ids(self._rewrite_cached(request.prompt), self._rewrite_ids(request.kept))

    def _rewrite_ids(self, ids: TokenIds) -> TokenIds:
        if not ids.count:
            return ids
        joined = b",%b," % ids.joined
        for pattern, replacement in self._replacements:
            joined = pattern.sub(replacement, joined)
        return TokenIds(joined.count(b",") - 1, joined[1:-1])

    def _add_replacement(self, ids_pattern: bytes, ids: bytes) -> None:
        self._replacements.append((re.compile(b",%b(?=,)" % ids_pattern), b"," + ids))
