"""What the attempt loop needs of the work that it tries on one candidate after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from registry.core.errors import ProviderError, RegistryError
from registry.core.ports import Deadline, Driver
from registry.core.refusal import Refusal
from registry.core.reply import StreamEvent, Usage
from registry.health.routes import Route
from registry.selection.plan import CallPolicy, Candidate


class AttemptTimer:
    """How long one attempt may wait: each wait has its own limit, and none passes the call's."""

    __slots__ = ("call_ends_at", "deadline", "policy")

    def __init__(self, deadline: Deadline, policy: CallPolicy, call_ends_at: float) -> None:
        self.deadline = deadline
        self.policy = policy
        self.call_ends_at = call_ends_at

    def allow(self, seconds: float) -> None:
        self.deadline.at = min(self.deadline.clock.monotonic() + seconds, self.call_ends_at)


class Exchange(Protocol):
    """One attempt's dealings with one model."""

    adjustments: tuple[str, ...]
    billable: bool
    """The model may have begun to work."""
    whole: bool
    """It was read to its end, so no more can be billed than was seen."""

    def forecast(self) -> tuple[Usage, int]:
        """The most that it can use, for budgets; and the tokens to expect, for rate limits."""

    def usage(self, generous: bool) -> Usage:
        """As reported, or else estimated: roughly, or if `generous` from above."""

    async def read(self, driver: Driver, server: int, limits: AttemptTimer) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` once the job has accepted the answer."""

    def close(self) -> None: ...


class Job(Protocol):
    operation: str
    finish_reason: str | None
    notes: dict[str, Any]
    """For the reply's metadata."""

    def refusal(self, candidate: Candidate) -> Refusal | None:
        """Why this model cannot do this job."""

    def exchange(self, candidate: Candidate, route: Route, under_budget: bool) -> Exchange: ...

    def can_mend(self, error: ProviderError, candidate: Candidate, route: Route) -> bool:
        """Whether the same model deserves another go at once, with a request changed to suit it."""

    def recover(self, error: ProviderError, candidate: Candidate, policy: CallPolicy) -> bool:
        """Gets ready for another attempt, or says that what the caller has seen rules one out."""

    def final_error(self, error: RegistryError) -> RegistryError: ...
