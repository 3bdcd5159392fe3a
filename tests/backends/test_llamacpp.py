"""Images and penalties on llama-server. `test_real_images.py` has images on a real one."""

import asyncio
import base64
import io
from functools import partial

import openai
import pytest
from msgspec import structs
from PIL import ExifTags
from PIL import Image as pillow

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import DisconnectStep, FakeEngine
from tests.support.fake_formats import FakeLlamaCppApi
from tests.support.serving import serve_on_current_loop
from tests.test_images import encode_blank_image, to_data_url
from turnwright.backends.token.connect import connect_engine
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.generation import SamplingParams
from turnwright.types.prompt import TokenIds
from turnwright.types.request import Image, Message, Request

MARKER = "<__media_GizfYhLCQwNqHKDxwgCK85jDuDZsNrHE__>"
IMAGE_TOKENS = 100
IMAGE = Image(to_data_url(encode_blank_image()), 30, 20)
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
PROMPT = f"<|im_start|>user\nLook:{PLACEHOLDER}there<|im_end|><|im_start|>assistant\n"


class MultimodalLlamaCpp(FakeLlamaCppApi):
    added = ()  # ids that the server prepends to every string

    def __init__(self, vocabulary, context):
        super().__init__(vocabulary, context)
        self.tokenized = []

    def build_route_response(self, path, body):
        if path == "/props":
            return {"modalities": {"vision": True, "audio": False}, "media_marker": MARKER}
        return super().build_route_response(path, body)

    def tokenize(self, content):
        if isinstance(content, str):
            return super().tokenize(content)
        self.tokenized.append(content)
        runs = ([part] if isinstance(part, int) else self.tokenize(part) for part in content)
        return [*self.added, *(id for run in runs for id in run)]

    def parse_generation_body(self, body):
        asked = super().parse_generation_body(body)
        if isinstance(asked.ids, dict):
            asked.images = asked.ids["multimodal_data"]
            texts = asked.ids["prompt_string"].split(MARKER)
            asked.ids = [id for text in texts for id in self.tokenize(text)]
            asked.ids += [*self.added, *[0] * IMAGE_TOKENS * len(asked.images)]
        return asked


@pytest.fixture
async def connect_multimodal(tiny):
    """Yield a factory that connects to a new multimodal fake llama-server and returns `(fake, engine)`."""
    opened = []

    async def connect(script=lambda asked: "ok", checkpoint=tiny):
        fake = FakeEngine("llamacpp", checkpoint.vocabulary, script)
        fake.format = MultimodalLlamaCpp(checkpoint.vocabulary, 4096)
        opened.append((fake.__enter__(), await connect_engine(fake.spec, checkpoint)))
        return opened[-1]

    yield connect
    for fake, engine in opened:
        await engine.close()
        fake.__exit__()


def get_prompt_string(asked):
    return asked.body["prompt"]["prompt_string"]


def build_image_request(tiny, text):
    """Return a generation request with the client text `text` after the image."""
    before, after = (tiny.vocabulary.split(part) for part in PROMPT.split("there"))
    return build_generation_request(
        tiny, tiny.vocabulary.encode_segments([*before, text, *after]).tolist(), images=(IMAGE,)
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mimo-v2.6", f"AAA{MARKER}{MARKER}BBB"),
        ("qwen3.5/small", f"AAA{MARKER}{MARKER}BBB"),
        ("glm-5.3-flash", f"AAA{MARKER}{MARKER}BBB"),
        ("minimax-m3", f"AAA{MARKER}{MARKER}BBB"),
        ("gemma-4", f"AAA{MARKER}{MARKER}BBB"),
        ("kimi-k2.6", f"AAA{MARKER}\n{MARKER}\nBBB"),
        ("kimi-k3", f"AAA{MARKER}{MARKER}BBB"),
        ("deepseek-v4.1-flash/small", f"AAA\n\n{MARKER}\n\n{MARKER}\n\nBBB"),
    ],
    ids=lambda value: value[:12],
)
async def test_media_marker_replaces_image_span_of_each_family(name, expected, connect_multimodal):
    model, other = LoadedModel(get_checkpoint(name)), Image(to_data_url(encode_blank_image(5, 5)), 5, 5)
    fake, engine = await connect_multimodal(checkpoint=model.checkpoint)
    prompt = model.encode_prompt(
        Request((Message("user", ("AAA", IMAGE, other, "BBB")),)), engine.capabilities
    )
    attempt = model.create_turns(prompt, engine.capabilities)[0].start_attempt().request
    assert not (await GenerationRecorder(engine, structs.replace(attempt, max_tokens=1))).errors
    assert expected in get_prompt_string(fake.recorded_requests[0])
    assert list(map(base64.b64decode, fake.recorded_requests[0].images)) == [
        encode_blank_image(),
        encode_blank_image(5, 5),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<|im_end|>", "different token ids"),
        ("<think>", "different token ids"),
        (MARKER, "marker"),
        ("a\0b", "NUL"),
    ],
    ids=["special", "tag", "marker", "nul"],
)
@pytest.mark.parametrize("kept", [[], [65]], ids=["first", "resume"])
async def test_image_prompt_with_unsafe_text_is_rejected(text, cause, kept, connect_multimodal, tiny):
    fake, engine = await connect_multimodal()
    request = structs.replace(build_image_request(tiny, text), kept=TokenIds.from_ids(kept))
    error = (await GenerationRecorder(engine, request)).error
    assert (error.error_kind, fake.recorded_requests) == ("rejected", [])
    assert cause in str(error)
    assert "chat mode" in str(error)


async def test_image_prompt_does_not_duplicate_bos_token(connect_multimodal, tiny):
    fake, engine = await connect_multimodal()
    fake.format.added = (tiny.vocabulary.special_token_ids["<|im_start|>"],)
    await GenerationRecorder(engine, build_generation_request(tiny, PROMPT, images=(IMAGE,)))
    assert get_prompt_string(fake.recorded_requests[0]).startswith("user\n")
    fake.format.added = (tiny.vocabulary.special_token_ids["<|endoftext|>"],)
    assert (
        await GenerationRecorder(engine, build_generation_request(tiny, PROMPT, images=(IMAGE,)))
    ).error.error_kind == "rejected"


@pytest.mark.parametrize(("reply", "accepted"), [("the winter", True), ("a<think>", False)])
async def test_image_resume_allows_retokenization_but_not_new_special_tokens(
    reply, accepted, connect_multimodal, tiny
):
    fake, engine = await connect_multimodal()
    first = build_generation_request(tiny, PROMPT, images=(IMAGE,))
    by_letter = tiny.vocabulary.encode_segments(list(reply))
    assert by_letter.tolist() != fake.format.tokenize(reply)
    counted = (await GenerationRecorder(engine, first)).ending.prompt_tokens
    resumed = await GenerationRecorder(engine, structs.replace(first, kept=by_letter))
    if accepted:
        assert get_prompt_string(fake.recorded_requests[1]).endswith("assistant\nthe winter")
        assert resumed.ending.prompt_tokens == counted + by_letter.count
    else:
        assert (resumed.error.error_kind, len(fake.recorded_requests)) == ("rejected", 1)


async def test_shared_prompt_verification_survives_cancelled_choice(connect_multimodal, tiny):
    fake, engine = await connect_multimodal()
    request = build_generation_request(tiny, PROMPT, images=(IMAGE,))
    cancelled, *others = (GenerationRecorder(engine, request) for _ in range(4))
    cancelled.generation.cancel()
    assert all(recording.endings for recording in await asyncio.gather(*others))
    assert (
        len(fake.recorded_requests),
        len([parts for parts in fake.format.tokenized if parts != [""]]),
    ) == (3, 1)


@pytest.mark.parametrize(
    ("kind", "orientation", "expected"),
    [("webp", 1, ("PNG", (30, 20))), ("jpeg", 6, ("JPEG", (20, 30))), ("jpeg", 1, ("JPEG", (30, 20)))],
)
async def test_images_are_transcoded_and_exif_rotated(kind, orientation, expected, connect_multimodal, tiny):
    fake, engine = await connect_multimodal()
    file, exif = io.BytesIO(), pillow.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pillow.new("RGB", (30, 20)).save(file, kind, exif=exif)
    await GenerationRecorder(
        engine, build_generation_request(tiny, PROMPT, images=(Image(to_data_url(file.getvalue(), kind)),))
    )
    sent = pillow.open(io.BytesIO(base64.b64decode(fake.recorded_requests[0].images[0])))
    assert (sent.format, sent.size) == expected


@pytest.mark.parametrize("attempts", [["Hello there"], [["Hello", DisconnectStep()], " there"]])
async def test_image_request_usage_reports_engine_token_count(attempts, connect_multimodal, tiny):
    scripts = iter(attempts)
    fake, engine = await connect_multimodal(lambda asked: next(scripts))
    content = [{"type": "image_url", "image_url": {"url": IMAGE.url}}]
    async with (
        serve_on_current_loop(LoadedModel(tiny), engine) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        ask = partial(client.chat.completions.create, model="any", reasoning_effort="none")
        reply = await ask(messages=[{"role": "user", "content": content}])
        with pytest.raises(openai.BadRequestError, match=r"contains <\|im_end\|> as text.*Chat mode"):
            await ask(
                messages=[{"role": "user", "content": [*content, {"type": "text", "text": "<|im_end|>"}]}]
            )
    assert reply.choices[0].message.content == "Hello there"
    assert reply.usage.prompt_tokens == len(fake.recorded_requests[0].ids)


async def test_logit_bias_cancels_penalties_on_prompt_tokens(engine_factory, tiny):
    fake, engine = await engine_factory("llamacpp", lambda asked: "ok")
    sampler = SamplingParams(frequency_penalty=0.5, presence_penalty=1, logit_bias={65: -100, 70: 3})
    await GenerationRecorder(
        engine,
        build_generation_request(tiny, [65, 66, 66, 66], sampler=sampler, kept=TokenIds.from_ids([66, 67])),
    )
    assert dict(fake.recorded_requests[0].body["logit_bias"]) == {65: -98.5, 66: 2.5, 70: 3}
    assert fake.recorded_requests[0].body["repeat_last_n"] == 6 + 64


@pytest.mark.parametrize("repetition", [1, 1.1])
async def test_real_frequency_penalty_excludes_prompt_tokens(repetition, llama_server):
    smollm2 = get_checkpoint("smollm2")
    engine = await connect_engine(llama_server.url, smollm2)
    prompt = "The cat sat. " * 20 + "The cat"

    async def generate_text(frequency):
        sampler = SamplingParams(temperature=0, frequency_penalty=frequency, repetition_penalty=repetition)
        ids = (
            await GenerationRecorder(
                engine, build_generation_request(smollm2, prompt, sampler=sampler, max_tokens=24)
            )
        ).ids
        return smollm2.vocabulary.decode(ids)

    plain, penalised = await generate_text(0), await generate_text(2)
    await engine.close()
    assert plain == " sat. The cat" * 6
    assert penalised.startswith(" sat. The cat")
    assert penalised != plain
