"""An attempt that has passed the guards, and is settled however it ends."""

from __future__ import annotations

from registry.budget.prices import FREE
from registry.core.ports import Deadline, Driver
from registry.core.reply import NO_USAGE, Attempt
from registry.execution.job import AttemptTimer, Work
from registry.execution.services import Services
from registry.selection.guards import AttemptReservation, Outcome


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
            services.guards.release(reservation, driver, False, 0, 0)
            raise
        services.monitor.check_if_due(reservation.route, reservation.plan.snapshot.settings)
        self._started = services.clock.monotonic()

    def settle(self, outcome: Outcome, kind: str | None = None, error: str | None = None) -> Attempt:
        exchange, reservation = self.exchange, self.reservation
        price, entry = reservation.price, reservation.candidate.entry
        exchange.close()
        reserved = reservation.stored.nanos if reservation.stored and reservation.under_budget else None
        usage = exchange.usage(generous=reserved is not None) if exchange.billable else NO_USAGE
        nanos: int | None = 0
        if exchange.billable and price is not FREE:
            nanos = price.nanos(usage) if price else None
        if reserved is not None and usage.estimated:
            # A model may go on after we stop listening, so only a whole answer costs less than was reserved.
            nanos = min(nanos or 0, reserved) if exchange.whole else reserved
        tokens = usage.input_tokens + usage.output_tokens
        self._services.guards.release(reservation, self._driver, outcome, nanos or 0, tokens)
        return Attempt(
            entry.id,
            entry.runtime_id,
            (self._services.clock.monotonic() - self._started) * 1000,
            kind,
            error,
            entry.descriptor.provider or "",
            self.lease.endpoint.server.url,
            reservation.made_at,
            usage,
            nanos,
            exchange.adjustments,
        )
