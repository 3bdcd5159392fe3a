"""A scripted engine for agent sessions, which measures prefix reuse between prompts."""

import os
import re
from itertools import pairwise, takewhile
from operator import eq

import pytest

from tests.support.data import ROOT
from tests.support.outputs import OutputBuilder
from tests.support.scripted import ScriptedEngine

FAMILIES = ("mimo-v2.6", "kimi-k3", "kimi-k2.6")
KEY = "my-key"


def build_outputs(family, steps):
    """Return the model output for each of `steps`, a list of (name, arguments), and for a final text turn."""
    speaker = OutputBuilder(family)
    return [
        speaker.build_output("Working." if calls else "All done.", *calls, reasoning=f"Thought {turn}.")
        for turn, calls in enumerate([*steps, []])
    ]


class ScriptedSession(ScriptedEngine):
    """An engine that returns `script` in order to requests that declare `tool`, and plain text to others."""

    def __init__(self, family, vocabulary, script, tool):
        super().__init__(vocabulary, self._generate_output, tokens_per_step=3)
        self.turns = []
        self._script_outputs = script
        self._tool = tool
        self._auxiliary_output = build_outputs(family, [])[0]

    def _generate_output(self, request):
        if self._tool not in request.text:
            return self._auxiliary_output
        self.turns.append(request)
        return self._script_outputs[min(len(self.turns), len(self._script_outputs)) - 1]

    def measure_prefix_reuse(self):
        """Return `(shared prefix length, previous prompt length)` for each turn after the first."""
        return [
            (sum(takewhile(bool, map(eq, a.ids, b.ids, strict=False))), len(a.ids))
            for a, b in pairwise(self.turns)
        ]

    def assert_prompts_extend_prefix(self):
        assert len(self.turns) == len(self._script_outputs)
        assert all(shared == length for shared, length in self.measure_prefix_reuse()), (
            self.measure_prefix_reuse()
        )


def read_documented_snippet(heading, url, index=0):
    """Return code block `index` of the section `heading` in docs/clients.md, with `url` as base URL."""
    section = (ROOT / "docs/clients.md").read_text().split(f"\n## {heading}\n")[1]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[index].replace("http://127.0.0.1:8000", url)


def require_program(variable):
    if not os.environ.get(variable):
        pytest.skip(f"opt-in: set {variable} to the program's path")
    return os.environ[variable]
