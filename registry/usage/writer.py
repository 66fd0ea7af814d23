"""Does the store's work that no call waits for: the ledger, spend under no cap, and shared breakers."""

from __future__ import annotations

import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial

from registry.budget.meter import Meter
from registry.core.errors import StoreError
from registry.core.forking import reset_after_fork
from registry.core.ledger import CallRecord
from registry.health.board import HealthBoard
from registry.stores.contract import Store

log = logging.getLogger("modelreg")

FLUSH_SECONDS = 0.5
MAX_WAITING_RECORDS = 200_000
"""While the store is down. Past it the oldest records are dropped; spend never is."""
_BATCH = 1000
"""What a store writes in one atomic step."""


class UsageWriter:
    """Writes call records and spend in batches, on a thread of its own."""

    def __init__(self, store: Store, meter: Meter, health: HealthBoard) -> None:
        self._store = store
        self._meter = meter
        self._health = health
        self._failing = False
        self.after_fork()
        reset_after_fork(self)

    def record(self, record: CallRecord) -> None:
        self._records.append(record)
        if not self._running:
            self._start()

    def count_spend(self, month: str, scopes: Iterable[str], nanos: int) -> None:
        self._charges.append((month, scopes, nanos))

    def flush(self) -> None:
        """Writes all that waits. What the store does not take is kept for the next time."""
        with self._flushing:
            try:
                self._write_all()
                self._health.exchange_cooldowns(self._store.share_cooldowns)
                self._meter.settle_owed()
                self._failing = self._meter.owes
            except StoreError as error:
                if self._failed_write and not self._failing:
                    log.warning("Usage is kept in memory until the store is back: %s", error)
                self._failing = self._failed_write is not None or self._meter.owes

    def after_fork(self) -> None:
        """What waits at a fork is the parent's to write."""
        self._records: deque[CallRecord] = deque(maxlen=MAX_WAITING_RECORDS)
        self._charges: deque[tuple[str, Iterable[str], int]] = deque()
        self._unwritten: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._failed_write: Callable[[], None] | None = None
        self._flushing = threading.RLock()
        self._starting = threading.RLock()
        self._running = False

    def _start(self) -> None:
        with self._starting:
            if not threading.main_thread().is_alive():
                self.flush()
            elif not self._running:
                self._running = True
                threading.Thread(target=self._run, name="modelreg-ledger", daemon=False).start()

    def _run(self) -> None:
        """No daemon, so exit waits for the last write. `atexit` would miss multiprocessing's children."""
        main = threading.main_thread()
        try:
            while True:
                main.join(FLUSH_SECONDS)
                busy = bool(self._records)
                self.flush()
                if not main.is_alive() or not (busy or self._failing):
                    break
        finally:
            self._running = False
        if self._records and not self._failing:
            self._start()

    def _write_all(self) -> None:
        for _ in range(len(self._charges)):
            month, scopes, nanos = self._charges.popleft()
            totals = self._unwritten[month]
            for scope in scopes:
                totals[scope] += nanos
        if self._failed_write:
            self._write(self._failed_write)
        for month in list(self._unwritten):
            self._write(partial(self._store.add_spend, month, self._unwritten.pop(month)))
        waiting = len(self._records)
        for start in range(0, waiting, _BATCH):
            batch = [self._records.popleft() for _ in range(min(_BATCH, waiting - start))]
            self._write(partial(self._store.append_calls, batch))

    def _write(self, write: Callable[[], None]) -> None:
        """A write that failed may have landed, so it is repeated just as it was, which the store can tell."""
        self._failed_write = write
        write()
        self._failed_write = None
