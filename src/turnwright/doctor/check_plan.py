"""Selection of the endpoint checks to run, in execution order."""

import difflib
from collections.abc import Sequence

from turnwright.doctor.check import Check
from turnwright.doctor.diagnosis import NEED_A_TOOL_PARSER
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes import (
    baseline,
    chunking,
    constraints,
    invariants,
    limits,
    messages,
    prompts,
    rates,
    reasoning,
    responses,
    tool_calls,
    vendor,
)
from turnwright.types.errors import SetupError

CheckPlan = Sequence[Check[ProbeRun]]

_TEMPLATE_CHECKS = (baseline.TOOLS_DECLARED, prompts.HISTORY_TOOL_CALLS)
# These explain many other failures, so they run before a slow server reaches the deadline.
_FIRST_CHECKS = (baseline.GARBAGE_OUTPUT, baseline.TOOLS_ACCEPTED, *_TEMPLATE_CHECKS)
# These collect a response of each kind that the invariants apply to.
_COLLECTING_IDS = {baseline.TOOLS_ACCEPTED.id, "tool-choice.required"}
_QUICK_IDS = {
    *(check.id for check in (*_FIRST_CHECKS, *invariants.CHECKS)),
    *_COLLECTING_IDS,
    "reasoning-state.single-turn",
    "reasoning-state.thinking-off",
    "reasoning-replay.reasoning",
    "reasoning-replay.reasoning_content",
    "response-format.json-schema",
    "poisoned-history.cut-arguments",
    "token-injection.user-message",
    "truncation.text",
}


def build_check_plan(*, full: bool = False, quick: bool = False, has_checkpoint: bool = False) -> CheckPlan:
    """Return the checks in execution order. Invariants run last, on the responses to all other checks."""
    plan = [
        *_FIRST_CHECKS,
        *reasoning.CHECKS,
        *constraints.CHECKS,
        *tool_calls.CHECKS,
        *chunking.CHECKS,
        *prompts.CHECKS,
        *(vendor.CHECKS if has_checkpoint else ()),
        *limits.CHECKS,
        *messages.CHECKS,
        *responses.CHECKS,
        *(rates.CHECKS if full else ()),
        tool_calls.COSTLY_SCHEMA,
        *invariants.CHECKS,
    ]
    return [check for check in plan if not quick or check.id in _QUICK_IDS or check in vendor.CHECKS]


def select_checks(name: str, has_checkpoint: bool) -> tuple[CheckPlan, set[str]]:
    """Return the plan for `--only name`, including prerequisite checks, and the ids that `name` selects.

    `name` is a check id, or a prefix of ids that ends before a dot.
    """
    plan = build_check_plan(full=True, has_checkpoint=True)
    selected_ids = {check.id for check in plan if f"{check.id}.".startswith(f"{name}.")}
    if not selected_ids:
        matches = difflib.get_close_matches(name, [check.id for check in plan], cutoff=0.4)
        advice = f"Similar ids: {', '.join(matches)}." if matches else "Copy an id from a report."
        raise SetupError(f"--only {name} matches no check. {advice}")
    if not has_checkpoint:
        selected_ids -= {check.id for check in vendor.CHECKS}
    if name not in selected_ids:  # a prefix does not select the expensive checks
        selected_ids -= {check.id for check in rates.CHECKS}
    if not selected_ids:
        raise SetupError(f"--only {name} requires --checkpoint MODEL.")
    required_ids = set(selected_ids)
    if any(check.id in selected_ids for check in invariants.CHECKS):
        required_ids |= _COLLECTING_IDS
    if any(check_id.startswith(NEED_A_TOOL_PARSER) for check_id in selected_ids):
        required_ids |= {check.id for check in _TEMPLATE_CHECKS}
    return [check for check in plan if check.id in required_ids], selected_ids
