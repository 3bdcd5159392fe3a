"""Builders for parts of Chat Completions requests."""

from tests.support.conversations import make_assistant_message, make_tool_call, make_user_message

USER = make_user_message()


def make_function_tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters or {}, **fields}}


def make_tool_call_message(*calls, **fields):
    """Return an assistant message with `calls`, which are `(id, name, arguments)` tuples."""
    return make_assistant_message(calls=[make_tool_call(*entry) for entry in calls]) | fields


def make_tool_declaration_message(*tools, **fields):
    return {"role": "system", "tools": list(tools), **fields}
