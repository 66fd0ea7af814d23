"""Budgets and rate limits, on every backend."""

import random

import pytest

from registry.core.limits import RateLimit
from registry.stores.contract import BudgetAlert, Denial, Spend
from registry.stores.rules import MAX_AMOUNT, SWEEP_SIZE
from tests.stores.samples import (
    AMPLE,
    DAY,
    MONTH,
    NOW,
    SCOPES,
    admit,
    admitted,
    denial,
    reservation,
    settle,
    total,
)


def test_the_worst_case_is_reserved_and_then_replaced_once(store):
    taken = admitted(store, 60, 100)
    assert total(store) == Spend(0, 60)
    settle(store, taken, 25, 0)
    settle(store, taken, 25, 0)
    settle(store, reservation(60, 100), 25, 0)
    assert total(store) == Spend(25, 0)


def test_a_denial_says_whether_claims_in_flight_are_the_cause(store):
    store.add_spend(MONTH, {"total": 50})
    admitted(store, 40, 100)
    assert denial(store, 50, 100) == Denial("budget", "total", 0)
    assert denial(store, 51, 100) == Denial("budget", "total", None)
    assert denial(store, 10, 100) is None


def test_a_free_model_works_past_the_cap(store):
    store.add_spend(MONTH, {"total": 150})
    assert denial(store, 0, 100) is None


def test_a_denied_claim_takes_nothing(store):
    limit = RateLimit("gpu", 1, 10, 1)
    assert denial(store, 20, AMPLE, limit, tokens=10, caps={"total": 100, "model:a": 19}).scope == "model:a"
    assert store.spend(MONTH, NOW, SCOPES) == {}
    admitted(store, 20, 100, limit, tokens=10)
    assert denial(store, 20, 100, limit).cause == "rate_limit"
    assert total(store) == Spend(0, 20)


def test_a_denial_that_waiting_cannot_help_comes_first(store):
    limit = RateLimit("gpu", 1)
    admitted(store, 60, 100, limit)
    assert denial(store, 60, 100, limit) == Denial("rate_limit", "gpu", 60)
    assert denial(store, 60, AMPLE, limit, caps={"total": 100, "key:a": 5}) == Denial("budget", "key:a", None)


def test_a_claim_settles_in_the_month_of_its_reservation(store):
    taken = admitted(store, 100, 100)
    admitted(store, 100, 100, month="2026-07", at=NOW + 1, lasts=DAY)
    settle(store, taken, 70, 0)
    assert store.spend(MONTH, NOW, SCOPES) == {"total": Spend(70, 0)}
    assert store.spend("2026-07", NOW, SCOPES) == {"total": Spend(0, 100)}


def test_money_is_exact_beyond_what_a_float_holds(store):
    for _ in range(20):
        store.add_spend(MONTH, {"total": MAX_AMOUNT - 1})
    spent = 20 * (MAX_AMOUNT - 1)
    assert denial(store, 2, spent + 1) == Denial("budget", "total", None)
    settle(store, admitted(store, 1, spent + 1), 1, 0)
    assert total(store) == Spend(spent + 1, 0)


def test_absurd_amounts_neither_fail_nor_overflow(store):
    assert denial(store, 10**30, 10**29).retry_after is None
    settle(store, admitted(store, 10**30, AMPLE, RateLimit("gpu", 5), tokens=10**30), 10**30, 10**30)
    assert total(store) == Spend(MAX_AMOUNT, 0)


@pytest.mark.parametrize("swept", [False, True])
def test_an_expired_claim_is_spent_until_it_is_settled(store, swept):
    taken = admitted(store, 60, 100)
    if swept:
        assert denial(store, 60, 100, at=NOW + 30) == Denial("budget", "total", None)
    assert total(store, NOW + 30) == Spend(60, 0)
    settle(store, taken, 10, 0)
    settle(store, taken, 10, 0)
    assert total(store, NOW + 30) == Spend(10, 0)


@pytest.mark.parametrize(("days", "spent"), [(6, 10), (8, 60)])
def test_an_expired_claim_can_be_corrected_for_a_week(store, days, spent):
    taken = admitted(store, 60, 100)
    for at in NOW + 30, NOW + days * DAY:
        admitted(store, at=at)
    settle(store, taken, 10, 0)
    assert total(store) == Spend(spent, 0)


def test_expired_claims_are_swept_in_steps_and_hold_the_cap_meanwhile(store):
    many = SWEEP_SIZE + 50
    for _ in range(many):
        admitted(store, 1, many)
    assert denial(store, 1, many, at=NOW + 30).retry_after == 0
    assert total(store, NOW + 30) == Spend(many, 0)
    assert denial(store, 1, many, at=NOW + 30).retry_after is None


def test_each_alert_is_given_once_for_each_cap(store):
    def spend(nanos, cap):
        return list(settle(store, admitted(store, nanos, cap), nanos, 0))

    assert spend(79, 100) == []
    assert spend(1, 100) == [BudgetAlert("total", MONTH, 80, 80, 100)]
    assert spend(1, 100) == []
    assert spend(19, 100) == [BudgetAlert("total", MONTH, 100, 100, 100)]
    assert not admit(store, reservation(1, 100))[1]
    assert spend(1, 110) == [BudgetAlert("total", MONTH, 80, 101, 110)]


def test_a_cap_too_small_for_the_next_claim_alerts_once_it_is_mostly_spent(store):
    store.add_spend(MONTH, {"total": 79})
    assert not admit(store, reservation(30, 100))[1]
    store.add_spend(MONTH, {"total": 1})
    assert [alert.percent for alert in admit(store, reservation(30, 100))[1]] == [80, 100]
    assert not admit(store, reservation(30, 100))[1]


def test_the_request_window_slides(store):
    limit = RateLimit("gpu", requests_per_minute=2)
    admitted(store, 0, AMPLE, limit, at=NOW + 0.5)
    admitted(store, 0, AMPLE, limit, at=NOW + 50)
    assert denial(store, 0, AMPLE, limit, at=NOW + 60.25) == Denial("rate_limit", "gpu", 0.25)
    admitted(store, 0, AMPLE, limit, at=NOW + 60.5)
    assert denial(store, 0, AMPLE, limit, at=NOW + 61).retry_after == 49


def test_tokens_are_claimed_and_then_corrected(store):
    limit = RateLimit("gpu", tokens_per_minute=100)
    assert denial(store, 0, AMPLE, limit, tokens=101) == Denial("rate_limit", "gpu", None)
    first = admitted(store, 0, AMPLE, limit, tokens=50)
    admitted(store, 0, AMPLE, limit, tokens=50, at=NOW + 10)
    assert denial(store, 0, AMPLE, limit, tokens=50, at=NOW + 20).retry_after == 40
    assert denial(store, 0, AMPLE, limit, tokens=51, at=NOW + 20).retry_after == 50
    settle(store, first, 0, 5)
    assert denial(store, 0, AMPLE, limit, tokens=46, at=NOW + 20).retry_after == 40
    admitted(store, 0, AMPLE, limit, tokens=45, at=NOW + 20)


def test_a_place_among_concurrent_calls_is_freed_once_by_settling_or_expiry(store):
    limit = RateLimit("gpu", concurrent_calls=1)
    settle(store, admitted(store, 0, AMPLE, limit), 0, 0)
    lost = admitted(store, 0, AMPLE, limit)
    assert denial(store, 0, AMPLE, limit) == Denial("rate_limit", "gpu", 0)
    admitted(store, 0, AMPLE, limit, at=NOW + 30)
    settle(store, lost, 0, 0)
    assert denial(store, 0, AMPLE, limit, at=NOW + 31) == Denial("rate_limit", "gpu", 0)


@pytest.mark.parametrize("seed", range(3))
def test_no_minute_holds_more_than_the_limit_though_claims_arrive_out_of_order(store, seed):
    rng, limit, taken = random.Random(seed), RateLimit("gpu", 20, 1000), []
    for step in range(600):
        each = reservation(0, AMPLE, limit, at=NOW + step - rng.uniform(0, 5), tokens=rng.randrange(100))
        if admit(store, each)[0] is None:
            taken.append(each)
    assert len(taken) > 160
    for first in taken:
        minute = [each.tokens for each in taken if first.at <= each.at < first.at + 60]
        assert len(minute) <= 20
        assert sum(minute) <= 1000


@pytest.mark.parametrize("seed", range(3))
def test_sqlite_and_redis_give_the_same_answers(opened, redis_server, seed):
    rng, now, taken = random.Random(seed), NOW, []
    sqlite, redis = opened("memory"), opened(redis_server.url)
    limits = RateLimit("gpu", 12, 500), RateLimit("모델 a", None, 300, 2)
    for _ in range(400):
        now += rng.choice([0, 0.25, 1, 7])
        if taken and rng.random() < 0.4:
            used = rng.choice(taken[-4:]), rng.randrange(60), rng.randrange(80)
            assert settle(sqlite, *used) == settle(redis, *used)
        else:
            caps = {"total": 2500, f"model:{rng.randrange(2)}": rng.choice([AMPLE, 0, 900])}
            chosen = rng.sample(limits, rng.randrange(3))
            each = reservation(rng.randrange(50), AMPLE, *chosen, at=now, tokens=rng.randrange(90), caps=caps)
            taken.append(each)
            assert admit(sqlite, each) == admit(redis, each)
        assert sqlite.spend(MONTH, now, SCOPES) == redis.spend(MONTH, now, SCOPES)
