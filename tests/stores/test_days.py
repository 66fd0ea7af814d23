"""Spend over any range of days, from each day's totals or, where those lack calls, from the records."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from registry.core.ledger import Usage
from registry.stores import chunks
from tests.stores.samples import DAY, NOW, attempt, call, moment
from tests.stores.test_usage import DOLLAR, layer2_price, ledger_of

ZONE = ZoneInfo("America/St_Johns")
WEEK = date(2026, 10, 28), date(2026, 11, 3)
"""It crosses a month's end, and one of its days has 25 hours."""
FIELDS = {"tier": "tier", "team": "team", "caller": "allowance", "user": "user_id"}


def mixed_calls():
    rng, records = random.Random(5), []
    for number in range(400):
        usage = Usage(rng.randrange(900), rng.randrange(99))
        last, lost = (attempt(rng.choice("ab"), rng.randrange(999), usage) for _ in range(2))
        lost = attempt(lost.model_id, 7, error_kind="server")
        tries, changes = rng.choice(
            [
                ([last], {}),
                ([last], {"operation": "embed"}),
                ([last], {"fallback_cause": "budget"}),
                ([last], {"counts": (("cache_hits", 1), ("cache_saved_nanos", number))}),
                ([lost, last], {"fallback_cause": "server"}),
                ([lost], {"error_kind": "server", "model_id": None}),
                ([lost], {"error_kind": "cancelled", "model_id": None}),
            ]
        )
        names = {field: rng.choice(["x", "x\0é", None]) for field in FIELDS.values()}
        at = moment("2026-10-26T00:00Z") + number * 11 * DAY / 400
        records.append(call(*tries, at=at, request_id=str(number), **names, **changes))
    return records


def names_of(record, by):
    if by == "day":
        return [str(datetime.fromtimestamp(record.started_at, ZONE).date())]
    return (
        [each.model_id for each in record.attempts] if by == "model" else [getattr(record, FIELDS[by]) or ""]
    )


def figures_of(records):
    chats = [each for each in records if not each.error_kind and each.operation == "chat"]
    saved = sum(layer2_price(each.attempts[-1].usage) - each.cost_nanos for each in chats)
    return (
        len(records),
        sum(each.error_kind == "server" for each in records),
        sum(bool(each.fallback_cause) for each in records),
        Decimal(sum(each.cost_nanos for each in records)) / DOLLAR,
        sum(bool(each.counts) for each in records),
        Decimal(sum(each.counts[1][1] for each in records if each.counts)) / DOLLAR,
        Decimal(saved) / DOLLAR if chats else None,
    )


def figures(row):
    return row.calls, row.failures, row.fallbacks, row.cost, row.cache_hits, row.cache_saved, row.saved


@pytest.mark.parametrize("zones", [(ZONE, ZONE), (UTC, ZONE)], ids=["one zone", "zone changed"])
def test_every_table_under_any_filter_agrees_with_the_records(store, zones, monkeypatch):
    monkeypatch.setattr("registry.usage.ledger._SORTED_AT_ONCE", 2)
    records = mixed_calls()
    store.append_calls(records[:190], None, zones[0])
    store.append_calls(records[190:], None, zones[1])
    ledger = ledger_of(store, [], ZONE)
    filters = [(), [("team", "x")], [("tier", "")], [("user", "x")], [("user", ""), ("model", "b")]]
    filters += [[("day", "2026-11-01"), ("caller", "x\0é")], [("user", "x"), ("user", "")]]
    for days in WEEK, (date(2026, 11, 1), date(2026, 11, 30)):
        for only in filters:
            wanted = [
                each
                for each in records
                if str(days[0]) <= names_of(each, "day")[0] <= str(days[1])
                and all(name in names_of(each, by) for by, name in only)
            ]
            report, missing = ledger.summarize(*days, only)
            assert (figures(report.total), missing) == (figures_of(wanted), 0)
            assert report.cancelled == sum(each.error_kind == "cancelled" for each in wanted)
            assert sum(row.saved or 0 for row in report.by_model) >= (report.total.saved or 0)
            assert sum(row.cache_hits for row in report.by_model) == report.total.cache_hits
            assert ledger.latest(*days, only, 50) == wanted[:-51:-1]
            for by in *FIELDS, "day":
                rows = getattr(report, f"by_{by}")
                assert {row.name or "": figures(row) for row in rows} == {
                    name: figures_of([each for each in wanted if names_of(each, by) == [name]])
                    for name in {names_of(each, by)[0] for each in wanted}
                }
            for by in (*FIELDS, "day", "model") if not only else ():
                rows = ledger.breakdown(by, first=days[0], last=days[1]).rows
                assert [row for _, row in rows] == getattr(report, f"by_{by}")


def test_a_range_of_days_reads_no_record(store, monkeypatch):
    store.append_calls(mixed_calls(), None, ZONE)
    monkeypatch.delattr(chunks, "decode")
    ledger = ledger_of(store, [], ZONE)
    assert len(ledger.summarize(*WEEK, [("caller", "x")], users=2)[0].by_user) == 2
    assert ledger.breakdown("user", "model", first=WEEK[0], last=WEEK[1]).rows


def test_a_days_totals_go_with_its_records_and_its_months_stay(store):
    for days in 100, 2, 0:
        store.append_calls([call(at=NOW - days * DAY, user_id="kim")])
    ledger, then = ledger_of(store, []), datetime.fromtimestamp(NOW - 100 * DAY, UTC).date()
    report, missing = ledger.summarize(then, then)
    assert (report.total.calls, missing, ledger.report(f"{then:%Y-%m}").by_user[0].name) == (0, 1, "kim")
