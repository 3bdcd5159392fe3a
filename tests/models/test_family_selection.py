"""Tests of family selection, and of each family's defaults and stop tokens."""

from dataclasses import replace

import pytest

from tests.support.checkpoints import FAMILY_OF, NAMES, get_checkpoint
from tests.support.conversations import make_user_message
from tests.support.prompts import get_model_format
from turnwright.models.loaded_model import LoadedModel
from turnwright.models.registry import choose_family
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.generation import EngineCapabilities
from turnwright.types.request import Sampling
from turnwright.types.settings import TurnSettings


@pytest.mark.parametrize("name", NAMES)
def test_choose_family_ignores_checkpoint_directory_name(name):
    assert choose_family(replace(get_checkpoint(name), name="gpt-oss-kimi-mimo")).name == FAMILY_OF[name]


@pytest.mark.parametrize(
    ("model_type", "template_of", "family"),
    [
        ("qwen3_moe", "qwen3", "qwen3"),
        ("qwen3_moe", "qwen3-coder", "qwen-xml"),
        ("qwen3_5", "mimo-v2.6", "mimo"),
        ("llama", "glm-4.7", "glm"),
        ("mimo_v2", "smollm2", "mimo"),
        ("kimi_k3", "mimo-v2.6", "kimi-k3"),
        ("deepseek_v3", "smollm2", "generic"),
    ],
)
def test_choose_family_prefers_model_type_unless_other_family_matches_template(
    model_type, template_of, family
):
    assert (
        choose_family(replace(get_checkpoint(template_of), config={"model_type": model_type})).name == family
    )


def test_choose_family_with_name_overrides_detection():
    assert choose_family(get_checkpoint("tiny"), "generic").name == "generic"
    with pytest.raises(SetupError, match=r"no family named 'qwen'\. Choose one of: .*qwen3"):
        choose_family(get_checkpoint("tiny"), "qwen")


@pytest.mark.parametrize("name", NAMES)
def test_family_stop_is_special_token_in_vocabulary(name):
    assert get_model_format(name).syntax.stops[0] in get_checkpoint(name).vocabulary.special_token_ids


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("qwen3", {}, (0.6, 0.95, 20)),
        ("qwen3", {"enable_thinking": False}, (0.7, 0.8, 20)),
        ("qwen3", {"enable_thinking": False, "temperature": 0}, (0, 0.8, 20)),
        ("qwen3-instruct-2507", {}, (0.7, 0.8, 20)),
        ("qwen3.6", {}, (1.0, 0.95, 20)),
        ("glm-5", {}, (1.0, 0.95, None)),
        ("deepseek-v3.1", {}, (0.6, 0.95, None)),
        ("minimax-m3", {}, (1.0, 0.95, 40)),
        ("gpt-oss", {}, (1.0, 1.0, None)),
    ],
)
def test_vendor_sampling_defaults_fill_unset_request_values(name, fields, expected):
    sampling = (
        LoadedModel(get_checkpoint(name))
        .encode_prompt(read_request({"messages": [make_user_message()], **fields}))
        .request.sampling
    )
    assert (sampling.temperature, sampling.top_p, sampling.top_k or None) == expected


@pytest.mark.parametrize(
    ("model_type", "reply_only", "fields", "penalty"),
    [
        ("qwen3_5", True, {"enable_thinking": False}, 1.5),
        ("qwen3_5", True, {"enable_thinking": False, "presence_penalty": 0}, 0),
        ("qwen3_5", True, {}, 0),
        ("qwen3_5", False, {"enable_thinking": False}, 0),
        ("qwen3_5", False, {"enable_thinking": False, "presence_penalty": 0.5}, 0.5),
        ("nemotron_h", True, {"enable_thinking": False}, 0),
    ],
)
def test_qwen_presence_penalty_applies_only_if_engine_penalizes_output_only(
    model_type, reply_only, fields, penalty
):
    model = LoadedModel(replace(get_checkpoint("qwen3.5"), config={"model_type": model_type}))
    prompt = model.encode_prompt(read_request({"messages": [make_user_message()], **fields}))
    [turn] = model.create_turns(prompt, EngineCapabilities("any", penalises_output_only=reply_only))
    assert turn.start_attempt().request.sampler.presence_penalty == penalty


def test_checkpoint_sampling_overrides_family_defaults():
    def load_sampling(**config):
        return LoadedModel(
            replace(get_checkpoint("minimax-m2"), generation_config=config)
        ).format.defaults.sampling

    assert load_sampling(temperature=0.4, top_k=20.0) == Sampling(temperature=0.4, top_p=0.95, top_k=20)
    assert load_sampling(top_k=-1).top_k == 0
    for invalid in ("hot", float("nan")):
        with pytest.raises(SetupError, match="invalid sampling value"):
            load_sampling(temperature=invalid)


@pytest.mark.parametrize(("name", "off"), [("deepseek-v4.1-flash", "chat"), ("minimax-m3", "disabled")])
def test_thinking_mode_kwarg_sets_thinking_enabled(name, off):
    def resolve_request(mode):
        return get_model_format(name).policy(
            read_request({"messages": [make_user_message()], "chat_template_kwargs": {"thinking_mode": mode}})
        )

    assert resolve_request(off).thinking.enabled is False
    with pytest.raises(RequestError, match=f"thinking_mode must be one of: .*{off}"):
        resolve_request(["odd"])


@pytest.mark.parametrize("name", [name for name in NAMES if FAMILY_OF[name] != "generic"])
def test_vendor_checkpoint_loads_without_warnings(name):
    assert get_model_format(name).warnings == ()


@pytest.mark.parametrize(
    ("name", "missing"), [("glm-4.7", "<|user|>"), ("gpt-oss", "<|call|>"), ("minimax-m2", "[e~[")]
)
def test_template_with_foreign_tokenizer_warns_of_missing_stop(name, missing):
    warning, *_ = LoadedModel(
        replace(get_checkpoint("tiny"), template=get_checkpoint(name).template)
    ).warnings
    assert missing in warning
    assert "missing from the tokenizer" in warning


def test_mismatched_requested_family_emits_warning():
    warning, *_ = LoadedModel(get_checkpoint("kimi-k2.6"), "mimo").warnings
    assert "looks like kimi-k2, not mimo" in warning
    assert any(
        "looks like mimo" in warning
        for warning in LoadedModel(get_checkpoint("mimo-v2.6"), "kimi-k2").warnings
    )
    assert LoadedModel(get_checkpoint("mimo-v2.6"), "mimo").warnings == ()


@pytest.mark.parametrize(("given", "stated", "context"), [(99, None, 99), (99, 50, 50), (99, 500, 99)])
def test_context_length_is_minimum_of_settings_and_engine(given, stated, context):
    model = LoadedModel(get_checkpoint("tiny"), settings=TurnSettings(context=given))
    assert model.get_context_length(EngineCapabilities("any", stated)) == context
