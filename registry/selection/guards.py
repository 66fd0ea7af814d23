"""The one ordered list of guards. Calls reserve through it; `select_model` and `explain` only check."""

from __future__ import annotations

from registry.core.errors import ProviderError
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.reply import NO_USAGE, Usage
from registry.core.tokens import has_pdf
from registry.health.board import HealthBoard
from registry.health.routes import Routes
from registry.selection.attempt_reservation import AttemptReservation, Guard
from registry.selection.demand import ChatDemand
from registry.selection.limit_guard import LimitGuard

__all__ = ["AttemptReservation", "Guards", "HealthGuard", "LimitGuard", "Outcome"]

Outcome = ProviderError | bool
"""True for an answer, the server's error, or False for an end that says nothing about the server."""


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
    """Tools, images, documents and the context window."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        demand, entry = attempt.demand, attempt.candidate.entry
        if isinstance(demand, ChatDemand) and has_pdf(demand.request):
            route = self._routes.of(entry)
            if entry.capabilities.documents is False or (
                route.link and not route.link.codec.takes_documents(route.target)
            ):
                return Refusal("capability", "it reads only text documents, and no PDF or other file")
        return demand.refusal()


class HealthGuard(Guard):
    """Breakers and cooldowns. It reserves a place on one of the model's servers."""

    takes = True

    def __init__(self, routes: Routes, health: HealthBoard) -> None:
        self.routes = routes
        self._health = health

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        attempt.route = self.routes.of(attempt.stand_in or attempt.candidate.entry)
        return self._health.refusal(attempt.route.pool, attempt.plan.snapshot.settings.breaker)

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        attempt.route = self.routes.of(attempt.stand_in or attempt.candidate.entry)
        settings = attempt.plan.snapshot.settings.breaker
        request = attempt.demand.request if isinstance(attempt.demand, ChatDemand) else None
        lease = self._health.acquire(
            attempt.route.pool, settings, attempt.tried, attempt.last_resort, request, attempt.context.user_id
        )
        if isinstance(lease, Refusal):
            return lease
        attempt.lease = lease
        return None

    def release(self, attempt: AttemptReservation, outcome: Outcome) -> None:
        if attempt.lease:
            self._health.release(attempt.lease, attempt.plan.snapshot.settings.breaker, outcome)


class Guards:
    """Every candidate passes these, in this order."""

    def __init__(self, health: HealthGuard, limits: LimitGuard) -> None:
        self._health = health
        self._limits = limits
        self._in_order = (ConfigurationGuard(), ScopeGuard(), CapabilityGuard(health.routes), health, limits)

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
                if refusal := await guard.reserve(attempt, driver) if guard.takes else guard.check(attempt):
                    self._health.release(attempt, False)
                    return refusal
        except BaseException:
            self.release(attempt, driver)
            raise
        return None

    def release(
        self,
        attempt: AttemptReservation,
        driver: Driver,
        outcome: Outcome = False,
        nanos: int = 0,
        usage: Usage = NO_USAGE,
    ) -> None:
        self._health.release(attempt, outcome)
        self._limits.release(attempt, driver, nanos, usage)
