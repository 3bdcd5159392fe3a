"""A sandboxed Jinja environment for untrusted chat templates, configured as in transformers."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks training targets and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """A Jinja namespace that rejects names with a leading underscore, such as `__html__`, which Python would
    call.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"namespace attribute {name!r} must not start with an underscore")
        super().__setitem__(name, value)


def _create_namespace(*members: Any, **named: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*members, **named).items():
        namespace[name] = value
    return namespace


class _TemplateOwnedList(list[Any]):
    """A list that the template created empty, so mutating it cannot affect request data."""


def create_mutable_list_namespace(*members: Any, **named: Any) -> Namespace:
    """Create a namespace whose empty lists allow `append` and `pop`, which llama.cpp's Kimi K2
    templates use.
    """
    given = dict(*members, **named)
    return _create_namespace(
        {name: _TemplateOwnedList() if value == [] else value for name, value in given.items()}
    )


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, with fast paths that skip checks that cannot fail but
    dominate render time.
    """

    def __init__(self, now: Callable[[], datetime]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        # Functions replace the classes, whose attributes expose interpreter internals.
        self.globals["dict"] = lambda *members, **named: dict(*members, **named)
        self.globals["namespace"] = _create_namespace
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: now().strftime(pattern)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Re-raise the current exception.

        Jinja's traceback rewrite takes 0.2 s after an infinite recursion.
        """
        raise

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute == "get":
                return obj.get
        elif type(obj) is _Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        elif type(obj) is _TemplateOwnedList and attribute in ("append", "pop"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(
        self, context: Context, function: Any, /, *arguments: Any, _loop_vars: Any = None, **keywords: Any
    ) -> Any:
        """Call `function`, bypassing the sandbox checks for built-in methods and simple macros.

        The compiler passes `_loop_vars` and `_block_vars` for functions that take the context.
        """
        if not keywords:
            if type(function) is BuiltinMethodType:
                return function(*arguments)
            if (
                type(function) is Macro
                and len(arguments) == len(function.arguments)
                and not (function.catch_kwargs or function.catch_varargs or function.caller)
                and not context.eval_ctx.autoescape
            ):
                return function._func(*arguments)
        return super().call(context, function, *arguments, _loop_vars=_loop_vars, **keywords)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Serialize `value` as JSON. Unlike Jinja's `tojson`, preserve key order and do not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
