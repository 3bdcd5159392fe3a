"""Rendering of Chat Completions requests with a checkpoint's family, without the rest of the pipeline."""

import json
from functools import cache

from tests.support.checkpoints import get_checkpoint
from turnwright.models.registry import choose_family
from turnwright.protocol.chat_completions import read_request
from turnwright.types.settings import TurnSettings


def build_model_format(loaded, **settings):
    return choose_family(loaded).fit(loaded, TurnSettings(**settings))


@cache
def get_model_format(name):
    return build_model_format(get_checkpoint(name))


def render_chat_request(name, body, model_format=None):
    model_format = model_format or get_model_format(name)
    return model_format.render(model_format.policy(read_request(body)))


def decode_segments(vocabulary, segments):
    return "".join(
        segment if isinstance(segment, str) else vocabulary.decode([segment]) for segment in segments
    )


def render_prompt_text(name, body):
    return decode_segments(get_checkpoint(name).vocabulary, render_chat_request(name, body).pieces)


def render_with_transformers(name, messages, tools=None, *, decode_arguments=True, **variables):
    """Return the prompt that transformers renders for `name`, which is a checkpoint or its name.

    `decode_arguments` parses history tool-call arguments from JSON first, as engines do.
    """
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = json.loads(json.dumps(messages))
    for message in messages if decode_arguments else ():
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    loaded = get_checkpoint(name) if isinstance(name, str) else name
    variables |= loaded.special_tokens
    rendered, _ = render_jinja_template(
        [messages], tools=tools, chat_template=loaded.template, add_generation_prompt=True, **variables
    )
    return rendered[0]
