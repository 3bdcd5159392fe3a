"""Protection against special-token injection on engines that retokenize prompts with images.

For some models, SGLang decodes such a prompt and tokenizes the text again, parsing special tokens. No choice
of ids prevents that, so a prompt that it would change is not sent with images.
"""

import re
from collections import Counter
from collections.abc import Callable

from turnwright.renderer.attachments import remove_history_images
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import RequestError
from turnwright.types.generation import EngineCapabilities
from turnwright.types.prompt import EncodedPrompt
from turnwright.types.request import Request

_MEDIA = re.compile(r"image|video|audio|vision|media", re.IGNORECASE)


def prevent_retokenization(
    prompt: EncodedPrompt,
    vocabulary: Vocabulary,
    engine: EngineCapabilities | None,
    encode: Callable[[Request], EncodedPrompt],
) -> EncodedPrompt:
    """Return `prompt`, or, if `engine` would retokenize it differently, `encode` it without its history
    images.

    Raise RequestError if it is affected and the latest user message has an image.
    """
    if not prompt.images or engine is None or engine.retokenizes_with_images == "never":
        return prompt
    injected_tokens = _find_special_tokens_in_text(prompt.ids.tolist(), vocabulary)
    if engine.retokenizes_with_images == "on_media_control":
        injected_tokens = [name for name in injected_tokens if _MEDIA.search(name)]
    if not injected_tokens:
        return prompt
    prompt = encode(remove_history_images(prompt.request, ()))
    if prompt.images:
        raise RequestError(
            f"`messages` contains {injected_tokens[0]} as text, and in a prompt with an image the "
            f"{engine.kind} engine would parse it as a special token. Remove that text or the image. "
            "Chat mode (--engine chat=URL) forwards such a request, without this protection.",
            "messages",
        )
    return prompt


def _find_special_tokens_in_text(ids: list[int], vocabulary: Vocabulary) -> list[str]:
    """Return the special tokens that occur more often in the decoded text of `ids` than in `ids`."""
    in_text, in_ids = Counter(vocabulary.split(vocabulary.decode(ids))), Counter(ids)
    return [
        name for name, id in vocabulary.special_token_ids.items() if in_text[id] > in_ids[id] and name.strip()
    ]
