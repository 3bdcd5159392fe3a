"""The Messages and Responses routes of the fault-injecting endpoint."""

import json

from tests.doctor.http_server import HttpResponseError


def _to_chat_request(history, tools, choice, limit):
    declared = {"tools": [{"function": {"name": tool.get("name")}} for tool in tools]} if tools else {}
    return {"messages": history, "tool_choice": choice, "max_tokens": limit, **declared}


def _convert_message_history(server, body):
    system = [block["text"] for block in body.get("system", ())]
    if not server.has_fault("prefix-drift.attribution"):
        system = [text for text in system if not text.startswith("x-anthropic-billing-header")]
    history = [{"role": "system", "content": text} for text in system]
    for message in body["messages"]:
        if message["role"] == "system" and server.has_fault("messages-api.agent-request"):
            raise HttpResponseError("role must be user or assistant")
        content = message["content"]
        if isinstance(content, list):
            dropped = server.has_fault("reasoning-replay.thinking-block")
            content = json.dumps(
                [block for block in content if not (dropped and block["type"] == "thinking")]
            )
        history.append({"role": message["role"], "content": content})
    return history


def handle_messages(server, body):
    choice = "required" if body.get("tool_choice") else "auto"
    request = _to_chat_request(
        _convert_message_history(server, body), body.get("tools"), choice, body["max_tokens"]
    )
    try:
        output = server.generate_output(request)
    except HttpResponseError:
        if server.has_fault("overflow-error.messages"):
            raise
        raise HttpResponseError("prompt is too long: 40000 tokens > 32768 maximum") from None
    blocks = [{"type": "thinking", "thinking": output.reasoning}] if output.reasoning else []
    if output.content or server.has_fault("messages-api.whole"):
        blocks.append({"type": "text", "text": output.content * (not server.has_fault("messages-api.whole"))})
    for name, text in output.calls:
        call_id = "functions.run:0" if server.has_fault("messages-api.tool-use") else "toolu_1"
        blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": text})
    reason = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}[output.finish]
    if server.has_fault("truncation.messages"):
        reason = "end_turn"
    usage = {
        "input_tokens": output.prompt_tokens
        - output.cached_tokens * (not server.has_fault("usage.messages")),
        "cache_read_input_tokens": output.cached_tokens,
        "output_tokens": output.tokens,
    }
    message = {"type": "message", "content": blocks, "stop_reason": reason, "usage": usage}
    return _iter_message_events(server, message) if body.get("stream") else message


def _iter_message_events(server, message):
    yield {"type": "message_start", "message": message | {"content": []}}
    for index, block in enumerate(message["content"]):
        delta = {
            "thinking": {"type": "thinking_delta", "thinking": block.get("thinking")},
            "text": {"type": "text_delta", "text": block.get("text")},
            "tool_use": {"type": "input_json_delta", "partial_json": block.get("input")},
        }["text" if server.has_fault("messages-api.stream") else block["type"]]
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}}
    yield {"type": "message_stop"}


def handle_responses(server, body):
    text, tools = body["input"], body.get("tools", ())
    if server.has_fault("responses-api.agent-tools") and any(tool["type"] != "function" for tool in tools):
        raise HttpResponseError("Only function tools are supported")
    if isinstance(text, list):
        dropped = server.has_fault("reasoning-replay.reasoning-item")
        text = json.dumps([item for item in text if not (dropped and item.get("type") == "reasoning")])
    history = [{"role": "user", "content": text}]
    try:
        output = server.generate_output(
            _to_chat_request(history, tools, body.get("tool_choice"), body["max_output_tokens"])
        )
    except HttpResponseError:
        if server.has_fault("overflow-error.responses"):
            raise
        return [{"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}]
    items = [{"type": "message", "content": [{"text": output.content}]}] if output.content else []
    for name, arguments in output.calls:
        call_id = None if server.has_fault("responses-api.function-call") else "call_1"
        items.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
    usage = {"input_tokens": output.prompt_tokens, "output_tokens": output.tokens}
    if not server.has_fault("responses-api.whole"):
        usage["total_tokens"] = output.prompt_tokens + output.tokens
    response = {"id": "resp_1", "object": "response", "output": items, "usage": usage}
    if not body.get("stream"):
        return response
    events = [{"type": "response.created", "response": response}]
    for item in items:
        events.append({"type": "response.output_item.added", "item": item})
        if item["type"] == "message":
            events.append({"type": "response.output_text.delta", "delta": output.content})
        if not server.has_fault("responses-api.stream"):
            events.append({"type": "response.output_item.done", "item": item})
    is_truncated = output.finish == "length" and not server.has_fault("truncation.responses")
    return [
        *events,
        {"type": "response.incomplete" if is_truncated else "response.completed", "response": response},
    ]
