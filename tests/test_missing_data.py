"""Tests that missing test data causes a skip locally and a failure in CI."""

import os
import subprocess
import sys

import pytest

from tests.support.data import ROOT

NEEDS = {
    "a data file": "from tests.support.data import get_data_path\ndef test(): get_data_path('golden')",
    "rows": "import pytest\nfrom tests.support.data import load_jsonl_params\n"
    "@pytest.mark.parametrize('row', load_jsonl_params('golden/a.jsonl'))\ndef test(row): pass",
    "the small model": "from tests.support.checkpoints import get_checkpoint\n"
    "def test(): get_checkpoint('smollm2')",
}


@pytest.mark.parametrize("need", NEEDS)
@pytest.mark.parametrize("required", ["", "1"])
def test_missing_data_skips_unless_strict_mode(need, required, tmp_path):
    (tmp_path / "test_it.py").write_text(NEEDS[need])
    empty = {"TURNWRIGHT_TEST_DATA": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment = os.environ | empty | {"TURNWRIGHT_TEST_STRICT": required}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tmp_path / "test_it.py")]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode != 0, "1 skipped" in done.stdout) == (bool(required), not required), done.stdout
