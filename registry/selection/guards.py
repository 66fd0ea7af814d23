"""The one ordered list of guards. Calls reserve through it; `select_model` and `explain` only check."""

from __future__ import annotations

from collections.abc import Mapping

from registry.budget.meter import Meter, caps_for
from registry.budget.prices import FREE, NEEDS_PRICE, Price, Prices
from registry.core.context import ExecutionContext
from registry.core.errors import ProviderError
from registry.core.ids import new_id
from registry.core.money import month_of
from registry.core.ports import Clock, Driver
from registry.core.refusal import Refusal
from registry.health.board import HealthBoard, ServerLease
from registry.health.routes import Route, Routes
from registry.models.entry import ModelEntry
from registry.selection.demand import Demand
from registry.selection.plan import Candidate, Plan
from registry.selection.scope import CallScope
from registry.stores.contract import Reservation
from registry.usage.writer import UsageWriter

Outcome = ProviderError | bool
"""True for an answer, the server's error, or False for an end that says nothing about the server."""

_GRACE_SECONDS = 30
_LONG_JOB_SECONDS = 900


class AttemptReservation:
    """One candidate's way through the guards, and what it holds once it has passed them."""

    tried: frozenset[int] = frozenset()
    """The servers that this round has already used."""
    last_resort = False
    stand_in: ModelEntry | None = None
    """Takes the model's place before the guards, where an advisor has its answer already."""

    route: Route
    lease: ServerLease | None = None
    price: Price | None = FREE
    caps: Mapping[str, int | None] = {}
    under_budget = False
    made_at = 0.0
    stored: Reservation | None = None

    def __init__(
        self,
        plan: Plan,
        candidate: Candidate,
        context: ExecutionContext,
        demand: Demand,
        scope: CallScope | None,
    ) -> None:
        self.plan = plan
        self.candidate = candidate
        self.context = context
        self.demand = demand
        self.scope = scope


class Guard:
    """One reason to pass a candidate over. One that also takes something overrides `reserve`."""

    reads_store = False

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        raise NotImplementedError

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        return self.check(attempt)


class ConfigurationGuard(Guard):
    """Unknown, unavailable, not local or not allowed. The plan has worked these out already."""

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        return attempt.candidate.refusal


class ScopeGuard(Guard):
    """A pipeline run that has left a model does not go back to it."""

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        reason = attempt.scope and attempt.scope.passes_over(attempt.plan, attempt.candidate)
        return Refusal("switched", reason) if reason else None


class CapabilityGuard(Guard):
    """Tools, images and the context window."""

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        return attempt.demand.refusal()


class HealthGuard(Guard):
    """Breakers and cooldowns. It reserves a place on one of the model's servers."""

    def __init__(self, routes: Routes, health: HealthBoard) -> None:
        self._routes = routes
        self._health = health

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        attempt.route = self._routes.of(attempt.stand_in or attempt.candidate.entry)
        return self._health.refusal(attempt.route.pool, attempt.plan.snapshot.settings.breaker)

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        attempt.route = self._routes.of(attempt.stand_in or attempt.candidate.entry)
        settings = attempt.plan.snapshot.settings.breaker
        lease = self._health.acquire(attempt.route.pool, settings, attempt.tried, attempt.last_resort)
        if isinstance(lease, Refusal):
            return lease
        attempt.lease = lease
        return None

    def release(self, attempt: AttemptReservation, outcome: Outcome) -> None:
        if attempt.lease:
            self._health.release(attempt.lease, attempt.plan.snapshot.settings.breaker, outcome)


class LimitGuard(Guard):
    """Budgets and rate limits. It reserves the attempt's worst case in the store."""

    reads_store = True

    def __init__(self, prices: Prices, meter: Meter, usage_writer: UsageWriter, clock: Clock) -> None:
        self._prices = prices
        self._meter = meter
        self._usage_writer = usage_writer
        self._clock = clock

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        needed = self._needed(attempt)
        return self._meter.check(needed) if isinstance(needed, Reservation) else needed

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        if not isinstance(needed := self._needed(attempt), Reservation):
            return needed
        # Kept before the store answers, so that a call which is cancelled meanwhile gives it back.
        attempt.stored = needed
        if refusal := await driver.query(self._meter.admit, needed):
            attempt.stored = None
        return refusal

    def release(self, attempt: AttemptReservation, driver: Driver, nanos: int, tokens: int) -> None:
        if stored := attempt.stored:
            driver.defer(self._meter.settle, stored, nanos if stored.caps else 0, tokens)
        if nanos and not attempt.under_budget:
            month = month_of(attempt.made_at, attempt.plan.snapshot.zone)
            self._usage_writer.count_spend(month, attempt.caps, nanos)

    def _needed(self, attempt: AttemptReservation) -> Reservation | Refusal | None:
        """What the store must hold for this attempt; `None` where no budget or limit binds it."""
        plan, route, demand = attempt.plan, attempt.route, attempt.demand
        attempt.made_at = now = self._clock.now()
        attempt.price = price = self._prices.of(route.entry)
        if price is not FREE:
            attempt.caps = caps_for(plan.snapshot, route.entry, attempt.context.allowance)
            attempt.under_budget = any(cap is not None for cap in attempt.caps.values())
        under_budget = attempt.under_budget
        if not (under_budget or route.limits):
            return None
        if under_budget and price is None:
            return Refusal("budget", f"it {NEEDS_PRICE}")
        worst, expected_tokens = demand.forecast(route, under_budget)
        margin = _LONG_JOB_SECONDS if demand.outlasts_timeout else _GRACE_SECONDS
        return Reservation(
            id=new_id(),
            at=now,
            expires_at=now + plan.policy.timeout + margin,
            month=month_of(now, plan.snapshot.zone),
            nanos=price.worst_nanos(worst) if price and under_budget else 0,
            caps=attempt.caps if under_budget else {},
            tokens=expected_tokens,
            limits=route.limits,
        )


class Guards:
    """Every candidate passes these, in this order."""

    def __init__(self, health: HealthGuard, limits: LimitGuard) -> None:
        self._health = health
        self._limits = limits
        self._in_order = (ConfigurationGuard(), ScopeGuard(), CapabilityGuard(), health, limits)

    def check(self, attempt: AttemptReservation, *, with_store: bool = True) -> Refusal | None:
        """Takes nothing. With the store, it may block."""
        for guard in self._in_order:
            if (with_store or not guard.reads_store) and (refusal := guard.check(attempt)):
                return refusal
        return None

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        """Takes all that the attempt needs, or nothing. What it took goes back through `release`."""
        try:
            for guard in self._in_order:
                if refusal := await guard.reserve(attempt, driver):
                    self._health.release(attempt, False)
                    return refusal
        except BaseException:
            self.release(attempt, driver, False, 0, 0)
            raise
        return None

    def release(
        self, attempt: AttemptReservation, driver: Driver, outcome: Outcome, nanos: int, tokens: int
    ) -> None:
        self._health.release(attempt, outcome)
        self._limits.release(attempt, driver, nanos, tokens)
