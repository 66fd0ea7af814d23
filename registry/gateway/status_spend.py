"""The status page's view of spend: some days' calls, added up as `modelreg usage` does, for one viewer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl

from msgspec import structs

from registry.container import RegistryContainer
from registry.core.errors import InvalidRequestError
from registry.core.escaping import csv_text
from registry.core.money import to_usd
from registry.gateway.errors import ApiError, invalid
from registry.gateway.exchange import Caller
from registry.gateway.status_calls import CallViews
from registry.models.snapshot import Snapshot
from registry.usage.ledger import DIMENSIONS
from registry.usage.periods import month_days, span
from registry.usage.report import DestinationRow, UsageReport, UsageRow

MAX_DAYS = 366
MAX_ROWS = 20
"""Of a table on the page. Its CSV has them all."""
MAX_CALLS = 50
MAX_CALLS_AT_ONCE = 20_000
"""With more, the users and single calls are slow enough to be left for a second request, with `details`."""


class Spend:
    """The answer to one query. Its methods block on the store."""

    def __init__(self, container: RegistryContainer, caller: Caller, query: bytes) -> None:
        self._caller, self._snapshot = caller, container.registry().snapshot()
        self._asked = asked = dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True))
        self._tables = [each for each in DIMENSIONS if each != "user" or caller.role != "monitor"]
        self._only = {each: asked[each] for each in DIMENSIONS if each in asked}
        if "user" not in self._tables and "user" in (asked.get("by"), *self._only):
            raise ApiError(403, "role_not_allowed", "A key with `role: monitor` sees no users.")
        today = datetime.fromtimestamp(container.clock().now(), self._snapshot.zone).date()
        self._first, self._last = self._days(today)
        self._ledger, self._views = container.usage(), CallViews(caller, self._snapshot)
        self._names = [*self._only.items()]
        if self._views.key is not None:
            self._names.append(("caller", self._views.key))
        if caller.signed_in:
            self._names.append(("user", caller.user or ""))

    def view(self) -> dict[str, Any]:
        days, calls = (self._first, self._last), None
        is_monitor = self._caller.role == "monitor"
        later = not (is_monitor or "details" in self._asked) and self._ledger.count(*days) > MAX_CALLS_AT_ONCE
        users = 0 if later or is_monitor else MAX_ROWS + 1
        report, missing = self._ledger.summarize(*days, self._names, users)
        if self._only and users:
            latest = self._ledger.latest(*days, self._names, MAX_CALLS)
            calls = [self._views.of(call) for call in latest if self._views.may_see(call)]
        tables = {each: getattr(report, f"by_{each}") for each in self._tables if each != "day"}
        return {
            "from": self._first,
            "to": self._last,
            "timezone": report.timezone,
            "only": self._only,
            "incomplete": missing > 0,
            "details_later": later,
            **figures(report),
            "by_day": report.by_day,
            "tables": {
                by: {"rows": rows[:MAX_ROWS], "more": len(rows) > MAX_ROWS} for by, rows in tables.items()
            },
            "destinations": destinations(report.destinations, self._caller, self._snapshot),
            "calls": calls,
        }

    def csv(self) -> str:
        """The table named under `by`, with the columns of `modelreg usage --csv`."""
        if (by := self._asked.get("by", "model")) not in self._tables:
            raise invalid("by", f"by must be one of {', '.join(self._tables)}.")
        report, _ = self._ledger.summarize(self._first, self._last, self._names, None if by == "user" else 0)
        rows = (
            [f"{cell.normalize():f}" if isinstance(cell, Decimal) else cell for cell in structs.astuple(row)]
            for row in getattr(report, f"by_{by}")
        )
        return csv_text(chain([(by, *UsageRow.__struct_fields__[1:])], rows))

    def _days(self, today: date) -> tuple[date, date]:
        asked, zone = self._asked, self._snapshot.zone
        if "from" not in asked and "to" not in asked:
            periods = _periods(today)
            if (period := periods.get(asked.get("period", "this-month"))) is None:
                raise invalid("period", f"period must be one of {', '.join(periods)}.")
            return period
        try:
            start, end = span(asked.get("from", ""), asked.get("to", today), zone)
        except InvalidRequestError as error:
            raise invalid(None, str(error)) from None
        first, last = (datetime.fromtimestamp(moment, zone).date() for moment in (start, end - 1))
        if (last - first).days >= MAX_DAYS:
            raise invalid(None, f"Choose at most {MAX_DAYS} days. `modelreg usage` has no such limit.")
        return first, last


def figures(report: UsageReport) -> dict[str, Any]:
    return {
        "total": report.total,
        "cancelled": report.cancelled,
        "latency": report.latency,
        "saving": report.saving,
        "cache_hits": report.counts.get("cache_hits", 0),
        "cache_saved": to_usd(report.counts.get("cache_saved_nanos", 0)),
    }


def destinations(rows: Sequence[DestinationRow], caller: Caller, snapshot: Snapshot) -> list[DestinationRow]:
    """Named by their runtimes, and for an admin by their addresses too."""
    runtimes = {entry.runtime_id: entry.runtime for entry in list(snapshot.entries.values())}
    owners = {server.url: name for name, each in runtimes.items() if each for server in each.servers}
    sums: dict[str, Counter[str]] = {}
    for row in rows:
        name = owners.get(row.server)
        if "://" not in row.server:
            name = row.server
        elif caller.role == "admin":
            name = f"{name} ({row.server})" if name else row.server
        sums.setdefault(name or "other", Counter()).update(
            local=row.local, masked=row.masked, clear=row.clear
        )
    return [DestinationRow(name, **counts) for name, counts in sums.items()]


def _periods(today: date) -> dict[str, tuple[date, date]]:
    monday = today - timedelta(today.weekday())
    return {
        "today": (today, today),
        "last-7-days": (today - timedelta(6), today),
        "last-week": (monday - timedelta(7), monday - timedelta(1)),
        "this-month": month_days(f"{today:%Y-%m}"),
        "last-month": month_days(f"{today - timedelta(today.day):%Y-%m}"),
    }
