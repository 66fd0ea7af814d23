"""Reads the usage ledger: a month's report, single calls, and traffic over time."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, tzinfo
from functools import cache, partial
from heapq import merge, nsmallest
from itertools import accumulate, islice
from math import ceil
from operator import sub
from typing import Any

from msgspec import structs

from registry.core.clock import Clock
from registry.core.errors import InvalidRequestError, did_you_mean
from registry.core.ledger import SLOT_SECONDS, CallRecord, MonthTotals, Tally, Usage
from registry.core.money import day_of, month_of, to_usd
from registry.stores.contract import Store
from registry.stores.totals import (
    ALL,
    CACHED,
    COUNT,
    KINDS,
    PARTS,
    SLOT,
    USER,
    USERS,
    WITH_PARTS,
    Sums,
    add_to,
    by_dimension,
    gather,
)
from registry.usage import budgets
from registry.usage.days import DayRow, Days, Names
from registry.usage.periods import month_days, span
from registry.usage.report import (
    Breakdown,
    BudgetStatus,
    CanaryRow,
    DestinationRow,
    FallbackRate,
    Latency,
    Saving,
    TrafficBucket,
    UsageReport,
    UsageRow,
)
from registry.usage.terms import UsageTerms

MAX_RECORDS = 10_000
MAX_HOURS = 366 * 24
DIMENSIONS = ("day", "tier", "model", "team", "caller", "user")

_LABEL = "label:"
_Rank = tuple[int, int, str]
_NONE, _COST = Tally(), Tally._fields.index("cost_nanos")
_MAX_BUCKETS = 96
_YEAR = MAX_HOURS * 3600
_USERS_SHOWN = 10
_SORTED_AT_ONCE = 5000
_PIECE_TOKENS = 20_000
"""Below the sizes from which providers charge more for a long prompt."""


class UsageLedger:
    """Reports on the calls that were made. Each method blocks on the store, and may raise `StoreError`."""

    def __init__(
        self, store: Store, clock: Clock, flush: Callable[[], None], terms: Callable[[], UsageTerms]
    ) -> None:
        self._store = store
        self._clock = clock
        self._flush = flush
        self._terms = terms

    def report(self, month: str | None = None) -> UsageReport:
        """`month` reads `2026-12`, and is the present one by default."""
        terms, now = self._terms(), self._clock.now()
        start, end = span(*month_days(month_of(now, terms.zone) if month is None else month), terms.zone)
        month = month_of(start, terms.zone)
        self._flush()
        report = _report(month, self._store.month_totals(start, end), terms)
        dearest_users = [row.name for row in report.by_user[: _USERS_SHOWN + 1] if row.name][:_USERS_SHOWN]
        return structs.replace(
            report,
            budgets=budgets.configured_and_callers(self._store, terms, month, now),
            user_budgets=budgets.of_users(self._store, terms, month, now, dearest_users),
        )

    def overview(self) -> tuple[UsageReport, list[TrafficBucket]]:
        """This month's report without users and budgets, and a day's traffic. It is quick at any size."""
        terms = self._terms()
        start, end = span(*month_days(month := month_of(self._clock.now(), terms.zone)), terms.zone)
        self._flush()
        totals = self._store.month_totals(start, end, without=(USER, *PARTS, WITH_PARTS))
        starts = self._bucket_starts(24)
        traffic = (
            _traffic(starts, totals.timeline, totals.cancelled) if starts[0] >= start else self.traffic()
        )
        return _report(month, totals, terms), traffic

    def summarize(
        self, first: date, last: date, only: Sequence[tuple[str, str]] = (), users: int | None = None
    ) -> tuple[UsageReport, int]:
        """The spend of those days' calls that have these names, and how many calls are no longer known.

        It has rows for as many of the dearest users as `users` says, or else for all, and no budgets.
        """
        terms, without = self._terms(), USERS if users == 0 else ()
        if (first, last) == month_days(f"{first:%Y-%m}") and not only:
            self._flush()
            totals = self._store.month_totals(*span(first, last, terms.zone), without)
            return _report("", totals, terms, users), 0
        days = self._days(first, last, only)
        cells: Sums = {}
        sums: Sums = {}
        for day, cell, _, counters in days.rows():
            add_to(cells, cell, counters)
            if cell.of_calls and cell.kind in KINDS:
                add_to(sums, (SLOT + cell.kind, day), counters)
        for cell, counters in cells.items():
            for dimension, name, share in by_dimension(0, cell, counters):
                if not dimension.startswith(SLOT):
                    add_to(sums, (dimension, name), share)
            if cell.kind == CACHED:
                add_to(sums, (COUNT, "cache_hits"), Tally(cost_nanos=counters[0]))
                add_to(sums, (COUNT, "cache_saved_nanos"), counters)
        by_user: dict[str, Sums] = {kind: {} for kind in KINDS}
        for _, cell, names, counters in () if without else days.rows(with_users=True):
            if cell.of_calls and cell.kind in KINDS:
                add_to(by_user[cell.kind], names[0], counters)
        dearest = _dearest_first(by_user[ALL], users)
        rows = [key + counters for key, counters in sums.items()]
        rows += [
            (USER + kind, name, *of[name]) for kind, of in by_user.items() for name in dearest if name in of
        ]
        return _report("", gather(rows), terms), days.missing_calls

    def latest(
        self, first: date, last: date, only: Sequence[tuple[str, str]], limit: int
    ) -> list[CallRecord]:
        """The last of those days' calls that have these names, newest first."""
        return self._days(first, last, only).latest_calls(limit)

    def user_budgets(self, users: Sequence[str], refused: int = 0) -> list[BudgetStatus]:
        """The `per-user` budgets of these users, and of up to `refused` others that were refused last."""
        terms, now = self._terms(), self._clock.now()
        self._flush()
        return budgets.of_users(self._store, terms, month_of(now, terms.zone), now, users, refused)

    def calls(self, first: date | str | None = None, last: date | str | None = None) -> Iterator[CallRecord]:
        """Every call that is kept from the day `first` through the day `last`, read a page at a time."""
        start, end = span(first, last, self._terms().zone)
        self._flush()
        return self._store.calls_between(start, end)

    def count(self, first: date | str | None = None, last: date | str | None = None) -> int:
        """How many calls were made on those days, including those whose records are no longer kept."""
        start, end = span(first, last, self._terms().zone)
        self._flush()
        end = min(end, int(self._clock.now()) + SLOT_SECONDS)
        return sum(tally.calls for tally in self._store.timeline(start, end).values())

    def breakdown(
        self, *by: str, first: date | str | None = None, last: date | str | None = None
    ) -> Breakdown:
        """Adds up those days' calls, or this month's, by one or two of `DIMENSIONS` and `label:NAME`."""
        terms, by = self._terms(), tuple(map(dimension_named, by))
        if len(by) not in (1, 2) or len(set(by)) < len(by):
            raise InvalidRequestError("Calls are added up by one dimension, or by two different ones.")
        if first is None and last is None:
            first, last = month_days(month_of(self._clock.now(), terms.zone))
        details = ["user", *[each for each in by if each.startswith(_LABEL)]]
        days, labels = self._days(first, last), [each.removeprefix(_LABEL) for each in details[1:]]
        readers = [_reader(each, details, terms.zone) for each in by]
        sums: dict[str, Sums] = {kind: {} for kind in KINDS}
        for row in days.rows("user" in by, labels):
            cell = row[1]
            if cell.kind in KINDS and (cell.model is not None if "model" in by else cell.of_calls):
                add_to(sums[cell.kind], tuple([read(row) or None for read in readers]), row[3])
        totals: Sums = dict.fromkeys(KINDS, _NONE)
        for kind, named in sums.items():
            for counters in named.values():
                add_to(totals, kind, counters)
        rows = [
            (names, _row(names[-1], [each.get(names, _NONE) for each in sums.values()], terms))
            for names in _in_order(by, sums[ALL])
        ]
        return Breakdown(by, rows, _row(None, list(totals.values()), terms), days.missing_calls)

    def budgets(self) -> list[BudgetStatus]:
        """The budgets that the configuration sets, as they stand now. Much quicker than a report."""
        terms, now = self._terms(), self._clock.now()
        self._flush()
        return budgets.configured(self._store, terms, month_of(now, terms.zone), now)

    def check_store(self) -> None:
        """Raises `StoreError` if the store can't be reached, or is not safe for the configured budgets."""
        terms, now = self._terms(), self._clock.now()
        self._store.spend(month_of(now, terms.zone), now, ())
        if terms.budgets or terms.per_user:
            self._store.require_durable()

    def find(self, request_id: str) -> list[CallRecord]:
        """The calls made under this ID, newest first, up to `MAX_RECORDS`."""
        self._flush()
        return self._store.find_calls(str(request_id), MAX_RECORDS)

    def recent(self, limit: int = 50, caller: str | None = None) -> list[CallRecord]:
        """Newest first. `caller` is the name of an allowance or a gateway key."""
        if not 0 <= limit <= MAX_RECORDS:
            raise InvalidRequestError(f"limit must be from 0 to {MAX_RECORDS:,}, not {limit}.")
        self._flush()
        return self._store.recent_calls(limit, caller)

    def traffic(self, hours: float = 24) -> list[TrafficBucket]:
        """Up to 96 equal buckets of 5 minutes or more, oldest first. The last is still filling."""
        if not 0 < hours <= MAX_HOURS:
            raise InvalidRequestError(f"hours must be above 0 and at most {MAX_HOURS:,}, not {hours}.")
        starts = self._bucket_starts(hours)
        self._flush()
        ends = starts.start, starts.stop
        return _traffic(starts, self._store.timeline(*ends), self._store.cancellations(*ends))

    def _days(
        self, first: date | str | None, last: date | str | None, only: Sequence[tuple[str, str]] = ()
    ) -> Days:
        start, end = span(first, last, zone := self._terms().zone)
        self._flush()
        return Days(self._store, zone, start, min(end, max(start, int(self._clock.now())) + _YEAR), only)

    def _bucket_starts(self, hours: float) -> range:
        width = ceil(hours * 3600 / _MAX_BUCKETS / SLOT_SECONDS) * SLOT_SECONDS
        end = (int(self._clock.now()) // width + 1) * width
        return range(end - ceil(hours * 3600 / width) * width, end, width)


def _traffic(
    starts: range, timeline: Mapping[int, Tally], cancelled: Mapping[int, int]
) -> list[TrafficBucket]:
    buckets = []
    for start in starts:
        slots = range(start, start + starts.step, SLOT_SECONDS)
        total = Tally.total([timeline[slot] for slot in slots if slot in timeline])
        left = sum(cancelled.get(slot, 0) for slot in slots)
        buckets.append(TrafficBucket(start, starts.step, total.calls, total.fallbacks, total.failures, left))
    return buckets


def _report(month: str, totals: MonthTotals, terms: UsageTerms, users: int | None = None) -> UsageReport:
    def table(
        dimension: str, tallies: Mapping[Any, Sequence[int]], most: int | None = None
    ) -> list[UsageRow]:
        kinds = [tallies, *[totals.parts[dimension + kind] for kind in KINDS[1:] if totals.parts]]
        if dimension == SLOT:
            kinds = [_by_day(each, terms.zone) for each in kinds]
        names = sorted(kinds[0]) if dimension == SLOT else _dearest_first(tallies, most)
        return [_row(name or None, [each.get(name, _NONE) for each in kinds], terms) for name in names]

    total, counts = Tally.total(list(totals.timeline.values())), Counter(totals.counts)
    cached = Tally(counts["cache_hits"], cost_nanos=counts["cache_saved_nanos"])
    causes = sorted(totals.fallbacks_by_cause.items(), key=lambda item: (-item[1], item[0]))
    all_calls = max(total.calls, 1)
    return UsageReport(
        month=month,
        timezone=str(terms.zone),
        total=_row(None, [total, cached, Tally(*map(sub, total, totals.answered_chats))], terms),
        by_model=table("model", totals.by_model),
        by_day=table(SLOT, totals.timeline),
        by_user=table("user", totals.by_user, users),
        by_caller=table("caller", totals.by_caller),
        by_tier=table("tier", totals.by_tier),
        canaries=_canaries(totals, terms),
        budgets=[],
        fallback_rate=total.fallbacks / all_calls,
        fallbacks=[FallbackRate(cause, calls, calls / all_calls) for cause, calls in causes],
        latency=_percentiles(totals.latencies_ms),
        saving=_saving(totals.answered_chats, terms.layer2_cost),
        cancelled=sum(totals.cancelled.values()),
        counts=dict(sorted(totals.counts.items())),
        by_team=table("team", totals.by_team),
        destinations=_destinations(totals.destinations),
    )


def dimension_named(text: str) -> str:
    """One of `DIMENSIONS` or `label:NAME`, from the way that somebody typed it."""
    kind, colon, label = str(text).strip().partition(":")
    if (name := kind.lower() + colon) in DIMENSIONS or (name == _LABEL and label):
        return name + label
    known, hint = ", ".join(DIMENSIONS), did_you_mean(name, DIMENSIONS)
    raise InvalidRequestError(f"A dimension is {known} or label:NAME, not {text!r:.40}.{hint}")


def _reader(dimension: str, details: list[str], zone: tzinfo) -> Callable[[DayRow], str | None]:
    if dimension == "day":
        date_of = cache(partial(day_of, zone=zone))
        return lambda row: date_of(row[0])
    if dimension in details:
        position = details.index(dimension)
        return lambda row: row[2][position]
    return lambda row: getattr(row[1], dimension)


def _sorted_in_steps(items: Iterable[Any]) -> Iterator[Any]:
    """One sort of them all would hold the interpreter's lock, and so every call, until it ended."""
    rest = iter(items)
    return merge(*iter(lambda: sorted(islice(rest, _SORTED_AT_ONCE)), []))


def _dearest_first(sums: Mapping[str, Sequence[int]], most: int | None) -> list[str]:
    ranks = (_rank(name, counters) for name, counters in sums.items())
    return [name for _, _, name in (_sorted_in_steps(ranks) if most is None else nsmallest(most, ranks))]


def _rank(name: str | None, counters: Sequence[int]) -> _Rank:
    return -counters[_COST], -counters[0], name or ""


def _in_order(by: tuple[str, ...], sums: Sums) -> list[Names]:
    """Days in order and other names dearest first. Rows that share their first name stand together."""
    firsts: Sums = {}
    for names, counters in sums.items():
        add_to(firsts, names[0], counters)

    def ranks(names: Names) -> Iterator[_Rank]:
        for dimension, name, counters in zip(by, names, (firsts[names[0]], sums[names]), strict=False):
            yield _rank(name, _NONE if dimension == "day" else counters)

    return [ranked[-1] for ranked in _sorted_in_steps((*ranks(names), names) for names in sums)]


def _destinations(attempts: Mapping[tuple[str, str], int]) -> list[DestinationRow]:
    servers: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for (server, locality), number in attempts.items():
        servers[server][locality] = number
    busiest = sorted(servers, key=lambda server: (-sum(servers[server].values()), server))
    return [DestinationRow(server, **servers[server]) for server in busiest]


def _row(name: str | None, kinds: Sequence[Sequence[int]], terms: UsageTerms) -> UsageRow:
    """`kinds` has a tally for each of `KINDS`, or for the first alone where the others are unknown."""
    tally, *parts = map(Tally._make, kinds)
    cached, not_chat = parts or (None, None)
    saving = not_chat and _saving(Tally(*map(sub, tally, not_chat)), terms.layer2_cost)
    return UsageRow(
        name=name,
        calls=tally.calls,
        failures=tally.failures,
        fallbacks=tally.fallbacks,
        input_tokens=tally.input_tokens,
        output_tokens=tally.output_tokens,
        cached_tokens=tally.cached_tokens,
        cost=to_usd(tally.cost_nanos),
        unpriced=tally.unpriced,
        estimated=tally.estimated,
        cache_write_tokens=tally.cache_write_tokens,
        reported_cost=to_usd(tally.reported_nanos),
        cache_hits=cached.calls if cached else None,
        cache_saved=to_usd(cached.cost_nanos) if cached else None,
        saved=saving.saved if saving else None,
    )


def _canaries(totals: MonthTotals, terms: UsageTerms) -> list[CanaryRow]:
    groups = sorted(totals.by_group, key=lambda group: (group[0], group[1] == "canary", group[2]))
    return [
        CanaryRow(
            *group[:2],
            _row(group[2], [totals.by_group[group]], terms),
            _percentiles(totals.group_latencies_ms.get(group, {})),
        )
        for group in groups
    ]


def _by_day(timeline: Mapping[Any, Sequence[int]], zone: tzinfo) -> dict[str, Tally]:
    days = defaultdict(list)
    for slot, tally in timeline.items():
        days[datetime.fromtimestamp(int(slot), zone).date()].append(tally)
    return {day.isoformat(): Tally.total(tallies) for day, tallies in days.items()}


def _percentiles(histogram: Mapping[float, int]) -> Latency | None:
    if not histogram:
        return None
    times = sorted(histogram)
    ranks = list(accumulate(histogram[time] for time in times))
    return Latency(*(float(f"{times[bisect_left(ranks, ranks[-1] * p / 100)]:.5g}") for p in (50, 95, 99)))


def _saving(chats: Tally, layer2_cost: Callable[[Usage], int | None]) -> Saving | None:
    if chats.unpriced or not chats.calls:
        return None
    # Priced as one call, a month's tokens would pay the long-prompt rate and inflate the saving.
    cached, written = chats.cached_tokens, chats.cache_write_tokens
    kinds = max(chats.input_tokens - cached - written, 0), chats.output_tokens, cached, written
    pieces = sum(kinds) // _PIECE_TOKENS + 1
    piece_cost = layer2_cost(_usage(*(tokens // pieces for tokens in kinds)))
    rest_cost = layer2_cost(_usage(*(tokens % pieces for tokens in kinds))) if pieces > 1 else 0
    if piece_cost is None or rest_cost is None:
        return None
    baseline = pieces * piece_cost + rest_cost
    return Saving(to_usd(chats.cost_nanos), to_usd(baseline), to_usd(baseline - chats.cost_nanos))


def _usage(fresh: int, output: int, cached: int, written: int) -> Usage:
    return Usage(fresh + cached + written, output, cached, written)
