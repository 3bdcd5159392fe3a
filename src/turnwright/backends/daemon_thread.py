"""Blocking jobs that do not delay the exit of the process, so that Ctrl-C can end a long download."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def start_daemon_thread[Result](job: Callable[[], Result]) -> Future[Result]:
    """Call `job` in a new daemon thread, and return the future of its result."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run_job() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run_job, daemon=True).start()
    return future


async def run_in_daemon_thread[Result](job: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(start_daemon_thread(job))
