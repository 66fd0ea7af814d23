"""Tells everyone concerned how a call went: the context, the ledger, the log and the observers."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct

from registry.core.context import ExecutionContext, user_of
from registry.core.ids import new_id
from registry.core.ledger import CallRecord
from registry.core.money import to_usd
from registry.core.observers import AttemptFinished, ModelSwitched
from registry.core.reply import NO_USAGE, Attempt
from registry.execution.job import Job
from registry.execution.schedule import Setback
from registry.execution.services import Services
from registry.selection.metadata import describe, write_outcome
from registry.selection.plan import Candidate, Plan
from registry.selection.scope import CallScope

log = logging.getLogger("modelreg.fallback")


class CallOutcome(Struct, frozen=True):
    """What a reply says of its call."""

    attempts: tuple[Attempt, ...]
    cost: Decimal | None
    metadata: dict[str, Any]
    request_id: str


class CallRecorder:
    """Gathers one call's attempts, and reports its end."""

    record: CallRecord | None = None
    metadata: dict[str, Any]
    chosen: Candidate | None = None
    """The candidate being tried, and in the end the one that answered."""
    _escalated_from: tuple[str, ...] = ()
    """The models of earlier tiers that were considered."""
    _passed_over: tuple[tuple[str, str], ...] = ()

    def __init__(
        self,
        services: Services,
        plan: Plan,
        context: ExecutionContext,
        job: Job,
        setbacks: Mapping[Candidate, Setback],
        scope: CallScope | None,
    ) -> None:
        self._services = services
        self._plan = self._first_plan = plan
        self._context = context
        self._job = job
        self._setbacks = setbacks
        self._scope = scope
        self._started_at = services.clock.now()
        self._started = services.clock.monotonic()
        self.request_id = str(context.request_id or new_id())
        self.attempts: list[Attempt] = []

    @property
    def outcome(self) -> CallOutcome:
        assert self.record
        return CallOutcome(self.record.attempts, _usd(self.record.cost_nanos), self.metadata, self.request_id)

    def so_far(self, attempt: Attempt) -> CallOutcome:
        """The outcome, if this attempt of the chosen candidate were to end the call."""
        attempts = (*self.attempts, attempt)
        return CallOutcome(attempts, _usd(_nanos(attempts)), self.describe(self.chosen), self.request_id)

    def escalated(self, doubted: Attempt, plan: Plan, setbacks: Mapping[Candidate, Setback]) -> None:
        self.attempted(doubted)
        self._escalated_from = tuple(self.describe(self.chosen)["modelSelectionCandidates"])
        self._passed_over = self._refusals()
        self._plan, self._setbacks, self.chosen = plan, setbacks, None

    def turn_to(self, candidate: Candidate) -> None:
        before, self.chosen = self.chosen, candidate
        if not self._services.observers.listening:
            return
        if before is None and self._escalated_from:
            left, cause = self._escalated_from[-1], "escalated"
        elif (before := before or self._plan.candidates[0]) is not candidate:
            left, cause = before.entry.id, self._setbacks[before].first_cause
        else:
            return
        switch = ModelSwitched(self.request_id, left, candidate.entry.id, cause)
        self._services.observers.notify(switch.of(self._context))

    def attempted(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        if self._services.observers.listening:
            self._services.observers.notify(AttemptFinished(self.request_id, attempt).of(self._context))

    def answered(self, candidate: Candidate, attempt: Attempt) -> None:
        self.attempted(attempt)
        self._close(candidate, None)
        if candidate.position:
            self._log_fallback(candidate)

    def unanswered(self, kind: str) -> None:
        if self.record is None:
            self._close(None, kind)

    def describe(self, chosen: Candidate | None) -> dict[str, Any]:
        outcome = describe(self._plan, chosen, self._setbacks)
        if self._escalated_from:
            outcome["modelSelectionCandidates"][:0] = self._escalated_from
            if (score := self._first_plan.routing_score) is not None:
                outcome["routingScore"] = score
        outcome.update(self._job.notes)
        return outcome

    def _close(self, chosen: Candidate | None, error_kind: str | None) -> None:
        context, plan, attempts = self._context, self._first_plan, self.attempts
        self.metadata = self.describe(chosen)
        write_outcome(context, self.metadata, plan.snapshot)
        asked, fell_back = plan.selection, self.chosen is not None and self.chosen.position > 0
        self.record = record = CallRecord(
            request_id=self.request_id,
            started_at=self._started_at,
            operation=self._job.operation,
            user_id=user_of(context),
            allowance=context.allowance.name if context.allowance else None,
            layer=asked.tier if isinstance(asked.tier, int) else None,
            requested_model=asked.model,
            model_id=chosen.entry.id if chosen else None,
            source=chosen.source if chosen else None,
            fallback_cause=self._setbacks[self._plan.candidates[0]].first_cause if fell_back else None,
            error_kind=error_kind,
            finish_reason=self._job.finish_reason if chosen else None,
            latency_ms=(self._services.clock.monotonic() - self._started) * 1000,
            usage=attempts[-1].usage if attempts else NO_USAGE,
            cost_nanos=_nanos(attempts),
            attempts=tuple(attempts),
            passed_over=self._refusals() if self._setbacks else self._passed_over,
            tier=plan.tier.name if plan.tier else None,
            group=plan.group,
            counts=tuple(self._job.counts.items()),
        )
        self._services.usage_writer.record(record)
        if self._scope:
            self._scope.finished(plan, record)
        self._services.observers.call_finished(record, context)

    def _refusals(self) -> tuple[tuple[str, str], ...]:
        setbacks = self._setbacks.items()
        refused = [(each.entry.id, setback.refusal.cause) for each, setback in setbacks if setback.refusal]
        return (*self._passed_over, *refused)

    def _log_fallback(self, chosen: Candidate) -> None:
        """Kinds only, never a provider's words, which may quote the prompt."""
        earlier = self._plan.candidates[: chosen.position]
        causes = {each.entry.id: self._setbacks[each].first_cause for each in earlier}
        first_cause = causes[earlier[0].entry.id]
        if first_cause == "hedged":
            return
        lost = ", ".join([f"{model_id} ({cause})" for model_id, cause in causes.items()])
        if len(self.attempts) > 1:
            log.warning("%s answered request %r in place of %s", chosen.entry.id, self.request_id, lost)
        elif first_cause != "switched":
            _log_standing_fallback(id(self._plan), lost, chosen.entry.id, self._started // 60)


def _nanos(attempts: Sequence[Attempt]) -> int | None:
    total = 0
    for attempt in attempts:
        if attempt.cost_nanos is None:
            return None
        total += attempt.cost_nanos
    return total


def _usd(nanos: int | None) -> Decimal | None:
    return None if nanos is None else to_usd(nanos)


@lru_cache(256)
def _log_standing_fallback(_plan_id: int, lost: str, chosen: str, _minute: float) -> None:
    """Cached, so that an outage which every call steps around is one line a minute and not one a call."""
    log.warning("%s is answering in place of %s", chosen, lost)
