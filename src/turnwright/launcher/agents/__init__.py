"""The agents that `launch` knows, by the name of their program."""

from turnwright.launcher.agents.claude import CLAUDE
from turnwright.launcher.agents.codex import CODEX
from turnwright.launcher.agents.hermes import HERMES
from turnwright.launcher.agents.opencode import OPENCODE
from turnwright.launcher.agents.pi import PI

AGENTS = {"claude": CLAUDE, "codex": CODEX, "opencode": OPENCODE, "pi": PI, "hermes": HERMES}
