"""Opt-in tests with llm-comply, which checks all three APIs against their published schemas."""

import json
import os
import subprocess

import pytest

from tests.clients.sessions import KEY, build_outputs, require_program
from tests.support.checkpoints import get_checkpoint
from tests.support.scripted import ScriptedEngine
from tests.support.serving import serve_in_thread
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.request import RequestDefaults, ThinkingConfig
from turnwright.types.settings import TurnSettings

FAMILY = "kimi-k2.6"
# llm-comply runs its checks of reasoning only for these names.
NAME = "gpt-5+claude-sonnet-4"
NO_MODEL = {"HTTP 200 (expected [400, 422])"}
REASONING_EVENTS = {f"unknown SSE event type: response.reasoning_text.{end}" for end in ("delta", "done")}


def generate_output(request):
    steps = [[("get_weather", {"location": "San Francisco"})]] if "get_weather" in request.text else []
    output = build_outputs(FAMILY, steps)[0]
    return output.partition("</think>")[2] if request.text.endswith("</think>") else output


@pytest.mark.parametrize(
    ("api", "thinks", "exceptions"),
    [
        ("openai-chat", True, {"chat-error-handling": NO_MODEL}),
        ("anthropic", True, {}),
        ("open-responses", False, {"error-handling": NO_MODEL}),
        (
            "open-responses",
            True,
            {
                "error-handling": NO_MODEL,
                "streaming-response": REASONING_EVENTS,
                "streaming-usage": REASONING_EVENTS,
            },
        ),
    ],
)
def test_llm_comply_passes_except_documented_checks(api, thinks, exceptions, tmp_path):
    command = [
        require_program("TURNWRIGHT_TEST_LLM_COMPLY"),
        "--format",
        api,
        "--api-key",
        KEY,
        "--model",
        NAME,
        "--json",
    ]
    served = LoadedModel(
        get_checkpoint(FAMILY),
        settings=TurnSettings(defaults=RequestDefaults(thinking=ThinkingConfig(thinks))),
    )
    with serve_in_thread(served, ScriptedEngine(served.vocabulary, generate_output), api_key=KEY) as url:
        environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        result = subprocess.run(
            [*command, "--base-url", f"{url}/v1"], env=environment, capture_output=True, timeout=120
        )
    report = json.loads(result.stdout)
    print(api, report["summary"])
    assert {
        check["id"]: set(check["errors"]) for check in report["results"] if check["status"] != "passed"
    } == exceptions
