"""The workloads. Each starts its own gateways, and adds samples under the names in `report.FIGURES`."""

import asyncio
import json
import random
import time
from functools import cache
from statistics import median

from benchmarks.cost import texts
from benchmarks.cost.client import encode_request_body
from tests.support.scripted import encode_output_text

_STREAMS = 64
_CHAT_STREAMS = 8  # LiteLLM cannot keep pace with many more on one core
_STREAM_TOKENS = 200
_STREAM_RATE = 50  # tokens a second
_ARGUMENT_RATE = 1000
_FIRST_TOKEN_PROBES = 21
_NEXT_TURNS = 3
_FOR_LONG_PROMPTS = ["smg/uncached"]  # on a short prompt, the caches make no difference
_REASONING = "The caller is in another module, so I should read that before I change anything."


async def _measure_stream_cost(bench, gateway, count, tokens, *, thinking=True, in_steps=False):
    """Return CPU microseconds per token for `count` text streams. With `thinking`, half is reasoning."""
    vocabulary = bench.vocabulary
    reasoning_ids = texts.generate_text_ids(vocabulary, tokens // 2) if thinking else []
    content_ids = texts.generate_text_ids(vocabulary, tokens - len(reasoning_ids))
    ids = [*reasoning_ids, *encode_output_text(vocabulary, "</think>" if thinking else ""), *content_ids]
    await bench.script_output(ids, tokens_per_second=_STREAM_RATE, in_steps=in_steps)
    responses, seconds = await bench.client.measure_cpu(
        gateway, encode_request_body(thinking=thinking), count
    )
    for response in responses:
        response.check_output(vocabulary.decode(content_ids), vocabulary.decode(reasoning_ids))
    return 1e6 * seconds / (count * len(ids))


async def measure_streams(bench):
    async with bench.start_gateways(without=_FOR_LONG_PROMPTS) as gateways:
        for gateway in gateways:
            await _measure_stream_cost(bench, gateway, _STREAMS, 10)  # warms up
        for _, gateway in bench.iter_rounds(gateways):
            for figure, in_steps in (("random phases", False), ("steps", True)):
                cost = await _measure_stream_cost(bench, gateway, _STREAMS, _STREAM_TOKENS, in_steps=in_steps)
                bench.add_sample(figure, gateway, cost)
        for gateway in gateways:
            bench.add_sample("memory after streams", gateway, gateway.get_resident_mb())


async def measure_chat_mode(bench):
    async with bench.start_gateways(by_chat=True) as gateways:
        for gateway in gateways:
            await _measure_stream_cost(bench, gateway, _CHAT_STREAMS, 10, thinking=False)  # warms up
        for _, gateway in bench.iter_rounds(gateways):
            cost = await _measure_stream_cost(bench, gateway, _CHAT_STREAMS, _STREAM_TOKENS, thinking=False)
            bench.add_sample("chat mode", gateway, cost)


async def _measure_first_token_delay(bench, gateway):
    """Return the time to first token of a short request in milliseconds, excluding engine time."""
    await bench.script_output(
        bench.vocabulary.encode("Hello there"), prefill_seconds=random.uniform(0.015, 0.025)
    )
    response = await bench.client.send_request(gateway, encode_request_body())
    engine_seconds = (await bench.client.update_script())["first_token_seconds"]
    response.check_output("Hello there")
    return 1e3 * (response.measure_latency("Hello") - engine_seconds)


async def measure_first_token(bench):
    async with bench.start_gateways(without=_FOR_LONG_PROMPTS) as gateways:
        for _, gateway in bench.iter_rounds(gateways):
            for _ in range(_FIRST_TOKEN_PROBES):
                bench.add_sample("first token", gateway, await _measure_first_token_delay(bench, gateway))
            before = (await bench.client.update_script())["streams"]
            others = asyncio.create_task(_measure_stream_cost(bench, gateway, _STREAMS, 75))
            while not others.done() and (await bench.client.update_script())["streams"] < before + _STREAMS:
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.05)  # until each has had its own first token
            deadline = time.perf_counter() + 1  # before the first of them ends
            while time.perf_counter() < deadline:
                bench.add_sample(
                    "first token beside streams", gateway, await _measure_first_token_delay(bench, gateway)
                )
            await others


async def _script_tool_call(bench, name, arguments, number=0, **timing):
    """Script reasoning and a call to tool `name` in Kimi K2's format. Return the token count."""
    call = f"functions.{name}:{number}<|tool_call_argument_begin|>{json.dumps(arguments, ensure_ascii=False)}"
    section = f"<|tool_calls_section_begin|><|tool_call_begin|>{call}<|tool_call_end|>"
    ids = encode_output_text(bench.vocabulary, f"{_REASONING}</think>{section}<|tool_calls_section_end|>")
    await bench.script_output(ids, **timing)
    return len(ids)


async def _measure_argument_cost(bench, gateway, size):
    """Return CPU microseconds per token for one tool call with an argument of `size` bytes."""
    arguments = texts.build_document_arguments(size)
    tokens = await _script_tool_call(bench, "write", arguments, tokens_per_second=_ARGUMENT_RATE)
    [response], seconds = await bench.client.measure_cpu(
        gateway, encode_request_body(thinking=True, tools=[texts.WRITE])
    )
    response.check_output(reasoning=_REASONING, call=("write", arguments))
    return 1e6 * seconds / tokens


async def measure_argument(bench):
    async with bench.start_gateways(without=_FOR_LONG_PROMPTS) as gateways:
        for gateway in gateways:
            await _measure_argument_cost(bench, gateway, 300)  # warms up
        for _, gateway in bench.iter_rounds(gateways):
            bench.add_sample("10 KB", gateway, await _measure_argument_cost(bench, gateway, 10_000))
            # its parser is quadratic and cannot sustain the token rate
            if not gateway.name.startswith("smg"):
                bench.add_sample("50 KB", gateway, await _measure_argument_cost(bench, gateway, 50_000))


async def _run_agent_turns(bench, gateway, messages, tokens):
    """Run an agent loop from `messages`. Return each turn's CPU milliseconds and the last prompt's checksum.

    Each turn appends the gateway's response and a new tool result, then resends the conversation.
    """
    rng, messages, costs = random.Random(messages[1]["content"]), list(messages), []
    for _ in range(1 + _NEXT_TURNS):
        number = sum(entry["role"] == "tool" for entry in messages)
        arguments = {"path": f"src/module_{number}.py"}
        await _script_tool_call(bench, "read", arguments, number)
        body = encode_request_body(messages, thinking=True, tools=texts.AGENT_TOOLS)
        [response], seconds = await bench.client.measure_cpu(gateway, body)
        response.check_output(reasoning=_REASONING, call=("read", arguments))
        if not 0.9 < (await bench.client.update_script())["prompt_tokens"] / tokens < 1.1:
            raise AssertionError(f"{gateway.name}: `prompt_tokens` differs from {tokens} by over 10%.")
        costs.append(1e3 * seconds)
        message = response.to_message()
        messages += [message, texts.build_tool_result(rng, message["tool_calls"][0]["id"])]
    return costs, await bench.client.fetch_prompt_checksum()


async def measure_history(bench):
    conversation = cache(texts.build_conversation)  # new in each round, and the same for every gateway
    checksums = {}
    async with bench.start_gateways() as gateways:
        for number, gateway in bench.iter_rounds(gateways):
            for size, tokens in (("200K", 200_000), ("1M", 1_000_000)):
                seed = f"{number}/{size}"
                messages = conversation(seed, tokens, bench.vocabulary)
                [cold, *later], checksum = await _run_agent_turns(bench, gateway, messages, tokens)
                bench.add_sample(f"cold {size}", gateway, cold)
                bench.add_sample(f"next turn {size}", gateway, median(later))
                # smg is excluded, because its caches change a few token ids.
                if not gateway.name.startswith("smg") and checksums.setdefault(seed, checksum) != checksum:
                    raise AssertionError(
                        f"Prompt checksums of Turnwright and vllm-rs differ for seed {seed}."
                    )
        for gateway in gateways:
            bench.add_sample("memory after histories", gateway, gateway.get_resident_mb())


WORKLOADS = {
    "history": measure_history,
    "streams": measure_streams,
    "argument": measure_argument,
    "first_token": measure_first_token,
    "chat_mode": measure_chat_mode,
}
