"""Repair the arguments of one tool call against a schema. No model is required."""

import turnwright

schema = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "content": {"type": "string"}},
    "required": ["title", "content"],
}

for arguments in (
    '{"title": "Notes", "content": "Ready.\\n"',  # the last brace is missing
    '{"title": "Notes", "content": "One\ntwo",}',  # a raw line feed and a trailing comma
    '{"title": "Notes", "content": "Rea',  # the string never ends: any repair would be a guess
):
    print(turnwright.repair_arguments(arguments, schema))
