"""The full view of one record, which `GET /inspector/api/requests/{id}` returns."""

from msgspec.structs import asdict

from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.inspector.record import RequestRecord
from turnwright.inspector.views.attempts import build_attempts
from turnwright.inspector.views.diagnosis import list_findings
from turnwright.inspector.views.exchange import Exchange
from turnwright.inspector.views.parameters import list_parameters
from turnwright.inspector.views.prompt import PreviousPrompt, build_prompt, compare_prompts
from turnwright.inspector.views.repair_diff import build_repair_diff
from turnwright.inspector.views.summary import build_summary


def build_detail(
    record: RequestRecord, exchange: Exchange, previous: PreviousPrompt | None
) -> dict[str, object]:
    """Return the view of `record`. `previous` is the prompt before it in its conversation, if recorded."""
    request, message, turns = exchange.request, exchange.message, record.turns
    prompt = build_prompt(record, request)
    prefix = compare_prompts(record, prompt, previous) if previous else None
    parameters = list_parameters(turns[0], request) if request else []
    first = record.finishes.get(0)
    is_repaired = first and any(fault.action == "repaired" for fault in first.faults)
    return asdict(build_summary(record)) | {
        "mode": ("token" if isinstance(turns[0], TokenTurnSnapshot) else "chat") if turns else None,
        "call_ids": [] if record.capture_file else exchange.call_ids,  # a replay generates new ones
        "error_details": exchange.error,
        "findings": list_findings(record, exchange, parameters, prefix),
        "body": exchange.body,
        "parameters": parameters,
        "prompt": prompt,
        "prefix_comparison": prefix,
        "choices": [
            {
                "attempts": build_attempts(turn, finish := record.finishes.get(index)),
                "finish_reason": finish and finish.reason,
                "faults": finish.faults if finish else (),
            }
            for index, turn in enumerate(turns)
        ],
        "repair_diff": build_repair_diff(turns[0], request, message)
        if is_repaired and request and message
        else [],
        "message": message,
        "response": exchange.response,
    }
