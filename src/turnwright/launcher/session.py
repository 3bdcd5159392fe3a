"""Execution of one coding agent in the foreground."""

import asyncio
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from turnwright.backends.managed.process import OwnedProcess
from turnwright.launcher.agents.agent import API_KEY_VARIABLE, AgentEndpoint, AgentSpec

# The terminal sends these to the agent too, which decides whether they end the session.
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


async def run_agent(agent: AgentSpec, program: str, arguments: Sequence[str], endpoint: AgentEndpoint) -> int:
    """Run `program`, configured for `endpoint`, with the user's `arguments`. Return its exit status."""
    loop = asyncio.get_running_loop()
    with (
        tempfile.TemporaryDirectory(prefix="turnwright-") as directory,
        agent.configure(endpoint, Path(directory)) as invocation,
    ):
        environment = _build_environment(endpoint) | dict(invocation.environment)
        # The agent would inherit SIG_IGN, but not a handler.
        for number in _TERMINAL_SIGNALS:
            signal.signal(number, lambda *_: None)
        process = OwnedProcess([program, *invocation.arguments, *arguments], environment, background=False)
        # Unlike a handler, this lasts until we exit, so a late Ctrl-C cannot replace the agent's status.
        for number in _TERMINAL_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                loop.add_signal_handler(number, process.terminate)
        return await asyncio.to_thread(process.wait)


def _build_environment(endpoint: AgentEndpoint) -> dict[str, str]:
    """Return this process's environment for `endpoint`, without the engine's key and with loopback exempt
    from any proxy.
    """
    environment = dict(os.environ) | {API_KEY_VARIABLE: endpoint.api_key}
    environment.pop("TURNWRIGHT_ENGINE_API_KEY", None)
    for name, alias in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
        hosts = os.environ.get(name) or os.environ.get(alias)
        # A wildcard only works as the whole value.
        environment[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, "127.0.0.1")))
    return environment
