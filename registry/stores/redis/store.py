"""The store on a Redis server, for many machines. Each operation is one Lua script."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from math import inf
from threading import Lock
from typing import Any

from msgspec import Struct, msgpack

from registry.core.errors import StoreError
from registry.core.forking import reset_after_fork
from registry.core.ledger import Tally
from registry.stores import rules
from registry.stores.chunks import Chunk
from registry.stores.contract import ALERT_PERCENTS, BudgetAlert, Denial, Reservation, Spend, StoredDocument
from registry.stores.ledger import PRUNE_SIZE, ChunkedLedger
from registry.stores.redis.cache import RedisCache
from registry.stores.redis.scripts import RedisScripts
from registry.stores.totals import TotalRow

# Redis runs one script at a time, so long reads go in pages.
_CHUNKS_A_PAGE = 500
_TOTALS_A_PAGE = 2000
_COST = Tally._fields.index("cost_nanos")


class _Seen(Struct):
    """What this process last saw of a month, to notice and repair a loss of Redis's data."""

    generation: int = 0
    writes: int = 0
    spend: dict[str, Spend] = {}


class RedisStore(ChunkedLedger):
    """The `Store` on Redis."""

    def __init__(self, url: str, application_name: str | None, retention_days: int) -> None:
        super().__init__(retention_days)
        self._redis = RedisScripts(url, application_name)
        self.cache = RedisCache(self._redis)
        self._seen: dict[str, _Seen] = {}
        self.after_fork()
        reset_after_fork(self)

    def __str__(self) -> str:
        return str(self._redis)

    def check(self, reservation: Reservation) -> Denial | None:
        return self._admit(reservation, only_check=True)[0]

    def admit(self, reservation: Reservation) -> tuple[Denial | None, Sequence[BudgetAlert]]:
        return self._admit(reservation, only_check=False)

    def settle(self, reservation: Reservation, nanos: int, tokens: int) -> Sequence[BudgetAlert]:
        used = {"used_nanos": _nanos(nanos), "used_tokens": min(tokens, rules.MAX_AMOUNT)}
        return _alerts(
            reservation, self._in_month(reservation.month, "settle", _arguments(reservation) | used)[1]
        )

    def add_spend(self, month: str, nanos_by_scope: Mapping[str, int]) -> None:
        amounts = {scope: _nanos(nanos) for scope, nanos in nanos_by_scope.items()}
        with self._once(msgpack.encode((month, amounts))) as once:
            self._in_month(month, "add_spend", {"amounts": amounts, **once})

    def spend(self, month: str, now: float) -> Mapping[str, Spend]:
        found, expired = self._in_month(month, "spend", {"now": now})
        holds = [(int(hold["nanos"]), hold["scopes"]) for hold in expired]
        return rules.with_expired_as_spent(found, holds)

    def share_cooldowns(self, cooldowns: Mapping[str, float], now: float) -> Mapping[str, float]:
        flat = self._run("share_cooldowns", cooldowns=dict(cooldowns), now=now)
        return {server.decode(): float(until) for server, until in zip(flat[::2], flat[1::2], strict=True)}

    def read_document(self, key: str) -> StoredDocument | None:
        revision, content = self._run("read_document", key=key)
        return StoredDocument(int(revision), content) if revision else None

    def write_document(self, key: str, content: bytes, revision: int) -> bool:
        return bool(self._run("write_document", content, key=key, revision=revision))

    def document_keys(self, prefix: str) -> Sequence[str]:
        return [key.decode() for key in self._run("document_keys", prefix=prefix)]

    def delete_documents(self, keys: Sequence[str]) -> None:
        self._run("delete_documents", keys=list(keys))

    def close(self) -> None:
        self._redis.close()

    def after_fork(self) -> None:
        self._writer, self._writes, self._writing = os.urandom(12).hex(), 0, Lock()

    @contextmanager
    def _once(self, content: bytes) -> Iterator[dict[str, str]]:
        """The mark moves on only after a success, so the same content sent again has the same one."""
        with self._writing:
            yield {"writer": self._writer, "mark": f"{self._writes}:{hash(content)}"}
            self._writes += 1

    def _admit(self, reservation: Reservation, only_check: bool) -> tuple[Denial | None, list[BudgetAlert]]:
        arguments = _arguments(reservation) | {"only_check": only_check}
        _, (denial, alerts) = self._in_month(reservation.month, "admit", arguments)
        if not denial:
            return None, _alerts(reservation, alerts)
        cause, scope, wait = denial
        return Denial(cause, scope, None if wait == inf else float(wait)), _alerts(reservation, alerts)

    def _run(self, operation: str, *binary: bytes, **arguments: Any) -> Any:
        return self._redis.run("records", operation, arguments, *binary)

    def _in_month(
        self, month: str, operation: str, arguments: dict[str, Any]
    ) -> tuple[dict[str, Spend], Any]:
        """Runs an operation on a month's money, first putting back what Redis has lost of it."""
        for _ in range(3):
            seen = self._seen.setdefault(month, _Seen())
            position = {"month": month, "generation": seen.generation, "writes": seen.writes}
            if reply := self._redis.run("reservations", operation, arguments | position):
                return self._remember(month, seen, reply)
            # The reservations that were in flight are gone, so they count as spent in full.
            totals = {scope: str(s.spent_nanos + s.reserved_nanos) for scope, s in seen.spend.copy().items()}
            reply = self._redis.run("reservations", "restore", position | {"totals": totals})
            self._remember(month, seen, reply)
        raise StoreError(f"The state in {self} can't be used: the server keeps losing its data.")

    def _remember(self, month: str, asked_with: _Seen, reply: bytes) -> tuple[dict[str, Spend], Any]:
        generation, writes, totals, result = msgpack.decode(reply)
        spend = {scope: Spend(int(spent), int(reserved)) for scope, spent, reserved in totals}
        seen = self._seen[month]
        # Threads get their replies in any order, and an older one must not replace a newer.
        if generation == seen.generation and writes >= seen.writes:
            seen.writes = writes
            seen.spend.update(spend)
        elif generation != seen.generation and seen is asked_with:
            self._seen[month] = _Seen(generation, writes, dict(spend))
        return spend, result

    def _append(self, chunk: Chunk, totals: Sequence[TotalRow], prune_before: float) -> None:
        pruning = {"prune_before": prune_before, "prune_size": PRUNE_SIZE}
        with self._once(chunk.calls) as once:
            self._run(
                "append",
                chunk.fingerprints,
                chunk.calls,
                latest=chunk.latest,
                totals=totals,
                **pruning,
                **once,
            )

    def _next_old_chunk(self) -> tuple[int, bytes] | None:
        found = self._run("next_old_chunk")
        return (found[0], found[1]) if found else None

    def _add_old_totals(self, chunk_id: int, totals: Sequence[TotalRow]) -> None:
        self._run("add_old_totals", id=chunk_id, totals=totals)

    def _chunks_with(self, fingerprint: bytes) -> Iterator[bytes]:
        read: set[bytes] = set()  # Chunks written meanwhile push others on to the next page.
        for first in count(0, _CHUNKS_A_PAGE):
            ids = self._run("match_chunks", fingerprint, first=first, last=first + _CHUNKS_A_PAGE - 1)
            if ids is None:
                return
            for chunk_id in ids:
                if chunk_id not in read and (calls := self._run("read_chunk", id=chunk_id.decode())):
                    read.add(chunk_id)
                    yield calls

    def _read_totals(self, dimensions: Sequence[str], periods: Sequence[int]) -> Iterator[Sequence[Any]]:
        hashes = [(dimension, period) for dimension in dimensions for period in periods]
        cursor = "0"
        rows = {}  # A scan may give a row twice.
        while hashes:
            reply = self._run("read_totals", hashes=hashes, cursor=cursor, page_size=_TOTALS_A_PAGE)
            finished, cursor, page = msgpack.decode(reply)
            del hashes[:finished]
            for dimension, period, name, counters in page:
                counters[_COST] += counters.pop() * 10**9
                rows[dimension, period, name] = (dimension, name, *counters)
        return iter(rows.values())


def _nanos(amount: int) -> str:
    return str(min(amount, rules.MAX_AMOUNT))


def _arguments(reservation: Reservation) -> dict[str, Any]:
    return {
        "id": reservation.id,
        "at": reservation.at,
        "expires_at": reservation.expires_at,
        "nanos": str(reservation.nanos),
        "held": _nanos(reservation.nanos),
        "tokens": min(reservation.tokens, rules.MAX_AMOUNT),
        "scopes": list(reservation.caps),
        "budgets": [
            {
                "scope": scope,
                "cap": str(cap),
                "marks": [(percent, str(rules.alert_threshold(cap, percent))) for percent in ALERT_PERCENTS],
            }
            for scope, cap in reservation.caps.items()
            if cap is not None
        ],
        "limits": [
            {
                "scope": limit.scope,
                "requests": limit.requests_per_minute,
                "tokens": limit.tokens_per_minute,
                "calls": limit.concurrent_calls,
            }
            for limit in reservation.limits
        ],
        "window_seconds": rules.WINDOW_SECONDS,
        "late_seconds": rules.LATE_SETTLEMENT_SECONDS,
        "sweep_size": rules.SWEEP_SIZE,
    }


def _alerts(reservation: Reservation, alerts: list[Any]) -> list[BudgetAlert]:
    return [
        BudgetAlert(scope, reservation.month, percent, int(spent), reservation.caps[scope] or 0)
        for scope, percent, spent in alerts
    ]
