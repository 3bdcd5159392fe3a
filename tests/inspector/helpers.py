"""The inspector's token for tests, API calls with it, and a set of requests that covers each finding."""

from tests.server.helpers import CHAT, RUN, WITHOUT_THEN_WITH_CMD, format_run_call
from tests.support.scripted import script_outputs
from turnwright.server.options import InspectorOptions

TOKEN = "inspector-test-token"
INSPECTOR = InspectorOptions(TOKEN)
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
API = "/inspector/api/requests"
CALL_OUTPUT = f"Hm.</think>{format_run_call('ls')}"


async def list_records(server):
    return (await (await server.client.get(API, headers=AUTHORIZATION)).json())["requests"]


async def get_record(server, id):
    response = await server.client.get(f"{API}/{id}", headers=AUTHORIZATION)
    assert response.status == 200, await response.text()
    return await response.json()


async def post_and_get_record(server, path=CHAT, /, **fields):
    response = await server.post_request(path, **fields)
    await response.read()
    return await get_record(server, response.headers["X-Request-Id"])


def join_text(segments, mark=None):
    """Return the text of the `segments` that have `mark`, or of all if `mark` is None."""
    return "".join(segment["text"] for segment in segments if mark in (None, segment.get("mark", "")))


async def post_resumed_call(server, **fields):
    """Send a request whose first attempt omits a required argument, and return the response's body."""
    server.engine.recorded_requests.clear()
    server.engine.script = script_outputs(*WITHOUT_THEN_WITH_CMD)
    return await server.post_json(tools=[RUN], **fields)


async def post_two_turns(server, first_system, second_system, result="a.py", **fields):
    """Send two turns of an agent's loop with these system prompts, and return both responses' bodies."""
    question = {"role": "user", "content": "List the files."}
    messages = [{"role": "system", "content": first_system}, question]
    first = await server.post_json(messages=messages, tools=[RUN], **fields)
    message = first["choices"][0]["message"]
    tool_message = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}
    messages = [{"role": "system", "content": second_system}, question, message, tool_message]
    return first, await server.post_json(messages=messages, tools=[RUN], **fields)
