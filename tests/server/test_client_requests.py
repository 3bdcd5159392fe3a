"""Tests of request fields, tools and content blocks that real clients and the vendors' SDKs send."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.server.helpers import BODIES, CHAT, MESSAGES, RESPONSES, RUN, TOOLS, format_run_call, parse_chunks
from tests.support.fake_chat import ScriptedCompletion
from tests.support.scripted import LENGTH, script_outputs
from tests.support.turns import get_model, make_tool
from turnwright.types.settings import TurnSettings

USER = {"role": "user", "content": "Go."}
ASSISTANT = {"role": "assistant", "content": "Done."}
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
WALK = make_tool("walk", to="string")


def format_tool_call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>{value}</parameter>" for key, value in values.items())
    return f"Hm.</think><tool_call><function={name}>{parameters}</function></tool_call>"


def list_fault_kinds(response):
    return [fault["kind"] for fault in response.get("turnwright", {"faults": ()})["faults"]]


def get_last_prompt(server):
    return server.engine.recorded_requests[-1].text


@pytest.mark.parametrize("path", BODIES)
async def test_unknown_field_is_reported_by_default_and_rejected_with_refuse(
    start_server, start_chat_server, path
):
    server = await start_server()
    [fault] = (await server.post_json(path, mirostat=2, repeat_penalty=1.2))["turnwright"]["faults"]
    assert (fault["kind"], fault["action"]) == ("ignored-field", "reported")
    assert "mirostat" in fault["detail"]
    assert (await server.get_metrics())["notices_total", "ignored-field"] == 1
    assert server.engine.recorded_requests[0].job.sampler.repetition_penalty == 1.2
    strict = {"unknown_fields": "refuse"}
    for server in (
        await start_server(served=get_model("tiny", **strict)),
        await start_chat_server(ScriptedCompletion("Hi"), config={"settings": TurnSettings(**strict)}),
    ):
        assert "`mirostat`" in (await server.post_json(path, mirostat=2))["error"]["message"]
        assert (await server.post_request(path, repeat_penalty=1.2)).status == 200


async def test_chat_mode_forwards_unknown_field_or_reports_it(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("Hi"))
    [fault] = (await server.post_json(MESSAGES, mirostat=2, logprobs=True))["turnwright"]["faults"]
    assert "`logprobs`" in fault["detail"]
    assert server.engine.recorded_requests[-1].body.keys() & {"mirostat", "logprobs"} == {"mirostat"}


async def test_many_unknown_fields_produce_bounded_fault_list(start_server):
    response = await (await start_server()).post_json(**{f"{number}{'x' * 999}": 1 for number in range(500)})
    assert len(list_fault_kinds(response)) == 32
    assert len(str(response)) < 10_000


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
async def test_reasoning_field_setting_selects_single_key(start_server, key):
    server = await start_server(served=get_model("tiny", reasoning_field=key))
    deltas = [
        chunk["choices"][0]["delta"]
        for chunk in parse_chunks(await (await server.post_request(stream=True)).read())
    ]
    for entries in (deltas, [(await server.post_json())["choices"][0]["message"]]):
        assert {name for entry in entries for name in entry if "reasoning" in name} == {key}
        assert "".join(entry.get(key, "") for entry in entries) == "Hm."


async def test_reasoning_details_in_history_are_rendered(start_server):
    server = await start_server()
    details = [{"type": "reasoning.encrypted", "data": "x"}, {"type": "reasoning.text", "text": "I ponder."}]
    await server.post_json(messages=[USER, ASSISTANT | {"reasoning_details": details}, USER])
    assert "I ponder." in get_last_prompt(server)


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "/a"}),
        (
            "text_editor_20250728",
            "edit",
            {"command": "insert", "path": "/a", "insert_line": 0, "insert_text": "1"},
        ),
        ("memory_20250818", "memory", {"command": "view", "path": "/memories", "view_range": [1, 2]}),
    ],
)
async def test_anthropic_client_tools_are_declared_and_hosted_tools_reported(
    start_server, kind, name, arguments
):
    server = await start_server(format_tool_call(name, arguments))
    tools = [{"type": kind, "name": name}, {"type": "web_search_20250305", "name": "web_search"}]
    response = await server.post_json(MESSAGES, tools=tools)
    assert (response["content"][-1]["name"], response["content"][-1]["input"]) == (name, arguments)
    assert name in get_last_prompt(server)
    assert list_fault_kinds(response) == ["skipped-tool"]


@pytest.mark.parametrize(
    ("kind", "arguments", "members", "output"),
    [
        (
            "shell",
            {"commands": ["ls"]},
            {"action": {"commands": ["ls"], "timeout_ms": None, "max_output_length": None}},
            {"output": [{"stdout": "RESULT", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
        ),
        (
            "local_shell",
            {"command": ["ls"]},
            {"action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"output": "RESULT"},
        ),
        (
            "apply_patch",
            {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"},
            {"operation": {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}},
            {"status": "failed", "output": "RESULT"},
        ),
        (
            "apply_patch",
            {"type": "delete_file", "path": "a", "diff": ""},
            {"operation": {"type": "delete_file", "path": "a"}},
            {"status": "completed", "output": "RESULT"},
        ),
    ],
)
async def test_openai_client_tools_round_trip_as_typed_items(start_server, kind, arguments, members, output):
    server, tools = await start_server(format_tool_call(kind, arguments)), [{"type": kind}]
    frames = parse_chunks(await (await server.post_request(RESPONSES, tools=tools, stream=True)).read())
    for response in (frames[-1]["response"], await server.post_json(RESPONSES, tools=tools)):
        item = response["output"][-1]
        assert Response.model_validate(response).output[-1].type == f"{kind}_call"
        assert members.items() <= item.items()
    assert [frame["type"] for frame in frames[-3:-1]] == [
        f"response.output_item.{step}" for step in ("added", "done")
    ]
    first = get_last_prompt(server)
    result = {"type": f"{kind}_call_output", "call_id": item["call_id"]} | output
    await server.post_json(RESPONSES, tools=tools, input=[USER, *response["output"], result])
    assert get_last_prompt(server).startswith(first)
    assert "RESULT" in get_last_prompt(server)
    assert format_tool_call(kind, arguments) in get_last_prompt(server)


async def test_truncated_custom_or_action_call_is_not_streamed(start_server):
    long = "<parameter={}>" + "x " * 800
    patch = "<function=apply_patch><parameter=type>create_file</parameter><parameter=path>a</parameter>"
    for path, entry, call in [
        (RESPONSES, {"type": "apply_patch"}, patch + long.format("diff")),
        (CHAT, {"type": "custom", "custom": {"name": "sql"}}, "<function=sql>" + long.format("input")),
    ]:
        server = await start_server(lambda asked, call=call: [f"Hm.</think><tool_call>{call}", LENGTH])
        stream = await (await server.post_request(path, tools=[entry], stream=True)).read()
        assert b"x x" not in stream
        assert b"truncation" in stream


async def test_hosted_container_shell_tool_is_skipped(start_server):
    server = await start_server()
    response = await server.post_json(
        RESPONSES, tools=[{"type": "shell", "environment": {"type": "container_auto"}}]
    )
    assert list_fault_kinds(response) == ["skipped-tool"]
    assert "shell" not in get_last_prompt(server)


async def test_client_tool_search_output_declares_found_tools(start_server):
    server = await start_server(
        [format_tool_call("tool_search", {"query": "run"}), f"Hm.</think>{format_run_call('ls')}"]
    )
    tools = [{"type": "tool_search", "execution": "client"}]
    output = (await server.post_json(RESPONSES, tools=tools))["output"]
    assert (output[-1]["type"], output[-1]["arguments"]) == ("tool_search_call", {"query": "run"})
    found = {"type": "tool_search_output", "execution": "client", "call_id": output[-1]["call_id"]}
    response = await server.post_json(
        RESPONSES, tools=tools, input=[USER, *output, found | {"tools": [TOOLS[RESPONSES]]}]
    )
    assert (response["output"][-1]["name"], list_fault_kinds(response)) == (
        "run",
        [],
    )
    assert '"cmd"' in get_last_prompt(server)


async def test_chat_custom_tool_uses_raw_text_input(start_server, start_chat_server):
    named = {"type": "custom", "custom": {"name": "sql"}}
    for server in (
        await start_server(format_tool_call("sql", {"input": "SELECT 1"})),
        await start_chat_server(ScriptedCompletion(calls=[("sql", '{"input": "SELECT 1"}')])),
    ):
        response = await server.post_json(tools=[named])
        assert (
            ChatCompletion.model_validate(response).choices[0].message.tool_calls[0].custom.input
            == "SELECT 1"
        )
        frames = parse_chunks(await (await server.post_request(tools=[named], stream=True)).read())
        assert frames[-2]["choices"][0]["delta"]["tool_calls"][0]["custom"] == {
            "name": "sql",
            "input": "SELECT 1",
        }
    await server.post_json(
        tools=[named], tool_choice=named, messages=[USER, response["choices"][0]["message"], USER]
    )
    sent = server.engine.recorded_requests[-1].body
    assert "custom" not in str(sent)
    assert "SELECT 1" in str(sent["messages"])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            CHAT,
            {
                "tools": [RUN, WALK],
                "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [RUN]}},
            },
        ),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOLS[RESPONSES]]}}),
        (
            RESPONSES,
            {
                "input": [
                    USER,
                    {
                        "type": "configuration_update",
                        "tools": {"remove": [{"type": "function", "name": "walk"}]},
                    },
                ]
            },
        ),
        (
            RESPONSES,
            {
                "input": [
                    USER,
                    {"type": "configuration_update", "tools": {"replace": [{"reference": TOOLS[RESPONSES]}]}},
                ]
            },
        ),
        (
            MESSAGES,
            {
                "messages": [
                    USER,
                    {
                        "role": "system",
                        "content": [
                            {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "walk"}}
                        ],
                    },
                ]
            },
        ),
    ],
)
async def test_disallowed_tool_is_neither_rendered_nor_returned(
    start_server, start_chat_server, path, fields
):
    fields = {"tools": [TOOLS[path], TOOLS[path] | {"name": "walk"}]} | fields
    server = await start_server(
        script_outputs(format_tool_call("walk", {"cmd": "a"}), format_tool_call("run", {"cmd": "b"}))
    )
    chat = await start_chat_server(
        ScriptedCompletion(calls=[("walk", '{"cmd": "a"}')]),
        ScriptedCompletion(calls=[("run", '{"cmd": "b"}')]),
    )
    for response in (await server.post_json(path, **fields), await chat.post_json(path, **fields)):
        output_text = str(response.get("choices") or response.get("content") or response["output"])
        assert "'run'" in output_text
        assert "walk" not in output_text
        assert "tool-choice" in list_fault_kinds(response)
    assert "walk" not in server.engine.recorded_requests[0].text + str(chat.engine.recorded_requests[0].body)


async def test_messages_system_entries_expire_set_effort_and_add_tools(start_server):
    server = await start_server(served=get_model("kimi-k3"))
    brief = {"role": "system", "content": "BRIEF", "clear_at": "next_user_message"}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[MESSAGES]}}
    await server.post_request(
        MESSAGES, messages=[USER, brief, {"role": "system", "content": [added]}], max_tokens=1
    )
    assert "BRIEF" in get_last_prompt(server)
    assert "cmd" in get_last_prompt(server)
    effort = {"output_config": {"effort": "low"}}
    await server.post_request(
        MESSAGES, messages=[USER, brief, ASSISTANT, {"role": "system"} | effort, USER], max_tokens=1
    )
    plain = await server.post_json("/tokenize", messages=[USER, ASSISTANT, USER], reasoning_effort="low")
    assert server.engine.recorded_requests[-1].ids == plain["tokens"]


async def test_responses_update_items_set_effort_and_current_time(start_server):
    server = await start_server(served=get_model("kimi-k3"))
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    await server.post_request(
        RESPONSES, input=[update, USER], reasoning={"effort": "high"}, max_output_tokens=1
    )
    assert (
        server.engine.recorded_requests[-1].ids
        == (await server.post_json("/tokenize", messages=[USER], reasoning_effort="low"))["tokens"]
    )
    await server.post_request(
        RESPONSES,
        input=[USER, {"type": "current_time_reminder", "current_time": "NOON"}],
        max_output_tokens=1,
    )
    assert "NOON" in get_last_prompt(server)


async def test_reasoning_context_all_turns_keeps_earlier_reasoning(start_server):
    server = await start_server(served=get_model("kimi-k2.6"))
    items = [USER, {"type": "reasoning", "summary": [{"text": "I ponder."}]}, ASSISTANT, USER]
    for context, is_kept in (("all_turns", True), ("current_turn", False)):
        await server.post_json(RESPONSES, input=items, reasoning={"context": context})
        assert ("I ponder." in get_last_prompt(server)) is is_kept


def build_message(role, **fields):
    return {"role": role, "content": [fields]}


CALLED = {"type": "function_call", "call_id": "a", "name": "run", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a"}


@pytest.mark.parametrize(
    ("path", "history", "seen", "kinds"),
    [
        (
            CHAT,
            [build_message("user", type="file"), build_message("assistant", type="thinking")],
            "A file block",
            2,
        ),
        (
            CHAT,
            [build_message("user", type="image_url", image_url=PIXEL), ASSISTANT],
            "An image was left out",
            1,
        ),
        (
            MESSAGES,
            [build_message("user", type="document", source={"type": "url"}), ASSISTANT],
            "A document block",
            1,
        ),
        (
            MESSAGES,
            [build_message("user", type="document", source={"type": "content", "content": "PAGE"})],
            "PAGE",
            0,
        ),
        (MESSAGES, [USER, build_message("assistant", type="mcp_tool_use"), ASSISTANT], "Done.", 1),
        (MESSAGES, [build_message("assistant", type="compaction", content="SO FAR")], "SO FAR", 0),
        (RESPONSES, [CALLED, OUTPUT | {"output": [{"type": "input_file"}]}], "input_file block", 1),
        (
            RESPONSES,
            [CALLED, OUTPUT | {"output": [{"type": "input_image", "image_url": PIXEL}]}],
            "An image was",
            1,
        ),
        (RESPONSES, [CALLED, OUTPUT | {"call_id": None, "output": "R"}], "tool\nR", 0),
        (RESPONSES, [{"type": "compaction"}, {"type": "brand_new_call"}], "compacted", 2),
    ],
)
async def test_unsupported_history_block_is_skipped_without_error(start_server, path, history, seen, kinds):
    server = await start_server(engine={"images": False})
    response = await server.post_json(
        path, **{"input" if path == RESPONSES else "messages": [*history, USER]}
    )
    assert seen in get_last_prompt(server)
    assert list_fault_kinds(response).count("skipped-input") == kinds


async def test_text_only_model_skips_history_image_and_rejects_new_image(start_server):
    server, image = (
        await start_server("Hi", served=get_model("qwen3")),
        build_message("user", type="image_url", image_url=PIXEL),
    )
    assert list_fault_kinds(await server.post_json(messages=[image, ASSISTANT, USER])) == ["skipped-input"]
    assert "An image was left out" in get_last_prompt(server)
    assert (await server.post_json(messages=[image]))["error"]["param"] == "messages[0].content"


async def test_chat_mode_replaces_history_file_with_note(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("Hi"))
    assert list_fault_kinds(
        await server.post_json(messages=[build_message("user", type="file"), ASSISTANT, USER])
    ) == ["skipped-input"]
    assert server.engine.recorded_requests[-1].body["messages"][0]["content"].startswith("[A file block")


async def test_vendor_state_fields_are_rejected_by_name(start_server):
    server = await start_server()
    for key in ("thread", "compaction"):
        assert f"`{key}`" in (await server.post_json(MESSAGES, **{key: {"type": "x"}}))["error"]["message"]
    assert "Compaction" in (await server.post_json("/v1/responses/compact", input="Go."))["error"]["message"]


async def test_responses_input_tokens_route_matches_usage(start_server):
    server = await start_server()
    count = (await server.post_json(RESPONSES))["usage"]["input_tokens"]
    assert await server.post_json("/v1/responses/input_tokens", input="Go.") == {
        "object": "response.input_tokens",
        "input_tokens": count,
    }


async def test_messages_stop_reason_distinguishes_max_tokens_from_full_context(start_server):
    server = await start_server("Hm. " * 200, engine={"context": 200})
    warmed = await server.post_json(MESSAGES, max_tokens=0)
    assert (warmed["content"], warmed["stop_reason"], server.engine.recorded_requests[0].job.max_tokens) == (
        [],
        "max_tokens",
        1,
    )
    assert (await server.post_json(MESSAGES, max_tokens=9))["stop_reason"] == "max_tokens"
    assert (await server.post_json(MESSAGES))["stop_reason"] == "model_context_window_exceeded"


async def test_response_blocks_match_ai_sdk_format(start_server):
    server = await start_server()
    assert (await server.post_json(MESSAGES))["content"][-1] == {"type": "text", "text": "Hello"}
    reasoning = (await server.post_json(RESPONSES, store=False))["output"][0]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Hm."}]
    assert reasoning["encrypted_content"]
