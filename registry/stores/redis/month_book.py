"""Each month's money on Redis, and the repair of what Redis has lost of it."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, msgpack

from registry.core.errors import StoreError
from registry.core.limits import split_day
from registry.stores.contract import Spend
from registry.stores.redis.scripts import RedisScripts

_MONTHS_REMEMBERED = 4


class _Seen(Struct):
    """What this process last saw of a month."""

    generation: int = 0
    writes: int = 0
    spend: dict[str, Spend] = {}
    day: str = ""

    def add(self, spend: dict[str, Spend]) -> None:
        self.spend.update(spend)
        if (day := max([split_day(scope)[0] or "" for scope in spend], default="")) > self.day:
            yesterday, self.day = self.day, day
            for scope in [scope for scope in list(self.spend) if (split_day(scope)[0] or day) < yesterday]:
                self.spend.pop(scope, None)


class MonthBooks:
    """Runs operations on a month's spend, and remembers enough to put it back after a loss."""

    def __init__(self, redis: RedisScripts) -> None:
        self._redis = redis
        self._seen: dict[str, _Seen] = {}

    def run(self, month: str, operation: str, arguments: dict[str, Any]) -> tuple[dict[str, Spend], Any]:
        """The spend of the scopes that the operation touched, and its result."""
        for _ in range(3):
            seen = self._seen.setdefault(month, _Seen())
            position = {"month": month, "generation": seen.generation, "writes": seen.writes}
            if reply := self._redis.run("reservations", operation, arguments | position):
                return self._remember(month, seen, reply)
            # The reservations that were in flight are gone, so they count as spent in full.
            totals = {scope: str(s.spent_nanos + s.reserved_nanos) for scope, s in seen.spend.copy().items()}
            reply = self._redis.run("reservations", "restore", position | {"totals": totals})
            self._remember(month, seen, reply)
        raise StoreError(f"The state in {self._redis} can't be used: the server keeps losing its data.")

    def _remember(self, month: str, asked_with: _Seen, reply: bytes) -> tuple[dict[str, Spend], Any]:
        generation, writes, totals, result = msgpack.decode(reply)
        spend = {scope: Spend(int(spent), int(reserved)) for scope, spent, reserved in totals}
        seen = self._seen.get(month, asked_with)
        # Threads get their replies in any order, and an older one must not replace a newer.
        if generation == seen.generation and writes >= seen.writes:
            seen.writes = writes
            seen.add(spend)
        elif generation != seen.generation and seen is asked_with:
            self._seen[month] = _Seen(generation, writes, dict(spend))
            for old in sorted(self._seen)[:-_MONTHS_REMEMBERED]:
                self._seen.pop(old, None)
        return spend, result
