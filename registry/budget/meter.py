"""Budgets and rate limits: reserves the worst case in the store before an attempt, and settles after it."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence

from registry.core.context import Allowance
from registry.core.errors import StoreError
from registry.core.forking import reset_after_fork
from registry.core.limits import TOTAL_SCOPE, allowance_scope, model_scope
from registry.core.money import to_nanos, to_usd
from registry.core.observers import BudgetReached, Observers
from registry.core.ports import Clock
from registry.core.refusal import Refusal
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.stores.contract import BudgetAlert, Denial, Reservation, Store

log = logging.getLogger("modelreg")

STORE_COOLDOWN_SECONDS = 1.0
"""After the store fails, calls don't wait for it again for this long."""
_MAX_OWED_SETTLEMENTS = 100_000


def caps_for(snapshot: Snapshot, entry: ModelEntry, allowance: Allowance | None) -> dict[str, int | None]:
    """Every scope that a call's cost counts toward, with its cap if it has one."""
    caps = {TOTAL_SCOPE: snapshot.monthly_nanos, model_scope(entry.id): entry.monthly_nanos}
    for each in allowance.each() if allowance else ():
        scope, usd = allowance_scope(each.name), each.monthly_usd
        stated = (caps.get(scope), None if usd is None else to_nanos(usd))
        caps[scope] = min([cap for cap in stated if cap is not None], default=None)
    return caps


class Meter:
    """Its methods block, so the engine calls them through its driver."""

    def __init__(
        self, store: Store, local_store: Callable[[], Store], clock: Clock, observers: Observers
    ) -> None:
        self._store = store
        self._local_store = local_store
        self._clock = clock
        self._observers = observers
        self._failure: str | None = None
        self._retry_at = 0.0
        self.after_fork()
        reset_after_fork(self)

    def check(self, reservation: Reservation) -> Refusal | None:
        """What `admit` would say now. It takes nothing."""
        try:
            denial = self._store.check(reservation)
        except StoreError as error:
            return Refusal("store", f"its budget cannot be checked: {error}") if reservation.caps else None
        return _refusal(denial, reservation) if denial else None

    def admit(self, reservation: Reservation) -> Refusal | None:
        if self._store_may_answer():
            try:
                return self._admit_to(self._store, reservation)
            except StoreError as error:
                self._note_failure(error)
                # The store may have taken the reservation although its reply was lost.
                self._owed.append((reservation, 0, 0))
        if reservation.caps:
            return Refusal("store", f"its budget cannot be checked: {self._failure}")
        refusal = self._admit_to(self._local_store(), reservation)
        if refusal is None:
            self._admitted_locally.add(reservation.id)
        return refusal

    def settle(self, reservation: Reservation, nanos: int, tokens: int) -> None:
        if reservation.id in self._admitted_locally:
            self._admitted_locally.discard(reservation.id)
            self._local_store().settle(reservation, nanos, tokens)
        elif not (self._store_may_answer() and self._settle(reservation, nanos, tokens)):
            self._owed.append((reservation, nanos, tokens))

    @property
    def owes(self) -> bool:
        return bool(self._owed)

    def settle_owed(self) -> None:
        """Makes up for settlements that an outage held back. Until then they count in full."""
        for _ in range(len(self._owed)):
            owed = self._owed.popleft()
            if not self._settle(*owed):
                self._owed.append(owed)
                return

    def after_fork(self) -> None:
        self._owed: deque[tuple[Reservation, int, int]] = deque(maxlen=_MAX_OWED_SETTLEMENTS)
        self._admitted_locally: set[str] = set()

    def _admit_to(self, store: Store, reservation: Reservation) -> Refusal | None:
        denial, alerts = store.admit(reservation)
        if store is self._store:
            self._failure = None
        self._announce(alerts)
        return _refusal(denial, reservation) if denial else None

    def _settle(self, reservation: Reservation, nanos: int, tokens: int) -> bool:
        try:
            self._announce(self._store.settle(reservation, nanos, tokens))
        except StoreError as error:
            self._note_failure(error)
            return False
        return True

    def _store_may_answer(self) -> bool:
        return self._failure is None or self._clock.monotonic() >= self._retry_at

    def _note_failure(self, error: StoreError) -> None:
        if self._failure is None:
            log.error("Paid calls under a budget are refused until the store is back: %s", error)
        self._failure, self._retry_at = str(error), self._clock.monotonic() + STORE_COOLDOWN_SECONDS

    def _announce(self, alerts: Sequence[BudgetAlert]) -> None:
        for alert in alerts:
            spent, cap = to_usd(alert.spent_nanos), to_usd(alert.cap_nanos)
            log.warning("The %s budget of %s has reached %d%%", alert.month, alert.scope, alert.percent)
            self._observers.notify(BudgetReached(alert.scope, alert.month, alert.percent, spent, cap))


def _refusal(denial: Denial, reservation: Reservation) -> Refusal:
    if denial.cause == "budget":
        cap, worst = (
            to_usd(reservation.caps[denial.scope] or 0).normalize(),
            to_usd(reservation.nanos).normalize(),
        )
        budget = f"the monthly budget ({denial.scope}, ${cap:f})"
        reason = f"{budget} has less left than this call could cost (${worst:f})"
    elif denial.retry_after is None:
        reason = f"the request alone exceeds the tokens a minute of {denial.scope}"
    else:
        reason = f"the rate limit of {denial.scope} is reached"
    return Refusal(denial.cause, reason, denial.retry_after)
