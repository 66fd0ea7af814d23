"""Lets identical calls in one process wait for the first one's answer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from registry.core.forking import reset_after_fork
from registry.core.ports import Driver
from registry.core.reply import Delta

Contents = Sequence[bytes | None]
"""An encoded entry for each key that has one. It is empty where the attempt failed."""

_STALL_SECONDS = 2.0


class Flight:
    """One call's attempt, which others may wait for. It is also that attempt's stream filter."""

    _deltas = 0

    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.result: Future[Contents | None] = Future()
        """`None` where its caller went away, so that one of those who wait should take over."""

    def finish(self, contents: Contents | None) -> None:
        with suppress(InvalidStateError):  # Only the first result counts.
            self.result.set_result(contents)

    async def wait(self, driver: Driver, seconds: float) -> bool:
        """False at the time limit, or once a stream stands still: its reader may be the one who waits."""
        while not self.result.done() and seconds > 0:
            deltas = self._deltas
            await driver.wait_until_done(self.result, min(seconds, _STALL_SECONDS))
            seconds = 0 if 0 < deltas == self._deltas else seconds - _STALL_SECONDS
        return self.result.done()

    def feed(self, delta: Delta) -> tuple[Delta]:
        self._deltas += 1
        return (delta,)

    def flush(self) -> tuple[()]:
        return ()


class Flights:
    """The attempts in flight, by name."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def join(self, own: Flight) -> Flight:
        """The first of that name, which is `own` if there was none."""
        return self._by_name.setdefault(own.name, own)

    def leave(self, flight: Flight) -> None:
        if self._by_name.get(flight.name) is flight:
            self._by_name.pop(flight.name, None)

    def after_fork(self) -> None:
        self._by_name: dict[Hashable, Flight] = {}
