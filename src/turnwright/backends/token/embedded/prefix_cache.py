"""Prefix cache of recent prompts' KV caches, so that a conversation's next turn prefills only new tokens."""

from msgspec import Struct

from turnwright.backends.token.embedded.model import KvCache

# Prompts are prefilled and reused in complete blocks. Floating-point results depend on the batch size, enough
# to change the output, so a fixed block size makes the output independent of the cache state.
BLOCK_TOKENS = 16
_MAX_BYTES = 400 << 20


class _CachedPrompt(Struct, eq=False):
    salt: str
    kv_cache: KvCache  # a running sequence keeps appending to it
    prompt_tokens: int

    @property
    def block_count(self) -> int:
        return min(len(self.kv_cache.ids), self.prompt_tokens - 1) // BLOCK_TOKENS

    def count_shared_blocks(self, ids: list[int]) -> int:
        """Count the leading blocks shared with `ids`, excluding the last id, whose logits are needed."""
        max_blocks = min(self.block_count, (len(ids) - 1) // BLOCK_TOKENS)
        pairs = zip(self.kv_cache.ids[: max_blocks * BLOCK_TOKENS], ids, strict=False)
        return next(
            (index // BLOCK_TOKENS for index, (cached_id, new_id) in enumerate(pairs) if cached_id != new_id),
            max_blocks,
        )


class PrefixCache:
    def __init__(self) -> None:
        self._entries: list[_CachedPrompt] = []

    def acquire_kv_cache(self, ids: list[int], salt: str, empty_cache: KvCache) -> KvCache:
        """Return a private KV cache, initialized with the longest prefix of `ids` cached under `salt`.

        Return `empty_cache` if no entry has that salt.
        """
        kv_cache = empty_cache
        if candidates := [
            (entry.count_shared_blocks(ids), entry) for entry in self._entries if entry.salt == salt
        ]:
            blocks, best = max(candidates, key=lambda candidate: candidate[0])
            kv_cache = best.kv_cache.copy_prefix(blocks * BLOCK_TOKENS)
            # Evict the matched entry if the new one contains all of it.
            self._entries = [
                entry
                for entry in self._entries
                if entry.block_count and (entry is not best or entry.block_count > blocks)
            ]
        while sum(entry.kv_cache.values.nbytes for entry in self._entries) > _MAX_BYTES:
            del self._entries[0]
        self._entries.append(_CachedPrompt(salt, kv_cache, len(ids)))
        return kv_cache
