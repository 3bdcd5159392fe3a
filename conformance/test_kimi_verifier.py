"""Runs Moonshot's Kimi Vendor Verifier against `turnwright serve`, with a stand-in for the model.

    TURNWRIGHT_KIMI_VERIFIER=path/to/checkout pytest conformance -s

TURNWRIGHT_KIMI_VERIFIER_PYTHON names an interpreter that has the verifier's dependencies.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.request import ProxyHandler, build_opener
from xml.etree import ElementTree

import pytest

from conformance.fake_kimi_model import FakeKimiModel
from conformance.rebuilt_cases import REJECTED_REQUESTS, SCHEMA_CASES
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.data import get_data_path
from tests.support.fake_engines import FakeEngine
from tests.support.serving import run_serve_command

# Tests that pass, and tests that the verifier itself skips, by suite and think mode, at its commit 2839935.
# In `opensource` mode, `prompt_tokens` expects vLLM's count, which is three above Moonshot's and ours.
EXPECTED_COUNTS = {
    ("params", "kimi"): (19, 0),
    ("params", "opensource"): (19, 0),
    ("toolcall_reject_cases", "kimi"): (2, 0),
    ("prompt_tokens", "kimi"): (136, 0),  # 44 text cases, and 92 tests that send no request
    ("k3_features", "kimi"): (114, 8),
    ("k3_features", "opensource"): (72, 50),
    ("tool_call_json_schema", "kimi"): (456, 0),
    ("tool_call_json_schema", "opensource"): (456, 0),
}


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    """Copy the verifier's tests unchanged, with replacements for its Git LFS files."""
    checkout = os.environ.get("TURNWRIGHT_KIMI_VERIFIER")
    if not checkout:
        pytest.skip("set TURNWRIGHT_KIMI_VERIFIER to a checkout of MoonshotAI/Kimi-Vendor-Verifier")
    copy = tmp_path_factory.mktemp("verifier")
    for name in ("tests", "testdata"):
        shutil.copytree(Path(checkout, name), copy / name)
    shutil.copyfile(Path(checkout, "pyproject.toml"), copy / "pyproject.toml")
    cases = copy / "testdata" / "prompt_token_cases"
    shutil.copyfile(get_data_path("kvv/cases.jsonl"), cases / "cases.jsonl")
    (cases / "vision_cases.jsonl").write_text("")
    for path, rows in (
        ("walle_validator_cases/go_validator_cases.jsonl", SCHEMA_CASES),
        ("toolcall_reject_cases/rejected_case.jsonl", REJECTED_REQUESTS),
    ):
        (copy / "testdata" / path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return copy


def run_suite(verifier, suite, url, think_mode):
    """Run `suite` against `url` without reruns. Return the test counts by outcome and pytest's output."""
    report = verifier / f"{suite}-{think_mode}.xml"
    python = os.environ.get("TURNWRIGHT_KIMI_VERIFIER_PYTHON", sys.executable)
    # Without a base URL the verifier calls the vendor's API, so it is given in both ways.
    options = f"--base-url={url}/v1 --api-key=unused --smoke-model=kimi-k3 --think-mode={think_mode}"
    process = subprocess.run(
        [python, "-m", "pytest", f"tests/{suite}", *options.split(), "-pno:rerunfailures", "--tb=line"],
        env={"KIMI_BASE_URL": f"{url}/v1", "PYTEST_ADDOPTS": f"--junitxml={report.name}"},
        cwd=verifier,
        capture_output=True,
        text=True,
    )
    assert report.exists(), process.stdout + process.stderr
    cases = ElementTree.parse(report).iter("testcase")
    return Counter(case[0].tag if len(case) else "passed" for case in cases), process.stdout


def fetch_fault_counts(url):
    metrics = build_opener(ProxyHandler({})).open(f"{url}/metrics").read().decode()
    counters = tuple(f"turnwright_{name}_total" for name in ("faults", "repairs", "resumes"))
    return [line for line in metrics.splitlines() if line.startswith(counters)]


@pytest.mark.parametrize(("suite", "think_mode"), EXPECTED_COUNTS)
def test_vendor_verifier_suite_passes_against_server(verifier, suite, think_mode):
    vocabulary = get_checkpoint("kimi-k3").vocabulary
    stand_in = FakeKimiModel(vocabulary, seed=think_mode)
    with (
        FakeEngine("vllm", vocabulary, stand_in, context=1_048_576) as engine,
        run_serve_command(get_checkpoint_directory("kimi-k3"), "--engine", engine.spec) as served,
    ):
        before = len(engine.recorded_requests)
        outcomes, output = run_suite(verifier, suite, served.url, think_mode)
        print(f"\n{suite}, {think_mode}: {dict(outcomes)}")
        print(f"{len(engine.recorded_requests) - before} generations, {stand_in.walks} under a grammar")
        print("\n".join(fetch_fault_counts(served.url)) or "no fault, repair or resume")
    passed, skipped = EXPECTED_COUNTS[suite, think_mode]
    assert outcomes == Counter(passed=passed, skipped=skipped), output
