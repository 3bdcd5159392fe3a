"""SGLang 1.0.1's real HTTP server, tokenizer manager and detokenizer, in front of a scripted scheduler.

Run this file with an interpreter that can import `sglang`, and with `launch_server`'s flags. It needs no
weights or GPU. The scheduler follows a request's grammar with xgrammar, and otherwise counts upwards.
"""

import os
import sys
import time
from array import array
from dataclasses import dataclass

import msgspec
import numpy as np
import xgrammar
import zmq
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.managers import io_struct
from sglang.srt.managers.incremental_detokenize import DetokenizeHeader
from sglang.srt.server_args import prepare_server_args
from transformers import AutoTokenizer

CONTEXT_LENGTH = 2048
FIRST_ID = 1000
# Steps this short make the server send cumulative events with more ids than their count.
STEP_SECONDS = 0.0005


@dataclass
class Generation:
    request: io_struct.TokenizedGenerateReqInput
    matcher: xgrammar.GrammarMatcher | None
    cached_tokens: int
    token_count: int = 0


class ScriptedScheduler:
    def __init__(self, model_path, output_socket):
        self._tokenizer_info = xgrammar.TokenizerInfo.from_huggingface(
            AutoTokenizer.from_pretrained(model_path)
        )
        self._compiler = xgrammar.GrammarCompiler(self._tokenizer_info)
        self._output_socket = output_socket
        self._seen_prompts = set()
        self.generations = {}

    def add_request(self, request):
        matcher, prompt = None, tuple(request.input_ids)
        if tag := request.sampling_params.structural_tag:
            matcher = xgrammar.GrammarMatcher(self._compiler.compile_structural_tag(tag))
        cached_tokens = len(prompt) - 1 if prompt in self._seen_prompts else 0
        self._seen_prompts.add(prompt)
        self.generations[request.rid] = Generation(request, matcher, cached_tokens)

    def run_step(self):
        for generation in list(self.generations.values()):
            token_id, sampling = self._select_token(generation), generation.request.sampling_params
            generation.token_count += 1
            finish_reason = None
            if token_id in (sampling.stop_token_ids or ()):
                finish_reason = {"type": "stop", "matched": token_id}
            elif generation.token_count == sampling.max_new_tokens:
                finish_reason = {"type": "length", "length": generation.token_count}
            io_struct.sock_send(self._output_socket, build_output(generation, token_id, finish_reason))
            if finish_reason:
                del self.generations[generation.request.rid]

    def _select_token(self, generation):
        if not generation.matcher:
            return FIRST_ID + generation.token_count
        bitmask = xgrammar.allocate_token_bitmask(1, self._tokenizer_info.vocab_size)
        generation.matcher.fill_next_token_bitmask(bitmask)
        token_id = int(np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little").argmax())
        generation.matcher.accept_token(token_id)
        return token_id


def build_output(generation, token_id, finish_reason):
    """Return the scheduler's message for one token of `generation`."""
    request, sampling = generation.request, generation.request.sampling_params
    fields = {field.name: None for field in msgspec.structs.fields(io_struct.BatchTokenIDOutput)}
    header = DetokenizeHeader(
        prompt_tail_ids=array("q", request.input_ids[-5:]),
        skip_special_tokens=sampling.skip_special_tokens,
        spaces_between_special_tokens=sampling.spaces_between_special_tokens,
        no_stop_trim=sampling.no_stop_trim,
        http_worker_ipc=request.http_worker_ipc,
    )
    stats = io_struct.RequestOutputStats(
        prompt_tokens=len(request.input_ids),
        cached_tokens=generation.cached_tokens,
        **dict.fromkeys(("retraction_count", "image_tokens", "audio_tokens", "video_tokens"), 0),
        **dict.fromkeys(("cached_tokens_details", "time_stats")),
    )
    if request.return_logprob:
        ranks = range(request.top_logprobs_num)
        fields |= {name: [[]] for name in fields if name.endswith(("logprobs_val", "logprobs_idx"))}
        fields |= {
            "output_token_logprobs_val": [[-1.0]],
            "output_token_logprobs_idx": [[token_id]],
            "output_top_logprobs_val": [[[-1.0 - rank for rank in ranks]]],
            "output_top_logprobs_idx": [[[token_id + rank for rank in ranks]]],
        }
    fields |= {
        "rids": [request.rid],
        "http_worker_ipcs": [request.http_worker_ipc],
        "finished_reasons": [finish_reason],
        "output_ids_flat": array("q", [token_id]),
        "output_ids_offsets": [0, 1],
        "detokenize_headers": [header if generation.token_count == 1 else None],
        "reasoning_tokens": [0],
        "completion_tokens": [generation.token_count],
        "request_stats": [stats],
    }
    return io_struct.BatchTokenIDOutput(**fields)


def run_scheduler(server_args, port_args, gpu_id, tp_rank, pp_rank, dp_rank, pipe_writer, *_, **__):
    context = zmq.Context()
    requests, replies, outputs = (context.socket(kind) for kind in (zmq.PULL, zmq.PUSH, zmq.PUSH))
    requests.connect(port_args.scheduler_input_ipc_name)
    replies.connect(port_args.tokenizer_ipc_name)
    outputs.connect(port_args.detokenizer_ipc_name)
    scheduler, parent_pid = ScriptedScheduler(server_args.model_path, outputs), os.getppid()
    limits = dict.fromkeys(("max_total_num_tokens", "max_req_len", "max_req_input_len"), CONTEXT_LENGTH)
    pipe_writer.send({"status": "ready", "startup_time": None, "hicache_object_layout": None, **limits})
    while os.getppid() == parent_pid:
        while requests.poll(0 if scheduler.generations else 100):
            match message := io_struct.sock_recv(requests):
                case io_struct.TokenizedGenerateReqInput():
                    scheduler.add_request(message)
                case io_struct.AbortReq():
                    scheduler.generations.pop(message.rid, None)
                case io_struct.GetInternalStateReq():
                    io_struct.sock_send(replies, io_struct.GetInternalStateReqOutput(internal_state={}))
        scheduler.run_step()
        time.sleep(STEP_SECONDS)


if __name__ == "__main__":
    launch_server(prepare_server_args(sys.argv[1:]), run_scheduler_process_func=run_scheduler)
