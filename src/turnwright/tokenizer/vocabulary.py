"""A checkpoint's vocabulary. Special tokens come only from a renderer or the model, never from plain text."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from turnwright.tokenizer.tokenizer import AddedToken, Tokenizer
from turnwright.types.cache import BoundedCache
from turnwright.types.errors import PromptTooLongError
from turnwright.types.prompt import PromptSegment, TokenIds

# The maximum number of padding rows in an embedding table whose size is not in a config.
MAX_PADDING_TOKENS = 2048
# The ids of each text, under its digest. A million tokens take about 6 MB.
# All the models of a process share this one budget.
_SHARED_CACHE: BoundedCache[tuple[object, str, bytes], TokenIds] = BoundedCache(128 << 20)
# Agents use an overflow's token count to trim history, so it is exact up to this multiple of the context.
_EXACT_COUNT_FACTOR = 1.25
_SAMPLE_TOKENS = 4096
# Unicode's White_Space set, which tokenizers use. Python's `isspace` has four more control characters.
_WHITESPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _TokenBytesCache(dict[int, bytes]):
    """Lazy map from token id to bytes. A full table slows startup, and most entries are never used."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__((token.id, token.content.encode()) for token in tokenizer.special_tokens)
        self._tokenizer = tokenizer

    def __missing__(self, token_id: int) -> bytes:
        if not 0 <= token_id < self._tokenizer.size:
            return b""
        return self.setdefault(token_id, self._tokenizer.token_bytes(token_id))


class Vocabulary:
    """Thread-safe encoder and decoder for a checkpoint's tokens, with a cache of encoded prompt segments."""

    def __init__(self, tokenizer: Tokenizer, cache_bytes: int | None = None) -> None:
        special_tokens = tokenizer.special_tokens
        self.size = tokenizer.size
        self.special_token_ids: Mapping[str, int] = {token.content: token.id for token in special_tokens}
        self.flagged_special_ids = frozenset(token.id for token in special_tokens if token.special)
        # A special token's bytes are its text. A padding id beyond the vocabulary has no bytes.
        self.token_bytes: Callable[[int], bytes] = _TokenBytesCache(tokenizer).__getitem__
        self._tokenizer = tokenizer
        self._strip_before = frozenset(token.id for token in special_tokens if token.lstrip)
        self._strip_after = frozenset(token.id for token in special_tokens if token.rstrip)
        self._segments_are_independent = tokenizer.prefix_space == "never" and not (
            self._strip_before or self._strip_after
        )
        longest_first = sorted(self.special_token_ids, key=len, reverse=True)
        self._special_token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._cache = _SHARED_CACHE if cache_bytes is None else BoundedCache(cache_bytes)
        self._cache_owner = object()

    @classmethod
    def from_byte_tokens(cls, special_tokens: Iterable[str]) -> Vocabulary:
        """Build a vocabulary of 256 byte tokens and `special_tokens`, to parse text without a checkpoint."""
        added = tuple(AddedToken(*entry) for entry in enumerate(dict.fromkeys(special_tokens), 256))
        return cls(
            Tokenizer(
                encode=lambda text: [list(text.encode())],
                token_bytes=lambda token_id: bytes([token_id]),
                size=256 + len(added),
                special_tokens=added,
            )
        )

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        """Encode `text` without special tokens or a prefix space, so that it can continue an output."""
        return [token_id for run in self._encode_batches(text) for token_id in run]

    def split(self, text: str) -> list[PromptSegment]:
        """Split `text` into text segments and special token ids.

        Use it only for markers and model output, never for client text.
        """
        runs = self._special_token_pattern.split(text)
        return [self.special_token_ids[run] if index % 2 else run for index, run in enumerate(runs) if run]

    def encode_output(self, segments: Iterable[PromptSegment]) -> list[int]:
        """Encode the output `segments` that follow a prompt. They rarely repeat, so they are not cached."""
        return [
            id
            for segment in segments
            for id in (self.encode(segment) if isinstance(segment, str) else (segment,))
        ]

    def encode_segments(
        self, segments: Sequence[PromptSegment], salt: str = "", context: float = math.inf
    ) -> TokenIds:
        """Encode the prompt `segments`, caching the ids of each under `salt`.

        No token spans two segments, so caching is exact. Raises `PromptTooLongError`, with an estimated token
        count, as soon as the count exceeds `context` by `_EXACT_COUNT_FACTOR`.
        """
        if not self._segments_are_independent:
            segments = list(self._apply_spacing(segments))
        # Most segments are special tokens and role names, so each distinct one is looked up once.
        encoded: dict[PromptSegment, TokenIds] = {}
        new_tokens, limit = 0, context * _EXACT_COUNT_FACTOR
        for segment in dict.fromkeys(segments):
            if isinstance(segment, int):
                encoded[segment] = TokenIds(1, b"%d" % segment)
                continue
            key = (self._cache_owner, salt, hashlib.sha256(segment.encode(errors="surrogatepass")).digest())
            if (ids := self._cache.get(key)) is None:
                runs = []
                for run in self._encode_batches(segment):
                    new_tokens += len(run)
                    if new_tokens > limit:
                        raise PromptTooLongError(
                            max(self._estimate_token_count(segments, encoded, run), new_tokens), int(context)
                        )
                    runs.append(TokenIds.from_ids(run))
                ids = TokenIds.from_parts(runs)
                self._cache.put(key, ids, salt.__sizeof__() + len(ids.joined))
            encoded[segment] = ids
        parts = [encoded[segment] for segment in segments]
        if (count := sum([part.count for part in parts])) > limit:
            raise PromptTooLongError(count, int(context))
        return TokenIds.from_parts(parts)

    def encode_packed(self, text: str) -> TokenIds:
        """Encode `text` like `encode`, but return packed `TokenIds`, which use less memory than a list."""
        return TokenIds.from_parts([TokenIds.from_ids(run) for run in self._encode_batches(text)])

    def _estimate_token_count(
        self, segments: Sequence[PromptSegment], encoded: Mapping[PromptSegment, TokenIds], run: list[int]
    ) -> int:
        """Estimate the token count of `segments`, using the rate of `run` for those not in `encoded`."""
        sample = run[:_SAMPLE_TOKENS]
        rate = len(sample) / max(len(self.decode(sample)), 1)
        known = sum(encoded[segment].count for segment in segments if segment in encoded)
        rest = (segment for segment in segments if segment not in encoded)
        return known + round(sum(len(segment) * rate if isinstance(segment, str) else 1 for segment in rest))

    def _encode_batches(self, text: str) -> Iterable[list[int]]:
        # The JSON arguments of an earlier tool call can decode to a lone surrogate.
        return self._tokenizer.encode(text if text.isascii() else _SURROGATE.sub("\ufffd", text))

    def _apply_spacing(self, segments: Sequence[PromptSegment]) -> Iterator[PromptSegment]:
        """Yield `segments` with the prefix spaces and stripping that one tokenizer pass would apply."""
        prefix = self._tokenizer.prefix_space
        for index, segment in enumerate(segments):
            if isinstance(segment, str):
                if index and segments[index - 1] in self._strip_after:
                    segment = segment.lstrip(_WHITESPACE)
                if index + 1 < len(segments) and segments[index + 1] in self._strip_before:
                    segment = segment.rstrip(_WHITESPACE)
                needs_prefix = prefix == "each" or (prefix == "first" and not index)
                if segment and (
                    prefix == "regardless" or (needs_prefix and not segment.startswith((" ", "▁")))
                ):
                    segment = " " + segment
            yield segment
