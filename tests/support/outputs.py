"""Builds model output in any family's syntax, so that one test can run on every family."""

import json

from tests.support.turns import get_model
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.tool_call_text import format_in_notation
from turnwright.types.syntax import Elements, Json, Notation, build_call_slots, fill_marker_slots

# One checkpoint for each tool-call format. The vocabularies are small, except for Kimi's.
FORMS = ("tiny", "smollm2", "kimi-k2.6", "kimi-k3", "qwen3", "qwen3.5", "glm-4.7", "deepseek-v3.1")
FORMS += ("deepseek-v4.1-flash", "minimax-m2", "minimax-m3", "gpt-oss")
# One synthetic syntax for each format that no built-in family has.
FORMS += ("braced", "keywords", "array")
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def _dump_json(value):
    return json.dumps(value, ensure_ascii=False)


def _render_elements(form, value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else _dump_json(value)
    members = value.items() if isinstance(value, dict) else ((form.item, item) for item in value)
    prefix = form.tag_prefix
    return "".join(f"{prefix}<{key}>{_render_elements(form, item)}{prefix}</{key}>" for key, item in members)


class OutputBuilder:
    """A builder of output text that continues the prompt of a plain request to the checkpoint `name`."""

    def __init__(self, name, **settings):
        self.model = get_model(name, **settings)
        self.syntax = syntax = self.model.format.syntax
        body = {"messages": [{"role": "user", "content": "Go."}]}
        prompt = self.model.encode_prompt(read_request(body))
        self.thinks = bool(prompt.request.thinking.enabled and syntax.reasoning)
        self._reasoning_start = syntax.reasoning.open if self.thinks and not prompt.opening else ""
        self.writes_json = isinstance(syntax.call.arguments[0], Json)
        self.one_call_only = syntax.call.close in syntax.stops

    def _fill_marker(self, marker, **slots):
        return "".join(text for text, _ in fill_marker_slots(marker, self.syntax.call.escapes, **slots))

    def build_arguments_text(self, arguments):
        """Return `arguments` in the model's argument format. A string is returned unchanged."""
        form = self.syntax.call.arguments[0]
        if isinstance(arguments, str):
            return arguments
        if isinstance(form, Json):
            return form.open + _dump_json(arguments) + form.close
        if isinstance(form, Notation):
            return format_in_notation(form, arguments, str)
        if isinstance(form, Elements):
            return _render_elements(form, arguments)
        return "".join(
            self._fill_marker(
                form.open, key=key, type=form.type_words.get(_JSON_TYPES.get(type(value), "null"), "")
            )
            + (value if isinstance(value, str) else _dump_json(value))
            + form.close
            for key, value in arguments.items()
        )

    def build_calls_text(self, *calls):
        """Return the text of `calls`, which are `(name, arguments)` pairs, including the section markers."""
        call, section = self.syntax.call, self.syntax.section
        rendered = call.separator.join(
            self._fill_marker(call.open, name=name, **build_call_slots(index))
            + self.build_arguments_text(arguments)
            + self._fill_marker(call.close, **build_call_slots(index))
            for index, (name, arguments) in enumerate(calls, call.first_index)
        )
        return section.open + rendered + section.close if section and calls else rendered

    def build_unclosed_reasoning(self, reasoning):
        """Return `reasoning` with its start marker, if the prompt has none, and without an end marker."""
        return self._reasoning_start + reasoning

    def build_output(self, content="", *calls, reasoning="Hm."):
        """Return a complete output with `reasoning`, `content` and `calls`, without the stop token."""
        syntax = self.syntax
        text = self.build_unclosed_reasoning(reasoning) + syntax.reasoning.close if self.thinks else ""
        if syntax.content and (
            syntax.content_precedes_calls or not calls or (content and syntax.content.close)
        ):
            text += syntax.content.open + content + syntax.content.close
            text += syntax.content_separator if calls else ""
        elif syntax.content and content and not syntax.content.tolerated_closes:
            text += syntax.content.open + content + syntax.content_separator
        elif syntax.content and content:
            text += syntax.content.tolerated_opens[0] + content + syntax.content.tolerated_closes[0]
        else:
            text += content + (syntax.content_separator if content and calls else "")
        return text + self.build_calls_text(*calls) + syntax.end

    def get_expected_reasoning(self, reasoning="Hm."):
        """Return the reasoning that a response contains if `build_output` was called with `reasoning`."""
        return reasoning if self.thinks else ""
