"""The guards that every candidate passes. Calls reserve through them; the strategy and `explain` check.

In order:
1. the configuration: a model that is unknown, unavailable, not local or not allowed;
2. the code around the call: a pipeline run does not go back to a model that it has left;
3. capabilities: tools, images, documents and the context window;
4. health: breakers and cooldowns;
5. budgets and rate limits.

The last two take something, which `release` gives back.
"""

from __future__ import annotations

from registry.core.errors import ProviderError
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.reply import NO_USAGE, Usage
from registry.core.tokens import has_pdf
from registry.health.board import HealthBoard
from registry.health.routes import Routes
from registry.models.entry import ModelEntry
from registry.selection.attempt_reservation import AttemptReservation
from registry.selection.demand import ChatDemand
from registry.selection.limit_guard import LimitGuard

Outcome = ProviderError | bool
"""True for an answer, the server's error, or False for an end that says nothing about the server."""


class Guards:
    """Says why a candidate must be passed over, or reserves all that its attempt needs."""

    def __init__(self, routes: Routes, health: HealthBoard, limits: LimitGuard) -> None:
        self._routes = routes
        self._health = health
        self._limits = limits

    def check(self, attempt: AttemptReservation, *, with_store: bool = True) -> Refusal | None:
        """Takes nothing. With the store, it may block."""
        return (
            self._check_model(attempt)
            or self._health.refusal(attempt.route.pool, attempt.plan.snapshot.settings.breaker)
            or (self._limits.check(attempt) if with_store else None)
        )

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        """Takes all that the attempt needs, or nothing."""
        try:
            refusal = (
                self._check_model(attempt)
                or self._take_server(attempt)
                or await self._limits.reserve(attempt, driver)
            )
        except BaseException:
            self.release(attempt, driver)
            raise
        if refusal:
            self.release(attempt, driver)
        return refusal

    def release(
        self,
        attempt: AttemptReservation,
        driver: Driver,
        outcome: Outcome = False,
        nanos: int = 0,
        usage: Usage = NO_USAGE,
    ) -> None:
        if attempt.lease:
            self._health.release(attempt.lease, attempt.plan.snapshot.settings.breaker, outcome)
        if attempt.stored or nanos:
            self._limits.release(attempt, driver, nanos, usage)

    def _check_model(self, attempt: AttemptReservation) -> Refusal | None:
        """The first three guards. An attempt that passes them gets its route."""
        candidate, demand = attempt.candidate, attempt.demand
        if candidate.refusal:
            return candidate.refusal
        if attempt.scope and (reason := attempt.scope.passes_over(attempt.plan, candidate)):
            return Refusal("switched", reason)
        if (
            isinstance(demand, ChatDemand)
            and has_pdf(demand.request)
            and not self._reads_pdfs(candidate.entry)
        ):
            return Refusal("capability", "it reads only text documents, and no PDF or other file")
        if refusal := demand.refusal():
            return refusal
        attempt.route = self._routes.of(demand.stand_in or candidate.entry)
        return None

    def _reads_pdfs(self, entry: ModelEntry) -> bool:
        if entry.capabilities.documents is False:
            return False
        route = self._routes.of(entry)
        return route.link is None or route.link.codec.takes_documents(route.target)

    def _take_server(self, attempt: AttemptReservation) -> Refusal | None:
        lease = self._health.acquire(
            attempt.route.pool,
            attempt.plan.snapshot.settings.breaker,
            attempt.tried,
            attempt.last_resort,
            attempt.demand.request if isinstance(attempt.demand, ChatDemand) else None,
            attempt.context.user_id,
        )
        if isinstance(lease, Refusal):
            return lease
        attempt.lease = lease
        return None
