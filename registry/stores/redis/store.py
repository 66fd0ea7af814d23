"""The store on a Redis server, for many machines. Each operation is one Lua script."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby
from math import inf
from typing import Any

from msgspec import Struct, msgpack

from registry.core.errors import StoreError
from registry.core.ledger import Mark, Tally
from registry.core.limits import queue_name, split_day
from registry.stores import ledger, rules
from registry.stores.chunks import Chunk
from registry.stores.contract import (
    ALERT_PERCENTS,
    BudgetAlert,
    BudgetNote,
    Denial,
    ForgetfulStoreError,
    QueueHead,
    QueueState,
    Reservation,
    Settlement,
    Spend,
    Step,
    StepResult,
    StoredDocument,
)
from registry.stores.ledger import PRUNE_SIZE, ChunkedLedger, Pruning
from registry.stores.redis.audit import RedisAudit
from registry.stores.redis.cache import RedisCache
from registry.stores.redis.scripts import RedisScripts
from registry.stores.totals import CELL_ID_LENGTH, DAY_USERS, GROUP_LATENCY, LATENCY, TotalRow

log = logging.getLogger("modelreg")

# Redis runs one script at a time, so long reads go in pages.
_CHUNKS_A_PAGE = 500
_HISTOGRAMS, _HISTOGRAMS_A_PAGE = frozenset((LATENCY, GROUP_LATENCY)), 16
_HASHES_A_PAGE = 500
_TOTALS_A_PAGE = 2000
_COST, _DOLLARS = Tally._fields.index("cost_nanos"), 10
_RULES = {
    "window_seconds": rules.WINDOW_SECONDS,
    "lease_seconds": rules.LEASE_SECONDS,
    "slack_seconds": rules.CLOCK_SLACK_SECONDS,
    "late_seconds": rules.LATE_SETTLEMENT_SECONDS,
    "head_seconds": rules.HEAD_SECONDS,
    "most_passes": rules.MOST_PASSES,
    "sweep_size": rules.SWEEP_SIZE,
}
_MONTHS_REMEMBERED = 4


class RedisStore(ChunkedLedger):
    """The `Store` on Redis."""

    def __init__(self, url: str, application_name: str | None, retention_days: int) -> None:
        super().__init__(retention_days)
        self._redis = RedisScripts(url, application_name)
        self.cache = RedisCache(self._redis)
        self.audit = RedisAudit(self._redis)
        self._books = MonthBooks(self._redis)
        self._durable = False

    def __str__(self) -> str:
        return str(self._redis)

    def check(self, reservation: Reservation) -> Denial | None:
        return self._apply(reservation.month, [reservation], only_check=True)[0][0]

    def apply(self, steps: Sequence[Step]) -> Sequence[StepResult]:
        by_month = groupby(steps, key=lambda step: _reservation_of(step).month)
        return [result for month, some in by_month for result in self._apply(month, list(some))]

    def renew(self, holder: str, slots: Sequence[Reservation], now: float) -> None:
        places = [
            (each.month, each.id, limit.scope)
            for each in slots
            for limit in each.limits
            if limit.concurrent_calls
        ]
        self._redis.run(
            "reservations", "renew", {"holder": holder, "slots": places, "till": now + rules.LEASE_SECONDS}
        )

    def share_queues(self, holder: str, heads: Mapping[str, QueueHead | None], now: float) -> None:
        places = {name: head or False for name, head in heads.items()}
        arguments = {"holder": holder, "heads": places, "at": now, **_RULES}
        self._redis.run("reservations", "share_queues", arguments)

    def queues(self, now: float) -> Sequence[QueueState]:
        rows = self._redis.run("reservations", "queues", {"at": now, **_RULES})
        return rules.summed_queues(msgpack.decode(rows), now)

    def require_durable(self) -> None:
        # Only until it has passed once: a failover leaves no replica for a while, and must stop nothing.
        if not self._durable and (info := self._redis.info()):
            if not (info.get("aof_enabled", 1) or info.get("connected_slaves")):
                raise ForgetfulStoreError(
                    f"{self} has no append-only file, so a crash would reset budgets and audit records. "
                    "Set `appendonly yes` in Redis's configuration."
                )
            if not info.get("aof_enabled", 1):  # Some managed services have none, and fail over instead.
                log.warning("%s loses its data if its primary restarts. Set `appendonly yes`.", self)
            if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
                raise ForgetfulStoreError(
                    f"{self} evicts any key when its memory is full, which would reset a budget. "
                    "Set `maxmemory-policy noeviction` in Redis's configuration."
                )
        self._durable = True

    def add_spend(self, month: str, nanos_by_scope: Mapping[str, int], mark: Mark | None = None) -> None:
        amounts = {scope: _nanos(nanos) for scope, nanos in nanos_by_scope.items()}
        self._books.run(month, "add_spend", {"amounts": amounts, "mark": mark})

    def spend(self, month: str, now: float, scopes: Sequence[str]) -> Mapping[str, Spend]:
        found: dict[str, Spend] = {}
        for start in range(0, len(scopes) or 1, _TOTALS_A_PAGE):
            page = {"now": now, "scopes": list(scopes[start : start + _TOTALS_A_PAGE])}
            amounts, expired = self._books.run(month, "spend", page)
            holds = [(int(hold["nanos"]), hold["scopes"]) for hold in expired]
            found |= rules.with_expired_as_spent(amounts, holds)
        return found

    def note_budgets(self, month: str, notes: Mapping[str, BudgetNote]) -> None:
        rows = [(name, str(note.cap_nanos), note.refused_at or False) for name, note in notes.items()]
        self._run("note_budgets", month=month, notes=rows)

    def budget_notes(self, month: str, names: Sequence[str] | None) -> Mapping[str, BudgetNote]:
        notes, cursor = {}, None
        while cursor != b"0":
            page = {"cursor": (cursor or b"0").decode(), "page_size": _TOTALS_A_PAGE}
            cursor, flat = self._run("budget_notes", month=month, names=names, **page)
            for name, (cap, refused_at) in zip(flat[::2], map(msgpack.decode, flat[1::2]), strict=True):
                notes[name.decode()] = BudgetNote(int(cap), refused_at or None)
        return notes

    def share_cooldowns(self, cooldowns: Mapping[str, float], now: float) -> Mapping[str, float]:
        ahead = now + rules.CLOCK_SLACK_SECONDS
        flat = self._run("share_cooldowns", cooldowns=dict(cooldowns), now=now, ahead=ahead)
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

    def _apply(self, month: str, steps: Sequence[Step], only_check: bool = False) -> list[StepResult]:
        arguments = {"steps": [*map(_arguments, steps)], "only_check": only_check, **_RULES}
        _, results = self._books.run(month, "apply", arguments)
        return [_result(_reservation_of(step), *result) for step, result in zip(steps, results, strict=True)]

    def _run(self, operation: str, *binary: bytes, **arguments: Any) -> Any:
        return self._redis.run("records", operation, arguments, *binary)

    def _latest_call_until(self, moment: float) -> float | None:
        return float(self._run("latest_call_until", moment=moment) or 0)

    def _append(self, chunk: Chunk, totals: Sequence[TotalRow], pruning: Pruning, mark: Mark | None) -> None:
        self._run(
            "append",
            chunk.fingerprints,
            chunk.calls,
            latest=chunk.latest,
            totals=totals,
            most_chunks=PRUNE_SIZE,
            mark=mark,
            **pruning._asdict(),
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

    def _chunks_from(self, moment: float, skip: int) -> Sequence[tuple[float, bytes]]:
        flat = self._run("chunks_from", moment=repr(moment), skip=skip, page_bytes=ledger.PAGE_BYTES)
        return list(zip(map(float, flat[::2]), flat[1::2], strict=True))

    def _read_totals(
        self, dimensions: Sequence[str], periods: Sequence[int], **only: Any
    ) -> Iterator[TotalRow]:
        # A month's periods repeat the same bins a hundred times, so Redis adds those up itself.
        for dimension in _HISTOGRAMS.intersection(dimensions):
            for start in range(0, len(periods), _HISTOGRAMS_A_PAGE):
                some = periods[start : start + _HISTOGRAMS_A_PAGE]
                sums = dict(msgpack.decode(self._run("sum_calls", dimension=dimension, periods=some)))
                yield from ((dimension, name, *Tally(calls)) for name, calls in sums.items())
        hashes = [(each, period) for each in dimensions if each not in _HISTOGRAMS for period in periods]
        cursor = "0"
        rows: dict[str, tuple[int, ...]] = {}  # A scan may give a row twice.
        while hashes:
            asked = hashes[:_HASHES_A_PAGE]
            reply = self._run("read_totals", hashes=asked, cursor=cursor, page_size=_TOTALS_A_PAGE, **only)
            cursor, pages = reply[0].decode(), reply[1:]
            finished = len(pages) - (cursor != "0")
            for number, flat in enumerate(map(msgpack.decode, pages)):
                rows.update(zip(flat[::2], map(_counters, flat[1::2]), strict=True))
                if number < finished:
                    yield from ((hashes[number][0], name, *counters) for name, counters in rows.items())
                    rows = {}
            del hashes[:finished]

    def _read_day_users(self, day: int, cell_ids: list[str], user: str | None) -> Iterator[TotalRow]:
        if user is not None:
            return self._read_totals([DAY_USERS], [day], names=[each + user for each in cell_ids])
        return self._read_totals([DAY_USERS], [day], prefixes="".join(cell_ids), length=CELL_ID_LENGTH)


def _counters(stored: list[int]) -> tuple[int, ...]:
    """Puts back the whole dollars that Redis keeps apart. Without any, a row reads as a `Tally` already."""
    if stored[_DOLLARS] or len(stored) > _DOLLARS + 1:
        dollars, reported, reported_dollars = (*stored[_DOLLARS:], 0, 0)[:3]
        stored[_COST] += dollars * 10**9
        stored[_DOLLARS:] = [reported + reported_dollars * 10**9]
    return tuple(stored)


def _nanos(amount: int) -> str:
    return str(min(amount, rules.MAX_AMOUNT))


def _reservation_of(step: Step) -> Reservation:
    return step.reservation if isinstance(step, Settlement) else step


def _arguments(step: Step) -> dict[str, Any]:
    reservation = _reservation_of(step)
    least = reservation.least_nanos
    return {
        "used": isinstance(step, Settlement) and (_nanos(step.nanos), min(step.tokens, rules.MAX_AMOUNT)),
        "least": least is not None and str(least),
        "id": reservation.id,
        "holder": reservation.holder,
        "asker": reservation.asker,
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
        ],
        "limits": [
            {
                "scope": limit.scope,
                "queue": queue_name("rate_limit", limit.scope),
                "requests": limit.requests_per_minute,
                "tokens": limit.tokens_per_minute,
                "calls": limit.concurrent_calls,
            }
            for limit in reservation.limits
        ],
    }


def _result(reservation: Reservation, denied: Any, alerts: list[Any]) -> StepResult:
    caps, denial = reservation.caps, None
    if denied:
        cause, scope, wait, spent = denied
        left = caps[scope] - int(spent) if spent else None
        denial = Denial(cause, scope, None if wait == inf else float(wait), left)
    return denial, [
        BudgetAlert(scope, reservation.month, percent, int(spent), caps[scope])
        for scope, percent, spent in alerts
    ]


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
