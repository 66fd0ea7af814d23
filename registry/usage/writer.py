"""Does the store's work that no call waits for: the ledger, spend under no cap, and shared breakers."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec import structs

from registry.budget.caps import Charge
from registry.budget.meter import Meter, take
from registry.core.errors import StoreError
from registry.core.forking import reset_after_fork
from registry.core.ledger import CallRecord
from registry.core.limits import CALLER_PREFIXES, USER_PREFIX, split_day
from registry.health.board import HealthBoard
from registry.models.model_registry import DynamicModelRegistry
from registry.stores.contract import BudgetNote, Reservation, Settlement, Store, waiting_at_most
from registry.stores.ledger import CHUNK_SIZE
from registry.usage.budgets import note_name, users_notes
from registry.usage.journal import Batch, Entry, Journal

log = logging.getLogger("modelreg")

FLUSH_SECONDS = 0.5
"""The longest that a record waits while calls go on."""
_TURN_SECONDS = 0.025
"""A write follows the last call within two of these. After SIGTERM, uvicorn lives for at least 0.1 s."""
_RECOVER_SECONDS = 5
_LOCK_WAIT_IN_A_CALL = 1.0
MAX_WAITING_BATCHES = 100
"""While the store is down. Past it, the oldest records are in the journal alone."""
_MAX_WAITING_NOTES = 200_000


class UsageWriter:
    """Puts call records and spend in the journal at once, and in the store from a thread of its own.

    The thread writes in batches, and at once in a lull: a moment with no call in flight. So a server that
    lets its calls end before it dies leaves nothing in a journal that may be on a container's own disk.
    """

    def __init__(
        self,
        store: Store,
        meter: Meter,
        health: HealthBoard,
        registry: DynamicModelRegistry,
        journal: Journal,
    ) -> None:
        self._store = store
        self._meter = meter
        self._health = health
        self._registry = registry
        self._journal = journal
        self._failing = False
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """What waits at a fork is the parent's to write."""
        self.has_recovered = False
        self._recover_at = 0.0
        self._charges: deque[tuple[Charge, int]] = deque()
        self._settlements: deque[Settlement] = deque()
        self._batch: Batch | None = None
        self._waiting: deque[Batch] = deque()
        self._unnoted: deque[CallRecord] = deque(maxlen=MAX_WAITING_BATCHES * CHUNK_SIZE)
        self._notes: deque[tuple[str, str, BudgetNote]] = deque(maxlen=_MAX_WAITING_NOTES)
        # Reentrant, and no Event: the garbage collector may end a stream, and record it, on any thread.
        self._adding = threading.RLock()
        self._flushing = threading.RLock()
        self._recovering = threading.RLock()
        self._starting = threading.RLock()
        self._lulls: SimpleQueue[bool] = SimpleQueue()
        self._running = False

    def record(self, record: CallRecord) -> None:
        if not self.has_recovered:
            self.recover()
        self._add(_without_error_texts(record) if record.error_kind or len(record.attempts) > 1 else record)
        if not self._health.in_flight and self._lulls.empty():
            self._lulls.put(True)
        if not self._running:
            self._start()

    def recover(self) -> None:
        """Stores what dead processes left, at a process's first call. It blocks only if they left any."""
        if self._recovering.acquire(timeout=_LOCK_WAIT_IN_A_CALL):
            try:
                with waiting_at_most(_LOCK_WAIT_IN_A_CALL), suppress(StoreError):
                    self._write_left_behind()
            finally:
                self._recovering.release()
        self.has_recovered = True

    def count_spend(self, charge: Charge, nanos: int) -> None:
        """Toward the scopes that have no cap. A settlement counts the others."""
        self._charges.append((charge, nanos))

    def note_settlement(self, settlement: Settlement) -> None:
        """For the journal, since a process may die before the store has it."""
        self._settlements.append(settlement)

    def note_callers_caps(self, reservation: Reservation) -> None:
        """Reports have no other way to know the budgets of an `Allowance`, which are set in code."""
        for scope, cap in reservation.caps.items():
            if split_day(scope)[1].startswith(CALLER_PREFIXES):
                self._notes.append((reservation.month, scope, BudgetNote(cap)))

    def note_refusal(self, reservation: Reservation, scope: str) -> None:
        """For the status."""
        note = BudgetNote(reservation.caps[scope], refused_at=reservation.at)
        is_users = split_day(scope)[1].startswith(USER_PREFIX)
        self._notes.append((users_notes(reservation.month) if is_users else reservation.month, scope, note))

    def flush(self) -> None:
        """Writes all that waits, dead processes' too. What the store does not take is kept for next time."""
        self._recover_at = 0
        self._flush()

    def _add(self, record: CallRecord | None) -> None:
        with self._adding:
            charges, settlements = self._charges, self._settlements
            entry = Entry(
                record,
                tuple(take(charges, len(charges))) if charges else (),
                tuple(take(settlements, len(settlements))) if settlements else (),
            )
            batch = self._batch or self._journal.new_batch()
            self._batch = None  # A record that arrives in the midst of this one begins a batch of its own.
            batch.add(entry)
            if self._batch or len(batch.entries) >= CHUNK_SIZE:
                self._close(batch)
            else:
                self._batch = batch

    def _close(self, batch: Batch) -> None:
        self._waiting.append(batch)
        self._unnoted.extend([entry.record for entry in batch.entries if entry.record])
        if len(self._waiting) > MAX_WAITING_BATCHES:
            old = self._waiting[-MAX_WAITING_BATCHES - 1]
            old.entries = [Entry(None, tuple(_summed(old).items()), ())]
            old.let_go()

    def _flush(self) -> None:
        with self._flushing:
            try:
                self._write_waiting()  # First, so that an outage makes few batches, and full ones.
                with self._adding:
                    if self._charges or self._settlements:
                        self._add(None)
                    if batch := self._batch:
                        self._batch = None
                        self._close(batch)
                self._meter.settle_owed()
                self._write_waiting()
                if time.monotonic() >= self._recover_at:
                    with self._recovering:
                        self._write_left_behind()
                self._write_notes()
                self._health.exchange_cooldowns(self._store.share_cooldowns)
                self._health.outcomes.share(self._store)
                self._failing = self._meter.owes
            except StoreError as error:
                if self._waiting and not self._failing:
                    log.warning("Usage is kept on this machine until the store is back: %s", error)
                self._failing = bool(self._waiting) or self._meter.owes

    def _start(self) -> None:
        with self._starting:
            if not threading.main_thread().is_alive():
                self._flush()
            elif not self._running:
                self._running = True
                threading.Thread(target=self._run, name="modelreg-ledger", daemon=False).start()

    def _run(self) -> None:
        """No daemon, so exit waits for the last write. `atexit` would miss multiprocessing's children."""
        main, back_to_back = threading.main_thread(), False
        try:
            while True:
                if self._failing:
                    main.join(FLUSH_SECONDS)
                else:
                    back_to_back = self._wait_for_lull(back_to_back)
                busy = bool(self._batch or self._waiting)
                self._flush()
                if not main.is_alive() or not (busy or self._failing):
                    break
        finally:
            self._running = False
        if (self._batch or self._waiting) and not self._failing:
            self._start()

    def _wait_for_lull(self, back_to_back: bool) -> bool:
        """Calls that are made back to back each end in a lull, so there it waits for them to stop.

        Returns whether the calls after this write may be such.
        """
        main, due = threading.main_thread(), time.monotonic() + FLUSH_SECONDS
        while main.is_alive() and time.monotonic() < due:
            if back_to_back:
                main.join(_TURN_SECONDS)
                back_to_back = self._had_lull(within=0)
            elif not self._health.in_flight or self._had_lull(within=_TURN_SECONDS):
                return True
        return back_to_back

    def _had_lull(self, within: float) -> bool:
        try:
            return self._lulls.get(timeout=within)
        except Empty:
            return False

    def _write_waiting(self) -> None:
        if self._unnoted:
            self._health.outcomes.note(take(self._unnoted, len(self._unnoted)))
        for _ in range(len(self._waiting)):
            with self._adding:
                batches = take(self._waiting, 1)
            try:
                for batch in batches:
                    self._write(batch)
                    self._journal.stored(batch)
            except BaseException:
                self._waiting.extendleft(batches)
                raise

    def _write_left_behind(self) -> None:
        for batch in self._journal.left_behind():
            self._meter.settle_late([each for entry in batch.entries for each in entry.settlements])
            self._write(batch)
        self._recover_at = time.monotonic() + _RECOVER_SECONDS

    def _write(self, batch: Batch) -> None:
        """Each part counts once however often it is sent, by whichever process."""
        months: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for charge, nanos in _summed(batch).items():
            for scope in charge.other_scopes():
                months[charge.day[:7]][scope] += nanos
        for month, spend in months.items():
            self._store.add_spend(month, spend, (f"{batch.writer}:{month}", batch.number))
        if records := [entry.record for entry in batch.entries if entry.record]:
            self._store.append_calls(records, (batch.writer, batch.number), self._registry.zone)

    def _write_notes(self) -> None:
        months: defaultdict[str, dict[str, BudgetNote]] = defaultdict(dict)
        for month, scope, note in (taken := take(self._notes, len(self._notes))):
            earlier = months[month].get(name := note_name(scope))
            if note.refused_at or not earlier or earlier.cap_nanos != note.cap_nanos:
                months[month][name] = note
        try:
            for month, notes in months.items():
                self._store.note_budgets(month, notes)
        except StoreError:
            self._notes.extendleft(reversed(taken))
            raise


def _summed(batch: Batch) -> Counter[Charge]:
    sums: Counter[Charge] = Counter()
    for entry in batch.entries:
        for charge, nanos in entry.charges:
            sums[charge] += nanos
    return sums


def _without_error_texts(record: CallRecord) -> CallRecord:
    """A provider may quote the prompt in an error, so none is written anywhere."""
    attempts = tuple([structs.replace(each, error=None) for each in record.attempts])
    return structs.replace(record, attempts=attempts)
