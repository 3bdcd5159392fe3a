"""Tests that stored formats stay readable. The fixtures are files from past releases, never edited."""

import json

import pytest
from msgspec.inspect import LiteralType, StructType, type_info

from tests.support.data import ROOT
from turnwright.captures.chat_turn import ChatCapture
from turnwright.captures.counters import TurnCounter
from turnwright.captures.token_turn import TokenCapture
from turnwright.cli import main
from turnwright.doctor.findings import Report
from turnwright.server.store.reasoning import StoredReasoning
from turnwright.server.store.responses import SegmentedInput

STORED = ROOT / "tests" / "data"
SERIALIZED_TYPES = {
    "capture": TokenCapture,
    "chat_capture": ChatCapture,
    "tally": TurnCounter,
    "report": Report,
    "reasoning": StoredReasoning,
    "input": SegmentedInput,
}
# The JSON keys or literal values at each path. Names may be added, but never renamed or removed.
STORED_NAMES = {
    "capture": (
        "api, attempts, checkpoint, engine, family, faults, format, model, outcome, request, request_id, "
        "room_tokens, settings, time, version"
    ),
    "capture.faults": "action, detail, discarded_tokens, kind, token_index",
    "capture.faults.action": (
        "cancelled, dropped, failed, forced, forwarded, loosened, repaired, reported, resumed, withheld"
    ),
    "capture.attempts": "ending, ids, text",
    "capture.attempts.ending": "grammar, length, overflow, overloaded, rejected, stop, timeout, unavailable",
    "capture.settings": (
        "between_tokens_seconds, context, defaults, effort_hint, engine_wait_seconds, "
        "first_token_seconds, grammar, max_calls, max_resumes, reasoning_field, repair, resume, "
        "resume_seconds, sampling_policy, schema_in_prompt, storm_repeats, unknown_fields"
    ),
    "capture.settings.defaults": "max_tokens, sampling, template_arguments, thinking",
    "capture.settings.defaults.sampling": (
        "frequency_penalty, logit_bias, min_p, presence_penalty, repetition_penalty, seed, temperature, "
        "top_k, top_p"
    ),
    "capture.settings.defaults.thinking": "budget, effort, enabled, hidden, keep, left_to_model",
    "capture.settings.grammar": "all, off, strict",
    "capture.settings.unknown_fields": "ignore, refuse",
    "capture.settings.reasoning_field": "both, reasoning, reasoning_content",
    "capture.settings.resume": "all, off, strict",
    "capture.engine": (
        "context, default_sampling, grammar, grammar_by_default, images, kind, longest_string, "
        "max_repetition_penalty, penalises_reply_only, retokenizes_with_images, sizes_images, "
        "takes_priority, unsupported"
    ),
    "capture.engine.retokenizes_with_images": "always, never, on_media_control",
    "capture.checkpoint": (
        "controls, model_type, special_ids, special_tokens, stop_ids, template, token_bytes, "
        "tool_template, vocabulary_size"
    ),
    "chat_capture": (
        "api, attempts, family, faults, format, model, observed, outcome, request, request_id, settings, "
        "time, version"
    ),
    "chat_capture.attempts": "ending, reply",
    "chat_capture.attempts.reply": "calls, content, finish_reason, reasoning, scores, usage",
    "chat_capture.attempts.reply.calls": "arguments, id, index, name",
    "chat_capture.attempts.reply.scores": "data, logprob, top",
    "chat_capture.attempts.reply.usage": "cached_tokens, completion_tokens, prompt_tokens, reasoning_tokens",
    "chat_capture.attempts.ending": "broke off, ended, unparsed",
    "tally": "faulty, turns",
    "report": "checks, commands, engine, error, model, requests, seconds, target, tokens, traffic",
    "report.checks": "cause, curl, evidence, fix, id, rate, status, summary, turnwright",
    "report.checks.status": "fail, inconclusive, pass, skipped",
    "report.checks.rate": "faults, high, low, trials",
    "report.commands": "engine, serve, template",
    "report.traffic": "by_kind, by_tool, captured, failed_after_retry, faulty, observed, retries, turns",
    "report.traffic.captured": "name, outcomes",
    "report.traffic.captured.outcomes": "asked again, failed, mended, passed on, withheld",
    "reasoning": "first_call_id, model, text",
    "input": "last_items, segment_ids",
}


@pytest.mark.parametrize("name", ["capture-v1.json", "chat-capture-v1.json"])
def test_version_1_capture_replays_to_recorded_outcome(capsys, name):
    path = STORED / name
    assert main(["parse", str(path)]) == 0
    replayed, recorded = json.loads(capsys.readouterr().out), json.loads(path.read_text())
    assert replayed["finish_reason"] == recorded["outcome"]
    # `discarded_tokens` depends on where a release cuts the output for a resume.
    assert [fault | {"discarded_tokens": 0} for fault in replayed["faults"]] == [
        fault | {"discarded_tokens": 0} for fault in recorded["faults"]
    ]


def test_version_1_doctor_report_round_trips(capsys):
    path = STORED / "doctor-v1.json"
    assert main(["doctor", str(path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report.pop("root_causes"), "derived from the stored checks"
    assert report == json.loads(path.read_text())


def iter_serialized_names(info, path, visited):
    """Yield `(path, name)` for each JSON key and literal value in the msgspec type `info`.

    A struct is reported only at the first path that reaches it, and is then added to `visited`.
    """
    if isinstance(info, LiteralType):
        yield from ((path, value) for value in info.values)
    elif isinstance(info, StructType) and info.cls not in visited:
        visited.add(info.cls)
        for field in info.fields:
            yield path, field.encode_name
            yield from iter_serialized_names(field.type, f"{path}.{field.encode_name}", visited)
    children = (getattr(info, name, None) for name in ("item_type", "key_type", "value_type"))
    for child in filter(None, (*children, *getattr(info, "types", ()))):
        yield from iter_serialized_names(child, path, visited)


def test_serialized_keys_and_literals_match_stored_formats():
    # msgspec ignores unknown keys, so a field renamed without `field(name=...)` would load as its default.
    actual, visited = {}, set()
    for root, struct in SERIALIZED_TYPES.items():
        for path, name in iter_serialized_names(type_info(struct), root, visited):
            actual.setdefault(path, set()).add(name)
    assert actual == {path: set(names.split(", ")) for path, names in STORED_NAMES.items()}
