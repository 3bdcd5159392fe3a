"""Insertion of a `response_format` schema into a template's inputs."""

import json
from typing import Literal

from turnwright.types.request import JsonObject, ResponseFormat

# Where a template reads `response_format`: on the leading system message, or from a variable with either the
# schema or the complete Chat Completions field.
SchemaLocation = Literal["message", "variable", "chat field"]


def insert_response_schema(
    location: SchemaLocation,
    response_format: ResponseFormat,
    messages: list[JsonObject],
    variables: JsonObject,
) -> tuple[list[JsonObject], JsonObject]:
    """Return `messages` and `variables` with the schema of `response_format` inserted at `location`."""
    field: JsonObject = {"type": response_format.kind}
    # DeepSeek's encoder renders the field itself if there is no schema.
    schema = field if response_format.schema is None else response_format.schema
    match location:
        case "message":
            if not messages or messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            return [messages[0] | {"response_format": schema}, *messages[1:]], variables
        case "variable":
            return messages, variables | {"response_format": schema}
        case "chat field":
            if response_format.schema is not None:
                field["json_schema"] = {"name": response_format.name or "answer", "schema": schema}
            return messages, variables | {"response_format": field}


def build_schema_instruction(schema: JsonObject) -> str:
    """Return a prompt instruction to follow `schema`, for a template that does not read `response_format`."""
    return (
        f"Give your final answer as JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    )
