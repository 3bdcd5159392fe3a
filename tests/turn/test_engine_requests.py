"""Tests of the engine request that a turn builds: limits, defaults and grammar."""

import gc

import pytest
from msgspec.structs import replace

from tests.support.checkpoints import get_checkpoint
from tests.support.outputs import OutputBuilder
from tests.support.scripted import LENGTH
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.turn.output_processor import OutputProcessor
from turnwright.types.errors import PromptTooLongError, RequestError
from turnwright.types.generation import EngineCapabilities
from turnwright.types.request import RequestDefaults, Sampling, ThinkingConfig
from turnwright.types.settings import TurnSettings

NON_STRICT, STRICT = make_tool("run", cmd="string"), make_tool("run", cmd="string", strict=True)


def build_engine_requests(loaded, body, **engine):
    turns = loaded.create_turns(
        loaded.encode_prompt(read_request(body)), EngineCapabilities(kind="scripted", **engine)
    )
    return [turn.start_attempt().request for turn in turns]


def test_max_tokens_is_model_limit_capped_at_remaining_context():
    [request] = build_engine_requests(get_model("mimo-v2.6"), make_chat_body())
    assert request.max_tokens == 131_072
    [request] = build_engine_requests(get_model("mimo-v2.6"), make_chat_body(max_tokens=32_000), context=4096)
    assert request.max_tokens == 4096 - request.ids.count


def test_prompt_filling_context_is_rejected_with_both_token_counts():
    [request] = build_engine_requests(get_model("tiny"), make_chat_body())
    with pytest.raises(PromptTooLongError) as raised:
        build_engine_requests(get_model("tiny"), make_chat_body(), context=request.ids.count)
    assert (raised.value.prompt_tokens, raised.value.context_length) == (request.ids.count, request.ids.count)


def test_parse_only_turn_rejects_prompt_filling_context():
    loaded = get_model("tiny")
    with pytest.raises(PromptTooLongError):
        prompt = loaded.encode_prompt(read_request(make_chat_body()))
        loaded.create_parse_only_turn(replace(prompt, length=loaded.get_context_length()))


def test_request_overrides_server_defaults_which_override_family_defaults():
    defaults = RequestDefaults(
        Sampling(temperature=0.5, top_k=7), ThinkingConfig(enabled=False), max_tokens=99
    )
    loaded = LoadedModel(get_checkpoint("tiny"), settings=TurnSettings(defaults=defaults))
    [request] = build_engine_requests(loaded, make_chat_body(top_k=3))
    assert (
        request.sampler.temperature,
        request.sampler.top_k,
        request.sampler.top_p,
        request.max_tokens,
    ) == (
        0.5,
        3,
        0.95,
        99,
    )
    for body, thinks in ((make_chat_body(), False), (make_chat_body(reasoning_effort="high"), True)):
        assert loaded.encode_prompt(read_request(body)).request.thinking.enabled is thinks


def test_each_choice_gets_distinct_seed():
    assert [
        request.sampler.seed
        for request in build_engine_requests(get_model("tiny"), make_chat_body(n=3, seed=5))
    ] == [5, 6, 7]


@pytest.mark.parametrize(
    ("body", "modes"),
    [
        (make_chat_body(), ()),
        (make_chat_body(NON_STRICT), ("all",)),
        (make_chat_body(STRICT), ("strict", "all")),
        (make_chat_body(STRICT, tool_choice="none"), ()),
        (make_chat_body(NON_STRICT, tool_choice="required"), ("strict", "all")),
        (make_chat_body(response_format={"type": "json_object"}), ("strict", "all")),
    ],
)
def test_grammar_mode_selects_constrained_requests(body, modes):
    for mode in ("strict", "all", "off"):
        assert (build_engine_requests(get_model("tiny", grammar=mode), body)[0].rule is not None) == (
            mode in modes
        )
    assert build_engine_requests(get_model("tiny"), body, grammar_by_default=False)[0].rule is None


@pytest.mark.parametrize(("field", "value"), [("logprobs", True), ("logit_bias", {"5": 1}), ("min_p", 0.1)])
def test_unsupported_field_is_rejected_by_name(field, value):
    assert build_engine_requests(get_model("tiny"), make_chat_body(), unsupported=frozenset({field}))
    with pytest.raises(RequestError) as raised:
        build_engine_requests(
            get_model("tiny"), make_chat_body(**{field: value}), unsupported=frozenset({field})
        )
    assert raised.value.param == field


def test_logit_bias_outside_vocabulary_is_rejected():
    with pytest.raises(RequestError, match="logit_bias"):
        build_engine_requests(get_model("tiny"), make_chat_body(logit_bias={"9999999": 1}))


def test_routing_key_is_stable_within_conversation():
    def get_routing_key(*texts):
        roles = ("user", "assistant") * len(texts)
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return build_engine_requests(get_model("tiny"), {"messages": messages})[0].routing_key

    assert get_routing_key("a") == get_routing_key("a", "b", "c") != get_routing_key("z")


def test_turn_is_freed_without_cycle_collector():
    builder = OutputBuilder("tiny")
    gc.collect()
    gc.disable()
    try:
        for output in (
            builder.build_output("Hi", ("run", {"cmd": "ls"})),
            [builder.build_output("", ("run", {}))[:-9], LENGTH],
        ):
            run_turn(builder.model, make_chat_body(NON_STRICT), [output])
        assert not any(type(instance) is OutputProcessor for instance in gc.get_objects())
    finally:
        gc.enable()
