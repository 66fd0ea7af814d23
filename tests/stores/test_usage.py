"""Reports from the usage ledger, on every backend."""

import json
import random
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from itertools import combinations
from math import ceil
from types import SimpleNamespace
from uuid import uuid4
from zoneinfo import ZoneInfo

import msgspec
import pytest

from registry.core.errors import InvalidRequestError
from registry.core.ledger import Usage
from registry.usage.ledger import DIMENSIONS, UsageLedger
from registry.usage.report import BudgetStatus, DestinationRow, FallbackRate, Saving, UsageRow
from registry.usage.terms import UsageTerms
from tests.stores.samples import DAY, MONTH, NOW, admitted, attempt, call, moment

DOLLAR = 10**9


def layer2_price(usage):
    rate = 2 if usage.input_tokens > 200_000 else 1
    fresh = usage.input_tokens - usage.cached_tokens
    return rate * (1000 * fresh + 100 * usage.cached_tokens + 5000 * usage.output_tokens)


def ledger_of(store, records, zone=UTC, budgets=None, price=layer2_price):
    """The records are still waiting to be flushed."""
    waiting = list(records)

    def flush():
        store.append_calls(waiting, None, zone)
        waiting.clear()

    terms = UsageTerms(zone, {(scope, "monthly"): cap for scope, cap in (budgets or {}).items()}, price)
    return UsageLedger(store, SimpleNamespace(now=lambda: NOW), flush, lambda: terms)


def test_cost_goes_to_the_model_of_each_attempt(store):
    cut = attempt("large", 3 * DOLLAR, Usage(100, 5, estimated=True), error_kind="connection")
    records = [
        call(attempt(cost=DOLLAR), user_id="ann"),
        call(cut, attempt(cost=DOLLAR), user_id="ann", fallback_cause="connection"),
        call(attempt("new", None), user_id="bo", fallback_cause="budget", at=NOW - DAY),
        call(attempts=(), model_id=None, error_kind="budget"),
    ]
    report = ledger_of(store, records).report()
    assert report.month == MONTH
    assert report.total == UsageRow(None, 4, 1, 2, 400, 65, 0, Decimal(5), 1, 1, 0, 0, 0, 0)
    assert report.by_model == [
        UsageRow("large", 1, 1, 0, 100, 5, 0, Decimal(3), 0, 1, 0, 0, 0, 0, Decimal(-3)),
        UsageRow("small", 2, 0, 0, 200, 40, 0, Decimal(2), 0, 0, 0, 0, 0, 0, Decimal("-1.9996")),
        UsageRow("new", 1, 0, 0, 100, 20, 0, Decimal(0), 1, 0, 0, 0, 0, 0),
    ]
    assert [(row.name, row.calls, row.cost) for row in report.by_user] == [
        ("ann", 2, 5),
        (None, 1, 0),
        ("bo", 1, 0),
    ]
    assert [(row.name, row.calls) for row in report.by_day] == [("2026-06-14", 1), ("2026-06-15", 3)]
    assert report.fallback_rate == 0.5
    assert report.fallbacks == [FallbackRate("budget", 1, 0.25), FallbackRate("connection", 1, 0.25)]
    assert report.saving is None
    assert Decimal(json.loads(json.dumps(msgspec.to_builtins(report)))["total"]["cost"]) == 5


def test_cost_that_a_provider_reported_is_kept_apart(store):
    billed = attempt("large", 3 * DOLLAR + 1, Usage(100, 5, billed_nanos=3 * DOLLAR + 1))
    for _ in range(2):
        store.append_calls(
            [call(billed, team="ward"), call(billed, attempt(cost=DOLLAR), team="ward"), call()]
        )
    report = ledger_of(store, []).report()
    assert [(row.name, row.cost, row.reported_cost) for row in report.by_team] == [
        ("ward", Decimal("14.000000004"), Decimal("12.000000004")),
        (None, Decimal("0.000002"), 0),
    ]


def test_attempts_are_counted_by_destination(store):
    gpu, cloud = attempt(server="gpu", local=True), attempt(server="the cloud", local=False)
    masked = msgspec.structs.replace(cloud, masked=True, audited=True)
    report = ledger_of(store, [call(gpu, cloud), call(masked), call(masked), call()]).report()
    assert report.destinations == [DestinationRow("the cloud", 0, 2, 1), DestinationRow("gpu", 1, 0, 0)]
    assert [store.unaudited(int(NOW) + days * DAY, int(NOW) + 2 * DAY) for days in (0, 1)] == [1, 0]


def test_any_two_dimensions_cross_over_any_days(store):
    rng, zone, records = random.Random(3), ZoneInfo("Asia/Kathmandu"), []
    for number in range(600):
        tries = [attempt(rng.choice("ab"), rng.randrange(999)) for _ in range(rng.choice((1, 1, 2)))]
        names = {field: rng.choice(["x", "y", None]) for field in ("tier", "team", "allowance", "user_id")}
        labels = rng.choice([None, {"Use": "p"}, {"Use": "q", "other": "p"}])
        at = NOW - rng.randrange(20) * DAY - rng.choice([0, 18 * 3600])
        records.append(call(*tries, at=at, request_id=str(number), labels=labels, **names))
    for start in range(0, 600, 7):
        store.append_calls(records[start : start + 7])
    ledger, days = ledger_of(store, [], zone), {"first": "2026-05-30", "last": "2026-06-02"}
    facts = [
        {"tier": r.tier, "team": r.team, "caller": r.allowance, "user": r.user_id, "model": each.model_id}
        | {"day": day, "label:Use": (r.labels or {}).get("Use"), "id": r.request_id, "cost": each.cost_nanos}
        for r in records
        for each in r.attempts
        if days["first"] <= (day := str(datetime.fromtimestamp(r.started_at, zone).date())) <= days["last"]
    ]
    assert sorted(each.request_id for each in ledger.calls(**days)) == sorted({fact["id"] for fact in facts})
    for by in combinations((*DIMENSIONS, "label:Use"), 2):
        expected, breakdown = Counter(), ledger.breakdown(*by, **days)
        for fact in facts:
            expected[fact[by[0]], fact[by[1]]] += fact["cost"]
        assert {names: row.cost * DOLLAR for names, row in breakdown.rows} == expected
        assert breakdown.missing_calls == 0
    assert [row for _, row in ledger.breakdown("model").rows] == ledger.report().by_model


def test_calls_of_one_moment_are_each_listed_once_across_pages(store, monkeypatch):
    monkeypatch.setattr("registry.stores.ledger.PAGE_BYTES", 500)
    for number in range(30):
        store.append_calls([call(request_id=str(number), at=NOW + number // 20 / 3)])
    assert [int(each.request_id) for each in ledger_of(store, []).calls()] == [*range(30)]


def test_a_breakdown_says_how_many_calls_are_past_their_retention(store):
    for days in 100, 2, 0:
        store.append_calls([call(at=NOW - days * DAY)])
    breakdown = ledger_of(store, []).breakdown("team", "user", first="2026-01-01")
    assert (breakdown.total.calls, breakdown.missing_calls) == (2, 1)


def test_a_caller_who_left_is_charged_but_is_no_failure(store):
    report = ledger_of(store, [call(attempt(error_kind="cancelled"), error_kind="cancelled")]).report()
    assert (report.total.failures, report.by_model[0].failures) == (0, 0)
    assert report.total.cost == Decimal("0.000001")


def test_an_empty_month_still_shows_its_budgets(store):
    store.add_spend(MONTH, {"total": DOLLAR})
    admitted(store, 2 * DOLLAR)
    report = ledger_of(store, [], budgets={"total": 10 * DOLLAR, "key:a": DOLLAR}).report(" 2026-6")
    assert report.budgets == [BudgetStatus("total", 10, 1, 2), BudgetStatus("key:a", 1, 0, 0)]
    assert (report.total.calls, report.fallback_rate, report.latency, report.saving) == (0, 0, None, None)


def test_days_and_months_follow_any_zone(store):
    rng = random.Random(1)
    edges = [moment(f"{day}T00:00Z") for day in ("2026-11-01", "2026-11-15", "2026-12-01", "2027-01-01")]
    times = [rng.choice(edges) + rng.uniform(-DAY, DAY) for _ in range(3000)]
    records = [call(at=at, user_id=f"user{rng.randrange(5)}") for at in times]
    store.append_calls(records)
    for name in (
        "UTC",
        "Asia/Kolkata",
        "Asia/Kathmandu",
        "Pacific/Kiritimati",
        "Etc/GMT+12",
        "America/St_Johns",
    ):
        zone = ZoneInfo(name)
        dated = [(datetime.fromtimestamp(r.started_at, zone).date().isoformat(), r.user_id) for r in records]
        for month in "2026-11", "2026-12":
            report = ledger_of(store, [], zone).report(month)
            days, users = zip(*(pair for pair in dated if pair[0].startswith(month)), strict=True)
            assert {row.name: row.calls for row in report.by_day} == Counter(days)
            assert {row.name: row.calls for row in report.by_user} == Counter(users)
            assert report.by_model[0].calls == len(days)


def test_thousands_of_users_each_get_their_row(store):
    names = [f"user {number}:\0한" for number in range(4500)]
    report = ledger_of(store, [call(user_id=name) for name in names]).report()
    assert [(row.name, row.calls) for row in report.by_user] == [(name, 1) for name in sorted(names)]


def test_percentiles_are_of_answered_calls_and_within_one_percent(store):
    rng = random.Random(2)
    times = [rng.lognormvariate(5, 3) for _ in range(2500)]
    records = [call(latency_ms=ms) for ms in times] + [call(latency_ms=9e9, error_kind="timeout")] * 500
    latency = ledger_of(store, records).report().latency
    exact = [sorted(times)[ceil(len(times) * percent / 100) - 1] for percent in (50, 95, 99)]
    assert msgspec.structs.astuple(latency) == pytest.approx(exact, rel=0.01)


def test_the_saving_prices_answered_chats_as_single_calls(store):
    usage = Usage(1001, 203, cached_tokens=407)
    wasted = attempt("large", 7, usage, error_kind="invalid_output")
    records = [call(attempt(cost=10, usage=usage))] * 999 + [
        call(wasted, attempt(cost=10, usage=usage)),
        call(operation="embed"),
        call(wasted, error_kind="invalid_output"),
    ]
    cost, baseline = Decimal(10_007) / DOLLAR, Decimal(1000 * layer2_price(usage)) / DOLLAR
    assert ledger_of(store, records).report().saving == Saving(cost, baseline, baseline - cost)
    assert ledger_of(store, [], price=lambda usage: None).report().saving is None


def test_traffic_has_a_bucket_for_quiet_times_too(store):
    records = [call(at=NOW - 3600), call(at=NOW - 1, fallback_cause="breaker"), call(error_kind="timeout")]
    ledger = ledger_of(store, records)
    hour = [(b.start - NOW, b.calls, b.fallbacks, b.failures) for b in ledger.traffic(1)]
    assert hour == [(start, 0, 0, 0) for start in range(-3300, -300, 300)] + [(-300, 1, 1, 0), (0, 1, 0, 1)]
    for hours in 24, 24 * 7, 24 * 366:
        buckets = ledger.traffic(hours)
        assert (len(buckets), sum(bucket.calls for bucket in buckets)) == (96, 3)


def test_single_calls_are_flushed_before_they_are_read(store):
    assert ledger_of(store, [call()]).find("request") == [call()]
    assert ledger_of(store, [call(at=NOW + 1)]).recent(1) == [call(at=NOW + 1)]


def test_a_request_id_is_found_in_the_form_that_the_call_was_given(opened):
    request_id = uuid4()
    assert ledger_of(opened("memory"), [record := call(request_id=str(request_id))]).find(request_id) == [
        record
    ]


@pytest.mark.parametrize(
    ("method", "value"),
    [
        ("report", "2026-13"),
        ("report", "June"),
        ("report", ""),
        ("report", 6),
        ("recent", -1),
        ("calls", "2026-02-30"),
        ("calls", "01/02/2026"),
        ("breakdown", "teams"),
        ("breakdown", "label:"),
        ("traffic", 0),
        ("traffic", 1e9),
    ],
)
def test_a_bad_argument_is_named(opened, method, value):
    with pytest.raises(InvalidRequestError, match=f"not '?{value}"):
        getattr(ledger_of(opened("memory"), []), method)(value)
