"""Tests of doctor's diagnosis and parser names against vLLM's real Rust frontend."""

import json
import shlex
from contextlib import contextmanager

from tests.support.checkpoints import get_checkpoint
from tests.support.vllm_core import ScriptedCore
from tests.support.vllm_rs import ONE_THREAD_EACH, RustFrontend
from turnwright.doctor.endpoint_report import check_endpoint

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def write_smollm3(directory):
    """Write SmolLM3's files with a second end token, since the scripted core ends on `stop_token_ids`."""
    checkpoint = get_checkpoint("smollm3")
    end_ids = [checkpoint.vocabulary.special_token_ids[text] for text in ("<|im_end|>", "<|end_of_text|>")]
    directory.mkdir()
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    for file in checkpoint.directory.iterdir():
        if file.name != "generation_config.json":
            (directory / file.name).symlink_to(file)


@contextmanager
def serve_smollm3(directory, flags):
    vocabulary = get_checkpoint("smollm3").vocabulary

    def generate_output(request):
        prompt = vocabulary.decode(request.ids)
        reasoning = "" if prompt.rstrip().endswith("</think>") else "<think>\nThe task is simple.\n</think>\n"
        return [reasoning + (CALL if "get_weather" in prompt else "The answer is 42.")]

    with (
        RustFrontend(directory, flags, environment=ONE_THREAD_EACH) as frontend,
        ScriptedCore(frontend.core_address, generate_output, vocabulary=vocabulary),
    ):
        frontend.wait_until_ready()
        yield frontend.url


def test_suggested_flags_fix_vllm_started_without_parsers(tmp_path):
    directory = tmp_path / "SmolLM3-3B"
    write_smollm3(directory)
    with serve_smollm3(directory, ()) as url:
        report = check_endpoint(url, quick=True)
    assert "tool parsing is not available" in report.root_causes[0].example.summary
    command = shlex.split(report.commands.engine)
    assert command[:5] == ["vllm", "serve", str(directory), "--served-model-name", "served"]

    flags = command[command.index("--enable-auto-tool-choice") :][:5]
    with serve_smollm3(directory, flags) as url:
        statuses = {finding.id: finding.status for finding in check_endpoint(url, quick=True).checks}
    for check_id in ("tool-choice.auto", "brittle-parse.call-as-text", "reasoning-state.single-turn"):
        assert statuses[check_id] == "pass"
