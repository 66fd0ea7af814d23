"""Keeps this process's slots among concurrent calls alive. Those of a dead process lapse."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from registry.core.errors import StoreError
from registry.core.forking import reset_after_fork
from registry.core.ports import Clock
from registry.stores.contract import Reservation, Store
from registry.stores.rules import LEASE_SECONDS

_RENEW_SECONDS = LEASE_SECONDS / 5


class SlotLeases:
    """Renews the slots that are held in one store, on a thread that lives while there are any."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._renewed_at = 0.0
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._held: dict[str, tuple[Reservation, float]] = {}
        self._lock = threading.Lock()
        self._running = False

    def hold(self, reservation: Reservation) -> None:
        if not any(limit.concurrent_calls for limit in reservation.limits):
            return
        with self._lock:
            if not self._held:
                self._renewed_at = reservation.at
            lasts = reservation.expires_at - reservation.at
            self._held[reservation.id] = reservation, self._clock.monotonic() + lasts
            if not self._running:
                with suppress(RuntimeError):  # The interpreter is ending, and starts no more threads.
                    threading.Thread(target=self._run, name="modelreg-slots", daemon=True).start()
                    self._running = True

    def release(self, reservation: Reservation) -> None:
        self._held.pop(reservation.id, None)

    def renew_if_late(self) -> None:
        """After a jump of the clock, this process must not take its own slots for a dead one's."""
        if self._held and abs(self._clock.now() - self._renewed_at) > LEASE_SECONDS / 2:
            self._renew()

    def _renew(self) -> None:
        now, monotonic = self._clock.now(), self._clock.monotonic()
        live = []
        for reservation, ends_at in self._held.copy().values():
            if monotonic < ends_at:
                live.append(reservation)
            else:
                self.release(reservation)
        if live:
            self._store.renew(live, now)
        self._renewed_at = now

    def _run(self) -> None:
        while True:
            time.sleep(_RENEW_SECONDS)
            with self._lock:
                if not self._held:
                    self._running = False
                    return
            with suppress(StoreError):
                self._renew()
