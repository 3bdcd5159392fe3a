"""A fake llama-server executable that records its arguments."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.data import ROOT


class FakeLlamaServer:
    """An executable `llama-server` in `directory`. `environment` puts it first on PATH."""

    def __init__(self, directory):
        self._records = directory / "starts.jsonl"
        self._records.touch()
        program = directory / "llama-server"
        program.write_text(
            f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m {__name__} "{self._records}" "$@"\n'
        )
        program.chmod(0o755)
        self.environment = {"PATH": f"{directory}{os.pathsep}{os.defpath}"}

    def read_starts(self):
        return [json.loads(line) for line in self._records.read_text().splitlines()]


def wait_for_exit(pid, timeout=20):
    """Return whether the process `pid` exited within `timeout`. A zombie has exited."""
    deadline = time.monotonic() + timeout
    with suppress(FileNotFoundError, ProcessLookupError):
        while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z":
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def main(records, *arguments):
    key = os.environ["LLAMA_API_KEY"]
    with open(records, "a") as file:
        print(json.dumps({"pid": os.getpid(), "arguments": arguments, "key": key}), file=file)
    print(f"loading {arguments[arguments.index('-m') + 1]}\n\x1b[2J", flush=True)
    if "--fail" in arguments:
        sys.exit("error: unknown model architecture")

    if "--hang" in arguments:
        signal.pause()

    from tests.support.fake_engines import FakeEngine, WaitStep
    from turnwright.checkpoint import load_checkpoint

    vocabulary = load_checkpoint(arguments[arguments.index("-m") + 1]).vocabulary
    context = int(arguments[arguments.index("-c") + 1]) if "-c" in arguments else 4096
    output = ["Hel", WaitStep(2), "lo"] if "--slow" in arguments else "Hello"
    engine = FakeEngine("llamacpp", vocabulary, lambda _: output, api_key=key, context=context)
    engine.port = int(arguments[arguments.index("--port") + 1])
    with engine:
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
