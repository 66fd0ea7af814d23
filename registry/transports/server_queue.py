"""Paces a burst of async calls, so that it overruns neither a server's backlog nor our own open files."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from math import inf

MAX_CONNECTING = 64
"""Half of the smallest common listen backlog. A server drops what exceeds its backlog, in silence."""


def files_for_one_runtime() -> float:
    """A third of the process's limit, which leaves room for a backup's calls and the application's files."""
    if sys.platform == "win32":
        return inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return inf if limit == resource.RLIM_INFINITY else limit / 3


class ServerQueue:
    """One event loop's requests to one server, admitted in order. Times are `time.monotonic`."""

    def __init__(self, max_open: float) -> None:
        self.answered_at = self.connected_at = self.unreachable_at = -inf
        self._max_open = max_open
        self._open = self._connecting = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

    def enter(self) -> asyncio.Future[None] | None:
        """The turn to wait for, if any. Each entry ends with `leave`, or by cancelling its turn."""
        if self._open < self._max_open and self._connecting < MAX_CONNECTING:
            self._open += 1
            self._connecting += 1
            return None
        self._waiters.append(turn := asyncio.get_running_loop().create_future())
        return turn

    def connected(self) -> None:
        self._connecting -= 1
        if self._waiters and self._open < self._max_open and self._connecting < MAX_CONNECTING:
            self._admit_one()

    def leave(self, connected: bool) -> None:
        self._open -= 1
        self._connecting -= not connected
        # However many are still connecting, since the next can use the connection that this one leaves.
        if self._waiters:
            self._admit_one()

    def _admit_one(self) -> None:
        while self._waiters:
            if not (turn := self._waiters.popleft()).cancelled():
                self._open += 1
                self._connecting += 1
                turn.set_result(None)
                return
