"""Reads the totals of a range of days, for all calls or for those with certain names."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from datetime import tzinfo
from itertools import islice

from registry.core.ledger import SLOT_SECONDS, CallRecord
from registry.core.money import day_of
from registry.stores.contract import Store
from registry.stores.totals import ALL, QUARTER_HOUR, Cell, Counters, counted, day_period

Names = tuple[str | None, ...]
DayRow = tuple[int, Cell, Names, Counters]
"""A `day_period`, a cell, the user and labels where they were asked for, and counters."""

_CALLS_A_STEP = 2000


class Days:
    """The calls from `start` up to `end` that have all the names in `only`, such as `("team", "ward")`.

    A day is read from its totals. If those lack calls, as after an upgrade or a change of time zone, it is
    read from the records. The empty name stands for none.
    """

    def __init__(
        self, store: Store, zone: tzinfo, start: int, end: int, only: Sequence[tuple[str, str]] = ()
    ) -> None:
        self._store, self._zone, self._only = store, zone, only
        self._users = {name for dimension, name in only if dimension == "user"}
        self._made: Counter[int] = Counter()
        for slot, tally in store.timeline(start, end).items():
            self._made[day_period(slot, zone)] += tally.calls
        for day in list(self._made):
            if len(self._users) > 1 or any(day_of(day, zone) != name for by, name in only if by == "day"):
                del self._made[day]
        self._cells: dict[int, Mapping[Cell, Counters]] = {}
        for day, made in self._made.items():
            cells = store.day_cells(day)
            if sum(sums[0] for cell, sums in cells.items() if cell.of_calls and cell.kind == ALL) >= made:
                self._cells[day] = {cell: sums for cell, sums in cells.items() if self._has_names(cell)}
        self.missing_calls = 0
        """How many calls the last pass over `rows` left out, since their records are no longer kept."""

    def rows(self, with_users: bool = False, labels: Sequence[str] = ()) -> Iterator[DayRow]:
        summed = {} if labels else self._cells
        for day, cells in summed.items():
            if with_users or self._users:
                for cell, user, counters in self._store.day_users(day, cells, min(self._users, default=None)):
                    yield day, cell, (user,), counters
            else:
                yield from ((day, cell, (), counters) for cell, counters in cells.items())
        if unread := Counter({day: made for day, made in self._made.items() if day not in summed}):
            yield from self._rows_from_records(unread, labels)
        self.missing_calls = (+unread).total()

    def latest_calls(self, limit: int) -> list[CallRecord]:
        """Newest first. The totals say how many each day has, so that it reads no further than it must."""
        calls_by_day: Counter[int] = Counter()
        for day, cell, _, counters in self.rows():
            if cell.of_calls and cell.kind == ALL:
                calls_by_day[day] += counters[0]
        found: list[CallRecord] = []
        # Format 1 did not store the name of a tier.
        text = max((name for by, name in self._only if by not in ("day", "tier")), key=len, default="")
        for day in sorted(calls_by_day, reverse=True):
            if len(found) < limit:
                calls = self._store.calls_between(*_ends(day), self._is_wanted, text)
                found += deque(islice(calls, calls_by_day[day]), limit)
        return sorted(found, key=lambda call: -call.started_at)[:limit]

    def _rows_from_records(self, unread: Counter[int], labels: Sequence[str]) -> Iterator[DayRow]:
        def day_of_call(call: CallRecord) -> int:
            return day_period(int(call.started_at) // SLOT_SECONDS * SLOT_SECONDS, self._zone)

        def wanted(call: CallRecord) -> bool:
            if (day := day_of_call(call)) not in unread:
                return False
            unread[day] -= 1
            return self._is_wanted(call)

        def details(call: CallRecord) -> Names:
            return call.user_id or "", *[(call.labels or {}).get(label) for label in labels]

        calls = self._store.calls_between(_ends(min(unread))[0], _ends(max(unread))[1], wanted)
        while step := list(islice(calls, _CALLS_A_STEP)):
            for call, cell, counters in counted(step, lambda c: (c.tier, c.team, c.allowance, details(c))):
                yield day_of_call(call), cell, details(call), counters

    def _is_wanted(self, call: CallRecord) -> bool:
        if not self._only or (self._users and (call.user_id or "") not in self._users):
            return not self._only
        models = tuple([attempt.model_id for attempt in call.attempts]) or (call.model_id or "",)
        return self._has_names(Cell(call.tier, call.team, call.allowance, models, ALL, True))

    def _has_names(self, cell: Cell) -> bool:
        return all(
            name in (cell.models or ("",)) if by == "model" else name == (getattr(cell, by) or "")
            for by, name in self._only
            if by not in ("day", "user")
        )


def _ends(day: int) -> tuple[int, int]:
    """When a `day_period` begins and ends."""
    slots = day % QUARTER_HOUR
    return day - slots, day - slots + slots * SLOT_SECONDS
