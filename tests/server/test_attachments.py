"""Images, files, audio and video in a conversation, in both modes and all three APIs."""

import base64
import json

import pytest

from tests.server.helpers import CHAT, MESSAGES, RESPONSES
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.fake_chat import ScriptedCompletion
from tests.support.strict_chat import check_rules, list_part_types

PDF = base64.b64encode(b"%PDF-1.4\n%%EOF\n").decode()
PNG = "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAAAAABWESUoAAAAEklEQVR4nGNgGAWjYBSMAuwAAAQgAAGGsz1EAAAAAElFTkSuQmCC"
UNLISTED_URL = "http://unlisted.invalid/a"
TOOL_STEPS = {
    CHAT: [make_assistant_message(calls=[make_tool_call("a", "read", {})]), make_tool_result("a")],
    MESSAGES: [
        make_assistant_message([{"type": "tool_use", "id": "a", "name": "read", "input": {}}]),
        make_user_message([{"type": "tool_result", "tool_use_id": "a", "content": "done"}]),
    ],
    RESPONSES: [
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ],
}
each_api = pytest.mark.parametrize("path", TOOL_STEPS)


def build_file_message(path, media_type, data):
    """Return a user message for the API at `path`, with one image or file whose base64 is `data`."""
    url, source = (
        f"data:{media_type};base64,{data}",
        {"type": "base64", "media_type": media_type, "data": data},
    )
    images = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {"type": "image", "source": source},
        RESPONSES: {"type": "input_image", "image_url": url},
    }
    files = {
        CHAT: {"type": "file", "file": {"filename": "a", "file_data": url}},
        MESSAGES: {"type": "document", "source": source},
        RESPONSES: {"type": "input_file", "filename": "a", "file_data": url},
    }
    return make_user_message([(images if media_type.startswith("image/") else files)[path]])


async def post_history(server, path, *history):
    return await server.post_request(path, **{"input" if path == RESPONSES else "messages": history})


@pytest.fixture(params=["token", "chat"])
async def text_only_server(request, start_server, start_chat_server):
    if request.param == "token":
        return await start_server(engine={"images": False})
    return await start_chat_server(
        lambda body: check_rules(["text-only", "no-files"], body) or ScriptedCompletion("Hi")
    )


def get_last_prompt(server):
    request = server.engine.recorded_requests[-1]
    return request.text if hasattr(request, "job") else json.dumps(request.body, ensure_ascii=False)


@each_api
@pytest.mark.parametrize("file", [("application/pdf", PDF), ("image/png", PNG), ("image/bmp", "Qk0=")])
async def test_unreadable_attachment_is_rejected_only_in_new_user_message(text_only_server, path, file):
    attachment, user = build_file_message(path, *file), make_user_message()
    assert (await post_history(text_only_server, path, attachment)).status == 400
    for history in ([attachment, user], [user, *TOOL_STEPS[path], attachment]):
        body = await (await post_history(text_only_server, path, *history)).json()
        assert [fault["kind"] for fault in body["turnwright"]["faults"]] == ["skipped-input"]
        assert "was left out" in get_last_prompt(text_only_server)


@each_api
@pytest.mark.parametrize(
    ("media_type", "encoding"),
    [
        ("text/markdown", "utf-8"),
        ("text/plain", "utf-16"),
        ("text/csv", "windows-1252"),
        ("text/plain;charset=iso-8859-15", "iso-8859-15"),
        ("application/json", "utf-8-sig"),
        ("application/octet-stream", "utf-8"),
    ],
)
async def test_text_file_is_shown_as_text(text_only_server, path, media_type, encoding):
    data = base64.b64encode("Café: 3 €".encode(encoding)).decode()
    response = await post_history(text_only_server, path, build_file_message(path, media_type, data))
    assert "turnwright" not in await response.json()
    assert "Café: 3 €" in get_last_prompt(text_only_server)


@each_api
async def test_chat_mode_forwards_pdf_from_each_api(start_chat_server, path):
    server = await start_chat_server()
    await post_history(server, path, build_file_message(path, "application/pdf", PDF))
    [part] = server.engine.recorded_requests[0].body["messages"][0]["content"]
    assert part["file"]["file_data"] == f"data:application/pdf;base64,{PDF}"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,UklGRg=="}},
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA", "fps": 2}},
        {"type": "file", "file": {"file_id": "file-1"}},
    ],
)
async def test_chat_mode_forwards_inline_media_unchanged(start_chat_server, part):
    server, message = await start_chat_server(), make_user_message([{"type": "text", "text": "Hi"}, part])
    await post_history(server, CHAT, message)
    assert server.engine.recorded_requests[0].body["messages"] == [message]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": UNLISTED_URL}},
        {"type": "input_audio", "input_audio": {"data": UNLISTED_URL}},
        {"type": "video_url", "video_url": {"url": UNLISTED_URL}},
        {"type": "file", "file": {"file_data": UNLISTED_URL}},
    ],
)
async def test_chat_mode_never_forwards_media_url(start_chat_server, part):
    server, message = await start_chat_server(), make_user_message([part])
    assert (await post_history(server, CHAT, message)).status == 400
    assert (await post_history(server, CHAT, message, make_user_message())).status == 200
    assert "unlisted" not in get_last_prompt(server)


async def test_result_image_moves_to_user_message_if_endpoint_rejects_it_there(start_chat_server):
    server = await start_chat_server(
        lambda body: check_rules(["no-result-images"], body) or ScriptedCompletion("Hi")
    )
    result = make_tool_result("a", build_file_message(CHAT, "image/png", PNG)["content"])
    await post_history(server, CHAT, make_user_message(), TOOL_STEPS[CHAT][0], result)
    assert list_part_types(server.engine.recorded_requests[-1].body, "user") == ["text", "image_url"]
