"""The compared chat layers (arms). Each handles a Chat Completions request on the same engine."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import aiohttp

from benchmarks.accuracy.grading import ArmOutput
from benchmarks.accuracy.recording import RecordedEngine, ResponseCache
from turnwright import Connection, to_message
from turnwright.backends.backend import RequestMetadata
from turnwright.backends.chat.backend import ChatBackend
from turnwright.backends.chat.chat_endpoint import ChatEndpoint
from turnwright.backends.token.connect import get_completions_route
from turnwright.checkpoint import Checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import CHAT
from turnwright.types.errors import SetupError
from turnwright.types.events import Event, Finish
from turnwright.types.generation import Engine, GenerationRequest, SamplingParams
from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject
from turnwright.types.settings import TurnSettings

Arm = Callable[[JsonObject], Awaitable[ArmOutput]]
CALL_PATTERN = r"<tool_call>(.*?)</tool_call>"


@dataclass
class BenchmarkContext:
    """The checkpoint, engine and response cache shared by all arms."""

    checkpoint: Checkpoint
    engine: Engine
    recordings: ResponseCache
    family: str | None = None

    def load_model(self, **settings: Any) -> LoadedModel:
        # A recorded generation arrives all at once, so the first token's timeout must cover all of it.
        turn_settings = TurnSettings(resume_timeout=TurnSettings().first_token_timeout, **settings)
        return LoadedModel(self.checkpoint, self.family, turn_settings)

    def create_recorded_engine(self) -> RecordedEngine:
        route = get_completions_route(self.engine)
        return RecordedEngine(self.engine, route.model if route else self.checkpoint.name, self.recordings)


class TransformersArm:
    """Baseline arm: `transformers` renders the prompt, and a regular expression extracts tool call JSON."""

    def __init__(self, context: BenchmarkContext, tokenizer: str, call_pattern: re.Pattern[str]) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        except (OSError, ValueError) as error:
            raise SetupError(
                f"transformers cannot load {tokenizer}. Pass the original checkpoint as --tokenizer."
            ) from error
        self._context = context
        self._pattern = call_pattern
        self._stop_ids = context.load_model().stop_ids

    async def __call__(self, body: JsonObject) -> ArmOutput:
        prompt = self._tokenizer.apply_chat_template(
            body["messages"],
            tools=body["tools"],
            add_generation_prompt=True,
            return_dict=False,
            **body["chat_template_kwargs"],
        )
        sampler = SamplingParams(
            **{name: body[name] for name in SamplingParams.__struct_fields__ if name in body}
        )
        job = GenerationRequest(TokenIds.from_ids(prompt), body["max_tokens"], self._stop_ids, sampler)
        ids, _ = await self._context.create_recorded_engine().generate(job)
        output = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        reasoning, _, content = output.rpartition("</think>")
        answer = ArmOutput(
            content=self._pattern.sub("", content),
            reasoning=reasoning,
            outputs=[output],
            prompt_tokens=len(prompt),
            completion_tokens=len(ids),
        )
        for match in self._pattern.finditer(content):
            try:
                read = json.loads(match[1])
                answer.calls += [
                    (c["name"], c["arguments"]) for c in (read if type(read) is list else [read])
                ]
            except ValueError, KeyError, TypeError:
                answer.unreadable = True
        return answer


class EngineChatArm:
    """Arm that uses the engine's `/v1/chat/completions` route."""

    def __init__(self, context: BenchmarkContext) -> None:
        route = get_completions_route(context.engine)
        assert route is not None
        self._route = route
        self._recordings = context.recordings

    async def __call__(self, body: JsonObject) -> ArmOutput:
        body = body | {"model": self._route.model}
        completion = await self._recordings.get(body, lambda: self._post_request(body))
        if "choices" not in completion:
            return ArmOutput(unreadable=True, content=json.dumps(completion))
        return read_message(completion["choices"][0]["message"], completion["usage"])

    async def _post_request(self, body: JsonObject) -> Any:
        url = self._route.url.removesuffix("completions") + "chat/completions"
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.post(url, json=body, headers=self._route.headers) as response,
        ):
            # Some engines return HTTP 500 for output that they cannot parse, which is graded as their result.
            if response.status != 500:
                response.raise_for_status()
            return await response.json()


class ChatModeArm(EngineChatArm):
    """Arm that runs Turnwright's chat mode in front of the engine's streaming chat route."""

    async def __call__(self, body: JsonObject) -> ArmOutput:
        route = self._route
        key = route.headers.get("Authorization", "").removeprefix("Bearer ")
        endpoint = _RecordedEndpoint(route.url.removesuffix("/completions"), key, self._recordings)
        backend = ChatBackend(endpoint, TurnSettings(resume_timeout=TurnSettings().first_token_timeout))
        origin = RequestMetadata("benchmark", CHAT, route.model, False, body, {})
        [choice] = backend.prepare_request(backend.parse_request(CHAT, body).request, origin).choices
        events: list[Event] = []
        try:
            await choice.start(events.extend).finished
        finally:
            await backend.close()
        answer = read_events(events)
        answer.outputs = [attempt.received.build_response().content for attempt in choice.turn.attempts]
        return answer


class _RecordedEndpoint(ChatEndpoint):
    """A `ChatEndpoint` that caches each stream on disk and replays it as a single chunk."""

    def __init__(self, url: str, key: str, recordings: ResponseCache) -> None:
        super().__init__(url, key)
        send = self.client.send

        async def fetch_response(*request: Any) -> tuple[int, str]:
            async with send(*request) as answer:
                return answer.status, await answer.text()

        @asynccontextmanager
        async def replay_response(*request: Any) -> AsyncIterator[SimpleNamespace]:
            status, text = await recordings.get(request, lambda: fetch_response(*request))
            content = asyncio.StreamReader()
            content.feed_data(text.encode())
            content.feed_eof()
            content.readany = content.read
            yield SimpleNamespace(
                status=status, headers={}, content_type="text/event-stream", content=content
            )

        self.client.send = replay_response


@dataclass(frozen=True)
class TurnResult:
    answer: ArmOutput
    message: JsonObject
    prompt: list[int]
    output: list[int]  # of the first attempt


class TurnwrightArm:
    """Arm that runs Turnwright's complete request path, from request JSON to assistant message."""

    def __init__(self, context: BenchmarkContext, model: LoadedModel) -> None:
        self._context = context
        self._model = model

    async def __call__(self, body: JsonObject) -> ArmOutput:
        return (await self.run_turn(body)).answer

    async def run_turn(self, body: JsonObject) -> TurnResult:
        engine = self._context.create_recorded_engine()
        events = [event async for event in Connection(self._model, engine).run(body)]
        answer, message = read_events(events), to_message(events)
        first, output = engine.history[0]
        answer.outputs = [
            self._model.vocabulary.decode(job.ids.tolist()[first.ids.count :] + ids)
            for job, ids in engine.history
        ]
        return TurnResult(answer, message, first.ids.tolist(), output)


class StructuredOutputArm:
    """Arm that requests a question's single tool call as a `response_format` with the tool's schema."""

    def __init__(self, context: BenchmarkContext, schema_in_prompt: bool) -> None:
        self._turnwright = TurnwrightArm(context, context.load_model(schema_in_prompt=schema_in_prompt))

    async def __call__(self, body: JsonObject) -> ArmOutput:
        function = body["tools"][0]["function"]
        # Additional properties would let an unconstrained model generate until `max_tokens`.
        schema = function["parameters"] | {"additionalProperties": False}
        response_format = {"type": "json_schema", "json_schema": {"name": function["name"], "schema": schema}}
        task = {"role": "system", "content": "Extract the details of the user's request as JSON."}
        changed = {"messages": [task, *body["messages"]], "tools": None, "response_format": response_format}
        answer = await self._turnwright(body | changed)
        try:
            answer.calls = [(function["name"], json.loads(answer.content))]
        except ValueError:
            answer.unreadable = True
        return answer


def read_events(events: list[Event]) -> ArmOutput:
    finish, message = events[-1], to_message(events)
    assert isinstance(finish, Finish)
    if finish.failure and finish.failure.code.startswith("engine_"):
        raise SetupError(finish.failure.message)
    usage = {
        "prompt_tokens": finish.usage.prompt_tokens,
        "completion_tokens": finish.usage.completion_tokens,
    }
    # The client receives the error instead of any preceding tool calls.
    answer = read_message(message | ({"tool_calls": []} if finish.failure else {}), usage)
    answer.unreadable |= finish.failure is not None
    answer.faults = [f"{fault.kind} {fault.action}" for fault in finish.faults]
    return answer


def read_message(message: JsonObject, usage: JsonObject) -> ArmOutput:
    answer = ArmOutput(
        content=message.get("content") or "",
        reasoning=message.get("reasoning_content") or message.get("reasoning") or "",
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
    )
    for call in message.get("tool_calls") or ():
        try:
            answer.calls.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
        except ValueError:
            answer.unreadable = True
    return answer
