"""Checks whether a conversation's prompt starts with its previous prompt, as an engine's cache requires.

Only a checksum and two lengths are stored per conversation, and they never affect a response.
"""

import zlib
from collections.abc import Hashable

from turnwright.types.cache import BoundedCache
from turnwright.types.prompt import EncodedPrompt

_ENTRY_BYTES = 200
_previous_prompts: BoundedCache[int, tuple[int, int, int]] = BoundedCache(8 * 2**20)


def check_prefix_continuity(
    model: Hashable, prompt: EncodedPrompt, generation_prompt_tokens: int
) -> bool | None:
    """Record `prompt` and return whether it extends the conversation's previous one, or None if there is
    none.
    """
    request = prompt.request
    first_user_text = next((message.text for message in request.messages if message.role == "user"), "")
    conversation = hash((model, request.cache_salt, request.cache_key, first_user_text))
    joined = prompt.ids.joined
    # The next prompt need not repeat the generation prompt, and may merge the token before it.
    length = len(joined)
    for _ in range(generation_prompt_tokens + 1):
        length = max(joined.rfind(b",", 0, length), 0)
    view = memoryview(joined)[: length + 1]

    last_messages, last_length, last_checksum = _previous_prompts.get(conversation) or (0, 0, 0)
    checksum = zlib.crc32(view[:last_length])
    record = (len(request.messages), len(view), zlib.crc32(view[last_length:], checksum))
    _previous_prompts.put(conversation, record, _ENTRY_BYTES)
    return checksum == last_checksum if 0 < last_messages < len(request.messages) else None
