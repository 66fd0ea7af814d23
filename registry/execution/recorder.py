"""Tells everyone concerned how a call went: the context, the ledger, the log and the observers."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from registry.core.context import ExecutionContext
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


class CallRecorder:
    """Gathers one call's attempts, and reports its end."""

    record: CallRecord | None = None
    metadata: dict[str, Any]
    chosen: Candidate | None = None
    """The candidate being tried, and in the end the one that answered."""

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
        self._plan = plan
        self._context = context
        self._job = job
        self._setbacks = setbacks
        self._scope = scope
        self._started_at = services.clock.now()
        self._started = services.clock.monotonic()
        self.request_id = str(context.request_id or new_id())
        self.attempts: list[Attempt] = []

    @property
    def cost(self) -> Decimal | None:
        nanos = self.record.cost_nanos if self.record else None
        return None if nanos is None else to_usd(nanos)

    def turn_to(self, candidate: Candidate) -> None:
        before, self.chosen = self.chosen or self._plan.candidates[0], candidate
        if candidate is not before and self._services.observers.listening:
            cause = self._setbacks[before].first_cause
            switch = ModelSwitched(self.request_id, before.entry.id, candidate.entry.id, cause)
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
        outcome.update(self._job.notes)
        return outcome

    def _close(self, chosen: Candidate | None, error_kind: str | None) -> None:
        context, plan, attempts, setbacks = self._context, self._plan, self.attempts, self._setbacks
        self.metadata = self.describe(chosen)
        write_outcome(context, self.metadata, plan.snapshot)
        costs: list[Any] = [attempt.cost_nanos for attempt in attempts]
        last = self.chosen
        self.record = record = CallRecord(
            self.request_id,
            self._started_at,
            self._job.operation,
            None if context.user_id is None else str(context.user_id),
            context.allowance.name if context.allowance else None,
            asked if isinstance(asked := plan.selection.tier, int) else None,
            plan.selection.model,
            chosen.entry.id if chosen else None,
            chosen.source if chosen else None,
            setbacks[plan.candidates[0]].first_cause if last and last.position else None,
            error_kind,
            self._job.finish_reason if chosen else None,
            (self._services.clock.monotonic() - self._started) * 1000,
            attempts[-1].usage if attempts else NO_USAGE,
            None if None in costs else sum(costs),
            tuple(attempts),
            tuple(
                [
                    (each.entry.id, setback.refusal.cause)
                    for each, setback in setbacks.items()
                    if setback.refusal
                ]
            ),
            plan.tier.name if plan.tier else None,
            plan.group,
            tuple(self._job.counts.items()),
        )
        self._services.usage_writer.record(record)
        if self._scope:
            self._scope.finished(plan, record)
        self._services.observers.call_finished(record, context)

    def _log_fallback(self, chosen: Candidate) -> None:
        """Kinds only, never a provider's words, which may quote the prompt."""
        earlier = self._plan.candidates[: chosen.position]
        lost = ", ".join([f"{each.entry.id} ({self._setbacks[each].first_cause})" for each in earlier])
        if len(self.attempts) > 1:
            log.warning("%s answered request %r in place of %s", chosen.entry.id, self.request_id, lost)
        elif self._setbacks[earlier[0]].first_cause != "switched":
            _log_standing_fallback(id(self._plan), lost, chosen.entry.id, self._started // 60)


@lru_cache(256)
def _log_standing_fallback(_plan_id: int, lost: str, chosen: str, _minute: float) -> None:
    """Cached, so that an outage which every call steps around is one line a minute and not one a call."""
    log.warning("%s is answering in place of %s", chosen, lost)
