"""Access to the vendors' files and golden data, which are not part of the repository."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("TURNWRIGHT_TEST_DATA") or ROOT.parent / "shared")
_STRICT = bool(os.environ.get("TURNWRIGHT_TEST_STRICT"))


def skip_missing_dependency(reason):
    """Skip the running test with `reason`. In CI, fail it instead, so that a pass means that the test ran."""
    (pytest.fail if _STRICT else pytest.skip)(reason)


def get_data_path(relative):
    """Return the path `relative` under the test data directory. Skip the running test if it is absent."""
    path = DATA / relative
    if not path.exists():
        skip_missing_dependency(
            f"needs {relative}: set TURNWRIGHT_TEST_DATA to the directory that contains it"
        )
    return path


def load_jsonl_params(relative):
    """Return one pytest parameter per line of the JSONL file `relative`, or a skipped one if absent."""
    path = get_data_path(relative) if _STRICT else DATA / relative
    if not path.exists():
        return [
            pytest.param(None, marks=pytest.mark.skip(reason=f"needs {relative} in TURNWRIGHT_TEST_DATA"))
        ]
    with path.open(encoding="utf-8") as lines:
        return [pytest.param(row, id=str(row.get("id", n))) for n, row in enumerate(map(json.loads, lines))]
