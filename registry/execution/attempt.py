"""The right to make one attempt: won by passing every guard, and settled however the attempt ends."""

from __future__ import annotations

from registry.budget.meter import caps_for
from registry.budget.prices import FREE, NEEDS_PRICE
from registry.core.context import Allowance
from registry.core.errors import ProviderError
from registry.core.ids import new_id
from registry.core.money import month_of
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.reply import NO_USAGE, Attempt
from registry.execution.job import Exchange, Job
from registry.execution.schedule import NextAttempt
from registry.execution.services import Services
from registry.health.board import ServerLease
from registry.health.routes import Route
from registry.selection.plan import Plan
from registry.stores.contract import Reservation

_CLAIM_GRACE_SECONDS = 30
_LONG_JOB_SECONDS = 900
"""Streams and batches of embeddings outlast one timeout, so their claims must too."""


class AttemptReservation:
    __slots__ = (
        "_caps",
        "_driver",
        "_plan",
        "_price",
        "_reservation",
        "_services",
        "_started",
        "_started_at",
        "candidate",
        "exchange",
        "lease",
        "route",
    )  # fmt: skip
    route: Route
    lease: ServerLease
    exchange: Exchange

    def __init__(self, services: Services, driver: Driver, plan: Plan, turn: NextAttempt) -> None:
        self._services = services
        self._driver = driver
        self._plan = plan
        self._reservation: Reservation | None = None
        self.candidate = turn.candidate

    async def admit(self, turn: NextAttempt, job: Job, allowance: Allowance | None) -> Refusal | None:
        """The guards that depend on the moment: health, then rate limits and budgets."""
        services, snapshot, entry = self._services, self._plan.snapshot, turn.candidate.entry
        self.route = route = services.routes.of(entry)
        lease = services.health.acquire(route.pool, snapshot.settings.breaker, turn.tried, turn.last_resort)
        if isinstance(lease, Refusal):
            return lease
        self.lease = lease
        try:
            self._price = price = services.prices.of(entry)
            self._caps = {} if price is FREE else caps_for(snapshot, entry, allowance)
            under_budget = price is not FREE and any(cap is not None for cap in self._caps.values())
            self.exchange = job.exchange(turn.candidate, route, under_budget)
            self._started_at = services.clock.now()
            refusal = await self._reserve(job, under_budget) if under_budget or route.limits else None
        except BaseException:
            self._release(False, 0, 0)
            raise
        if refusal:
            self._reservation = None
            self._release(False, 0, 0)
            return refusal
        services.monitor.check_if_due(route, snapshot.settings)
        self._started = services.clock.monotonic()
        return None

    def settle(
        self, verdict: ProviderError | bool, kind: str | None = None, error: str | None = None
    ) -> Attempt:
        """`verdict` is as the health board takes it."""
        exchange, reservation, price, entry = self.exchange, self._reservation, self._price, self.route.entry
        exchange.close()
        reserved = reservation.nanos if reservation and reservation.caps else None
        usage = exchange.usage(generous=reserved is not None) if exchange.billable else NO_USAGE
        nanos: int | None = 0
        if exchange.billable and price is not FREE:
            nanos = price.nanos(usage) if price else None
        if reserved is not None and usage.estimated:
            # A model may go on after we stop listening, so only a whole answer costs less than its claim.
            nanos = min(nanos or 0, reserved) if exchange.whole else reserved
        self._release(verdict, nanos or 0, usage.input_tokens + usage.output_tokens)
        return Attempt(
            entry.id,
            entry.runtime_id,
            (self._services.clock.monotonic() - self._started) * 1000,
            kind,
            error,
            entry.descriptor.provider or "",
            self.lease.endpoint.server.url,
            self._started_at,
            usage,
            nanos,
            exchange.adjustments,
        )

    async def _reserve(self, job: Job, under_budget: bool) -> Refusal | None:
        price, now = self._price, self._started_at
        worst, expected_tokens = self.exchange.forecast()
        if under_budget and price is None:
            return Refusal("budget", f"it {NEEDS_PRICE}")
        lifetime = self._plan.policy.timeout + (
            _CLAIM_GRACE_SECONDS if job.operation == "chat" else _LONG_JOB_SECONDS
        )
        self._reservation = reservation = Reservation(
            id=new_id(),
            at=now,
            expires_at=now + lifetime,
            month=month_of(now, self._plan.snapshot.zone),
            nanos=price.worst_nanos(worst) if price and under_budget else 0,
            caps=self._caps if under_budget else {},
            tokens=expected_tokens,
            limits=self.route.limits,
        )
        return await self._driver.query(self._services.meter.admit, reservation)

    def _release(self, verdict: ProviderError | bool, nanos: int, tokens: int) -> None:
        services, snapshot, reservation = self._services, self._plan.snapshot, self._reservation
        services.health.release(self.lease, snapshot.settings.breaker, verdict)
        if reservation:
            self._driver.defer(services.meter.settle, reservation, nanos if reservation.caps else 0, tokens)
        if nanos and not (reservation and reservation.caps):
            services.usage_writer.count_spend(month_of(self._started_at, snapshot.zone), self._caps, nanos)
