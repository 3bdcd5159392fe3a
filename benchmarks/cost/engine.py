"""The scripted engine behind every gateway: the same ids at the same rate, one token per event.

Each gateway reaches it by its own protocol. Turnwright uses vLLM's token route, smg uses vLLM's gRPC
service, vllm-rs uses the engine core's ZMQ sockets, and LiteLLM and chat mode use Chat Completions.

    python -m benchmarks.cost.engine HTTP_PORT GRPC_PORT CHECKPOINT
"""

import asyncio
import random
import sys
import time
import zlib
from array import array
from dataclasses import dataclass, field

import grpc
import msgspec
import uvloop
from aiohttp import web
from smg_grpc_proto import vllm_engine_pb2 as messages
from smg_grpc_proto import vllm_engine_pb2_grpc as service

from tests.support import vllm_core
from tests.support.vllm_rs import MODEL

CONTEXT = 2**21
COMPARED_IDS = 150_000


@dataclass
class OutputScript:
    """The output and timing of all subsequent requests."""

    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # the same tokens, for Chat Completions
    tokens_per_second: float = 0  # 0 is as fast as it can
    in_steps: bool = False  # whether all streams tick together, or each has a random phase
    prefill_seconds: float = 0


class ScriptedModel:
    """A model that generates the scripted output and records the latest request."""

    def __init__(self):
        self.script = OutputScript()
        self.streams = 0  # begun so far
        self.prompt_tokens = 0
        self.prompt_ids = list  # a callable, so that a long prompt is decoded only on demand
        self.first_token_seconds = 0  # from the request's arrival to its first token
        self._next_step = None

    async def iter_tokens(self, tokens):
        """Yield `(token, is_last)` for each of `tokens` at its scheduled time."""
        script, arrived = self.script, time.perf_counter()
        self.streams += 1
        interval = 1 / script.tokens_per_second if script.tokens_per_second else 0
        start = arrived + script.prefill_seconds + random.random() * interval
        for count, token in enumerate(tokens):
            if script.in_steps:
                await self._wait_for_step(interval)
            elif interval or (script.prefill_seconds and not count):
                await asyncio.sleep(start + count * interval - time.perf_counter())
            if not count:
                self.first_token_seconds = time.perf_counter() - arrived
            yield token, count == len(tokens) - 1

    async def _wait_for_step(self, interval):
        """Wait for the next multiple of `interval`. One timer wakes all streams, so a step is never split."""
        if self._next_step is None or self._next_step.is_set():
            self._next_step = asyncio.Event()
            # Rounded, since the last timer may have fired just before its time.
            due = (round(time.perf_counter() / interval) + 1) * interval
            asyncio.get_running_loop().call_later(due - time.perf_counter(), self._next_step.set)
        await self._next_step.wait()


def encode_sse_event(fields):
    return b"data: %b\n\n" % msgspec.json.encode(fields)


async def send_event_stream(request, events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    async for data in events:
        await response.write(data)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


def build_control_routes(model):
    routes, cores = web.RouteTableDef(), []

    @routes.put("/script")
    async def set_script(request):
        if fields := await request.json():
            model.script = OutputScript(**fields)
        latest = {"prompt_tokens": model.prompt_tokens, "first_token_seconds": model.first_token_seconds}
        return web.json_response(latest | {"streams": model.streams})

    @routes.get("/prompt")
    async def get_prompt_checksum(request):
        return web.json_response(zlib.crc32(array("i", model.prompt_ids()[-COMPARED_IDS:])))

    @routes.put("/core")
    async def start_core(request):
        cores.append(ZmqCore(await request.json(), model))
        return web.Response()

    return routes


def build_http_routes(model):
    routes = web.RouteTableDef()

    @routes.get("/health")
    @routes.get("/v1/models")
    async def list_models(request):
        return web.json_response({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": CONTEXT}]})

    @routes.post("/inference/v1/generate")
    async def handle_generate(request):
        # Count the ids as they arrive, because decoding a long prompt would stall the other streams.
        chunks, commas, in_ids = [], 0, True
        async for data in request.content.iter_any():
            chunks.append(data)
            if in_ids:
                ids, end, _ = data.partition(b"]")
                commas, in_ids = commas + ids.count(b","), not end
        if in_ids:
            raise web.HTTPBadRequest
        model.prompt_tokens = commas + 1
        model.prompt_ids = lambda: msgspec.json.decode(b"".join(chunks))["token_ids"]

        async def iter_events(ids):
            head = {"request_id": "generate-tokens-0123456789abcdef", "output_mode": "tokens"}
            unused = dict.fromkeys(("stop_reason", "routed_experts", "sampling_mask", "logprobs"))
            async for token_id, last in model.iter_tokens(ids):
                choice = {"index": 0, "finish_reason": "stop" if last else None, "token_ids": [token_id]}
                yield encode_sse_event(head | {"usage": None, "choices": [choice | unused]})
            usage = {"prompt_tokens": commas + 1, "completion_tokens": len(ids)}
            yield encode_sse_event(head | {"usage": usage, "choices": []})

        return await send_event_stream(request, iter_events(model.script.ids))

    @routes.post("/v1/chat/completions")
    async def handle_chat(request):
        await request.read()

        async def iter_events(texts):
            head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
            async for text, last in model.iter_tokens(texts):
                choice = {"index": 0, "delta": {"content": text}, "logprobs": None}
                yield encode_sse_event(
                    head | {"choices": [choice | {"finish_reason": "stop" if last else None}]}
                )
            usage = {"prompt_tokens": 10, "completion_tokens": len(texts), "total_tokens": 10 + len(texts)}
            yield encode_sse_event(head | {"choices": [], "usage": usage})

        return await send_event_stream(request, iter_events(model.script.texts))

    return routes


class GrpcEngine(service.VllmEngineServicer):
    def __init__(self, model, checkpoint):
        self._model = model
        self._checkpoint = checkpoint

    async def Generate(self, request, context):
        model, prompt = self._model, request.tokenized.input_ids
        model.prompt_tokens, model.prompt_ids = len(prompt), lambda: prompt
        ids, counts = model.script.ids, {"prompt_tokens": len(prompt), "completion_tokens": 0}
        async for token_id, _ in model.iter_tokens(ids):
            counts["completion_tokens"] += 1
            yield messages.GenerateResponse(chunk={"token_ids": [token_id], **counts})
        complete = {"finish_reason": "stop", "output_ids": ids, "matched_token_id": ids[-1], **counts}
        yield messages.GenerateResponse(complete=complete)

    async def HealthCheck(self, request, context):
        return messages.HealthCheckResponse(healthy=True)

    async def Abort(self, request, context):
        return messages.AbortResponse()

    async def GetLoads(self, request, context):
        return messages.GetLoadsResponse()

    async def GetServerInfo(self, request, context):
        return messages.GetServerInfoResponse(server_type="vllm-grpc")

    async def GetModelInfo(self, request, context):
        return messages.GetModelInfoResponse(
            model_path=self._checkpoint,
            tokenizer_path=self._checkpoint,
            served_model_name=MODEL,
            is_generation=True,
            max_context_length=CONTEXT,
            max_req_input_len=CONTEXT,
        )


class ZmqCore(vllm_core.ScriptedCore):
    """An engine core that batches simultaneous tokens into one message, as vLLM's core does per step."""

    def __init__(self, address, model):
        super().__init__(address, None, context=CONTEXT)
        self._model = model
        self._due, self._finished = [], []
        self._serving = asyncio.create_task(self._serve_requests())

    async def _generate_output(self, request_id, request):
        model = self._model
        self.recorded_requests.clear()
        model.prompt_tokens, model.prompt_ids = len(request.ids), lambda: request.ids
        async for token_id, last in model.iter_tokens(model.script.ids):
            output = {"request_id": request_id, "new_token_ids": [token_id]}
            if last:
                output |= {"finish_reason": vllm_core._FINISH_REASONS["stop"], "stop_reason": token_id}
                self._finished.append(request_id)
                del self._replies[request_id]
            self._due.append(vllm_core._build_struct_array(vllm_core._OUTPUT_FIELDS, **output))
            if len(self._due) == 1:
                await asyncio.sleep(0)  # lets the other streams that woke with this one add their tokens
                due, finished, self._due, self._finished = self._due, self._finished, [], []
                await self._send_batch(outputs=due, finished_requests=finished or None)


async def main(http_port, grpc_port, checkpoint):
    model = ScriptedModel()
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    service.add_VllmEngineServicer_to_server(GrpcEngine(model, checkpoint), server)
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await server.start()
    app = web.Application(client_max_size=2**28)
    app.add_routes([*build_control_routes(model), *build_http_routes(model)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(http_port)).start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
