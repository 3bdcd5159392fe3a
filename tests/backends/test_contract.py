"""Contract tests for every engine kind, run on fakes and on the available real engines."""

import asyncio
import itertools
from dataclasses import dataclass

import pytest

from tests.backends.recorder import STORY, GenerationRecorder, build_generation_request, wait_until
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import KINDS, WaitStep
from tests.support.real_engines import get_sglang_url, get_vllm_url
from turnwright.backends.token.connect import connect_engine
from turnwright.types.generation import SamplingParams
from turnwright.types.grammar_ast import LiteralRule, SequenceRule, TokenRule
from turnwright.types.request import Image

REAL = ("real-embedded", "real-llamacpp", "real-vllm")
# The real frontend, on a scripted core.
RUST = ("vllm-rs/kimi-k2.6", "vllm-rs/qwen3.5")
# The real server, on the scripted scheduler of tests/support/sglang_server.py.
SGLANG = ("scripted-sglang",)


@dataclass
class EngineUnderTest:
    engine: object
    checkpoint: object
    fake: object = None

    def start_generation(self, on_tokens=None, **fields):
        return GenerationRecorder(self.engine, build_generation_request(self.checkpoint, **fields), on_tokens)

    def force_output(self, text, **fields):
        """Start a generation that outputs `text`: by script on a fake, and by grammar on a real engine."""
        if self.fake:
            self.fake.script = lambda asked: text
        segments = self.checkpoint.vocabulary.split(text)
        rule = SequenceRule(
            tuple(
                LiteralRule(segment) if isinstance(segment, str) else TokenRule(segment)
                for segment in segments
            )
        )
        return self.start_generation(rule=rule, **fields)

    def decode_output(self, recording):
        return self.checkpoint.vocabulary.decode(recording.ids)


def generate_forever(asked):
    return itertools.cycle(["a", WaitStep(0.002)])


@pytest.fixture
def embedded(request):
    return request.getfixturevalue("embedded_smollm2") if "real-embedded" in request.node.name else None


@pytest.fixture
def real_spec(request):
    if "real-llamacpp" in request.node.name:
        return f"llamacpp={request.getfixturevalue('llama_server').url}"
    if "scripted-sglang" in request.node.name:
        return get_sglang_url()
    return f"vllm={get_vllm_url()}" if "real-vllm" in request.node.name else None


@pytest.fixture(params=KINDS + RUST + SGLANG + REAL)
async def subject(request, engine_factory, tiny, embedded, real_spec, vllm_rs):
    if request.param in RUST:
        served = vllm_rs(request.param.removeprefix("vllm-rs/"))
        [core] = served.set_script(generate_forever)
        engine = await connect_engine(served.url, served.checkpoint)
        yield EngineUnderTest(engine, served.checkpoint, core)
        await engine.close()
    elif embedded:
        yield EngineUnderTest(embedded, get_checkpoint("smollm2"))
    elif real_spec:
        engine = await connect_engine(real_spec, get_checkpoint("smollm2"))
        yield EngineUnderTest(engine, get_checkpoint("smollm2"))
        await engine.close()
    else:
        fake, engine = await engine_factory(request.param, generate_forever, context=2048)
        yield EngineUnderTest(engine, tiny, fake)


real_only = pytest.mark.parametrize("subject", REAL, indirect=True)


async def test_engine_after_connect_is_ready(subject):
    assert await subject.engine.check_ready()


async def test_generation_ends_with_requested_stop_id(subject):
    result = await subject.force_output("Hello there")
    assert subject.decode_output(result) == "Hello there<|im_end|>"
    assert result.ending.reason == "stop"
    assert result.ending.prompt_tokens == build_generation_request(subject.checkpoint).ids.count


async def test_generation_preserves_multi_token_characters(subject):
    assert subject.decode_output(await subject.force_output("A🦩龘 🦩B")) == "A🦩龘 🦩B<|im_end|>"


async def test_generation_returns_special_token_as_single_id(subject):
    special_ids = subject.checkpoint.vocabulary.special_token_ids
    special_token = "<|im_start|>" if "<|im_start|>" in special_ids else "<|im_user|>"
    result = await subject.force_output(f"a{special_token}b")
    assert result.ids[1] == special_ids[special_token]
    assert len(result.ids) == 4


async def test_generation_stops_at_max_tokens(subject):
    result = await subject.start_generation(max_tokens=5)
    assert (len(result.ids), result.ending.reason) == (5, "length")


async def test_max_tokens_mid_character_counts_partial_tokens(subject):
    result = await subject.force_output("A🦩", max_tokens=2)
    assert (len(result.ids), result.ending.reason) == (2, "length")
    assert subject.decode_output(result) == "A\ufffd"


async def test_generation_stops_at_arbitrary_stop_id(subject):
    second = (await subject.start_generation(max_tokens=2)).ids[1]
    result = await subject.start_generation(stop_ids=(second,))
    assert (result.ids[-1], result.ending.reason) == (second, "stop")
    assert len(result.ids) <= 2


async def test_repeated_prompt_reports_cached_tokens(subject):
    prompt = "<|im_start|>system\n" + "Cats purr. " * 36 + "<|im_end|>\n" + STORY
    await subject.start_generation(prompt=prompt, max_tokens=1)
    ending = (await subject.start_generation(prompt=prompt, max_tokens=1)).ending
    assert 0 < ending.cached_tokens < ending.prompt_tokens


@pytest.mark.parametrize("count", [0, 3])
async def test_generation_returns_logprobs_for_every_token(subject, count):
    if "logprobs" in subject.engine.capabilities.unsupported:
        pytest.skip("the engine declares that it has none")
    result = await subject.start_generation(max_tokens=3, top_logprobs=count)
    assert [entry.id for entry in result.logprobs] == result.ids
    for entry in result.logprobs:
        assert -20 < entry.logprob < 0
        assert len(entry.top) == count
        assert entry.top == tuple(sorted(entry.top, key=lambda pair: -pair[1]))
        assert entry.top[:1] in ((), ((entry.id, pytest.approx(entry.logprob)),))


async def test_prompt_exceeding_context_fails_with_overflow(subject):
    context = subject.engine.capabilities.context or 2048
    assert (
        await subject.start_generation(prompt=[100] * (context + 1), max_tokens=1)
    ).error.error_kind == "overflow"


async def test_concurrent_generations_are_isolated(subject):
    words = ["alpha beta", "gamma delta", "one two three"]
    vocabulary = subject.checkpoint.vocabulary
    if subject.fake:
        subject.fake.script = lambda asked: [step for id in asked.ids for step in (id, WaitStep(0))]
    results = [subject.start_generation(prompt=text, rule=LiteralRule(text)) for text in words]
    assert [vocabulary.decode((await result).ids[:-1]) for result in results] == words


async def test_cancel_inside_callback_stops_further_callbacks(subject):
    result = subject.start_generation(lambda result: result.generation.cancel(), max_tokens=500)
    await wait_until(lambda: result.batches)
    result.generation.cancel()
    await subject.start_generation(max_tokens=3)
    assert (len(result.batches), result.endings, result.errors) == (1, [], [])
    if subject.fake:
        await wait_until(lambda: subject.fake.disconnect_count and not subject.fake.running)


async def test_cancel_before_first_token_invokes_no_callbacks(subject):
    result = subject.start_generation()
    result.generation.cancel()
    await subject.start_generation(max_tokens=2)
    assert (result.batches, result.endings, result.errors) == ([], [], [])


async def test_paused_generation_resumes_without_token_loss(subject):
    paused = subject.start_generation(max_tokens=6)
    paused.generation.pause()
    paused.generation.pause()
    other = await subject.start_generation(max_tokens=6)
    await asyncio.sleep(0.02)
    assert not paused.batches
    paused.generation.unpause()
    paused.generation.unpause()
    assert (await paused).ids == other.ids


@pytest.mark.parametrize("subject", SGLANG, indirect=True)
async def test_sglang_with_default_flags_streams_every_id_once_under_load(subject):
    for _ in range(10):
        for result in [subject.start_generation(max_tokens=30, top_logprobs=1) for _ in range(10)]:
            assert (await result).errors == []
            assert result.ids == list(range(result.ids[0], result.ids[0] + 30))
            assert [entry.id for entry in result.logprobs] == result.ids


async def test_image_with_file_path_is_rejected(subject):
    assert (await subject.start_generation(images=(Image("/etc/hostname"),))).error.error_kind == "rejected"
    assert not (subject.fake and subject.fake.recorded_requests)


@real_only
async def test_real_engine_greedy_output_continues_prompt(subject):
    assert subject.decode_output(await subject.start_generation(max_tokens=4)) == "Once upon a time"


@real_only
async def test_real_engine_output_is_determined_by_seed(subject):
    await subject.start_generation(
        max_tokens=1
    )  # a remote engine's arithmetic can depend on what it has cached
    samplers = [SamplingParams(temperature=1.5, seed=seed) for seed in (-1, -1, 2**40)]
    first, again, other = [
        (await subject.start_generation(sampler=sampler, max_tokens=6)).ids for sampler in samplers
    ]
    assert first == again != other


@real_only
async def test_real_engine_applies_logit_bias_and_penalties(subject):
    (cat,) = subject.checkpoint.vocabulary.encode(" cat")
    biased = await subject.start_generation(
        sampler=SamplingParams(temperature=0, logit_bias={cat: 100}), max_tokens=3
    )
    assert biased.ids == [cat] * 3
    echo = {"prompt": "I have a cat. " * 3 + "I have a", "max_tokens": 1}
    assert (await subject.start_generation(**echo)).ids == [cat]
    assert (
        await subject.start_generation(**echo, sampler=SamplingParams(temperature=0, repetition_penalty=2))
    ).ids != [cat]


@pytest.mark.parametrize("subject", REAL, indirect=True)
async def test_real_engine_supports_ignore_eos_and_min_tokens(subject):
    [end, *_] = subject.checkpoint.stop_ids
    eos_biased = {"sampler": SamplingParams(temperature=0, logit_bias={end: 100}), "max_tokens": 6}
    assert len((await subject.start_generation(**eos_biased)).ids) == 1
    recording = await subject.start_generation(ignore_eos=True, stop_ids=(), **eos_biased)
    assert (len(recording.ids), recording.ending.reason) == (6, "length")
    if "min_tokens" not in subject.engine.capabilities.unsupported:
        assert (await subject.start_generation(min_tokens=3, **eos_biased)).ids.index(end) == 3
