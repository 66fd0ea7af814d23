"""The attempt that the guards judge, and what they have reserved for it."""

from __future__ import annotations

from collections.abc import Mapping

from registry.budget.prices import FREE, Price
from registry.budget.queues import Waiter
from registry.core.context import ExecutionContext
from registry.core.reply import NO_USAGE, Usage
from registry.health.board import ServerLease
from registry.health.routes import Route
from registry.selection.demand import Demand
from registry.selection.plan import Candidate, Plan
from registry.selection.scope import CallScope
from registry.stores.contract import Reservation


class AttemptReservation:
    """One candidate's way through the guards, and what it holds once it has passed them."""

    tried: frozenset[int] = frozenset()
    """The servers that this round has already used."""
    last_resort = False
    """No other candidate is left, so it may probe a server whose breaker is open."""
    waiter: Waiter | None = None
    """The call that it belongs to, if that can wait."""

    # Set by the guards.
    route: Route
    lease: ServerLease | None = None
    price: Price | None = FREE
    caps: Mapping[str, int] = {}
    """The budgets that bind it, in nanos by scope."""
    worst: Usage = NO_USAGE
    """The most that it can use, under a budget."""
    made_at = 0.0
    stored: Reservation | None = None
    """What the store holds for it, until that is settled."""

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
