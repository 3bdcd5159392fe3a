"""SGLang's request validation, imported from its pinned wheel. These modules need no torch or GPU."""

import importlib
import sys
import types
from functools import cache

from tests.support.packages import PIP_DOWNLOAD, PinnedPackage, get_package_directory

_WHEEL = PinnedPackage(
    (
        *PIP_DOWNLOAD,
        *("--only-binary", ":all:", "--platform", "manylinux_2_34_x86_64", "--python-version", "3.11"),
        "sglang==1.0.1",
    ),
    "c466be135c27d0366d0f9ccc00ba4a6e6cd01b0edfe7e43a1e1955cf5c1da0f0",
    "sglang/",
    ("api/*.py", "srt/environ.py", "srt/entrypoints/api_contract.py", "srt/sampling/*.py"),
)


@cache
def _import_sglang_module(name):
    # The package's own __init__ would import its whole runtime.
    package = sys.modules.setdefault("sglang", types.ModuleType("sglang"))
    package.__path__ = [str(get_package_directory("sglang", _WHEEL))]
    return importlib.import_module(f"sglang.{name}")


def find_sglang_request_error(body, vocabulary_size):
    """Return SGLang's error message for the /generate request `body`, or None if it is valid."""
    if error := _import_sglang_module("srt.entrypoints.api_contract").generate_contract_error(body):
        return error
    try:
        sampling = _import_sglang_module("srt.sampling.sampling_params").SamplingParams(
            **body["sampling_params"]
        )
        sampling.verify(vocabulary_size)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
