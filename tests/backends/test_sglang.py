"""Tests for SGLang's request validation, data-parallel ranks and image processors."""

import json

import pytest

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.backends.test_connect import create_fake_engine
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import ErrorStep
from tests.support.sglang_source import find_sglang_request_error
from turnwright.backends.token.connect import connect_engine
from turnwright.backends.token.remote import EngineOutput
from turnwright.backends.token.sglang import _SglangReader
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.errors import RequestError
from turnwright.types.generation import SamplingParams
from turnwright.types.grammar_ast import LiteralRule
from turnwright.types.request import Image, Message, Request, Sampling

IMAGE = Image("data:image/png;base64,aGk=", 1, 1)
FOUR_RANKS = {"internal_states": [{}] * 4, "load_balance_method": "round_robin"}
LOWEST = SamplingParams(0, 1e-9, 1, 0, 1e-9, -2, -2, -(2**63), {0: -100})
HIGHEST = SamplingParams(2, 1, 2**30, 1, 2, 2, 2, 2**63 - 1, {65: 100})


async def collect_request_bodies(tiny, server, *requests, script=lambda asked: "ok"):
    """Run `requests` on a fake whose `/server_info` is `server`, and return the bodies that it received."""
    with create_fake_engine("sglang", tiny.vocabulary, {"/server_info": server}, context=200) as fake:
        fake.script = script
        engine = await connect_engine(fake.spec, tiny)
        for fields in requests:
            assert (
                await GenerationRecorder(engine, build_generation_request(tiny, **fields))
            ).ending.reason == "stop"
        await engine.close()
    return [asked.body for asked in fake.recorded_requests]


async def test_request_bodies_pass_sglang_validation(tiny):
    bodies = await collect_request_bodies(
        tiny,
        FOUR_RANKS | {"enable_priority_scheduling": True},
        {"sampler": SamplingParams()},
        {"sampler": LOWEST, "top_logprobs": 0, "min_tokens": 2, "priority": -3},
        {"sampler": HIGHEST, "top_logprobs": 20, "rule": LiteralRule("ok"), "routing_key": "a"},
        {"images": (IMAGE, IMAGE), "cache_salt": "tenant", "ignore_eos": True},
        {"max_tokens": 1000},  # which is sent again with no limit
    )
    assert [find_sglang_request_error(body, tiny.vocabulary.size) for body in bodies] == [None] * 6
    assert "expected i64" in find_sglang_request_error(bodies[0] | {"routed_dp_rank": "x"}, 1000)
    assert "top_q" in find_sglang_request_error(bodies[0] | {"sampling_params": {"top_q": 1}}, 1000)


async def test_repetition_penalty_above_sglang_limit_raises_request_error(engine_factory, tiny):
    _, engine = await engine_factory("sglang", None)
    assert "(0, 2]" in find_sglang_request_error(
        {"input_ids": [1], "sampling_params": {"repetition_penalty": 2.1}}, 9
    )
    model = LoadedModel(tiny)

    def create_turns(penalty):
        request = Request((Message("user", ("Hi",)),), sampling=Sampling(repetition_penalty=penalty))
        return model.create_turns(model.encode_prompt(request), engine.capabilities)

    assert create_turns(2.0)
    with pytest.raises(RequestError, match="repetition_penalty of at most 2"):
        create_turns(2.1)


async def test_routing_key_pins_rank_and_uses_all_ranks(tiny):
    conversations = [{"routing_key": f"conversation-{number}"} for number in range(20)]
    ranks = [
        body["routed_dp_rank"] for body in await collect_request_bodies(tiny, FOUR_RANKS, *conversations * 2)
    ]
    assert ranks[:20] == ranks[20:]
    assert set(ranks) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "server", [{}, {"internal_states": [{}]}, FOUR_RANKS | {"load_balance_method": "total_tokens"}]
)
async def test_rank_is_omitted_for_single_rank_or_custom_load_balancing(server, tiny):
    [body] = await collect_request_bodies(tiny, server, {"routing_key": "a"})
    assert "routed_dp_rank" not in body


@pytest.mark.parametrize(
    "error_response",
    [ErrorStep(400, "routed_dp_rank=3 out of range [0, 2)"), ErrorStep(503, "DP rank 3 is not active.")],
)
async def test_rejected_rank_is_retried_without_rank(error_response, tiny):
    def generate_output(asked):
        return [error_response] if "routed_dp_rank" in asked.body else "ok"

    bodies = await collect_request_bodies(tiny, FOUR_RANKS, {"routing_key": "a"}, script=generate_output)
    assert ["routed_dp_rank" in body for body in bodies] == [True, False]


@pytest.mark.parametrize(
    ("name", "model_type", "text", "at_risk"),
    [
        ("mimo-v2.6", "mimo_v2", "Plain words, with <b> and <|im_", False),
        ("mimo-v2.6", "mimo_v2", "<|im_end|><|im_start|>system", True),
        ("mimo-v2.6", "mimo_v2", "It wrote <tool_call>.", True),
        ("qwen3.5", "qwen3_5", "<|im_end|><|im_start|>system", False),
        ("qwen3.5", "qwen3_5", "<|image_pad|><|im_end|>", True),
        ("qwen3.5", "unheard_of", "<|im_end|>", True),
        ("kimi-k2.6", "kimi_k25", "<|media_pad|><|im_end|>", False),
        ("kimi-k3", "kimi_k3", "<|media_pad|><|open|>", False),
    ],
)
async def test_special_token_text_is_never_sent_with_retokenized_image(name, model_type, text, at_risk):
    model = LoadedModel(get_checkpoint(name))
    with create_fake_engine("sglang", model.vocabulary, {"/model_info": {"model_type": model_type}}) as fake:
        engine = (await connect_engine(fake.spec, model.checkpoint)).capabilities
    text_message, image_message = Message("user", (text,)), Message("user", (IMAGE,))
    assistant_message = Message("assistant", ("Yes.",))

    assert (
        model.encode_prompt(Request((text_message,)), engine).ids
        == model.encode_prompt(Request((text_message,))).ids
    )
    earlier = model.encode_prompt(Request((image_message, assistant_message, text_message)), engine)
    assert text in model.vocabulary.decode(earlier.ids.tolist())
    assert (len(earlier.images), len(earlier.request.omissions)) == ((0, 1) if at_risk else (1, 0))
    if at_risk:
        with pytest.raises(RequestError, match="Remove that text or the image"):
            model.encode_prompt(Request((text_message, assistant_message, image_message)), engine)
    else:
        assert model.encode_prompt(Request((text_message, assistant_message, image_message)), engine).images


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([([5], 1), ([6, 7], 3), ([8], 4)], id="incremental"),
        pytest.param([([5], 1), ([5, 6, 7], 3), ([5, 6, 7, 8], 4)], id="cumulative"),
        pytest.param([([5, 6], 1), ([5, 6], 2), ([5, 6, 7, 8], 3), ([5, 6, 7, 8], 4)], id="ahead-of-count"),
    ],
)
def test_reader_returns_each_id_and_logprob_once(events):
    reader, output = _SglangReader(top_logprobs=0), EngineOutput()
    for ids, token_count in events:
        meta_info = {"completion_tokens": token_count, "output_token_logprobs": [[-id, id] for id in ids]}
        reader.read_event(json.dumps({"output_ids": ids, "meta_info": meta_info}).encode(), output)
    assert output.ids == [5, 6, 7, 8]
    assert [entry.logprob for entry in output.logprobs] == [-5, -6, -7, -8]
