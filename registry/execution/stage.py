"""A call's way through one plan. A call has one stage, and another for each escalation."""

from __future__ import annotations

from collections.abc import Sequence

from registry.core.errors import ContentFilterError, ProviderError
from registry.core.ports import Deadline, Driver
from registry.core.redaction import short_line, without_secrets
from registry.core.reply import StreamEvent
from registry.execution.attempt import RunningAttempt
from registry.execution.schedule import RetrySchedule
from registry.selection.plan import Candidate, Plan

ReadResult = Sequence[StreamEvent] | ProviderError | None
"""The next events for a caller who streams, the attempt's failure, or `None` for a whole answer."""

_RULES_OF_THE_REQUEST = ("local_only", "not_allowed")


class Stage:
    """One plan, and how far the call has come in it."""

    __slots__ = ("plan", "schedule", "tried_early", "turns")

    def __init__(self, plan: Plan, deadline: Deadline) -> None:
        self.plan = plan
        self.schedule = RetrySchedule(plan, deadline.clock, deadline.at)
        self.turns = self.schedule.turns()
        self.tried_early: set[Candidate] = set()
        """Those that have had their first turn as a hedge."""

    def ruled_out(self, doubted: Candidate) -> str | None:
        """Why this request may use none of the plan's models, apart from the one that it comes from."""
        setbacks, reasons = self.schedule.setbacks, []
        for candidate in self.plan.candidates:
            refusal = candidate.refusal or (setbacks[candidate].refusal if candidate in setbacks else None)
            if refusal and refusal.cause in _RULES_OF_THE_REQUEST:
                reasons.append(f"{candidate.entry.id}: {refusal.reason}")
            elif candidate.entry.id != doubted.entry.id:
                return None
        return "; ".join(reasons) or None


async def read(attempt: RunningAttempt, driver: Driver) -> ReadResult:
    try:
        return await attempt.exchange.read(driver, attempt.lease.position, attempt.timer)
    except ProviderError as error:
        failure = error
    return await _safe_copy(failure, attempt)


async def _safe_copy(error: ProviderError, attempt: RunningAttempt) -> ProviderError:
    """With no secret or identifier in its texts, and no cause or traceback that could hold one."""
    runtime, advised = attempt.reservation.candidate.entry.runtime, attempt.work.advised
    # A failure to connect quotes no prompt, and its addresses are the server's.
    mask = advised.mask_error if advised and error.error_kind != "connection" else None

    async def safe(text: str) -> str:
        text = without_secrets(text, runtime.secrets if runtime else ())
        return short_line(await mask(text) if mask else text)

    copy = error.with_message(await safe(str(error)))
    if isinstance(copy, ContentFilterError) and copy.refusal:
        copy.refusal = await safe(copy.refusal)
    return copy
