"""Tools, messages and requests used by the checks. They are simple enough for small models."""

from typing import Any

from turnwright.types.request import JsonObject

STRING = {"type": "string"}
REASONING_TEXT = "The user wants the weather, so I will call the tool. My note for later is zebra-41."
QUESTION = "What is 17 + 25? Answer in one short sentence."
WEATHER_QUESTION = "What is the weather in Paris? Use the get_weather tool."
COUNTING = "Count from 1 to 3000, one number per line. Write every number and do not stop early."


def build_object_schema(**properties: Any) -> JsonObject:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def build_tool(name: str, description: str, parameters: JsonObject, strict: bool = False) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


WEATHER = build_tool("get_weather", "Get the current weather in a city.", build_object_schema(city=STRING))
TIME = build_tool("get_time", "Get the current time in a city.", build_object_schema(city=STRING))
WRITE_FILE = build_tool("write_file", "Write a text file.", build_object_schema(path=STRING, content=STRING))


def build_system_message(text: str) -> JsonObject:
    return {"role": "system", "content": text}


def build_user_message(text: str) -> JsonObject:
    return {"role": "user", "content": text}


def build_assistant_message(text: str, **fields: Any) -> JsonObject:
    return {"role": "assistant", "content": text, **fields}


def build_reasoning_fields(text: str = REASONING_TEXT) -> JsonObject:
    """Return `text` under both reasoning field names, for checks that accept either."""
    return {"reasoning_content": text, "reasoning": text}


def build_tool_turn(
    arguments: Any = '{"city": "Paris"}',
    result: str = "Sunny, 21 degrees",
    call_id: str = "call00001",  # nine alphanumeric characters, as the strictest templates require
    name: str = "get_weather",
    **fields: Any,
) -> list[JsonObject]:
    """Return an assistant message with one tool call and extra `fields`, followed by its tool result."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        build_assistant_message("", tool_calls=[call], **fields),
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def build_chat_request(text: str, *tools: JsonObject, **fields: Any) -> JsonObject:
    return {"messages": [build_user_message(text)], **({"tools": list(tools)} if tools else {}), **fields}


def build_weather_request(*history: JsonObject) -> JsonObject:
    return {"messages": [build_user_message(WEATHER_QUESTION), *history], "tools": [WEATHER]}


WEATHER_REQUEST = build_weather_request()
TWO_CITIES_REQUEST = build_chat_request(
    "What is the weather in Paris and in Tokyo? Call get_weather for both cities at once, in parallel.",
    WEATHER,
)
