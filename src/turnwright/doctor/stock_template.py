"""Rendering of a checkpoint's chat template as an engine does it, without Turnwright's corrections."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property

from turnwright.doctor.conversations import WEATHER, WEATHER_QUESTION, build_tool_turn, build_user_message
from turnwright.renderer.sandbox import TemplateSandbox
from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject

SENTINEL = "zebra-41"


class StockTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        now = datetime.now()
        try:
            self._template = TemplateSandbox(lambda: now).from_string(source)
            self._template.render(
                messages=[build_user_message("Hello")], tools=[], add_generation_prompt=True, **self._tokens
            )
        except Exception as error:  # a template is untrusted code and may raise any exception
            raise SetupError(f"The chat template fails on a single user message: {error}") from error

    @property
    def _tokens(self) -> dict[str, str]:
        return {"bos_token": "", "eos_token": "", **self._special_tokens}

    def render(
        self,
        messages: Sequence[JsonObject],
        switch: JsonObject | None = None,
        add_generation_prompt: bool = True,
    ) -> str | None:
        """Render `messages` with one tool and the extra variables in `switch`. Return None on error."""
        variables = {"messages": messages, "tools": [WEATHER], "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(self._tokens | variables | (switch or {}))
        except Exception:
            return None

    def has_sentinel(self, messages: Sequence[JsonObject], switch: JsonObject | None = None) -> bool:
        return SENTINEL in (self.render(messages, switch) or "")

    @cached_property
    def declares_tools(self) -> bool:
        return "get_weather" in (self.render([build_user_message("Hello")]) or "")

    @cached_property
    def _takes_objects(self) -> bool:
        return self.has_sentinel([build_user_message(WEATHER_QUESTION), *build_tool_turn({"city": SENTINEL})])

    def build_arguments(self, **values: object) -> JsonObject | str:
        """Return `values` as a dict, as engines pass them, or as JSON if the template requires a string."""
        return values if self._takes_objects else json.dumps(values)

    def build_tool_loop(self, city: str = "Paris", **fields: object) -> list[JsonObject]:
        """Return a user message about `city`, an assistant tool call with the extra `fields`, and the tool
        result.
        """
        call, result = build_tool_turn(self.build_arguments(city=city))
        return [build_user_message(WEATHER_QUESTION), call | fields, result]

    @cached_property
    def renders_tool_calls(self) -> bool:
        return self.has_sentinel(self.build_tool_loop(SENTINEL))
