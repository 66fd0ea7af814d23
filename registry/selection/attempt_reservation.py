"""What the guards share: the attempt that they judge, and the shape of a guard."""

from __future__ import annotations

from collections.abc import Mapping

from registry.budget.prices import FREE, Price
from registry.budget.queues import Waiter
from registry.core.context import ExecutionContext
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.reply import NO_USAGE, Usage
from registry.health.board import ServerLease
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.selection.demand import Demand
from registry.selection.plan import Candidate, Plan
from registry.selection.scope import CallScope
from registry.stores.contract import Reservation


class AttemptReservation:
    """One candidate's way through the guards, and what it holds once it has passed them."""

    tried: frozenset[int] = frozenset()
    """The servers that this round has already used."""
    last_resort = False
    waiter: Waiter | None = None
    """The call that it belongs to, if that can wait."""
    stand_in: ModelEntry | None = None
    """Takes the model's place before the guards, where an advisor has its answer already."""

    route: Route
    lease: ServerLease | None = None
    price: Price | None = FREE
    caps: Mapping[str, int] = {}
    worst: Usage = NO_USAGE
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
    """One reason to pass a candidate over. One that also `takes` something has a `reserve` too."""

    takes = reads_store = False

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        raise NotImplementedError

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        raise NotImplementedError
