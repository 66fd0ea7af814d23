"""Keeps a local server busy with background calls, but not queued, so that a person's call is next."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from threading import RLock

import msgspec

from registry.core.clock import Clock, Deadline
from registry.core.errors import ProviderError
from registry.core.forking import reset_after_fork
from registry.core.ledger import Usage
from registry.core.ports import Driver
from registry.health.slots import SlotSearch, TimedCall
from registry.providers.codec import WireRequest
from registry.upstream.requests import fetch
from registry.upstream.routes import Route, RuntimeLink

_ONE_SLOT_BY_DEFAULT = ("ollama", "llamacpp")
_REPORT_SECONDS = 2.0
_SLOW_FIRST_ANSWER_SECONDS = 10.0
_LOOK_SECONDS = 0.25
"""How soon a waiting call sees that another thread has ended its deadline."""


class _Properties(msgspec.Struct):
    """Of llama.cpp's `/props`."""

    total_slots: int


class Pace:
    """The background calls of this process to one model."""

    def __init__(self, likely_slots: int | None, clock: Clock) -> None:
        self.reported_slots = 0
        self._search = SlotSearch(likely_slots)
        self._clock = clock
        self._lock = RLock()
        self._in_flight = 0
        self._waiting: deque[Future[None]] = deque()
        self._moved_at = clock.monotonic()

    async def enter(
        self, driver: Driver, deadline: Deadline, patience: float, queued: AbstractContextManager[None]
    ) -> TimedCall | None:
        """Takes a slot, or gives `None` at the deadline. `queued` is entered if the call has to wait."""
        turn = Future[None]()
        with self._lock:
            self._waiting.append(turn)
            self._let_in()
        try:
            if not turn.done():
                with queued:
                    await self._wait(turn, driver, deadline, patience)
        except BaseException:
            self._give_up(turn)
            raise
        with self._lock:
            if turn.done():
                return self._search.sent(self._clock.monotonic())
            self._give_up(turn)
        return None

    def leave(self, call: TimedCall, usage: Usage | None) -> None:
        """`usage` is `None` unless the call was answered."""
        with self._lock:
            wanted = self._in_flight + len(self._waiting)
            self._search.ended(call, self._clock.monotonic(), None if self.reported_slots else usage, wanted)
            self._in_flight -= 1
            self._let_in()

    async def _wait(self, turn: Future[None], driver: Driver, deadline: Deadline, patience: float) -> None:
        """It goes anyway if no slot frees in `patience` seconds."""
        came_at, looks = self._clock.monotonic(), 0
        while not turn.done() and (left := deadline.remaining()) > 0:
            await driver.wait_until_done(turn, min(left, _LOOK_SECONDS))
            with self._lock:
                if (looks := looks + 1) * _LOOK_SECONDS == _SLOW_FIRST_ANSWER_SECONDS:
                    self._search.hurry()
                    self._let_in()
                # The calls in flight may be streams whose reader is waiting for this one.
                if not turn.done() and self._clock.monotonic() > max(came_at, self._moved_at) + patience:
                    self._waiting.remove(turn)
                    self._admit(turn)

    def _give_up(self, turn: Future[None]) -> None:
        with self._lock:
            if turn.done():
                self._in_flight -= 1
                self._let_in()
            else:
                self._waiting.remove(turn)

    def _let_in(self) -> None:
        while self._waiting and self._in_flight < (self.reported_slots or self._search.limit):
            self._admit(self._waiting.popleft())

    def _admit(self, turn: Future[None]) -> None:
        self._in_flight, self._moved_at = self._in_flight + 1, self._clock.monotonic()
        turn.set_result(None)


class Paces:
    """Gives each local model its `Pace`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._paces: dict[tuple[str, ...], Pace] = {}

    async def of(self, route: Route, driver: Driver) -> Pace | None:
        """`None` for a model that is not on the premises, or whose `concurrent-calls` are stated."""
        link = route.link
        if not (link and route.entry.free) or any(limit.concurrent_calls for limit in route.limits):
            return None
        if pace := self._paces.get(key := (route.entry.name, *link.places)):
            return pace
        provider = link.runtime.provider.name
        _ = driver.transport  # Loaded first, or the first calls would seem to have waited.
        new = Pace(len(link.places) if provider in _ONE_SLOT_BY_DEFAULT else None, self._clock)
        if (pace := self._paces.setdefault(key, new)) is new and provider == "llamacpp":
            with suppress(ProviderError, msgspec.DecodeError):
                pace.reported_slots = await self._reported_slots(link, driver)
        return pace

    async def _reported_slots(self, link: RuntimeLink, driver: Driver) -> int:
        deadline, slots = Deadline.after(_REPORT_SECONDS, self._clock), 0
        for position, server in enumerate(link.runtime.servers):
            request = WireRequest(f"{server.url.removesuffix('/v1')}/props", method="GET")
            body = await fetch(driver, link, position, request, deadline)
            slots += max(msgspec.json.decode(body, type=_Properties).total_slots, 0)
        return slots
