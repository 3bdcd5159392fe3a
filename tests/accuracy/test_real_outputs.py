"""Replay tests of real model outputs for BFCL questions, including outputs after a resume.

Each row names its question, which is read from the `bfcl-eval` package. `attempts` has the raw output after
each attempt, and `calls` has the expected tool calls.
"""

import json
from functools import cache

import pytest

from benchmarks.accuracy.questions import read_category
from tests.support.checkpoints import get_checkpoint
from tests.support.data import ROOT
from tests.support.scripted import script_outputs
from tests.support.turns import run_turn
from turnwright.models.loaded_model import LoadedModel

ROWS = [json.loads(line) for line in (ROOT / "tests/data/real_outputs.jsonl").read_text().splitlines()]


@cache
def load_cached_model(name):
    return LoadedModel(get_checkpoint(name))


@cache
def load_questions(category):
    return {question.id: question for question in read_category(category)}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['run']}-{row['question']}")
@pytest.mark.parametrize("tokens_per_step", [1, 1000])
def test_real_model_output_parses_to_expected_tool_calls(row, tokens_per_step):
    question = load_questions(row["question"].rpartition("_")[0])[row["question"]]
    body = {"messages": question.messages, "tools": question.tools, "enable_thinking": row["thinking"]}
    result = run_turn(
        load_cached_model(row["checkpoint"]),
        body,
        script_outputs(*row["attempts"]),
        chunks=lambda: tokens_per_step,
    )
    assert [list(call) for call in result.calls] == row["calls"]
    assert len(result.recorded_requests) <= len(row["attempts"])
    assert bool(result.reasoning) == row["thinking"]
    assert "think>" not in result.content
    assert "tool_call>" not in result.content
