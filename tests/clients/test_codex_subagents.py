"""An opt-in test of the real Codex with a subagent, on a scripted engine."""

import re

from tests.clients.agents import AgentWorkspace, CodexDriver
from tests.clients.sessions import build_outputs, require_program
from tests.clients.test_agents import run_on_engine
from tests.support.scripted import ScriptedEngine
from tests.support.turns import get_model

FAMILY = "mimo-v2.6"
SUBAGENT_TASK = "Count the zebras."
SUBAGENT_RESULT = "There are 41 zebras."


class CodexWithSubagents(CodexDriver):
    offline_config = CodexDriver.offline_config.replace("features = {", "features = {multi_agent_v2 = true, ")


def generate_output(request):
    """Return the next output of the parent or the subagent, each of which needs the other's message."""

    def build_call(name, **arguments):
        declared_name = re.search(rf'"name": "(\w*{name})"', request.text)[1]
        return build_outputs(FAMILY, [[(declared_name, arguments)]])[0]

    answer = build_outputs(FAMILY, [])[0]
    if f"Payload:\n{SUBAGENT_TASK}" in request.text:
        return answer.replace("All done.", SUBAGENT_RESULT)
    if SUBAGENT_RESULT in request.text:
        return answer
    if SUBAGENT_TASK not in request.text:
        return build_call("spawn_agent", task_name="count", message=SUBAGENT_TASK, fork_turns="none")
    if request.text.count("Working.") > 3:
        return answer.replace("All done.", "No result.")
    return build_call("wait_agent")


def test_codex_subagent_receives_task_and_parent_receives_result(tmp_path):
    require_program(CodexDriver.variable)
    engine = ScriptedEngine(get_model(FAMILY).vocabulary, generate_output, tokens_per_step=8)
    output = run_on_engine(CodexWithSubagents(), AgentWorkspace(tmp_path), FAMILY, engine).stdout
    assert "All done." in output
    assert f"Payload:\n{SUBAGENT_RESULT}" in engine.recorded_requests[-1].text
