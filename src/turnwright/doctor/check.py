"""The `Check` type and the exceptions that report a failed, inconclusive or skipped check."""

from collections.abc import Callable
from dataclasses import dataclass

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.client import HttpRecord
from turnwright.doctor.findings import FaultRate, Finding, Status
from turnwright.doctor.remedies import get_remediation


class CheckOutcomeError(Exception):
    """Base exception that ends a check with `status`. A check that returns normally has passed."""

    status: Status

    def __init__(
        self,
        summary: str,
        source: ReceivedResponse | HttpRecord | None = None,
        evidence: str = "",
        rate: FaultRate | None = None,
    ) -> None:
        super().__init__(summary)
        self.rate = rate
        self.evidence = evidence
        self.record = source.record if isinstance(source, ReceivedResponse) else source
        if source and not evidence:
            self.evidence = source.display_text if isinstance(source, ReceivedResponse) else source.outcome


class CheckFailedError(CheckOutcomeError):
    """The check detected its fault."""

    status = "fail"


class CheckInconclusiveError(CheckOutcomeError):
    """The fault could not be tested: the model ignored the prompt, or the request failed."""

    status = "inconclusive"


class CheckSkippedError(CheckOutcomeError):
    """The check does not apply to the target."""

    status = "skipped"


@dataclass(frozen=True, slots=True)
class Check[Subject]:
    id: str
    run: Callable[[Subject], str | FaultRate]  # returns a summary or rate, or raises a `CheckOutcomeError`
    tokens: int = 150  # estimated token cost, including prompts

    def run_check(self, subject: Subject) -> Finding:
        """Run the check on `subject` and return its `Finding`."""
        try:
            result = self.run(subject)
        except CheckFailedError as failure:
            remediation = get_remediation(self.id)
            return Finding(
                self.id,
                "fail",
                str(failure),
                evidence=failure.evidence,
                cause=remediation.cause,
                curl=failure.record.curl if failure.record else "",
                fix=remediation.format_fix(),
                turnwright=remediation.turnwright,
                rate=failure.rate,
            )
        except CheckOutcomeError as outcome:
            return Finding(self.id, outcome.status, str(outcome), evidence=outcome.evidence)
        if isinstance(result, FaultRate):
            return Finding(self.id, "pass", f"The fault occurred in {result}.", rate=result)
        return Finding(self.id, "pass", result)
