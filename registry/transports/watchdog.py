"""Holds blocking reads to their deadlines. httpx times each read apart, so a trickle could last for ever."""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from threading import Lock, Thread, get_ident

from registry.core.clock import Deadline
from registry.core.forking import reset_after_fork

_TICK_SECONDS = 0.02
_IDLE_TICKS = 100


class Wait:
    """One request's waiting on its socket. Use it as a `with` block around each blocking step."""

    __slots__ = ("deadline", "expired", "socket", "thread")

    def __init__(self, deadline: Deadline, connection: socket.socket | None) -> None:
        self.deadline = deadline
        self.socket = connection
        self.expired = False

    def __enter__(self) -> None:
        self.thread = get_ident()
        _watchdog.waits.add(self)
        if not _watchdog.running:
            _watchdog.start()

    def __exit__(self, *_: object) -> None:
        with _watchdog.lock:
            _watchdog.waits.discard(self)


def is_waiting() -> bool:
    """Whether this thread is inside a `Wait`."""
    return get_ident() in [wait.thread for wait in _watchdog.waits.copy()]


class _Watchdog:
    """Shuts the sockets of overdue waits, on one thread that ends when it has been idle for a while."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self.waits: set[Wait] = set()
        self.lock = Lock()
        self.running = False

    def start(self) -> None:
        with self.lock, suppress(RuntimeError):  # The interpreter may be ending.
            if not self.running:
                Thread(target=self._run, name="modelreg-deadlines", daemon=True).start()
                self.running = True

    def _run(self) -> None:
        idle_ticks, ticked_at = 0, time.monotonic()
        while idle_ticks < _IDLE_TICKS:
            time.sleep(_TICK_SECONDS)
            waits = self.waits.copy()
            idle_ticks = 0 if waits else idle_ticks + 1
            # Found before the tick is timed, so that a pause at any point is made up for first.
            overdue = [wait for wait in waits if wait.deadline.remaining() <= 0]
            # If this tick is late then so are the callers: the process was paused, or starved.
            ticked_before, ticked_at = ticked_at, time.monotonic()
            if (own_delay := ticked_at - ticked_before - 2 * _TICK_SECONDS) > 0:
                for wait in waits:
                    wait.deadline.postpone(own_delay)
            for wait in overdue:
                self._interrupt(wait)
        with self.lock:
            self.running = False
        if self.waits:
            self.start()

    def _interrupt(self, wait: Wait) -> None:
        # Under the lock, since a wait that has just ended may have handed its socket to another call.
        with self.lock, suppress(OSError):
            if wait in self.waits and wait.socket and wait.deadline.remaining() <= 0:
                wait.expired = True
                # The plain socket's method: a TLS socket's own drops its state under the reading thread.
                socket.socket.shutdown(wait.socket, socket.SHUT_RDWR)


_watchdog = _Watchdog()
