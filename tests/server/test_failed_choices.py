"""Tests of responses with a failed choice, for `n` > 1 and for `return_token_ids`."""

import pytest

from tests.server.helpers import RUN, format_run_call, parse_chunks
from tests.support.turns import get_model
from turnwright.types.errors import EngineError

pytestmark = pytest.mark.parametrize("stream", [False, True])

NO_RECOVERY = {"repair": False, "resume": "off"}
VALID = f"Hm.</think>{format_run_call('ls')}"
# Both continue long after their fault. The second is long enough for its arguments to be streamed.
MISSING_ARGUMENT = (
    "Hm.</think><tool_call><function=run></function></tool_call>" + format_run_call("ls -l") * 2
)
LONG_INVALID_CALL = "Hm.</think>" + format_run_call("echo a; " * 300).replace(
    "</function>", "</parameter></a>"
)


async def read_response(response, stream):
    """Return each choice's final entry by index, every tool call entry, and the faults."""
    assert response.status == 200
    parts = parse_chunks(await response.read()) if stream else [await response.json()]
    assert not any("error" in part for part in parts)
    entries = [entry for part in parts for entry in part["choices"]]
    calls = [
        (entry["index"], call["function"])
        for entry in entries
        for call in entry["delta" if stream else "message"].get("tool_calls", ())
    ]
    final_entries = {entry["index"]: entry for entry in entries if entry["finish_reason"]}
    return final_entries, sorted(calls), parts[-1].get("turnwright", {}).get("faults")


@pytest.mark.parametrize("output", [MISSING_ARGUMENT, LONG_INVALID_CALL], ids=["missing", "long"])
async def test_invalid_call_with_token_ids_returns_complete_sample_and_no_call(start_server, stream, output):
    server = await start_server(output, served=get_model("tiny", **NO_RECOVERY))
    response = await server.post_request(tools=[RUN], return_token_ids=True, logprobs=True, stream=stream)
    choices, calls, faults = await read_response(response, stream)
    assert choices[0]["finish_reason"] == "error"
    assert choices[0]["error"]["code"] == "invalid_tool_call"
    assert get_model("tiny").vocabulary.decode(choices[0]["token_ids"]) == f"{output}<|im_end|>"
    assert len(choices[0]["logprobs"]["content"]) == len(choices[0]["token_ids"])
    assert calls == []
    assert faults[-1]["action"] == "failed"
    assert len(server.engine.recorded_requests) == 1


async def test_invalid_response_format_with_token_ids_returns_sample(start_server, stream):
    server = await start_server(
        "Hm.</think>No JSON.", served=get_model("tiny", **NO_RECOVERY), engine={"grammar": False}
    )
    response = await server.post_request(
        response_format={"type": "json_object"}, return_token_ids=True, stream=stream
    )
    choices, _, _ = await read_response(response, stream)
    assert choices[0]["error"]["code"] == "invalid_response_format"
    assert get_model("tiny").vocabulary.decode(choices[0]["token_ids"]) == "Hm.</think>No JSON.<|im_end|>"


@pytest.mark.parametrize(
    ("output", "code"),
    [(LONG_INVALID_CALL, "invalid_tool_call"), ([EngineError("rejected", "No.")], "engine_error")],
    ids=["model", "engine"],
)
async def test_one_failed_choice_leaves_other_choices_intact(start_server, stream, output, code):
    server = await start_server(
        lambda asked: VALID if asked.number else output, served=get_model("tiny", **NO_RECOVERY)
    )
    choices, calls, _ = await read_response(
        await server.post_request(tools=[RUN], n=3, stream=stream), stream
    )
    assert [choices[index]["finish_reason"] for index in range(3)] == ["error", "tool_calls", "tool_calls"]
    assert choices[0]["error"]["code"] == code
    assert calls == [(index, {"name": "run", "arguments": '{"cmd": "ls"}'}) for index in (1, 2)]


@pytest.mark.parametrize("return_token_ids", [False, True])
async def test_engine_failure_of_every_choice_returns_error_status(start_server, stream, return_token_ids):
    server = await start_server(lambda _: [EngineError("overloaded", "Full.")])
    assert (await server.post_request(n=2, return_token_ids=return_token_ids, stream=stream)).status == 429
