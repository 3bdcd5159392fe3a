"""The embedded engine, on tiny random models with transformers as the reference."""

import json
import shutil
import sys
from collections import Counter

import numpy as np
import pytest

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.backends.test_served_model import send_chat_request
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.serving import run_serve_command
from tests.support.turns import make_tool
from turnwright.backends.token.connect import connect_engine, fetch_embedded_weights, get_completions_route
from turnwright.backends.token.embedded.grammar_mask import GrammarMask, build_llguidance_tokenizer
from turnwright.backends.token.embedded.model import TransformerModel
from turnwright.backends.token.embedded.sampling import TokenSampler
from turnwright.checkpoint import load_checkpoint
from turnwright.types.errors import SetupError
from turnwright.types.generation import SamplingParams
from turnwright.types.grammar_ast import LiteralRule, TokenRule

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SMOLLM3 = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "rope_theta": 500.0}
VARIANTS = {
    "float32, tied": {"tie_word_embeddings": True},
    "bfloat16, sharded": {"dtype": "bfloat16", "shard": "60KB"},
    "float16, own head size": {"dtype": "float16", "head_dim": 32, "hidden_size": 72},
    "llama3 rope": {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}, "rope_theta": 500.0},
    "small heads": {"hidden_size": 32},
    "odd heads, biases": {"head_dim": 20, "attention_bias": True, "mlp_bias": True},
    "dynamic rope": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "SmolLM3": {"model_type": "smollm3", "num_hidden_layers": 4, **SMOLLM3},
    "SmolLM3, own layers": {"model_type": "smollm3", "no_rope_layers": [0, 1], "head_dim": 20, **SMOLLM3},
}


def write_random_llama(directory, dtype="float32", shard="1GB", model_type="llama", **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(get_checkpoint_directory("tiny"), directory, dirs_exist_ok=True)
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 80, "max_position_embeddings": 512}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **sizes | layers | config, initializer_range=0.15)
    )
    for name, parameter in model.named_parameters():
        parameter.data = (
            parameter.data + 0.2 * torch.randn_like(parameter) * name.endswith(("norm.weight", "bias"))
        ).to(getattr(torch, dtype))
    model.save_pretrained(directory, max_shard_size=shard)
    return model.float()


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def random_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    write_random_llama(directory)
    return directory


@pytest.fixture
def directory(random_model_directory, tmp_path):
    return shutil.copytree(random_model_directory, tmp_path / "copy")


@pytest.fixture
async def engine(random_model_directory):
    engine = await connect_engine(None, load_checkpoint(str(random_model_directory)))
    yield engine
    await engine.close()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("old_config", [False, True])
def test_embedded_logits_match_transformers(variant, old_config, tmp_path):
    import torch

    reference = write_random_llama(tmp_path, **VARIANTS[variant])
    if old_config:
        rope = dict(reference.config.rope_parameters)
        edit_config(tmp_path, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    ids = np.random.default_rng(0).integers(256, size=340).tolist()
    expected = reference(torch.tensor([ids])).logits[0].detach().numpy()

    network = TransformerModel(load_checkpoint(str(tmp_path)))
    attention = network.create_kv_cache()
    for end in (16, 17, 60, 339, 340):
        logits = network.compute_logits(attention, ids[len(attention.ids) : end])
        # Rounding to 8 bits leaves a few percent. A wrong rotation leaves over half.
        assert np.linalg.norm(logits - expected[end - 1]) < 0.1 * np.linalg.norm(expected[end - 1])


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "qwen3"}, "'qwen3', not 'llama'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope scaling is 'yarn'"),
        ({"model_type": "smollm3", "use_sliding_window": True}, "sliding window"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"hidden_size": 128}, "do not match"),
    ],
)
async def test_embedded_engine_rejects_unsupported_config(changes, expected_message, directory):
    edit_config(directory, **changes)
    with pytest.raises(SetupError, match=expected_message):
        await connect_engine(None, load_checkpoint(str(directory)))


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda path: path.unlink(), "has no model.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "not a safetensors file",
        ),
    ],
)
async def test_embedded_engine_rejects_corrupt_weights(corrupt, expected_message, directory):
    corrupt(directory / "model.safetensors")
    with pytest.raises(SetupError, match=expected_message):
        await connect_engine(None, load_checkpoint(str(directory)))


@pytest.mark.parametrize(
    ("model_type", "absent", "expected_message"),
    [("llama", "onnxruntime", r"\[local\] extra"), ("qwen3", None, "'qwen3'")],
)
def test_fetch_weights_for_unsupported_model_fails_before_download(
    model_type, absent, expected_message, directory, monkeypatch
):
    edit_config(directory, model_type=model_type)
    monkeypatch.setattr("turnwright.backends.token.connect.download_weights", pytest.fail)
    if absent:
        for module in ("engine", "model", "graph"):
            monkeypatch.delitem(sys.modules, f"turnwright.backends.token.embedded.{module}", raising=False)
        monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(SetupError, match=expected_message):
        fetch_embedded_weights(load_checkpoint(str(directory)))


def test_serve_smollm3_with_real_tokenizer_returns_tool_call(tmp_path):
    write_random_llama(tmp_path, model_type="smollm3", vocab_size=128256, max_position_embeddings=2048)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(get_checkpoint_directory("smollm3") / name, tmp_path / name)
    function = make_tool("pick", colour={"enum": ["red"]})
    function["function"]["parameters"]["additionalProperties"] = False
    request_fields = {"tools": [function], "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    with run_serve_command(tmp_path) as served:
        result = send_chat_request(served.url, **request_fields, reasoning_effort="none", max_tokens=200)
    [call] = result["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "pick",
        {"colour": "red"},
    )


async def test_embedded_output_is_independent_of_cache_and_concurrency(embedded_smollm2):
    smollm2 = get_checkpoint("smollm2")
    prompt = "<|im_start|>user\n" + "Name a colour, and say why. " * 6 + "<|im_end|>\n<|im_start|>assistant\n"

    def start_generation(salt, prompt=prompt):
        fields = {"sampler": SamplingParams(seed=1), "max_tokens": 8, "top_logprobs": 0, "cache_salt": salt}
        return GenerationRecorder(embedded_smollm2, build_generation_request(smollm2, prompt, **fields))

    cold = await start_generation("one")
    await start_generation("two", prompt[:100])
    others = [
        await result
        for result in (start_generation("one"), start_generation("two"), start_generation("three"))
    ]
    assert [result.ending.cached_tokens for result in (cold, *others)] == [0, 48, 16, 0]
    assert all(result.logprobs == cold.logprobs for result in others)


def test_grammar_mask_preserves_forced_text_with_normalizing_tokenizer():
    mimo, text = get_checkpoint("mimo-v2.6"), "e\u0301 \ufacd"
    mask = GrammarMask(
        LiteralRule(text), mimo.vocabulary, build_llguidance_tokenizer(mimo.vocabulary, mimo.stop_ids)
    )
    ids = []
    while (id := int(mask.compute_allowed_tokens(mimo.vocabulary.size).argmax())) not in mimo.stop_ids:
        mask.consume_token(id)
        ids.append(id)
    assert mimo.vocabulary.decode(ids) == text


async def test_requests_beyond_concurrency_limit_all_complete(engine, tiny):
    results = [
        GenerationRecorder(
            engine, build_generation_request(tiny, f"prompt {n}", rule=LiteralRule(f"reply {n}"))
        )
        for n in range(20)
    ]
    for n, result in enumerate(results):
        assert tiny.vocabulary.decode((await result).ids) == f"reply {n}<|im_end|>"


async def test_generation_stops_at_context_length_without_padding_ids(engine, tiny):
    result = await GenerationRecorder(
        engine,
        build_generation_request(
            tiny, [65] * 400, max_tokens=500, stop_ids=(), sampler=SamplingParams(seed=0)
        ),
    )
    assert (len(result.ids), result.ending.reason) == (112, "length")
    assert max(result.ids) < tiny.vocabulary.size


@pytest.mark.parametrize(
    ("fields", "error_kind"),
    [
        ({"prompt": [9999]}, "rejected"),
        ({"sampler": SamplingParams(logit_bias={9999: 1})}, "rejected"),
        ({"rule": TokenRule(9999)}, "grammar"),
    ],
)
async def test_invalid_token_id_fails_generation(fields, error_kind, engine, tiny):
    assert (
        await GenerationRecorder(engine, build_generation_request(tiny, **fields))
    ).error.error_kind == error_kind


async def test_engine_close_fails_running_generations(engine, tiny):
    result = GenerationRecorder(engine, build_generation_request(tiny))
    result.generation.pause()
    await engine.close()
    assert (result.error.error_kind, await engine.check_ready(), get_completions_route(engine)) == (
        "unavailable",
        False,
        None,
    )


@pytest.mark.parametrize(
    ("settings", "probabilities"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_p": 0.8}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"min_p": 0.6}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [1, 0, 0, 0]),
        ({"logit_bias": {0: -100.0}}, [0, 3 / 6, 2 / 6, 1 / 6]),
    ],
)
def test_sampler_distribution_matches_sampling_params(settings, probabilities):
    sampler = TokenSampler(SamplingParams(seed=0, **settings), [], 4)
    logits = np.log(np.array([0.4, 0.3, 0.2, 0.1], np.float32))
    drawn = Counter(sampler.sample_token(logits, None) for _ in range(2000))
    assert [drawn[id] / 2000 for id in range(4)] == pytest.approx(probabilities, abs=0.04)
    assert all(probabilities[id] for id in drawn)


@pytest.mark.parametrize(
    ("settings", "prompt", "ids"),
    [
        ({"repetition_penalty": 2}, [0], [1, 2, 0, 0]),
        ({"presence_penalty": 1.5}, [0], [0, 1, 0, 0]),
        ({"frequency_penalty": 0.7}, [0], [0, 0, 1, 0]),
    ],
)
def test_sampler_applies_penalties(settings, prompt, ids):
    sampler = TokenSampler(SamplingParams(temperature=0, **settings), prompt, 3)
    assert [sampler.sample_token(np.array([4, 3, 2.1], np.float32), None) for _ in ids] == ids
