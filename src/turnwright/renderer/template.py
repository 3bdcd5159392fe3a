"""Chat template execution in which only the template's own literals can produce special tokens.

At compile time, each special token in a literal is wrapped in a delimiter. Message text is unchanged, and the
output is split at the delimiters.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property

import jinja2
from jinja2 import nodes

from turnwright.renderer.constant_folding import join_fragments
from turnwright.renderer.sandbox import TemplateSandbox, create_mutable_list_namespace
from turnwright.renderer.simplified_tools import iter_simplified_declarations
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.prompt import PromptSegment
from turnwright.types.request import JsonObject

# Lone surrogates, which valid text never contains. They are also random, since JSON can escape a surrogate.
_DELIMITER = "".join(chr(0xDC00 + secrets.randbelow(0x400)) for _ in range(8))
_MAX_ERROR_CHARACTERS = 300
_SAMPLE = {"role": "user", "content": "zq7sample"}


class ChatTemplate:
    """A compiled, thread-safe chat template.

    "Marked" text has its special tokens wrapped in the delimiter.
    """

    def __init__(
        self,
        source: str | None,
        vocabulary: Vocabulary,
        special_tokens: Mapping[str, str],
        now: Callable[[], datetime] = datetime.now,
    ) -> None:
        if not source or source.isspace():
            raise SetupError(
                "The checkpoint has no chat template, or an empty one. "
                "Use an instruct model, or pass --chat-template FILE, or --family for one that needs none."
            )
        self.source = source
        self.vocabulary = vocabulary
        self._adds_generation_prompt = True
        self._special_tokens = special_tokens
        self._sandbox = TemplateSandbox(now)
        self._sandbox.globals["namespace"] = create_mutable_list_namespace
        try:
            tree = self._sandbox.parse(source)
            self.names = frozenset(node.name for node in tree.find_all(nodes.Name))
            join_fragments(tree, self._sandbox, vocabulary)
            # The template's string literals, with fragments of special tokens joined.
            self.literals = self._mark_literals(tree)
            self._marked = self._sandbox.from_string(
                tree, {k: self.mark_special_tokens(v) for k, v in special_tokens.items()}
            )
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Fix it, or pass another with --chat-template FILE."
            ) from error
        self._reserved = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
        self._reserved.update(special_tokens, self._sandbox.globals)
        # SmolLM3's first template, which many GGUF files embed, reads `xml_tools` instead of `tools`.
        self._tools_name = "xml_tools" if self.names & {"tools", "xml_tools"} == {"xml_tools"} else "tools"
        # Some vision models' templates silently drop content that is a plain string.
        self._requires_content_parts = False
        # A tool-use template may iterate over `tools` without checking for None.
        self._no_tools: tuple[()] | None = None
        try:
            self.render([_SAMPLE], (), {})
        except RequestError:
            self._no_tools = ()
        self._requires_content_parts = not self._is_content_rendered(_SAMPLE) and self._is_content_rendered(
            _wrap_content_in_parts(_SAMPLE)
        )

    def to_training_template(self) -> ChatTemplate:
        """Return a copy that renders no generation prompt.

        Some templates render reasoning only in that mode.
        """
        template = copy(self)
        template._adds_generation_prompt = False
        return template

    def mark_special_tokens(self, text: str) -> str:
        """Wrap each special token in `text` in the delimiter. Never pass client text."""
        return "".join(
            segment
            if isinstance(segment, str)
            else f"{_DELIMITER}{self.vocabulary.decode([segment])}{_DELIMITER}"
            for segment in self.vocabulary.split(text)
        )

    def split_segments(self, marked: str) -> list[PromptSegment]:
        """Split `marked` text into plain strings and special token ids."""
        special_token_ids = self.vocabulary.special_token_ids
        runs = marked.split(_DELIMITER)
        segments: list[PromptSegment] = [*runs]
        segments[1::2] = map(special_token_ids.get, runs[1::2], runs[1::2], strict=False)
        return [segment for segment in segments if segment != ""]

    def render(
        self, messages: Sequence[JsonObject], tools: Sequence[JsonObject], variables: JsonObject
    ) -> str:
        """Render the marked prompt, simplifying any of `tools` that the template raises an error on."""
        if conflicts := self._reserved.intersection(variables):
            field = f"chat_template_kwargs.{min(conflicts)}"
            raise RequestError(f"`{field}` is a reserved template variable. Remove it.", field)
        try:
            return self._execute_template(self._marked, messages, tools, variables)
        except RequestError:
            renderable = [self._find_renderable_declaration(tool) for tool in tools]
            if renderable == list(tools):
                raise
        return self._execute_template(self._marked, messages, renderable, variables)

    def render_plain(
        self, messages: Sequence[JsonObject], tools: Sequence[JsonObject], variables: JsonObject
    ) -> str:
        """Render `messages` and `tools` as unmarked text for comparison. The result must never be used as a
        prompt.
        """
        return self._execute_template(self._plain, messages, tools, variables)

    @cached_property
    def _plain(self) -> jinja2.Template:
        return self._sandbox.from_string(self.source, dict(self._special_tokens))

    def _find_renderable_declaration(self, tool: JsonObject) -> JsonObject:
        """Return the first simplified form of `tool` that renders.

        Each tool is tested alone, so the result is independent of the other tools and the messages.
        """
        for declaration in iter_simplified_declarations(tool):
            with suppress(RequestError):
                self._execute_template(self._marked, [_SAMPLE], [declaration], {})
                return declaration
        return tool

    def _is_content_rendered(self, message: JsonObject) -> bool:
        try:
            return _SAMPLE["content"] in self.render([message], (), {})
        except RequestError:
            return False

    def _mark_literals(self, tree: nodes.Template) -> frozenset[str]:
        literals = set()
        for text in tree.find_all(nodes.TemplateData):
            literals.add(text.data)
            text.data = self.mark_special_tokens(text.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                literals.add(constant.value)
                constant.value = self.mark_special_tokens(constant.value)
        return frozenset(literals)

    def _execute_template(
        self,
        template: jinja2.Template,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject],
        variables: JsonObject,
    ) -> str:
        if self._requires_content_parts:
            messages = [_wrap_content_in_parts(message) for message in messages]
        inputs = {
            "messages": messages,
            "tools": self._no_tools,
            "add_generation_prompt": self._adds_generation_prompt,
        }
        if tools:
            inputs[self._tools_name] = tools
        try:
            return template.render({"documents": None} | variables | inputs)
        except Exception as error:  # a template is a program, and may raise anything
            cause = (
                str(error).replace(_DELIMITER, "")[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
            )
            raise RequestError(
                f"The model's chat template cannot render this request: {cause.rstrip('.')}. "
                "Check the messages, the tools and chat_template_kwargs.",
                "messages",
            ) from error


def _wrap_content_in_parts(message: JsonObject) -> JsonObject:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
