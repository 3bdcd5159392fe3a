"""A child process that cannot outlive this one."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from turnwright.types.errors import SetupError

# Reads a process id, which is negative for a group, waits for end of file, then sends SIGTERM and, 5 s
# later, SIGKILL. The kernel closes our end of the pipe however we exit. Unlike `PR_SET_PDEATHSIG` this
# works on macOS, and a shell survives a `killall python`.
_WATCHDOG = """
read pid || exit
read _
kill -s TERM -- "$pid"
for _ in 1 2 3 4 5; do sleep 1; kill -s 0 -- "$pid" || exit; done
kill -s KILL -- "$pid"
"""


class OwnedProcess:
    """Run `command`, with a watchdog that stops it when this process exits, even by SIGKILL.

    A `background` process has its own session, so the terminal's signals do not reach it, and writes
    to the pipe `output`. Any other process shares our terminal.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], *, background: bool) -> None:
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            bufsize=0,
            env={},
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        assert self._watchdog.stdin
        self._watchdog_pipe = self._watchdog.stdin

        def send_process_id() -> None:
            """Register the child before its `exec`, so that it never runs without the watchdog."""
            # The group includes the real program if `command` is a wrapper script that does not `exec` it.
            os.write(self._watchdog_pipe.fileno(), b"%d\n" % (-os.getpid() if background else os.getpid()))

        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                start_new_session=background,
                preexec_fn=send_process_id,
                stdin=subprocess.DEVNULL if background else None,
                stdout=subprocess.PIPE if background else None,
                stderr=subprocess.STDOUT if background else None,
            )
        except OSError as error:
            self._stop_watchdog()
            raise SetupError(f"Cannot run {command[0]}: {error.strerror}.") from None
        self.output = self._process.stdout

    def terminate(self) -> None:
        """Have the watchdog stop the process. Does not wait."""
        self._watchdog_pipe.close()

    def wait(self) -> int:
        """Wait for the process. Return its exit status, or 128 plus the number of a fatal signal."""
        return_code = self._process.wait()
        self._stop_watchdog()
        return return_code if return_code >= 0 else 128 - return_code

    def _stop_watchdog(self) -> None:
        """Stop the watchdog after the process has exited, since its id can then be reused."""
        self._watchdog.kill()
        self._watchdog.wait()
        self._watchdog_pipe.close()
