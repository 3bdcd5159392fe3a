"""A scripted engine core for vLLM's real frontend, implementing the protocol of `vllm/v1/engine/__init__.py`.

A script takes a `CoreRequest`, and returns token ids, `WaitStep`s and, if the core has a vocabulary, text.
After the last step, the core sends the first stop id. Each core runs on its own thread.
"""

import asyncio
import threading
import time
from array import array
from dataclasses import dataclass
from itertools import chain

import zmq
import zmq.asyncio
from msgspec import msgpack

from tests.support.fake_engines import WaitStep, tokenize_steps
from tests.support.fake_formats import CACHED_TOKENS, make_top_logprobs
from tests.support.vllm_rs import VERSION

_ADD, _ABORT, _UTILITY = b"\x00", b"\x01", b"\x03"
_FINISH_REASONS = {"stop": 0, "length": 1, None: None}
_INLINE_ARRAY = 3  # the number of vLLM's msgpack extension
# The fields of vLLM's structs, which are serialized as arrays, up to the last one used here.
_REQUEST_FIELDS = """request_id prompt_token_ids mm_features sampling_params pooling_params arrival_time
    lora_request cache_salt data_parallel_rank prompt_embeds prompt_is_token_ids client_index current_wave
    priority trace_headers resumable external_req_id reasoning_ended"""
_OUTPUT_FIELDS = """request_id new_token_ids new_prompt_logprobs_tensors pooling_output finish_reason
    stop_reason events kv_transfer_params ec_transfer_params trace_headers prefill_stats"""
_BATCH_FIELDS = """engine_index outputs scheduler_stats timestamp utility_output finished_requests
    wave_complete start_wave weight_version packed_logprobs"""


@dataclass
class CoreRequest:
    """The request that the engine core receives, after the frontend's preprocessing."""

    ids: list  # with images expanded
    sampling: dict
    images: list  # the token range of each image, as (offset, length)
    fields: dict  # all request fields, by the names in `_REQUEST_FIELDS`


class ScriptedCore:
    def __init__(self, address, script, *, vocabulary=None, context=32768, rank=0, ranks=1):
        """Create a core for the frontend at `address`. `script` may be replaced at any time."""
        self.script = script
        self._vocabulary = vocabulary
        self.recorded_requests: list[CoreRequest] = []
        self.disconnect_count = 0  # requests that the frontend aborted
        self._address, self._context, self._rank, self._ranks = address, context, rank, ranks
        self._replies: dict[str, asyncio.Task] = {}

    @property
    def running(self):
        return len(self._replies)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve_requests())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serving])
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()
        self._loop.close()

    async def _serve_requests(self):
        sockets = zmq.asyncio.Context()
        try:
            requests = await self._connect_to_frontend(sockets)
            async with asyncio.TaskGroup() as task_group:
                while True:
                    kind, *frames = await requests.recv_multipart()
                    await self._handle_message(kind, frames, task_group)
        except asyncio.CancelledError:
            pass
        finally:
            sockets.destroy(linger=0)

    async def _connect_to_frontend(self, sockets):
        """Perform the frontend's handshake, and return the socket that receives requests."""

        def connect_socket(kind, address):
            socket = sockets.socket(kind)
            socket.identity = self._rank.to_bytes(2, "little")
            socket.connect(address)
            return socket

        remote = {"local": False, "headless": True}
        self._handshake = connect_socket(zmq.DEALER, self._address)
        await self._handshake.send(msgpack.encode({"status": "HELLO", **remote}))
        addresses = msgpack.decode(await self._handshake.recv())["addresses"]
        requests = connect_socket(zmq.DEALER, addresses["inputs"][0])
        self._outputs = connect_socket(zmq.PUSH, addresses["outputs"][0])
        await requests.send(msgpack.encode(self._build_ready_response()))
        if addresses.get("coordinator_input"):  # the ranks of a mixture of experts step together
            self._coordinator = connect_socket(zmq.XSUB, addresses["coordinator_input"])
            await self._coordinator.send(b"\x01")  # subscribes to everything
            await self._coordinator.recv()
        await self._handshake.send(msgpack.encode({"status": "READY", **remote}))
        return requests

    def _build_ready_response(self):
        """Return the fields of an `EngineCoreReadyResponse`."""
        sizes = ("world", "tensor_parallel", "pipeline_parallel", "decode_context_parallel")
        return {f"{name}_size": 1 for name in sizes} | {
            "vllm_version": VERSION,
            "instance_id": "test",
            "dtype": "bfloat16",
            "data_parallel_size": self._ranks,
            "data_parallel_rank": self._rank,
            "dp_stats_address": None,
            "max_model_len": self._context,
            "max_num_batched_tokens": self._context,
            "max_num_seqs": 128,
            "block_size": 16,
            "num_gpu_blocks": self._context,
            "supports_lora": False,
            "max_loras": 0,
        }

    async def _handle_message(self, kind, frames, task_group):
        message = msgpack.decode(frames[0])
        if kind == _ADD:
            request = _read_request(message, frames)
            self.recorded_requests.append(request)
            self._replies[message[0]] = task_group.create_task(self._generate_output(message[0], request))
        elif kind == _ABORT:
            for request_id in self._replies.keys() & message:
                self._replies.pop(request_id).cancel()
                self.disconnect_count += 1
        elif kind == _UTILITY:
            _, call_id, method, *_ = message
            result = ["generate"] if method == "get_supported_tasks" else None
            await self._send_batch(utility_output=[call_id, None, [None, result]])

    async def _generate_output(self, request_id, request):
        stop_ids = request.sampling.get("stop_token_ids") or [None]
        remaining_tokens = min(request.sampling["max_tokens"], self._context - len(request.ids))
        prefill = {"num_prompt_tokens": len(request.ids), "num_cached_tokens": CACHED_TOKENS}
        for step in chain(tokenize_steps(self.script(request), self._vocabulary), stop_ids[:1]):
            if isinstance(step, WaitStep):
                await asyncio.sleep(step.seconds)
                continue
            remaining_tokens -= 1
            reason = "stop" if step in stop_ids else None if remaining_tokens else "length"
            output = _build_struct_array(
                _OUTPUT_FIELDS,
                request_id=request_id,
                new_token_ids=[step],
                finish_reason=_FINISH_REASONS[reason],
                stop_reason=step if reason == "stop" else None,
                prefill_stats=prefill,
            )
            prefill = None
            if reason:
                del self._replies[request_id]
            await self._send_batch(
                outputs=[output],
                finished_requests=[request_id] if reason else None,
                packed_logprobs=_build_logprobs(step, request.sampling.get("logprobs")),
            )
            if reason:
                return

    async def _send_batch(self, **fields):
        defaults = {"engine_index": self._rank, "outputs": [], "timestamp": time.monotonic()}
        await self._outputs.send(msgpack.encode(_build_struct_array(_BATCH_FIELDS, **defaults | fields)))


def _build_struct_array(names, **fields):
    return [fields.get(name) for name in names.split()]


def _read_request(message, frames):
    fields = dict(zip(_REQUEST_FIELDS.split(), message, strict=False))
    _dtype, _shape, data = fields["prompt_token_ids"]
    ids = array("i", frames[data] if isinstance(data, int) else bytes(data.data))
    positions = [feature["mm_position"] for feature in fields["mm_features"] or ()]
    images = [(position["offset"], position["length"]) for position in positions]
    return CoreRequest(ids.tolist(), fields["sampling_params"], images, fields)


def _build_logprobs(id, count):
    """Return a one-row `LogprobsLists` of the sampled `id` and the top `count`, or None if unrequested."""
    if count is None:
        return None
    ids, values = zip(*make_top_logprobs(id, 1), *make_top_logprobs(id, count), strict=True)

    def encode_ndarray(dtype, shape, items):
        return [dtype, shape, msgpack.Ext(_INLINE_ARRAY, array(dtype[1], items).tobytes())]

    row = [1, len(ids)]
    return [
        encode_ndarray("<i4", row, ids),
        encode_ndarray("<f4", row, values),
        encode_ndarray("<i4", [1], [1]),
        [0],
    ]
