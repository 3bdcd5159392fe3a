"""Tests of the image token formulas against the vendors' processors."""

import io
import random
from dataclasses import replace

import deepseek_recipe as recipe
import pytest
from PIL import Image as pillow
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.glm4v.image_processing_pil_glm4v import Glm4vImageProcessorPil
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import get_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.renderer.images.token_counts import create_image_counter
from turnwright.types.errors import PromptTooLongError
from turnwright.types.generation import EngineCapabilities
from turnwright.types.request import Image, Message, Request

_random = random.Random(0)
COMMON = [(1, 1), (100, 100), (640, 480), (1920, 1080), (1080, 2400), (3840, 2160), (4000, 30)]
SIZES = [*COMMON, (8000, 6000), *((_random.randint(40, 5000), _random.randint(40, 5000)) for _ in range(200))]


def build_checkpoint(model_type, processor=None, **config):
    config["model_type"] = model_type
    return replace(get_checkpoint("tiny"), config=config, preprocessor_config=processor or {})


def count_tokens_per_size(model, sizes=SIZES):
    count = create_image_counter(model)
    return [count(Image("", *size)) for size in sizes]


QWEN3 = {"patch_size": 16, "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}
QWEN2 = {"image_processor_type": "Qwen2VLImageProcessorFast", "min_pixels": 3136, "max_pixels": 12_845_056}


@pytest.mark.parametrize(
    ("model_type", "vendors", "config"),
    [
        ("qwen3_5_moe", Qwen2VLImageProcessorPil, QWEN3),
        ("another", Qwen2VLImageProcessorPil, QWEN2),
        ("glm4v_moe", Glm4vImageProcessorPil, {}),
        ("glm5_next", Glm5NextImageProcessorPil, {}),
        ("glm5_next", Glm5NextImageProcessorPil, {"min_image_tokens": 64, "max_image_tokens": 1000}),
    ],
)
def test_grid_token_counts_match_vendor_processor(model_type, vendors, config):
    processor = vendors(**config)
    expected = [processor.get_number_of_image_patches(height, width, {}) // 4 for width, height in SIZES]
    assert count_tokens_per_size(build_checkpoint(model_type, config)) == expected


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4_token_counts_match_vendor_processor(budget):
    scaled = [get_aspect_ratio_preserving_size(height, width, 16, budget * 9, 3) for width, height in SIZES]
    expected = [height * width // 48**2 + 2 for height, width in scaled]
    assert count_tokens_per_size(build_checkpoint("gemma4", {"max_soft_tokens": budget})) == expected


def test_smolvlm_token_counts_match_vendor_processor():
    config = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    processor = Idefics3ImageProcessorPil(**config)
    grids = [processor.get_number_of_image_patches(height, width, {}) for width, height in SIZES]
    # Each tile has 64 tokens after two of its label. Each row ends in a line break, and the image in a token.
    assert count_tokens_per_size(build_checkpoint("idefics3", config)) == [
        tiles * 66 + rows + 1 for tiles, rows, _ in grids
    ]


def test_mistral_token_counts_match_vendor_processor():
    config = {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 1540}}
    processor = PixtralImageProcessorPil(**config, do_rescale=False, do_normalize=False)
    scaled = [processor(pillow.new("RGB", size), patch_size=28)["image_sizes"][0] for size in COMMON]
    model = build_checkpoint("mistral3", config | {"patch_size": 14}, spatial_merge_size=2)
    assert count_tokens_per_size(model, COMMON) == [
        height // 28 * (width // 28 + 1) for height, width in scaled
    ]


def test_deepseek_token_counts_match_vendor_processor():
    options = recipe.PreprocessOptions("high", 8192, 512)

    def count_vendor_tokens(size):
        file = io.BytesIO()
        pillow.new("1", size).save(file, "PNG")
        image = recipe.OpenCvImagePreprocessor().preprocess(file.getvalue(), options)
        return recipe.MultiModalData([image]).image_token_adjustment() + 1

    assert count_tokens_per_size(build_checkpoint("deepseek_v41"), COMMON) == list(
        map(count_vendor_tokens, COMMON)
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        # As the processors in vLLM 0.36 count them.
        (("mimo_v2",), [4, 16, 391, 2691, 3354, 4080, 143]),
        (("minimax_m3_vl", {"max_long_side_pixel": 2016}), [38, 38, 416, 2693, 2378, 2954, 74]),
        (("kimi_k25",), [1, 16, 414, 2691, 3354, 4214, 286]),
        (("kimi_k25", {"media_proc_cfg": {"in_patch_limit": 4096}}), [1, 16, 414, 1032, 1056, 1032, 286]),
    ],
)
def test_token_counts_for_common_sizes_match_vllm(model, expected):
    assert count_tokens_per_size(build_checkpoint(*model), COMMON) == expected


def test_image_counter_for_minimax_without_size_limit_returns_none():
    assert create_image_counter(build_checkpoint("minimax_m3_vl")) is None


def test_image_counter_with_malformed_config_uses_vendor_defaults():
    config = {"size": 448, "patch_size": "16", "merge_size": 0, "max_pixels": None}
    assert count_tokens_per_size(build_checkpoint("qwen3_5", config), [(1920, 1080)]) == [2040]


def build_first_attempt(model_type, engine):
    model = LoadedModel(build_checkpoint(model_type), "mimo")
    prompt = model.encode_prompt(Request((Message("user", ("Look.", Image("data:,", 3840, 2160))),)), engine)
    return prompt, model.create_turns(prompt, engine)[0].start_attempt().request


def test_prompt_with_image_exceeding_context_is_rejected():
    with pytest.raises(PromptTooLongError):
        build_first_attempt("qwen3_5", EngineCapabilities("any", 4096, images=True))


def test_estimated_image_tokens_leave_half_of_remaining_context():
    prompt, attempt = build_first_attempt("unknown", EngineCapabilities("any", 4096, images=True))
    assert prompt.billed_tokens == prompt.ids.count + 8159
    assert attempt.max_tokens == pytest.approx((4096 - prompt.ids.count) / 2, abs=0.5)


def test_engine_that_resizes_images_reserves_no_image_tokens():
    prompt, attempt = build_first_attempt(
        "qwen3_5", EngineCapabilities("any", 4096, images=True, sizes_images=True)
    )
    assert attempt.max_tokens == 4096 - prompt.ids.count
