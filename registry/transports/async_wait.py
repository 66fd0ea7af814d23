"""Holds async requests to their time limits, without counting our own delays against the server."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic
from typing import Any, TypeVar

from msgspec import Struct

from registry.core.clock import Deadline
from registry.core.errors import ConnectionFailedError, ProviderError
from registry.core.http import HttpRequest
from registry.transports import http_support as http

MAX_CONNECTING = 64
"""Half of the smallest common listen backlog. A server drops what exceeds its backlog, in silence."""


T = TypeVar("T")

_TICK_SECONDS = 0.025
_NEAR_SECONDS = 2.0
"""Only a deadline this near gets a timer. Most are never reached, and a timer costs more than a read."""
_FILES_RETRY_SECONDS = 0.1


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


class LoopLag:
    """Adds up the time for which an event loop was too busy to run a timer. It ticks only during waits."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.waits: set[AsyncWait] = set()
        self.before = self._next_look = 0.0
        self.late_from = inf
        """The lag so far is `before`, and any time since this."""

    def tick(self) -> None:
        now = monotonic()
        self.before, self.late_from = self.before + max(now - self.late_from, 0), inf
        if self.waits:
            self.late_from = now + 2 * _TICK_SECONDS
            self.loop.call_later(_TICK_SECONDS, self.tick)
        if now >= self._next_look:
            self._next_look = now + _NEAR_SECONDS / 2
            for wait in self.waits:
                wait.set_timer_if_near()


class AsyncWait(Struct, eq=False):
    """One request's waiting. Use it as a `with` block around each `await`, and close it in the end.

    The attempt's deadline is postponed by any time in which the loop was stalled and, until the request
    is sent, by the time in which the server was answering those ahead of it.
    """

    request: HttpRequest
    deadline: Deadline
    _lag: LoopLag
    queue: ServerQueue

    _written: bool = False
    _task: asyncio.Task[Any] | None = None
    _cancellations: int = 0
    _timer: asyncio.TimerHandle | None = None
    _timer_at: float = inf
    _connect_by: float = inf
    _expired: ProviderError | None = None
    _excused_until: float = 0
    _lag_seen: float = 0

    async def open(self, send: Callable[[], Awaitable[T]]) -> T:
        """Calls `send`, and again if our own burst of requests kept its connection from being made."""
        try:
            while True:
                began, self._connect_by = monotonic(), inf
                try:
                    with self:
                        return await send()
                except ConnectionFailedError as error:
                    if not (error.unreachable and self._was_crowded_out(began)):
                        raise
                except http.OutOfFilesError:
                    if self.deadline.remaining() < _FILES_RETRY_SECONDS:
                        raise
                    await asyncio.sleep(_FILES_RETRY_SECONDS)
                    self.deadline.postpone(max(self.queue.answered_at - began, 0))
        except BaseException:
            self.close()
            raise

    def _was_crowded_out(self, began: float) -> bool:
        """Whether the server served others while we failed to connect. If not, its queue is told."""
        if self._connect_by == inf:
            return False  # It never tried, since one ahead of it in the queue had just failed.
        if max(self.queue.connected_at, self.queue.answered_at) >= began:
            return True
        self.queue.unreachable_at = monotonic()
        return False

    def connecting(self) -> None:
        """Starts the connect limit."""
        if self._connect_by == inf and not self._written:
            self.request.sent = False
            self._excuse_own_delay()
            self._connect_by = monotonic() + self.request.runtime.connect_timeout
            self._set_timer()

    def sending(self) -> None:
        """Ends the connect limit. From now on the request may be billed."""
        self._excuse_own_delay()
        if self._connect_by < inf:
            self.queue.connected_at, self._connect_by = monotonic(), inf
        self.request.sent = self._written = True

    def set_timer_if_near(self) -> None:
        """Sets a timer for a near deadline, unless one is set that will fire sooner."""
        deadline = self.deadline
        if deadline.remaining() < _NEAR_SECONDS and (deadline.at < self._timer_at or not self._timer):
            self._set_timer()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer, self._timer_at = None, inf

    def __enter__(self) -> None:
        self._task = task = asyncio.current_task()
        assert task is not None
        self._cancellations = task.cancelling()
        (lag := self._lag).waits.add(self)
        if lag.late_from == inf:
            lag.tick()
        self._excused_until = now = monotonic()
        self._lag_seen = lag.before + now - lag.late_from if now > lag.late_from else lag.before
        if self.deadline.remaining() < _NEAR_SECONDS:
            self.set_timer_if_near()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        self._lag.waits.discard(self)
        self._excuse_own_delay()
        if error := self._expired:
            self._expired = None
            if task and task.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
                raise error from None
        if kind is None:
            self.queue.answered_at = monotonic()

    def _excuse_own_delay(self) -> None:
        now, late_from = monotonic(), self._lag.late_from
        lag = self._lag.before + now - late_from if now > late_from else self._lag.before
        if delay := lag - self._lag_seen:
            self._lag_seen, self._connect_by = lag, self._connect_by + delay
        # Without a connection that we know of, the transport is one that does not tell when it sends.
        if not self._written and self.queue.connected_at > -inf:
            delay = max(delay, self.queue.answered_at - self._excused_until)
        if delay:
            self._excused_until += delay
            self.deadline.postpone(delay)

    def _set_timer(self) -> None:
        self.close()
        seconds = min(self.deadline.remaining(), self._connect_by - monotonic())
        self._timer, self._timer_at = self._lag.loop.call_later(seconds, self._on_timer), self.deadline.at

    def _on_timer(self) -> None:
        self._timer = None
        if self._task is None or self._expired:
            return
        self._excuse_own_delay()
        if self.deadline.remaining() <= 0:
            self._expired = http.timed_out()
        elif self._connect_by <= monotonic():
            self._expired = http.connect_timed_out(self.request)
        else:
            self._set_timer()
            return
        self._task.cancel()
