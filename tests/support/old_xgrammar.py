"""xgrammar 0.1.32, which TensorRT-LLM pins, in a subprocess that isolates it from the current version."""

import atexit
import importlib.util
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

VERSION = "0.1.32"


def call_worker(method, *arguments):
    """Call `method` of `_XGrammarWorker` in the subprocess. Raise RuntimeError if xgrammar fails."""
    process = _get_worker_process()
    pickle.dump((method, arguments), process.stdin)
    process.stdin.flush()
    result = pickle.load(process.stdout)
    if isinstance(result, RuntimeError):
        raise result
    return result


def _get_worker_process():
    from tests.support.data import skip_missing_dependency

    process = _start_worker_process()
    return (
        skip_missing_dependency(f"needs xgrammar {VERSION}: {process}")
        if isinstance(process, str)
        else process
    )


@cache
def _start_worker_process():
    """Return the worker process or an error message, cached so that a failed install is not retried."""
    from tests.support.packages import CACHE, create_directory_once

    def install_xgrammar(directory):
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile")
        command = (*pip, "--only-binary", ":all:", "--target", directory, f"xgrammar=={VERSION}")
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=900)

    try:
        directory = create_directory_once(
            CACHE / f"xgrammar-{VERSION}-{sys.implementation.cache_tag}", install_xgrammar
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"{error} {getattr(error, 'stderr', '')}"[-600:]
    command = (sys.executable, "-P", __file__, directory)
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


class _XGrammarWorker:
    """A wrapper of xgrammar's extension module, which bypasses the Python package and its torch import."""

    def __init__(self, directory):
        [path] = Path(directory, "xgrammar").glob("xgrammar_bindings.*")
        spec = importlib.util.spec_from_file_location("xgrammar_bindings", path)
        self._xgrammar = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._xgrammar)
        self._compilers, self._matchers = [], []

    def create_compiler(self, tokens, stop_id):
        raw_bytes, prefix_space, threads, caches, cache_limit = 0, False, 1, True, -1
        info = self._xgrammar.TokenizerInfo(tokens, raw_bytes, len(tokens), [stop_id], prefix_space)
        self._compilers.append(
            (self._xgrammar.GrammarCompiler(info, threads, caches, cache_limit), len(tokens))
        )
        return len(self._compilers) - 1

    def create_matcher(self, compiler_index, tag):
        compiler, size = self._compilers[compiler_index]
        matcher = self._xgrammar.GrammarMatcher(compiler.compile_structural_tag(tag), None, False, 0)
        self._matchers.append((matcher, np.zeros((1, (size + 31) // 32), np.int32)))
        return len(self._matchers) - 1

    def reset_matcher(self, matcher_index):
        self._matchers[matcher_index][0].reset()

    def compute_bitmask(self, matcher_index):
        matcher, bitmask = self._matchers[matcher_index]
        matcher.fill_next_token_bitmask(bitmask, 0, False)
        return bitmask.tobytes()

    def accept_token(self, matcher_index, token):
        return self._matchers[matcher_index][0].accept_token(token, False)


def _serve_requests(worker):
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(worker, method)(*arguments)
        except Exception as error:
            result = RuntimeError(str(error))
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve_requests(_XGrammarWorker(sys.argv[1]))
