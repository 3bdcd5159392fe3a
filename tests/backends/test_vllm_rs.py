"""End-to-end tests from the OpenAI client through the server to vLLM's Rust frontend and a scripted core."""

import base64
import io
import json
import re
from contextlib import asynccontextmanager, nullcontext

import openai
import pytest
from PIL import Image as pillow

from tests.backends.recorder import GenerationRecorder, wait_until
from tests.backends.rust_frontends import SERVED_BY_FRONTEND, VISION, run_rust_frontend
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_formats import LOGPROB
from tests.support.outputs import OutputBuilder
from tests.support.scripted import get_remaining_output
from tests.support.serving import serve_on_current_loop
from tests.support.turns import get_model, make_tool
from turnwright.backends.token.connect import connect_engine
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.images.loading import load_inline_images
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.generation import GenerationRequest
from turnwright.types.prompt import TokenIds
from turnwright.types.request import Image

# These frontends are started once, for all tests.
SHARED = ("kimi-k2.6", "kimi-k3", "qwen3.5")
every_model = pytest.mark.parametrize("name", SHARED)
READ = make_tool("read", strict=True, path="string", limit="integer")


def build_image_part(width, height):
    file = io.BytesIO()
    pillow.new("RGB", (width, height), "teal").save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def build_user_message(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


@asynccontextmanager
async def open_chat_client(loaded, served):
    async with (
        serve_on_current_loop(loaded, lambda: connect_engine(served.url, served.checkpoint)) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield lambda *messages, **fields: client.chat.completions.create(
            model="any", messages=messages, **fields
        )


@pytest.fixture
def chat(vllm_rs):
    @asynccontextmanager
    async def open_chat(name):
        """Yield a function that sends a chat request, and the cores for `name`, which output "Hello"."""
        served, reply = vllm_rs(name), OutputBuilder(name).build_output("Hello")
        async with open_chat_client(served.model, served) as ask:
            yield ask, served.set_script(lambda asked: reply)

    return open_chat


def encode_image_prompt(loaded, *sizes):
    """Return a prompt with images of `sizes`, or None if the model `loaded` does not support images."""
    request = load_inline_images(
        read_request({"messages": [build_user_message(*(build_image_part(*size) for size in sizes))]})
    )
    try:
        prompt = loaded.encode_prompt(request)
    except RequestError:
        return None
    return prompt if prompt.images else None


def get_only_request(cores):
    [asked] = [asked for core in cores for asked in core.recorded_requests]
    return asked


@every_model
async def test_rust_frontend_is_detected_and_vocabulary_verified(name, vllm_rs):
    served = vllm_rs(name)
    capabilities = (await connect_engine(served.url, served.checkpoint)).capabilities
    assert (capabilities.kind, capabilities.context, capabilities.images) == ("vllm", 32768, True)
    with pytest.raises(SetupError, match="differs"):
        await connect_engine(served.url, get_checkpoint("kimi-k2.6" if name == "kimi-k3" else "kimi-k3"))


@pytest.mark.parametrize("frontend", SERVED_BY_FRONTEND)
async def test_every_checkpoint_supports_resumed_tool_call_and_images(frontend, vllm_rs, tmp_path):
    with (
        nullcontext(vllm_rs(frontend))
        if frontend in SHARED
        else run_rust_frontend(frontend, tmp_path) as served
    ):
        for name in SERVED_BY_FRONTEND[frontend]:
            await check_resumed_tool_call(name, served)
            if frontend in VISION:
                # vLLM's two frontends scale MiniMax's images differently, so our count is only an estimate.
                await check_images(name, served, counted=name == frontend != "minimax-m3")


async def check_resumed_tool_call(name, served):
    arguments, speaker, vocabulary = (
        {"path": "a.py", "limit": 7},
        OutputBuilder(name),
        get_checkpoint(name).vocabulary,
    )
    incomplete, complete = (
        speaker.build_output("", ("read", {"path": "a.py"})),
        speaker.build_output("", ("read", arguments)),
    )
    attempts = []

    def generate_output(asked):
        attempts.append(asked)
        return (
            incomplete if len(attempts) == 1 else get_remaining_output(complete, vocabulary.decode(asked.ids))
        )

    served.set_script(generate_output)
    async with open_chat_client(speaker.model, served) as ask:
        [call] = (await ask(build_user_message("Go."), tools=[READ])).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("read", arguments), name
    first, resumed = attempts
    assert resumed.ids[: len(first.ids)] == first.ids
    assert json.loads(resumed.sampling["structured_outputs"]["structural_tag"])["type"] == "structural_tag"
    assert resumed.fields["reasoning_ended"] is True


async def check_images(name, served, counted):
    """Assert that images reach the core, and if `counted`, that the prompt length matches.

    Only the frontend's own checkpoint has the config that determines an image's token count.
    """
    sizes = [(640, 480), (333, 1001), (20, 30)]
    if prompt := encode_image_prompt(served.model if counted else get_model(name), *sizes):
        cores = served.set_script(lambda asked: "Hello")
        engine = await connect_engine(served.url, served.checkpoint)
        request = GenerationRequest(prompt.ids, 1, served.checkpoint.stop_ids, images=prompt.images)
        assert (await GenerationRecorder(engine, request)).errors == []
        await engine.close()
        assert len(get_only_request(cores).images) == len(sizes), name
    if counted:
        assert len(get_only_request(served.cores).ids) == prompt.length


@every_model
async def test_core_receives_prompt_with_expected_image_token_count(name, chat, vllm_rs):
    sizes, vocabulary = [(640, 480), (333, 1001), (20, 30)], get_checkpoint(name).vocabulary
    # Text that equals a pad token or K3's placeholder must not consume an image.
    message = build_user_message(
        f"{VISION[name][1]}<|kimi_image_placeholder|>", *(build_image_part(*size) for size in sizes), "Well?"
    )
    async with chat(name) as (ask, cores):
        reply = await ask(message, extra_body={"return_token_ids": True})
    assert reply.choices[0].message.content == "Hello"
    asked, pad = get_only_request(cores), vocabulary.special_token_ids[VISION[name][1]]
    assert len(asked.images) == len(sizes)
    one_pad_each = re.sub(rb"(,%d)+," % pad, b",%d," % pad, TokenIds.from_ids(asked.ids).joined)
    assert one_pad_each == TokenIds.from_ids(reply.prompt_token_ids).joined
    unbilled = (
        plain := get_model(name).encode_prompt(read_request({"messages": [build_user_message("Hi")]}))
    ).length - plain.billed_tokens
    assert reply.usage.prompt_tokens + unbilled == len(asked.ids)


@every_model
@pytest.mark.parametrize("bias", [{}, {"5": 1.5}], ids=["generate", "completions"])
async def test_logprobs_are_returned_on_both_routes(name, bias, chat):
    async with chat(name) as (ask, _):
        reply = await ask(build_user_message("Hi"), logprobs=True, top_logprobs=2, logit_bias=bias)
    [token_logprob] = reply.choices[0].logprobs.content
    assert (token_logprob.token, token_logprob.logprob) == ("Hello", LOGPROB)
    assert [other.logprob for other in token_logprob.top_logprobs] == [LOGPROB, LOGPROB - 1]


async def test_logit_bias_is_forwarded_to_core(chat):
    async with chat("qwen3.5") as (ask, [core]):
        await ask(build_user_message("Hi"), logit_bias={"5": 1.5, "6": -100})
        await ask(build_user_message(build_image_part(64, 64)), logit_bias={"5": -100, "6": -100})
        with pytest.raises(openai.APIStatusError, match="only logit_bias=-100 with images") as raised:
            await ask(build_user_message(build_image_part(64, 64)), logit_bias={"5": 1.5})
    biased, banned = core.recorded_requests
    assert biased.sampling["logit_bias"] == {5: 1.5, 6: -100}
    assert banned.sampling["_bad_words_token_ids"] == [[5], [6]]
    assert raised.value.response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("bias", [{}, {"5": 1.5}], ids=["generate", "completions"])
async def test_conversation_is_pinned_to_one_rank_and_both_ranks_are_used(bias, chat):
    async with chat("kimi-k3") as (ask, cores):
        for number in range(8):
            messages, before = (
                [build_user_message(f"Conversation {number}")],
                [len(core.recorded_requests) for core in cores],
            )
            for _ in range(3):
                await ask(*messages, logit_bias=bias)
                messages += [{"role": "assistant", "content": "Hello"}, build_user_message("Go on.")]
            assert sorted(
                len(core.recorded_requests) - previous_count
                for core, previous_count in zip(cores, before, strict=True)
            ) == [0, 3]
    for rank, core in enumerate(cores):
        assert {asked.fields["data_parallel_rank"] for asked in core.recorded_requests} == {rank}


async def test_rejected_rank_is_retried_without_rank(vllm_rs):
    served = vllm_rs("kimi-k3")
    cores = served.set_script(lambda asked: "Hello")
    engine = await connect_engine(served.url, served.checkpoint)
    assert await engine.check_ready()
    engine.checks.api._ranks = [7, 8]
    request = GenerationRequest(TokenIds.from_ids([5]), 8, served.checkpoint.stop_ids, routing_key="a")
    assert (await GenerationRecorder(engine, request)).ending.reason == "stop"
    assert get_only_request(cores).fields["data_parallel_rank"] is None
    await engine.close()


async def test_body_exceeding_frontend_limit_reports_limit(vllm_rs):
    served = vllm_rs("qwen3.5")
    engine = await connect_engine(served.url, served.checkpoint)
    huge = Image("data:image/png;base64," + "A" * (48 << 20))
    error = (
        await GenerationRecorder(engine, GenerationRequest(TokenIds.from_ids([5]), 8, (), images=(huge,)))
    ).error
    # The frontend closes the connection as it responds, so the reset can arrive first.
    assert (error.error_kind, error.reached) == (
        ("rejected", True) if "413" in str(error) else ("unavailable", False)
    )
    assert "raise the body limit" in str(error)
    await wait_until(lambda: not engine.pool.uploading)
    await engine.close()
