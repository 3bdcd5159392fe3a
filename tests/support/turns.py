"""Runs a script through a `Turn` without an event loop, and accumulates its events as a client would."""

import json
from dataclasses import dataclass, field
from functools import cache

from tests.support.checkpoints import get_checkpoint
from tests.support.scripted import LENGTH, RecordedRequest, iter_script_steps
from tests.support.synthetic_syntaxes import SYNTHETIC_SYNTAXES, build_synthetic_model
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.types import events as ev
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, EngineFinish
from turnwright.types.settings import TurnSettings


@cache
def get_model(name, **settings):
    """Return the cached `LoadedModel` for the checkpoint or synthetic syntax `name`, with `settings`."""
    if name in SYNTHETIC_SYNTAXES:
        return build_synthetic_model(name, TurnSettings(**settings))
    return LoadedModel(get_checkpoint(name), settings=TurnSettings(**settings))


def make_tool(name, /, required=None, *, strict=False, **properties):
    """Return a function tool. `properties` are JSON type names or schemas; `required` defaults to all."""
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
    }
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, **({"strict": True} if strict else {})},
    }


def make_chat_body(*tools, **fields):
    """Return a Chat Completions request body with one user message, `tools` and extra `fields`."""
    return {
        "messages": [{"role": "user", "content": "Go."}],
        **({"tools": list(tools)} if tools else {}),
        **fields,
    }


@dataclass
class TurnResult:
    """The events of one turn, and the requests that it sent to the engine."""

    events: list
    recorded_requests: list = field(default_factory=list)

    def _join_text(self, kind):
        return "".join(event.text for event in self.events if isinstance(event, kind))

    @property
    def reasoning(self):
        return self._join_text(ev.Reasoning)

    @property
    def content(self):
        return self._join_text(ev.Content)

    @property
    def started(self):
        """Each tool call that was started, as `(name, arguments text)`."""
        parts = [event for event in self.events if isinstance(event, ev.CallArguments)]
        starts = [event for event in self.events if isinstance(event, ev.CallStart)]
        return [
            (start.name, "".join(part.text for part in parts if part.index == start.index))
            for start in starts
        ]

    @property
    def calls(self):
        completed_count = sum(isinstance(event, ev.CallEnd) for event in self.events)
        return [(name, json.loads(arguments)) for name, arguments in self.started[:completed_count]]

    @property
    def finish(self):
        [finish] = [event for event in self.events if isinstance(event, ev.Finish)]
        assert finish is self.events[-1]
        return finish

    @property
    def faults(self):
        return [(fault.kind, fault.action) for fault in self.finish.faults]

    @property
    def message(self):
        return self.reasoning, self.content, self.calls, self.finish.reason


def encode_chat_prompt(model, body):
    """Return the encoded prompt for `body`, so that a test can reuse it for many scripts."""
    return model.encode_prompt(read_request(body))


def run_turn(model, body, script, *, chunks=lambda: 1, grammar=True):
    """Run `script` through a turn of `model`, and return its `TurnResult`.

    `body` is a request body or an encoded prompt. `chunks` returns the number of tokens in each engine step.
    """
    engine = EngineCapabilities(kind="scripted", images=True, grammar=grammar)
    [turn] = model.create_turns(encode_chat_prompt(model, body) if isinstance(body, dict) else body, engine)
    result = TurnResult([])
    while attempt := turn.start_attempt():
        job = attempt.request
        result.recorded_requests.append(RecordedRequest(job, len(result.recorded_requests), model.vocabulary))
        steps = list(iter_script_steps(script, result.recorded_requests[-1]))
        count = next((n for n, step in enumerate(steps) if not isinstance(step, int)), len(steps))
        outcome = (
            LENGTH if count > job.max_tokens else steps[count] if count < len(steps) else EngineFinish("stop")
        )
        ids, position = steps[: min(count, job.max_tokens)], 0
        while position < len(ids) and attempt.wants_tokens:
            step = ids[position : position + chunks()]
            position += len(step)
            result.events += attempt.feed(step)
        if isinstance(outcome, EngineError):
            result.events += turn.fail(outcome)
        else:
            result.events += turn.end(outcome if attempt.wants_tokens else None)
    result.events += turn.take_events()
    return result
