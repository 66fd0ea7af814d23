"""What the attempt loop needs of the work that it tries on one candidate after another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from registry.advisors.attempt import ModelAttempt
from registry.advisors.chain import AdvisedCall
from registry.core.errors import ProviderError, RegistryError
from registry.core.ports import Deadline, Driver
from registry.core.reply import StreamEvent, Usage
from registry.health.routes import Route
from registry.selection.demand import Demand
from registry.selection.plan import CallPolicy, Candidate, Plan

if TYPE_CHECKING:
    from registry.execution.review import AnswerReview


class AttemptTimer(Deadline):
    """One attempt's deadline. Each wait moves it by that wait's own limit, and never past the call's."""

    __slots__ = ("_of_call", "_policy")

    def __init__(self, of_call: Deadline, policy: CallPolicy) -> None:
        self.clock = of_call.clock
        self.at = self.latest = of_call.at
        self._of_call = of_call
        self._policy = policy

    def remaining(self) -> float:
        # Another thread may end either deadline, even just as this one moves `at`.
        return min(self.at, self.latest, self._of_call.latest) - self.clock.monotonic()

    def restart(self, *, for_first_token: bool = False) -> None:
        """Allows the configured timeout from now."""
        self.allow(self._policy.first_token_timeout if for_first_token else self._policy.timeout)

    def allow(self, seconds: float) -> None:
        self.at = min(self.clock.monotonic() + seconds, self.latest)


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

    begun: bool
    """Some of the answer has come, whether or not the caller has seen it."""
    advised: ModelAttempt | None

    def exchange(self, route: Route, under_budget: bool) -> Exchange: ...


class Job(ABC):
    """A chat or a batch of embeddings: what a call keeps from one attempt to the next."""

    operation: str
    finish_reason: str | None = None
    advice: AdvisedCall | None = None
    review: AnswerReview | None = None
    """Set where a whole answer may yet be refused or escalated."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        """For the ledger."""
        self._notes: dict[str, Any] = {}

    @property
    def notes(self) -> dict[str, Any]:
        """For the reply's metadata."""
        return self._notes

    def note(self, key: str, value: object) -> None:
        self._notes[key] = value

    def count(self, name: str) -> None:
        self.counts[name] = self.counts.get(name, 0) + 1

    @abstractmethod
    async def prepare(self, plan: Plan, candidate: Candidate, is_hedge: bool) -> Work: ...

    @abstractmethod
    def answered(self, work: Any) -> None: ...

    @abstractmethod
    def recover(self, work: Any, error: ProviderError, policy: CallPolicy) -> bool:
        """Gets ready for another attempt, or says that what the caller has seen rules one out."""

    def may_hedge(self, work: Any) -> bool:
        return False

    def can_mend(self, work: Any, error: ProviderError, route: Route) -> bool:
        """Whether the same model deserves another go at once, with a request changed to suit it."""
        return False

    def deliver(self, work: Any, events: Sequence[StreamEvent]) -> None:
        """The caller is about to see these."""
        return

    def ended_early(self, work: Any, error: ProviderError | None) -> None:
        """An attempt has failed, or with no error the caller has left."""
        return

    def final_error(self, error: RegistryError) -> RegistryError:
        return error
