"""Budgets and rate limits: reserves the worst case in the store before an attempt, and settles after it."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC
from functools import lru_cache
from math import inf
from threading import RLock
from typing import TypeVar

from msgspec import Struct

from registry.budget.leases import Lease
from registry.budget.queues import WaitQueues, queues_of
from registry.core.clock import Clock
from registry.core.errors import StoreError
from registry.core.forking import lazy_property, reset_after_fork
from registry.core.limits import TOTAL_SCOPE, USER_PREFIX, split_day
from registry.core.money import month_of, to_usd
from registry.core.observers import BudgetReached, Observers
from registry.core.ports import Driver
from registry.stores.contract import (
    BudgetAlert,
    Denial,
    ForgetfulStoreError,
    Reservation,
    Settlement,
    Step,
    Store,
    StoreAwayError,
    StoreBusyError,
    waiting_at_most,
)

T = TypeVar("T")
log = logging.getLogger("modelreg")

STORE_COOLDOWN_SECONDS = 1.0
"""After the store fails, calls don't wait for it again for this long."""
_MAX_OWED_SETTLEMENTS = 100_000
_STEPS_A_COMMIT = 256

Verdict = Denial | StoreError | None
"""Why a reservation was not taken, if it was not."""


class _Pending(Struct):
    """A step on its way to the store, and then how it went."""

    step: Step
    done: bool = False
    verdict: Verdict = None
    alerts: Sequence[BudgetAlert] = ()


class Meter:
    """Takes and settles reservations. All that wait when the store comes free go in one commit."""

    def __init__(
        self, store: Store, local_store: Callable[[], Store], clock: Clock, observers: Observers
    ) -> None:
        self._store = store
        self._local_store = local_store
        self._clock = clock
        self._observers = observers
        self.lease = Lease(store, clock)
        self.queues = WaitQueues(store, self.lease, clock)
        self._failure: StoreError | None = None
        self._retry_at = 0.0
        self._durable = False
        self._probed: tuple[float, str | None] = -inf, None
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._lock = RLock()
        self._committing = False
        self._owed: deque[Settlement] = deque(maxlen=_MAX_OWED_SETTLEMENTS)
        self._admitted_locally: set[str] = set()

    def check(self, reservation: Reservation) -> Verdict:
        """What `admit` would say now. It takes nothing, and blocks."""
        try:
            if reservation.caps:
                self._store.require_durable()
            return self._store.check(reservation)
        except StoreError as error:
            return error

    def store_problem(self) -> str | None:
        """Why the store can't be used, if it can't. It blocks, and asks the store once a second at most."""
        until, problem = self._probed
        # Damage may lie where only a reservation meets it.
        if type(self._failure) is StoreError and self._clock.monotonic() < self._retry_at:
            return str(self._failure)
        if self._clock.monotonic() >= until:
            now, problem = self._clock.now(), None
            try:
                with waiting_at_most(STORE_COOLDOWN_SECONDS):
                    self._store.check(
                        Reservation("", now, now, month_of(now, UTC), 1, {TOTAL_SCOPE: 0}, 0, ())
                    )
            except StoreError as error:
                problem = str(error)
            self._probed = self._clock.monotonic() + STORE_COOLDOWN_SECONDS, problem
        return problem

    async def admit(self, reservation: Reservation, driver: Driver) -> Verdict:
        """Waits only a moment for another process's lock, and then gives a `StoreBusyError`."""
        self._pending.append(pending := _Pending(reservation))
        await driver.query(self._finish, pending)
        return pending.verdict

    def admit_locally(self, reservation: Reservation) -> Denial | None:
        """Without the store, each process keeps the rate limits by itself."""
        self._local_lease.renew_if_late()
        [(denial, _)] = self._local_store().apply([reservation])
        if denial is None:
            self._admitted_locally.add(reservation.id)
            self._local_lease.hold(reservation)
        return denial

    def settle(self, settlement: Settlement, driver: Driver) -> None:
        reservation = settlement.reservation
        if reservation.id in self._admitted_locally:
            self._admitted_locally.discard(reservation.id)
            self._local_lease.release(reservation)
            self._local_store().apply([settlement])
            self.queues.wake(queues_of(reservation))
        else:
            self._pending.append(pending := _Pending(settlement))
            driver.defer(self._finish, pending)

    @property
    def owes(self) -> bool:
        return bool(self._owed)

    def settle_owed(self) -> None:
        """Makes up for settlements that an outage held back. Until then they count in full."""
        if self._pending:
            self._commit_through(None)
        while owed := take(self._owed, _STEPS_A_COMMIT):
            try:
                self.settle_late(owed)
            except StoreError:
                self._owed.extend(owed)
                return

    def settle_late(self, settlements: Sequence[Settlement]) -> None:
        """Raises `StoreError`. One that the store has already does nothing."""
        results = self._store.apply(settlements) if settlements else ()
        for settlement, (_, alerts) in zip(settlements, results, strict=True):
            self.queues.wake(queues_of(settlement.reservation))
            self._announce(alerts)

    @lazy_property
    def _local_lease(self) -> Lease:
        return Lease(self._local_store(), self._clock)

    def _finish(self, pending: _Pending) -> None:
        if not pending.done:
            self._commit_through(pending)
        # Outside the lock, since an observer may make a call of its own.
        if pending.alerts:
            self._announce(pending.alerts)

    def _commit_through(self, last: _Pending | None) -> None:
        with self._lock:
            # The garbage collector can close a stream in mid-commit. Its settlement waits for the next one.
            if self._committing:
                return
            self._committing = True
            try:
                while self._pending and not (last and last.done):
                    self._commit()
            finally:
                self._committing = False

    def _commit(self) -> None:
        batch = take(self._pending, _STEPS_A_COMMIT)
        try:
            if self._failure is not None and self._clock.monotonic() < self._retry_at:
                self._fail(batch, self._failure)
                return
            with waiting_at_most(0):
                self._apply(batch if self._durable else self._without_unsafe_budgets(batch))
        except StoreBusyError as busy:
            # The steps behind these would each meet the same lock in turn.
            self._fail([*batch, *take(self._pending, len(self._pending))], busy)
        except BaseException as error:
            # The store may have taken the reservations although its reply was lost.
            self._owed.extend([Settlement(p.step, 0, 0) for p in batch if isinstance(p.step, Reservation)])
            failure = (StoreAwayError if isinstance(error, StoreAwayError) else StoreError)(str(error))
            self._fail(batch, failure)
            if not isinstance(error, StoreError):
                raise
            if self._failure is None:
                log.error("Paid calls under a budget can't be made until the store is back: %s", error)
            self._failure, self._retry_at = failure, self._clock.monotonic() + STORE_COOLDOWN_SECONDS

    def _without_unsafe_budgets(self, batch: list[_Pending]) -> list[_Pending]:
        """A store that could forget a budget refuses budgets alone, and goes on keeping rate limits."""
        budgeted = [each for each in batch if isinstance(each.step, Reservation) and each.step.caps]
        try:
            if budgeted:
                self._store.require_durable()
                self._durable = True
        except ForgetfulStoreError as error:
            _log_once(str(error))
            self._fail(budgeted, error)
        return [each for each in batch if not each.done]

    def _apply(self, batch: list[_Pending]) -> None:
        self.lease.renew_if_late()
        results = self._store.apply([each.step for each in batch])
        self._failure = None
        for pending, (denial, alerts) in zip(batch, results, strict=True):
            step = pending.step
            if isinstance(step, Settlement):
                self.lease.release(step.reservation)
                if self.queues:
                    self.queues.wake(queues_of(step.reservation))
            elif not denial:
                self.lease.hold(step)
            pending.verdict, pending.alerts, pending.done = denial, alerts, True

    def _fail(self, batch: list[_Pending], error: StoreError) -> None:
        for pending in batch:
            if pending.done:
                continue
            if isinstance(pending.step, Settlement):
                self.lease.release(pending.step.reservation)
                self._owed.append(pending.step)
            pending.verdict, pending.done = error, True

    def _announce(self, alerts: Sequence[BudgetAlert]) -> None:
        for alert in alerts:
            day, scope = split_day(alert.scope)
            whose = "a user" if scope.startswith(USER_PREFIX) else scope
            refuses = alert.percent == 100 and alert.spent_nanos < alert.cap_nanos
            news = "has too little left for a call" if refuses else f"has reached {alert.percent}%"
            log.warning("The %s budget of %s %s", day or alert.month, whose, news)
            spent, cap = to_usd(alert.spent_nanos), to_usd(alert.cap_nanos)
            self._observers.notify(BudgetReached(scope, alert.month, alert.percent, spent, cap, day))


@lru_cache(8)
def _log_once(problem: str) -> None:
    log.error("Paid calls under a budget are refused: %s", problem)


def take(items: deque[T], most: int) -> list[T]:
    """The first items of a queue that other threads use too."""
    taken: list[T] = []
    try:
        while items and len(taken) < most:
            taken.append(items.popleft())
    except IndexError:  # Another thread took the last.
        pass
    return taken
