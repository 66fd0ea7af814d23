"""The contract of the state store. Amounts are nanos, and times are seconds since the epoch.

Each operation is atomic across threads and processes, may block, and raises only `StoreError`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Protocol

from msgspec import Struct

from registry.core.errors import StoreError
from registry.core.ledger import Ledger, Mark
from registry.core.limits import Asker, RateLimit
from registry.stores.audit import AuditStore
from registry.stores.cache import CacheStore
from registry.stores.totals import Cell, Counters

ALERT_PERCENTS = (80, 100)
LOCK_WAIT_SECONDS = 5.0

lock_wait: ContextVar[float] = ContextVar("modelreg_lock_wait", default=LOCK_WAIT_SECONDS)


@contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """How long each operation inside waits for another process's lock, to within a tenth of a second."""
    token = lock_wait.set(seconds)
    try:
        yield
    finally:
        lock_wait.reset(token)


class StoreAwayError(StoreError):
    """The store does not answer now, but may in a moment, as after a restart or a failover."""


class StoreBusyError(StoreAwayError):
    """Another process held the lock for too long. Nothing was changed."""


class ForgetfulStoreError(StoreError):
    """The store is set up so that a crash would reset every budget."""


class Reservation(Struct, frozen=True, gc=False):
    """The worst case of one attempt."""

    id: str
    at: float
    expires_at: float
    """If still unsettled by then, it counts as spent in full."""
    month: str
    nanos: int
    caps: Mapping[str, int]
    """The budgets that it must fit, by scope."""
    tokens: int
    limits: tuple[RateLimit, ...]
    least_nanos: int | None = None
    """The least that the attempt could make do with, where it can ask for a shorter answer."""
    holder: str = ""
    """Its process. When that one's lease lapses, the reservation expires early."""
    asker: Asker = Asker()


class QueueHead(Struct, frozen=True):
    """The first call in one process's queue, and how many wait there since when."""

    asker: Asker
    tokens: int
    interactive_calls: int
    background_calls: int
    since: float


class QueueState(Struct, frozen=True):
    """The calls of all processes that wait for one `rate_limit` or `budget`, which is its `kind`."""

    name: str
    kind: str
    interactive: int
    background: int
    longest_wait_ms: int


class Settlement(Struct, frozen=True, gc=False):
    """What an attempt used."""

    reservation: Reservation
    nanos: int
    tokens: int


class Denial(Struct, frozen=True):
    """The store's reason to refuse a reservation."""

    cause: Literal["budget", "rate_limit"]
    scope: str
    retry_after: float | None
    """`None` where waiting cannot help; 0 where it depends on calls in flight, whose end is unknown."""
    left_nanos: int | None = None
    """What the budget has not spent, where that is too little for `nanos` but enough for `least_nanos`."""


class BudgetAlert(Struct, frozen=True):
    """Given once for each scope, month, cap and percent, to one process."""

    scope: str
    month: str
    percent: int
    spent_nanos: int
    cap_nanos: int


Step = Reservation | Settlement
StepResult = tuple[Denial | None, Sequence[BudgetAlert]]


class BudgetNote(Struct, frozen=True):
    """A cap as calls last met it. Reports have no other way to know those that are set in code."""

    cap_nanos: int
    refused_at: float | None = None


class Spend(Struct, frozen=True):
    """What a scope has spent, and what calls in flight have reserved."""

    spent_nanos: int = 0
    reserved_nanos: int = 0


class StoredDocument(Struct, frozen=True):
    """A stored value, with the number of times that it was written."""

    revision: int
    content: bytes


class Store(Ledger, Protocol):
    """The state that processes share: spend, limits, cooldowns, checkpoints, ledger and audit."""

    @property
    def cache(self) -> CacheStore: ...

    @property
    def audit(self) -> AuditStore: ...

    def day_cells(self, day: int) -> Mapping[Cell, Counters]:
        """The totals of a `day_period`. They lack the calls that were stored under another time zone."""

    def day_users(
        self, day: int, cells: Collection[Cell], user: str | None
    ) -> Iterator[tuple[Cell, str, Counters]]:
        """That day's totals of these cells for each user, or for one."""

    def check(self, reservation: Reservation) -> Denial | None:
        """What `apply` would decide now. It takes nothing, and gives no alert."""

    def apply(self, steps: Sequence[Step]) -> Sequence[StepResult]:
        """Admits and settles in order, with one commit for all.

        A reservation is taken whole or not at all. A cap that settled spend alone leaves too small for it
        alerts at 100%, provided that 80% is spent: worst cases are reserved, so spend seldom meets a cap.

        A settlement replaces the worst case with what was used, also after it has expired. It does
        nothing for a reservation that was never admitted or is settled already.
        """

    def renew(self, holder: str, slots: Sequence[Reservation], now: float) -> None:
        """Extends a process's lease, and those on the slots of these reservations unless they are settled."""

    def share_queues(self, holder: str, heads: Mapping[str, QueueHead | None], now: float) -> None:
        """Sets or ends a process's place in these queues. At a rate limit, those behind leave it room."""

    def queues(self, now: float) -> Sequence[QueueState]:
        """Those in which calls wait, with the longest wait first."""

    def require_durable(self) -> None:
        """Raises `ForgetfulStoreError`, with the fix, unless budgets and audit records are safe here."""

    def add_spend(self, month: str, nanos_by_scope: Mapping[str, int], mark: Mark | None = None) -> None:
        """Counts what was spent under no cap, so that a cap set later in the month starts right."""

    def spend(self, month: str, now: float, scopes: Sequence[str]) -> Mapping[str, Spend]:
        """Those of these scopes that have spent or reserved anything."""

    def note_budgets(self, month: str, notes: Mapping[str, BudgetNote]) -> None:
        """A note without `refused_at` keeps the earlier one's, if its cap is the same."""

    def budget_notes(self, month: str, names: Sequence[str] | None) -> Mapping[str, BudgetNote]:
        """Those with these names, or else all."""

    def share_cooldowns(self, cooldowns: Mapping[str, float], now: float) -> Mapping[str, float]:
        """Publishes when servers' cooldowns end (the later time wins), and returns those not yet over."""

    def read_document(self, key: str) -> StoredDocument | None: ...

    def write_document(self, key: str, content: bytes, revision: int) -> bool:
        """Writes revision + 1 durably, if the stored one is still `revision` (0: there is none)."""

    def document_keys(self, prefix: str) -> Sequence[str]:
        """Sorted."""

    def delete_documents(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None:
        """Frees connections. A later operation opens them again."""
