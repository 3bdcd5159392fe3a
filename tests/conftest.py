"""The `--fast` option, which runs the tests that need no download, outside program or slow import."""

import os
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
FAST_FILES = [path for line in (TESTS / "fast-tier.txt").read_text().split() for path in TESTS.glob(line)]


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run only the files in tests/fast-tier.txt, offline")


def pytest_configure(config):
    if config.getoption("fast"):
        # With empty caches, every machine runs the same tests.
        empty_directory = tempfile.TemporaryDirectory(prefix="turnwright-fast-")
        config.add_cleanup(empty_directory.cleanup)
        caches = ("TURNWRIGHT_TEST_DATA", "XDG_CACHE_HOME", "HF_HUB_CACHE")
        os.environ |= dict.fromkeys(caches, empty_directory.name)
        os.environ |= {"TURNWRIGHT_TEST_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "TURNWRIGHT_TEST_STRICT": ""}


def pytest_ignore_collect(collection_path, config):
    is_fast = any(path.is_relative_to(collection_path) for path in FAST_FILES)
    return True if config.getoption("fast") and not is_fast else None


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report, config):
    """Report a test with missing data as deferred under `--fast`, so that the skip count stays meaningful."""
    if config.getoption("fast") and report.skipped and not hasattr(report, "wasxfail"):
        return "deferred", "", "DEFERRED"
    return None
