"""A call's way through one plan. A call has one stage, and another for each escalation."""

from __future__ import annotations

from registry.core.ports import Deadline
from registry.execution.schedule import RetrySchedule
from registry.selection.plan import Candidate, Plan

_RULES_OF_THE_REQUEST = ("local_only", "not_allowed")


class Stage:
    """One plan, and how far the call has come in it."""

    __slots__ = ("plan", "schedule", "turns")

    def __init__(self, plan: Plan, deadline: Deadline) -> None:
        self.plan = plan
        self.schedule = RetrySchedule(plan, deadline.clock, deadline.at)
        self.turns = self.schedule.turns()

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
