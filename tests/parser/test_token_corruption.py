"""No single dropped, doubled or swapped token of a real vocabulary yields a wrongly repaired value."""

import json
import random

import pytest

from tests.parser import samples
from tests.support.checkpoints import get_checkpoint
from turnwright.parser.arguments.json.validation import validate_or_repair
from turnwright.parser.arguments.results import ValidArguments
from turnwright.schema.nodes import UNCONSTRAINED
from turnwright.schema.strict_json import is_json

VALUES = [
    {"numbers": [133, 702, -5], "grid": [[1], [2, 3]]},
    {"filter": {"id": {"$in": [16, 70]}}, "dry_run": True},
    {"dry_run": False, "filter": {"owner": {"name": "ann"}, "tags": {"$all": ["a", "b"]}}},
    {"command": '(make && echo "done.")'},
    {"glob": "*.{ts,tsx}", "command": "echo ${HOME}"},
    {"edits": [{"old": "if (a) {", "new": 'if (b) {\n  log("x")'}], "options": {"n": None, "env": {}}},
    {"path": "a.js", "old": "run(() => {\n  step();"},
    {"new": 'print("a")\n', "error": 'is malformed. "', "empty": ""},
    {"rows": [{"id": 1, "cells": ["a", ""]}, {"id": 2, "cells": []}], "limit": 1.5},
]
STYLES = [{}, {"separators": (",", ":")}, {"indent": 2}]
INNER_SCHEMA = samples.build_open_object(input={"type": "string", "contentMediaType": "application/json"})


def iter_corrupted_texts(vocabulary, text):
    ids = vocabulary.encode(text)
    for index, token_id in enumerate(ids):
        before, after = ids[:index], ids[index + 1 :]
        for middle in (after, [token_id, token_id, *after], [*after[:1], token_id, *after[1:]]):
            yield vocabulary.decode(before + middle).strip()


def iter_repaired_texts(corrupted_texts, schema_node):
    for corrupted in corrupted_texts:
        result = validate_or_repair(corrupted, schema_node, repair=True)
        if isinstance(result, ValidArguments) and result.repairs:
            yield corrupted, result.text


def list_values(random_count):
    rng = random.Random(0)
    generated = (samples.generate_arguments(rng) for _ in range(10 * random_count))
    return VALUES + [value for value in generated if len(json.dumps(value)) < 200][:random_count]


@pytest.fixture(scope="module", params=["kimi-k2.6", "qwen3.6", "gpt-oss", "deepseek-v3.1", "gemma-4"])
def vocabulary(request):
    return get_checkpoint(request.param).vocabulary


@pytest.mark.parametrize("style", STYLES, ids=["spaced", "compact", "indented"])
def test_repair_after_single_token_corruption_returns_original_value(vocabulary, style):
    repairs = []
    for value in list_values(12):
        text = json.dumps(value, ensure_ascii=False, **style)
        malformed = [
            corrupted for corrupted in iter_corrupted_texts(vocabulary, text) if not is_json(corrupted)
        ]
        open_schema = {"properties": {key: {} for key in value}}
        schemas = [open_schema, samples.generate_schema(random.Random(0), value)]
        for schema_node in [
            UNCONSTRAINED,
            *(samples.check_optional_schema(schema).root_node for schema in schemas),
        ]:
            repairs += [(value, *pair) for pair in iter_repaired_texts(malformed, schema_node)]
    assert repairs
    assert [corrupted for value, corrupted, repaired in repairs if json.loads(repaired) != value] == []


@pytest.mark.parametrize("style", STYLES[:2], ids=["spaced", "compact"])
def test_inner_repair_after_single_token_corruption_returns_original_value(vocabulary, style):
    schema_node = samples.check_optional_schema(INNER_SCHEMA).root_node
    repairs = []
    for value in list_values(12):
        text = json.dumps({"input": json.dumps(value, ensure_ascii=False, **style)}, ensure_ascii=False)
        repairs += [
            (value, *pair)
            for pair in iter_repaired_texts(iter_corrupted_texts(vocabulary, text), schema_node)
        ]
    assert repairs
    assert [corrupted for value, corrupted, repaired in repairs if decode_inner(repaired) != value] == []


def decode_inner(text):
    inner = json.loads(text)["input"]
    return json.loads(inner) if is_json(inner) else inner
