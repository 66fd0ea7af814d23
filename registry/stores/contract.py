"""The contract of the state store. Amounts are nanos, and times are seconds since the epoch.

Each operation is atomic across threads and processes, may block, and raises only `StoreError`.
An `add_spend` or `append_calls` that failed counts once if it is the next of those two to be tried.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from registry.core.ledger import Ledger
from registry.core.limits import RateLimit
from registry.stores.cache import CacheStore

ALERT_PERCENTS = (80, 100)


class Reservation(Struct, frozen=True):
    """The worst case of one attempt."""

    id: str
    at: float
    expires_at: float
    """If still unsettled by then, it counts as spent in full and frees its place among concurrent calls."""
    month: str
    nanos: int
    caps: Mapping[str, int | None]
    """Each scope that the cost counts toward, with its monthly cap if it has one."""
    tokens: int
    limits: tuple[RateLimit, ...]


class Denial(Struct, frozen=True):
    """The store's reason to refuse a reservation."""

    cause: Literal["budget", "rate_limit"]
    scope: str
    retry_after: float | None
    """`None` where waiting cannot help; 0 where it depends on calls in flight, whose end is unknown."""


class BudgetAlert(Struct, frozen=True):
    """Given once for each scope, month, cap and percent, to one process."""

    scope: str
    month: str
    percent: int
    spent_nanos: int
    cap_nanos: int


class Spend(Struct, frozen=True):
    """What a scope has spent, and what calls in flight have reserved."""

    spent_nanos: int = 0
    reserved_nanos: int = 0


class StoredDocument(Struct, frozen=True):
    """A stored value, with the number of times that it was written."""

    revision: int
    content: bytes


class Store(Ledger, Protocol):
    """The state that processes share: spend, limits, cooldowns, checkpoints and the ledger."""

    @property
    def cache(self) -> CacheStore: ...

    def check(self, reservation: Reservation) -> Denial | None:
        """What `admit` would decide now. It takes nothing, and gives no alert."""

    def admit(self, reservation: Reservation) -> tuple[Denial | None, Sequence[BudgetAlert]]:
        """Takes the reservation whole, or nothing of it.

        A cap that settled spend alone leaves too small for the reservation alerts at 100%, provided
        that 80% of it is spent: worst cases are reserved, so spend seldom meets a cap exactly.
        """

    def settle(self, reservation: Reservation, nanos: int, tokens: int) -> Sequence[BudgetAlert]:
        """Replaces the reservation's worst case with what was used, also after it has expired.

        Does nothing for a reservation that was never admitted or is settled already.
        """

    def add_spend(self, month: str, nanos_by_scope: Mapping[str, int]) -> None:
        """Counts what was spent under no cap, so that a cap set later in the month starts right."""

    def spend(self, month: str, now: float) -> Mapping[str, Spend]: ...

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
