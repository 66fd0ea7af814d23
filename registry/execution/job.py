"""What the attempt loop needs of the work that it tries on one candidate after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from registry.core.errors import ProviderError, RegistryError
from registry.core.ports import Deadline, Driver
from registry.core.reply import StreamEvent, Usage
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.selection.demand import Demand
from registry.selection.plan import CallPolicy, Candidate, Plan


class AttemptTimer:
    """How long one attempt may wait: each wait has its own limit, and none passes the call's."""

    __slots__ = ("deadline", "policy")

    def __init__(self, call_deadline: Deadline, policy: CallPolicy) -> None:
        self.deadline = Deadline(call_deadline.clock, call_deadline.at)
        self.policy = policy

    def allow(self, seconds: float) -> None:
        deadline = self.deadline
        deadline.at = min(deadline.clock.monotonic() + seconds, deadline.latest)


class Exchange(Protocol):
    """One attempt's dealings with one model."""

    adjustments: tuple[str, ...]
    billable: bool
    """The model may have begun to work."""
    whole: bool
    """It was read to its end, so no more can be billed than was seen."""

    def usage(self, generous: bool) -> Usage:
        """As reported, or else estimated: roughly, or if `generous` from above."""

    async def read(self, driver: Driver, server: int, timer: AttemptTimer) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` once the answer is accepted."""

    def close(self) -> None: ...


class Work(Demand, Protocol):
    """One attempt's own copy of the job. Only the job reads its results, once the loop hands it back."""

    stand_in: ModelEntry | None
    """Set where an advisor has this model's answer already, so that no server or budget is needed."""

    def exchange(self, route: Route, under_budget: bool) -> Exchange: ...


class Job(Protocol):
    """A chat or a batch of embeddings: what a call keeps from one attempt to the next."""

    operation: str
    finish_reason: str | None
    counts: dict[str, int]
    """For the ledger."""

    @property
    def notes(self) -> dict[str, Any]:
        """For the reply's metadata."""

    async def prepare(self, plan: Plan, candidate: Candidate) -> Work: ...

    def deliver(self, work: Any, events: Sequence[StreamEvent]) -> None:
        """The caller is about to see these."""

    def answered(self, work: Any) -> None: ...

    def ended_early(self, work: Any, error: ProviderError | None) -> None:
        """An attempt has failed, or with no error the caller has left."""

    def can_mend(self, work: Any, error: ProviderError, route: Route) -> bool:
        """Whether the same model deserves another go at once, with a request changed to suit it."""

    def recover(self, work: Any, error: ProviderError, policy: CallPolicy) -> bool:
        """Gets ready for another attempt, or says that what the caller has seen rules one out."""

    def final_error(self, error: RegistryError) -> RegistryError: ...
