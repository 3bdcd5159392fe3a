"""Image token counting, with the formula of each vendor's image processor.

A prompt has one placeholder token per image. Each count is of all the tokens that the engine replaces it
with. Each formula has the vendor's defaults, which the checkpoint's configs override.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any

from turnwright.checkpoint import Checkpoint
from turnwright.types.generation import EngineCapabilities
from turnwright.types.prompt import EncodedPrompt, RenderedPrompt
from turnwright.types.request import Image, JsonObject

ImageCounter = Callable[[Image], int]

# Tokens reserved for an image whose formula is unknown. Few models use more for a screenshot.
_UNKNOWN_IMAGE_TOKENS = 4096


def create_image_counter(checkpoint: Checkpoint, model_type: str | None = None) -> ImageCounter | None:
    """Return the image token counter for `checkpoint`, or None if its formula is unknown.

    `model_type` overrides the checkpoint's own.
    """
    processor = checkpoint.preprocessor_config
    names = map(str, (model_type or checkpoint.model_type, processor.get("image_processor_type")))
    rule = next((rule for name in names for start, rule in _RULES.items() if name.startswith(start)), None)
    # Without this setting, vLLM's two frontends scale MiniMax's images to sizes up to nine times apart.
    if rule is None or (rule is _count_minimax_tokens and "max_long_side_pixel" not in processor):
        return None
    return partial(_apply_counting_rule, rule, processor, checkpoint.config)


def count_image_tokens(counter: ImageCounter | None, images: tuple[Image, ...]) -> tuple[int, ...]:
    """Return the token count of each of `images`, or `()` if `counter` is None."""
    return tuple(map(counter, images)) if counter else ()


def count_added_tokens(rendering: RenderedPrompt) -> int:
    """Return the number of tokens that images add to `rendering`, estimated with Qwen3.5's formula if
    unknown.
    """
    counts = rendering.image_tokens or count_image_tokens(
        partial(_apply_counting_rule, _count_qwen3_tokens, {}, {}), rendering.images
    )
    return sum(counts) - len(counts)


def compute_reserved_length(prompt: EncodedPrompt, engine: EngineCapabilities, context: int) -> int:
    """Return how many tokens of `context` to reserve for `prompt` on `engine`.

    Most engines reject a `max_tokens` that exceeds the context, so an unknown image count is estimated high.
    The estimate uses at most half of the remaining context, so it never leaves zero tokens for output.
    """
    ids = prompt.ids.count
    if engine.sizes_images:
        return ids
    if not prompt.images_estimated:
        return prompt.length
    high = max(prompt.length - ids, _UNKNOWN_IMAGE_TOKENS * len(prompt.images))
    return ids + min(high, max(context - ids, 0) // 2)


# From a width, a height, the preprocessor's config and the model's.
_Rule = Callable[[int, int, JsonObject, JsonObject], int]


def _apply_counting_rule(rule: _Rule, processor: JsonObject, model: JsonObject, image: Image) -> int:
    return rule(max(image.width, 1), max(image.height, 1), processor, model)


def _get_positive_int(config: Any, path: str, default: int) -> int:
    """Return the positive integer at the dotted `path` in `config`, such as "size.longest_edge", or
    `default`.
    """
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return int(config) if isinstance(config, int | float) and 1 <= config < math.inf else default


def _get_cell_size(processor: JsonObject, patch: int) -> int:
    """Return the side length in pixels of one token's square. `patch` is the default patch size."""
    return _get_positive_int(processor, "patch_size", patch) * _get_positive_int(processor, "merge_size", 2)


def _get_pixel_bounds(processor: JsonObject, minimum: int, maximum: int) -> tuple[int, int]:
    return (
        _get_positive_int(
            processor, "min_pixels", _get_positive_int(processor, "size.shortest_edge", minimum)
        ),
        _get_positive_int(
            processor, "max_pixels", _get_positive_int(processor, "size.longest_edge", maximum)
        ),
    )


def _count_covering_cells(width: int, height: int, cell: int) -> int:
    return math.ceil(width / cell) * math.ceil(height / cell)


def _count_rounded_cells(width: int, height: int, cell: int, min_pixels: float, max_pixels: float) -> int:
    """Count the cells after rounding each side to a multiple of `cell`, scaling first if outside the pixel
    bounds.

    1920x1080 with 32-pixel cells is 60 by 34 cells, or 2,040 tokens.
    """
    sides, area = (width, height), width * height
    cells = math.prod(round(side / cell) for side in sides)
    if cells * cell**2 > max_pixels:
        return math.prod(max(1, math.floor(side / math.sqrt(area / max_pixels) / cell)) for side in sides)
    if cells * cell**2 < min_pixels:
        return math.prod(math.ceil(side * math.sqrt(min_pixels / area) / cell) for side in sides)
    return cells


def _upscale_size(width: int, height: int, scale: float) -> tuple[int, int]:
    return math.ceil(width * max(scale, 1)), math.ceil(height * max(scale, 1))


def _upscale_to_one_cell(width: int, height: int, cell: int) -> tuple[int, int]:
    short = min(width, height)
    return (width, height) if short >= cell else (width * cell // short, height * cell // short)


def _count_qwen2_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    return _count_rounded_cells(
        width, height, _get_cell_size(processor, 14), *_get_pixel_bounds(processor, 3136, 1_003_520)
    )


def _count_qwen3_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    return _count_rounded_cells(
        width, height, _get_cell_size(processor, 16), *_get_pixel_bounds(processor, 65_536, 16_777_216)
    )


def _count_mimo_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count MiMo's image tokens. Its settings are in the `model` config, not in `processor`."""
    cell = _get_positive_int(model, "vision_config.patch_size", 14) * _get_positive_int(
        model, "vision_config.spatial_merge_size", 2
    )
    minimum = _get_positive_int(model, "processor_config.image_min_pixels", 4 * cell**2)
    maximum = _get_positive_int(model, "processor_config.image_max_pixels", 4096 * cell**2)
    return _count_rounded_cells(*_upscale_to_one_cell(width, height, cell), cell, minimum, maximum)


def _count_glm4_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count GLM-4V's tokens for a `width` by `height` image. The pixel bounds are for a video, and an image
    is two identical frames.
    """
    cell, frames = _get_cell_size(processor, 14), _get_positive_int(processor, "temporal_patch_size", 2)
    minimum, maximum = _get_pixel_bounds(processor, 12_544, 11_760_000)
    return _count_rounded_cells(
        *_upscale_to_one_cell(width, height, cell), cell, minimum / frames, maximum / frames
    )


def _count_glm5_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count GLM-5's tokens for a `width` by `height` image, padding to full cells. An oversized image is
    scaled to the largest height that fits.
    """
    cell = _get_cell_size(processor, 14)
    minimum, maximum = (
        _get_positive_int(processor, "min_image_tokens", 16),
        _get_positive_int(processor, "max_image_tokens", 8000),
    )
    tokens = _count_covering_cells(width, height, cell)
    if tokens < minimum:
        tokens = _count_covering_cells(
            *_upscale_size(width, height, math.sqrt(minimum * cell**2 / (width * height))), cell
        )
    if tokens <= maximum:
        return tokens

    def count_tokens_at_height(new_height: int) -> int:
        return _count_covering_cells(max(1, width * new_height // height), new_height, cell)

    return max(
        1, count_tokens_at_height(bisect_right(range(1, height + 1), maximum, key=count_tokens_at_height))
    )


def _count_kimi_tokens(
    patch_limit: int, width: int, height: int, processor: JsonObject, model: JsonObject
) -> int:
    """Count Kimi's image tokens: downscale to `patch_limit` patches, never upscale, and pad to full cells."""
    config = processor.get("media_proc_cfg")
    patch = _get_positive_int(config, "patch_size", 14)
    longest = patch * _get_positive_int(config, "patch_limit_on_one_side", 512)
    patches = max(1, width // patch) * max(1, height // patch)
    maximum = _get_positive_int(config, "in_patch_limit", patch_limit)
    scale = min(1, math.sqrt(maximum / patches), longest / max(width, height))
    width, height = (min(max(1, int(side * scale)), longest) for side in (width, height))
    return _count_covering_cells(width, height, patch * _get_positive_int(config, "merge_kernel_size", 2))


def _count_deepseek_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count DeepSeek's tokens for a `width` by `height` image: a start token, rows of cells that each end in
    a line break, and an end token.
    """
    config = model.get("vision_config")
    patch = _get_positive_int(config, "patch_size", 14)
    cell = patch * _get_positive_int(config, "downsample_ratio", 3)
    max_grid_tokens = _get_positive_int(config, "max_image_tokens", 1024) - 2
    width = min(width, height * _get_positive_int(config, "max_wh_ratio", width))
    enlargement = max(1, math.sqrt(_get_positive_int(config, "min_pixels", 295_936) / (width * height)))
    width, height = int(width * enlargement), int(height * enlargement)

    def count_grid_tokens(width: int, height: int) -> int:
        return math.ceil(height / cell) * (math.ceil(width / cell) + 1)

    if count_grid_tokens(width, height) <= max_grid_tokens:
        return count_grid_tokens(width, height) + 2
    # Solve rows * (columns + 1) = max_grid_tokens at the image's aspect ratio.
    columns = math.sqrt(max_grid_tokens / (height / width) + 0.25) - 0.5
    rows = columns * (height / width)
    if columns < 1 or rows < 1:
        return (max_grid_tokens - max_grid_tokens % 2 if columns < 1 else max_grid_tokens) + 2
    scale = min(int(columns) * cell / width, int(rows) * cell / height)
    return count_grid_tokens(*(int(side * scale / patch) * patch for side in (width, height))) + 2


def _count_minimax_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count MiniMax's tokens for a `width` by `height` image: clamp the short and long sides, and add a start
    and an end token.
    """
    cell = _get_cell_size(processor, 14)
    shortest = _get_positive_int(processor, "min_short_side_pixel", 168)
    width, height = _upscale_size(width, height, math.sqrt(168**2 / (width * height)))
    width, height = _upscale_size(width, height, shortest / min(width, height))
    sides = [math.ceil(side / cell) * cell for side in (width, height)]
    longest = min(max(sides), _get_positive_int(processor, "max_long_side_pixel", 2016) // cell * cell)
    width, height = (side * longest // max(sides) for side in sides)
    return _count_covering_cells(width, height, cell) + 2


def _count_gemma3_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count Gemma 3's tokens for a `width` by `height` image: a fixed number, plus a start token, an end
    token and two blank lines.
    """
    return _get_positive_int(model, "mm_tokens_per_image", 256) + 4


def _count_gemma4_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count Gemma 4's tokens for a `width` by `height` image: scale to fill the token budget, and add a start
    and an end token.
    """
    cell = _get_positive_int(processor, "patch_size", 16) * _get_positive_int(
        processor, "pooling_kernel_size", 3
    )
    budget = _get_positive_int(processor, "max_soft_tokens", 280)
    scale = math.sqrt(budget * cell**2 / (width * height))
    cells = math.prod(math.floor(scale * side / cell) for side in (width, height))
    return (cells or min(max(width, height) // min(width, height), budget)) + 2


def _count_idefics3_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count SmolVLM's tokens for a `width` by `height` image: labelled square tiles of the scaled image, plus
    one for the full image.
    """
    tile = _get_positive_int(processor, "max_image_size.longest_edge", 512)
    cell = _get_positive_int(model, "vision_config.patch_size", 16) * _get_positive_int(
        model, "scale_factor", 4
    )
    labelled_tile = (tile // cell) ** 2 + 2
    long = _get_positive_int(processor, "size.longest_edge", 2048)
    if processor.get("do_image_splitting") is False or long <= tile:
        return labelled_tile + 1
    short = int(long / (width / height) if width >= height else long * (width / height))
    across, along = math.ceil(max(short + short % 2, 1) / tile), math.ceil(long / tile)
    line_breaks = across if width >= height else along
    return (across * along + 1) * labelled_tile + line_breaks + 1


def _count_pixtral_tokens(width: int, height: int, processor: JsonObject, model: JsonObject) -> int:
    """Count Mistral's tokens for a `width` by `height` image: rows of cells, each followed by one token."""
    patch = _get_positive_int(processor, "patch_size.width", _get_positive_int(processor, "patch_size", 16))
    cell = patch * _get_positive_int(model, "spatial_merge_size", 1)
    reduction = max(1, max(width, height) / _get_positive_int(processor, "size.longest_edge", 1024))
    columns, rows = (math.ceil(int(side / reduction) / cell) for side in (width, height))
    return max(1, rows * (columns + 1))


# Keyed by a prefix of `model_type`, or else of `image_processor_type`.
_RULES: dict[str, _Rule] = {
    "deepseek_v41": _count_deepseek_tokens,
    "gemma4": _count_gemma4_tokens,
    "glm4v": _count_glm4_tokens,
    "glm5_next": _count_glm5_tokens,
    "idefics3": _count_idefics3_tokens,
    "kimi_k25": partial(_count_kimi_tokens, 16_384),
    "kimi_k3": partial(_count_kimi_tokens, 65_536),
    "mimo_v2": _count_mimo_tokens,
    "minimax_m3": _count_minimax_tokens,
    "qwen3_5": _count_qwen3_tokens,
    "qwen3_vl": _count_qwen3_tokens,
    "qwen4": _count_qwen3_tokens,
    "smolvlm": _count_idefics3_tokens,
    "Gemma3ImageProcessor": _count_gemma3_tokens,
    "PixtralImageProcessor": _count_pixtral_tokens,
    "Qwen2VLImageProcessor": _count_qwen2_tokens,
}
