"""Reads and writes cached answers. A store that fails, or an entry that can't be read, is a miss."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from msgspec import DecodeError, Struct, msgpack

from registry.core.clock import Clock
from registry.core.errors import StoreError
from registry.core.ledger import Usage
from registry.core.ports import Driver
from registry.core.reply import Completion
from registry.stores.cache import CacheStore
from registry.stores.contract import waiting_at_most

T = TypeVar("T")
log = logging.getLogger("modelreg")

_LOCK_WAIT_SECONDS = 0.2
_PAUSE_FACTOR = 20
"""An operation that failed is left out for this many times as long as it took, so that few calls wait."""


class Entry(Struct, frozen=True):
    """A chat's completion or one text's vector, with when it was made and the tokens that it took."""

    made_at: float
    usage: Usage
    value: Completion | list[float]


_Found = list[bytes | None]
_decode = msgpack.Decoder(Entry).decode


class Entries:
    """The cache's entries by key. They pass between calls as bytes, so that no two share an object."""

    def __init__(self, store: CacheStore, clock: Clock, max_bytes: int) -> None:
        self._store = store
        self._clock = clock
        self._max_bytes = max_bytes
        self._unwritten: set[bytes] = set()
        self._waiting: deque[tuple[bytes, _Found]] = deque()
        self._paused_until: dict[str, float] = {}

    async def read(self, keys: Sequence[bytes], driver: Driver) -> list[bytes | None]:
        if len(keys) != 1 or keys[0] in self._unwritten:  # The store's thread waits for earlier writes.
            return await driver.query(self._read, keys)
        # Crossing to that thread would double the cost of a hit.
        if not (found := self._store.read_at_once(keys[0], self._clock.now()) or []):
            self._waiting.append((keys[0], found))
            await driver.query(self._read_waiting, keys[0], found)
        return found[:1]

    def write(self, contents: Mapping[bytes, bytes], seconds: float, driver: Driver) -> None:
        def write() -> None:
            self._tried("write", self._store.write, contents, now, seconds, self._max_bytes)
            self._unwritten.difference_update(contents)

        now = self._clock.now()
        self._unwritten.update(contents)
        driver.defer(write)

    def encoded(self, value: Completion | list[float], usage: Usage) -> bytes | None:
        try:
            return msgpack.encode(Entry(self._clock.now(), usage, value))
        except (TypeError, ValueError, OverflowError):
            return None

    def decoded(self, content: bytes | None, seconds: float) -> Entry | None:
        """The entry, unless it is damaged or too old. So a shorter time limit also binds what is stored."""
        try:
            entry = _decode(content) if content else None
        except (DecodeError, ValueError):
            return None
        return entry if entry and self._clock.now() - entry.made_at < seconds else None

    def _read_waiting(self, key: bytes, found: _Found) -> None:
        """Reads the keys of all the calls that wait, in one trip to the store."""
        if found:
            return
        waiting = [(key, found)]
        with suppress(IndexError):
            while True:
                if (other := self._waiting.popleft())[1] is not found:
                    waiting.append(other)
        for (_, theirs), content in zip(waiting, self._read([key for key, _ in waiting]), strict=True):
            theirs.append(content)

    def _read(self, keys: Sequence[bytes]) -> _Found:
        return self._tried("read", self._store.read, keys, self._clock.now()) or [None] * len(keys)

    def _tried(self, name: str, operation: Callable[..., T], *args: object) -> T | None:
        if (started := time.monotonic()) < self._paused_until.get(name, 0):
            return None
        try:
            with waiting_at_most(_LOCK_WAIT_SECONDS):
                return operation(*args)
        except StoreError as error:
            self._paused_until[name] = started + (time.monotonic() - started) * _PAUSE_FACTOR
            _log_failure(str(error), started // 60)
            return None


@lru_cache(16)
def _log_failure(problem: str, _minute: float) -> None:
    """Logs an outage. It is cached, to make that one line a minute and not one a call."""
    log.warning("Calls go on without the response cache. %s", problem)
