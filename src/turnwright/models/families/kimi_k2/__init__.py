"""Moonshot's Kimi K2 models, based on Kimi-K2.6 at revision 7eb5002f. `syntax` has a sample output.

K2 Instruct never thinks and K2 Thinking always does. K2.5 adds the thinking switch, images and TypeScript
tool declarations, and K2.6 adds `preserve_thinking`. The template identifies the version.
"""

import dataclasses
import json
from collections import deque
from contextlib import suppress
from itertools import count

import msgspec
from msgspec.structs import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.kimi_k2.syntax import SYNTAX
from turnwright.models.families.kimi_k2.typescript import render_typescript
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import (
    build_renderer_format,
    build_thinking_kwargs,
    create_renderer,
    make_template_matcher,
)
from turnwright.renderer.capabilities import CALL_ID, RESULT, USER
from turnwright.renderer.conversation import Messages
from turnwright.renderer.images.token_counts import create_image_counter
from turnwright.renderer.template import ChatTemplate
from turnwright.types.cache import BoundedCache
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject, Message, Request, Sampling, ToolCall
from turnwright.types.settings import TurnSettings


def assign_native_call_ids(messages: Messages, first_number: int) -> Messages:
    """Return `messages` with tool-call ids in K2's format, numbered from `first_number`.

    The model imitates the ids in its prompt, and an id in any other format names no tool. Clients reuse ids,
    so a tool result is matched only within the latest assistant message, in order. An unmatched result keeps
    its id.
    """
    numbers = count(first_number)
    native: dict[str | None, deque[str]] = {}
    renamed: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            native = {}
            calls = []
            for call in message.calls:
                calls.append(ToolCall(f"functions.{call.name}:{next(numbers)}", call.name, call.arguments))
                native.setdefault(call.id, deque()).append(calls[-1].id)
            message = replace(message, calls=tuple(calls))
        elif message.role == "tool" and (ids := native.get(message.call_id)):
            message = replace(message, call_id=ids.popleft() if len(ids) > 1 else ids[0])
        renamed.append(message)
    return renamed


_THINKING_TEMPERATURE = 1.0
_DIRECT_TEMPERATURE = 0.6
_DROPS_CALLS = (
    "This chat template omits earlier tool calls, as K2's first one did. Turnwright renders them, but tool "
    "results are matched to them only by order. Download the checkpoint's current template."
)

_is_k2_template = make_template_matcher("<|im_middle|>", "<|tool_calls_section_begin|>")
_declarations: BoundedCache[tuple[str, bytes], str] = BoundedCache(16 << 20)


def _render_tool_declaration(request: Request) -> str:
    """Return the tools of `request` as TypeScript, or as key-sorted JSON if a schema has no TypeScript form.

    The result is cached, since an agent sends the same tools with every request.
    """
    entries = [tool.declaration for tool in request.all_tools]
    key = (request.cache_salt, msgspec.json.encode(entries))
    text = _declarations.get(key)
    if text is None:
        as_json = json.dumps(entries, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        text = render_typescript(json.loads(as_json)) or as_json
        _declarations.put(key, text, len(key[0]) + len(key[1]) + text.__sizeof__())
    return text


def _build_template_variables(request: Request) -> JsonObject:
    return build_thinking_kwargs(request) | {"tools_ts_str": _render_tool_declaration(request)}


def _has_result_ids(template: ChatTemplate) -> bool:
    """Return whether `template` renders a tool result's `tool_call_id`.

    llama.cpp's templates ignore it, and use the id of the next tool call that has no result.
    """
    with suppress(RequestError):
        return CALL_ID in template.render([USER, RESULT], (), {})
    return False


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    source = checkpoint.template or ""
    renderer = create_renderer(
        checkpoint, SYNTAX, _build_template_variables if "tools_ts_str" in source else build_thinking_kwargs
    )
    # Arguments are rendered verbatim, unless the template would quote that text.
    traits = dataclasses.replace(renderer.traits, object_arguments=not renderer.traits.raw_arguments)
    if "<|media_begin|>" not in source:
        # The text-only models' templates have a leftover image placeholder, with different token text.
        traits = dataclasses.replace(traits, image_roles=frozenset())
    renderer = dataclasses.replace(
        renderer,
        traits=traits,
        prepare=lambda messages, request: assign_native_call_ids(messages, request.omitted_calls),
        sorts_results=not _has_result_ids(renderer.template),
        image_tokens=create_image_counter(checkpoint, "kimi_k25"),
    )
    can_think = traits.thinking.on
    vendor_sampling = Sampling(
        temperature=_THINKING_TEMPERATURE if can_think else _DIRECT_TEMPERATURE, top_p=0.95
    )

    def apply_policy(request: Request) -> Request:
        request = traits.thinking.resolve_request(request)
        if can_think and not request.thinking.enabled and request.sampling.temperature is None:
            return replace(request, sampling=replace(request.sampling, temperature=_DIRECT_TEMPERATURE))
        return request

    model_format = build_renderer_format(checkpoint, renderer, vendor_sampling)
    drops_calls = "<|im_middle|>" in source and not _is_k2_template(source)
    warnings = (*model_format.warnings, _DROPS_CALLS) if drops_calls else model_format.warnings
    return dataclasses.replace(model_format, policy=apply_policy, warnings=warnings, schema_in_prompt=False)


FAMILY = Family(
    name="kimi-k2",
    models="Kimi K2 Instruct, K2 Thinking, K2.5 and K2.6",
    fit=_build_format,
    model_types=("kimi_k25", "kimi_k2"),
    knows_template=_is_k2_template,
    syntax=SYNTAX,
    thinking="on or off",
    images="K2.5 and K2.6",
)
