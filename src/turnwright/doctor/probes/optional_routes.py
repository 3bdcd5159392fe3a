"""Helpers shared by the checks of optional APIs (Messages and Responses)."""

from turnwright.doctor.check import CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.client import HttpRecord
from turnwright.doctor.json_access import get_path
from turnwright.doctor.probe_run import ProbeRun
from turnwright.types.request import JsonObject


def post_to_optional_route(
    run: ProbeRun, route: str, probe_request: JsonObject, request: JsonObject
) -> HttpRecord:
    """POST `request` to `route`. Raise `CheckSkippedError` unless `probe_request`, sent once per run,
    succeeds.
    """
    url = f"{run.client.api}/{route}"
    probe_record = run.post_request(url, probe_request)
    # Some servers return a chat completion for any path.
    if (
        probe_record.status != 200
        or not isinstance(probe_record.json, dict)
        or "choices" in probe_record.json
    ):
        raise CheckSkippedError(
            f"The endpoint does not serve /{route}.", None if probe_record.is_route_missing else probe_record
        )
    # Use temperature 0 where allowed, so that a failure's curl command is reproducible. These APIs have no
    # seed.
    return run.post_request(url, request | ({"temperature": 0} if run.sampling else {}))


def require_success(record: HttpRecord) -> HttpRecord:
    frames = [event.data for event in record.events] or [record.json]
    if record.status != 200 or record.interruption or any(get_path(frame, "error") for frame in frames):
        raise CheckInconclusiveError("The probe request returned an error or an incomplete response.", record)
    return record


def require_accepted(record: HttpRecord, summary: str) -> None:
    if record.is_rejected or record.status == 500:
        raise CheckFailedError(summary, record)
    require_success(record)
