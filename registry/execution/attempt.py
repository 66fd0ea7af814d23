"""An attempt that has passed the guards, and is settled however it ends."""

from __future__ import annotations

from msgspec import structs

from registry.budget.prices import FREE
from registry.core.ports import Deadline, Driver
from registry.core.reply import NO_USAGE, Attempt, Usage
from registry.execution.job import AttemptTimer, Work
from registry.execution.services import Services
from registry.selection.demand import ChatDemand
from registry.selection.guards import AttemptReservation, Outcome

_TOKENS_AFTER_CLOSING = 300
"""What a model may write before it notices that its stream was closed."""
_FAST_TOKENS_A_SECOND = 200
"""For what a slow reader had not yet taken from the connection."""


class RunningAttempt:
    """It owns its reservation, timer, request and connection, and shares none with another attempt."""

    __slots__ = ("_driver", "_services", "_started", "exchange", "lease", "reservation", "timer", "work")

    def __init__(
        self,
        services: Services,
        driver: Driver,
        reservation: AttemptReservation,
        work: Work,
        deadline: Deadline,
    ) -> None:
        assert reservation.lease is not None
        self._services = services
        self._driver = driver
        self.reservation = reservation
        self.lease = reservation.lease
        self.work = work
        self.timer = AttemptTimer(deadline, reservation.plan.policy)
        try:
            self.exchange = work.exchange(reservation.route, reservation.under_budget)
        except BaseException:
            services.guards.release(reservation, driver)
            raise
        services.monitor.check_if_due(reservation.route, reservation.plan.snapshot.settings)
        self._started = services.clock.monotonic()

    def settle(self, outcome: Outcome, kind: str | None = None, error: str | None = None) -> Attempt:
        exchange, reservation = self.exchange, self.reservation
        price, entry = reservation.price, reservation.candidate.entry
        exchange.close()
        seconds = self._services.clock.monotonic() - self._started
        stored = reservation.stored if reservation.under_budget else None
        usage = exchange.usage(generous=stored is not None) if exchange.billable else NO_USAGE
        nanos: int | None = 0
        if stored and price and usage.estimated:
            bound = self._most_used(usage, outcome, seconds)
            nanos = min(price.worst_nanos(bound), stored.nanos) if bound else stored.nanos
            usage = structs.replace(
                usage, input_tokens=min(usage.input_tokens, reservation.worst.input_tokens)
            )
        elif exchange.billable and price is not FREE:
            nanos = price.nanos(usage) if price else None
        self._services.guards.release(reservation, self._driver, outcome, nanos or 0, usage)
        return Attempt(
            entry.id,
            entry.runtime_id,
            seconds * 1000,
            kind,
            error,
            entry.descriptor.provider or "",
            self.lease.endpoint.server.url,
            reservation.made_at,
            usage,
            nanos,
            exchange.adjustments,
        )

    def _most_used(self, estimate: Usage, outcome: Outcome, seconds: float) -> Usage | None:
        """The most that the provider can bill without having said so; `None` for the whole reservation."""
        worst, route, work = self.reservation.worst, self.reservation.route, self.work
        prompt, answer = min(estimate.input_tokens, worst.input_tokens), estimate.output_tokens
        if not self.exchange.whole:
            # A model goes on with a whole answer that nobody waits for, but stops when its stream is closed.
            if not (outcome is False and isinstance(work, ChatDemand) and work.is_streamed(route)):
                return None
            if work.may_think_unseen(route):
                return None
            answer = max(answer, int(seconds * _FAST_TOKENS_A_SECOND)) + _TOKENS_AFTER_CLOSING
        return structs.replace(worst, input_tokens=prompt, output_tokens=answer)
