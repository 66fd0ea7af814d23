"""The running totals from which reports are made.

Calls are counted into cells. Each day keeps its cells, and each cell's users, for as long as the records are
kept. Each month keeps the sums of its cells by each dimension, for ever.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import lru_cache
from hashlib import sha256
from math import log
from operator import add, attrgetter, neg, sub
from typing import Any, NamedTuple

from msgspec import json

from registry.core.ledger import SLOT_SECONDS, Attempt, CallRecord, Group, MonthTotals, Tally

TotalRow = tuple[Any, ...]
"""A dimension, a period, a name and then the counters of a `Tally`. A row that was read has no period."""
Counters = tuple[int, ...]
Sums = dict[Any, Counters]

SLOT, MODEL, USER, CAUSE, LATENCY, CHATS = "slot", "model", "user", "cause", "latency", "chats"
CALLER, TIER, GROUP, GROUP_LATENCY, COUNT, CANCELLED = SINCE_FORMAT_2 = (
    "caller",
    "tier",
    "group",
    "group-latency",
    "count",
    "cancelled",
)
TEAM, DESTINATION, UNAUDITED = "team", "destination", "unaudited"
DAY_CELLS, DAY_USERS = "day", "day-user"
ALL, CACHED, NOT_CHAT = KINDS = "", "-cached", "-not-chat"
"""What a cell counts: everything; cache hits and their saving; or what is no part of an answered chat."""
PARTS = tuple(each + kind for each in (SLOT, MODEL, USER, CALLER, TEAM, TIER) for kind in (CACHED, NOT_CHAT))
USERS = tuple(USER + kind for kind in KINDS)
WITH_PARTS = "with-parts"
"""Counts the calls that `PARTS` cover, which those of formats 1 and 2 are not. It is read after `SLOT`."""
DIMENSIONS = (
    *(SLOT, MODEL, USER, CAUSE, LATENCY, CHATS, *SINCE_FORMAT_2, TEAM, DESTINATION, UNAUDITED),
    *(*PARTS, WITH_PARTS),
)
CELL_ID_LENGTH = 12

QUARTER_HOUR, _DAY = 900, 86_400
_BIN_GROWTH = 1.02
"""Each latency bin is this much wider than the last, so its middle is within 1% of all that it holds."""
_BINS_PER_LOG = 1 / log(_BIN_GROWTH)
_SHORTEST_MS = 0.001
_ONLY_CALLS = (0,) * (len(Tally._fields) - 1)
_TOKENS = slice(Tally._fields.index("input_tokens"), Tally._fields.index("cost_nanos"))
_NOT_FAILED = (None, "cancelled", "escalated")

_names_of = attrgetter("user_id", "allowance", "team", "tier")
_route_of = attrgetter("model_id", "server", "local", "masked", "audited")


class Cell(NamedTuple):
    """What some calls have in common. Its fields, in JSON, are its stored name."""

    tier: str | None
    team: str | None
    caller: str | None
    models: tuple[str, ...]
    """All that the calls tried."""
    kind: str
    of_calls: bool
    model: str | None = None
    """Set where it counts that model's attempts. A plain call's cell counts both the call and its attempt."""
    destination: str | None = None


@lru_cache(maxsize=64)
def period_of(moment: int) -> int:
    """The beginning of the period that holds `moment`.

    A month begins between 14 hours before and 12 hours after it does in UTC, on a quarter of an hour.
    Each of those quarters is a period and the rest of the month is one more, so that any time zone's
    month is a whole number of periods, and a user needs few rows.
    """
    first = datetime.fromtimestamp(moment, UTC).replace(day=1, hour=0, minute=0, second=0)
    following = (first + timedelta(days=32)).replace(day=1)
    middle = int(first.timestamp()) + 12 * 3600
    if middle <= moment < following.timestamp() - 14 * 3600:
        return middle
    return moment - moment % QUARTER_HOUR


def periods_between(start: int, end: int) -> list[int]:
    periods, moment = set(), start - start % QUARTER_HOUR
    while moment < end:
        periods.add(period := period_of(moment))
        # From the middle of a month, a day on is in the same period, or else stepped to by quarters.
        moment += _DAY if period_of(moment + _DAY) == period else QUARTER_HOUR
    return sorted(periods)


@lru_cache(maxsize=1024)
def day_period(moment: int, zone: tzinfo) -> int:
    """Names a zone's day by its beginning plus its length in slots, which no other day shares."""
    midnight = datetime.combine(datetime.fromtimestamp(moment, zone), time(), zone)
    start, end = int(midnight.timestamp()), int((midnight + timedelta(days=1)).timestamp())
    return start + (end - start) // SLOT_SECONDS


@lru_cache(maxsize=2**14)
def stored_cell(cell: Cell) -> tuple[str, str]:
    """Its name, and the short ID with which the names of its users' rows begin."""
    name = json.encode(cell)
    return name.decode(), sha256(name).hexdigest()[:CELL_ID_LENGTH]


def add_to(sums: Sums, key: Hashable, counters: Counters) -> None:
    earlier = sums.get(key)
    sums[key] = tuple(map(add, earlier, counters)) if earlier else counters


def roll_up(records: Sequence[CallRecord], zone: tzinfo) -> list[TotalRow]:
    """What these calls add to the stored totals."""
    slots: defaultdict[int, list[CallRecord]] = defaultdict(list)
    for record in records:
        slots[int(record.started_at) // SLOT_SECONDS * SLOT_SECONDS].append(record)
    rows: defaultdict[tuple[str, int, str], list[Counters]] = defaultdict(list)
    for slot, calls in slots.items():
        period, day = period_of(slot), day_period(slot, zone)
        cells: defaultdict[Cell, list[Counters]] = defaultdict(list)
        for record, cell, counters in counted(calls):
            cells[cell].append(counters)
            rows[DAY_USERS, day, stored_cell(cell)[1] + (user := record.user_id or "")].append(counters)
            if cell.of_calls and cell.kind in KINDS:
                rows[USER + cell.kind, period, user].append(counters)
            if record.group and cell.of_calls and cell.kind == ALL:
                rows[GROUP, period, " ".join((record.tier or "", *record.group))].append(counters)
        for cell, shares in cells.items():
            rows[DAY_CELLS, day, stored_cell(cell)[0]].append(counters := _add(shares))
            for dimension, name, share in by_dimension(slot, cell, counters):
                rows[dimension, period, name].append(share)
        for dimension, names in _only_counted(slot, calls).items():
            for name, number in Counter(names).items() if names else ():
                rows[dimension, period, str(name)].append((number, *_ONLY_CALLS))
        for name, amount in [each for call in calls for each in call.counts]:
            # In the column of money, which alone stays exact at any size on Redis.
            rows[COUNT, period, name].append(Tally(calls=1, cost_nanos=amount))
    return [key + _add(shares) for key, shares in rows.items()]


def by_dimension(slot: int, cell: Cell, counters: Counters) -> Iterator[tuple[str, str, Counters]]:
    """Each dimension and name that a cell adds to, with what it adds."""
    kind = cell.kind
    if cell.model is not None:
        yield MODEL + kind, cell.model, counters
    if cell.destination:
        yield DESTINATION, cell.destination, (counters[0], *_ONLY_CALLS)
    if kind == CANCELLED:
        yield CANCELLED, str(slot), counters
    elif cell.of_calls:
        for dimension, name in (SLOT, str(slot)), (CALLER, cell.caller), (TEAM, cell.team), (TIER, cell.tier):
            if name:
                yield dimension + kind, name, counters
        if kind == ALL:
            yield WITH_PARTS, "", (counters[0], *_ONLY_CALLS)
        if kind != CACHED:
            yield CHATS, "", counters if kind == ALL else tuple(map(neg, counters))


def counted(
    records: Iterable[CallRecord], names_of: Callable[[CallRecord], Hashable] = _names_of
) -> Iterator[tuple[CallRecord, Cell, Counters]]:
    """The cells of each call. Plain calls that share their slot, route and names come as one."""
    alike: defaultdict[object, list[CallRecord]] = defaultdict(list)
    for record in records:
        if _is_plain(record):
            route = _route_of(record.attempts[0])
            alike[record.started_at // SLOT_SECONDS, names_of(record), route, record.group].append(record)
        else:
            yield from ((record, *each) for each in _eventful_cells(record))
    for calls in alike.values():
        first, attempt = calls[0], calls[0].attempts[0]
        model, names = attempt.model_id, (first.tier, first.team, first.allowance)
        cell = Cell(*names, (model,), ALL, True, model, _destination_of(attempt))
        yield first, cell, _count_attempts([call.attempts[0] for call in calls])


def _is_plain(record: CallRecord) -> bool:
    """True for a chat that its first candidate answered at the first try, and not from the cache."""
    return len(record.attempts) == 1 and not (
        record.error_kind
        or record.fallback_cause
        or record.attempts[0].error_kind
        or record.operation == "embed"
        or (record.counts and "cache_hits" in dict(record.counts))
    )


def _only_counted(slot: int, calls: list[CallRecord]) -> dict[str, list[Any]]:
    """For the dimensions that keep no tokens or cost, a name for each thing to count."""
    answered = [call for call in calls if call.error_kind is None]
    return {
        CAUSE: [call.fallback_cause for call in calls if call.fallback_cause],
        LATENCY: [_bin_of(call.latency_ms) for call in answered],
        GROUP_LATENCY: [
            " ".join((str(_bin_of(call.latency_ms)), call.tier or "", *call.group))
            for call in answered
            if call.group and "cache_hits" not in dict(call.counts)
        ],
        UNAUDITED: [slot for c in calls for a in c.attempts if a.local is False and not a.audited],
    }


def _destination_of(attempt: Attempt) -> str | None:
    return None if attempt.local is None else f"{attempt.locality} {attempt.server}"


def _bin_of(latency_ms: float) -> int:
    return round(log(latency_ms if latency_ms > _SHORTEST_MS else _SHORTEST_MS) * _BINS_PER_LOG)


def _count_attempts(attempts: Sequence[Attempt]) -> Counters:
    """A `Tally` as a plain tuple, which is several times faster to make and to store."""
    failures = sent = made = cached = written = nanos = unpriced = estimated = reported = 0
    for attempt in attempts:
        usage = attempt.usage
        failures += attempt.error_kind not in _NOT_FAILED
        sent += usage.input_tokens
        made += usage.output_tokens
        cached += usage.cached_tokens
        written += usage.cache_write_tokens
        nanos += attempt.cost_nanos or 0
        unpriced += attempt.cost_nanos is None
        estimated += usage.estimated
        if usage.billed_nanos:
            reported += attempt.reported_nanos
    return len(attempts), failures, 0, sent, made, cached, written, nanos, unpriced, estimated, reported


def _eventful_cells(record: CallRecord) -> Iterator[tuple[Cell, Counters]]:
    attempts, counts = record.attempts, dict(record.counts)
    if not attempts and record.model_id:
        attempts = (Attempt(record.model_id, "", 0, usage=record.usage, cost_nanos=record.cost_nanos),)
    names = record.tier, record.team, record.allowance, tuple(sorted({each.model_id for each in attempts}))
    is_chat = record.error_kind is None and record.operation != "embed"
    for attempt in attempts:
        counters = _count_attempts([attempt])
        yield Cell(*names, ALL, False, attempt.model_id, _destination_of(attempt)), counters
        if not is_chat:
            yield Cell(*names, NOT_CHAT, False, attempt.model_id), counters
        elif attempt.error_kind and any(counters[_TOKENS]):
            # A chat bears the cost of its failed attempts, but layer 2 would not have needed their tokens.
            yield Cell(*names, NOT_CHAT, True, attempt.model_id), Tally(0, 0, 0, *counters[_TOKENS])
    *_, cost, unpriced, estimated, reported = whole = _count_attempts(attempts)
    outcome = 1, int(record.error_kind not in _NOT_FAILED), int(bool(record.fallback_cause))
    call = (*outcome, *whole[_TOKENS], cost, min(unpriced, 1), min(estimated, 1), reported)
    yield Cell(*names, ALL, True), call
    if not is_chat:
        yield Cell(*names, NOT_CHAT, True), call
    if record.error_kind == "cancelled":
        yield Cell(*names, CANCELLED, True), Tally(1)
    if hits := counts.get("cache_hits"):
        model = record.model_id or (attempts[-1].model_id if attempts else None)
        yield Cell(*names, CACHED, True, model), Tally(hits, cost_nanos=counts.get("cache_saved_nanos", 0))


def _add(rows: list[Counters]) -> Counters:
    return rows[0] if len(rows) == 1 else Tally.total(rows)


def gather(rows: Iterable[TotalRow]) -> MonthTotals:
    """Merges rows of a dimension, a name and counters, from any periods."""
    sums: dict[str, Sums] = {dimension: {} for dimension in DIMENSIONS}
    for row in rows:
        add_to(sums[row[0]], row[1], row[2:])
    # Users' rows stay plain tuples, which the garbage collector skips. It would stop all threads for them.
    merged = {
        dimension: {name: Tally._make(counters) for name, counters in named.items()}
        for dimension, named in sums.items()
        if dimension not in USERS
    }
    for kind in KINDS:
        total = Tally.total(list(merged[SLOT + kind].values()))
        for named in merged[CALLER + kind], merged[TEAM + kind], merged[TIER + kind]:
            # Calls under no name are not stored, since the total tells of them.
            rest = Tally(*map(sub, total, Tally.total(list(named.values()))))
            if rest.calls > 0 or kind != ALL:
                named[""] = rest
    calls = sum(tally.calls for tally in merged[SLOT].values())
    has_parts = merged[WITH_PARTS].get("", Tally()).calls >= calls
    group_latencies: defaultdict[Group, dict[float, int]] = defaultdict(dict)
    for name, tally in merged[GROUP_LATENCY].items():
        number, _, group = name.partition(" ")
        group_latencies[_group(group)][_BIN_GROWTH ** int(number)] = tally.calls
    return MonthTotals(
        timeline={int(slot): tally for slot, tally in merged[SLOT].items()},
        by_model=merged[MODEL],
        by_user=sums[USER],
        by_caller=merged[CALLER],
        by_team=merged[TEAM],
        by_tier=merged[TIER],
        by_group={_group(name): tally for name, tally in merged[GROUP].items()},
        group_latencies_ms=group_latencies,
        counts={name: tally.cost_nanos for name, tally in merged[COUNT].items()},
        fallbacks_by_cause={cause: tally.calls for cause, tally in merged[CAUSE].items()},
        latencies_ms={_BIN_GROWTH ** int(number): tally.calls for number, tally in merged[LATENCY].items()},
        answered_chats=merged[CHATS].get("", Tally()),
        cancelled={int(slot): tally.calls for slot, tally in merged[CANCELLED].items()},
        destinations={_destination(name): tally.calls for name, tally in merged[DESTINATION].items()},
        unaudited={int(slot): tally.calls for slot, tally in merged[UNAUDITED].items()},
        parts={part: merged.get(part, sums[part]) for part in PARTS} if has_parts else {},
    )


def _destination(name: str) -> tuple[str, str]:
    locality, _, server = name.partition(" ")
    return server, locality


def _group(name: str) -> Group:
    tier, role, model = name.split(" ", 2)
    return tier, role, model
