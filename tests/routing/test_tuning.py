import random
from math import comb

import pytest

from registry import InvalidRequestError
from registry.routing import binomial
from registry.routing.curve import apgr, curve
from registry.routing.tuning import Outcome, Scored, pick_threshold, tune
from tests.routing.support import outcomes

HARMED, SAFE = Outcome("", False, True), Outcome("", True, True)


def rows(*args, **options):
    return [Outcome(**row) for row in outcomes(*args, **options)]


@pytest.mark.parametrize(
    ("words", "easy", "hard"),
    [
        (("greet", "prove"), "Please greet Ann.", "Please prove this."),
        (("인사해 주세요", "증명해 주세요"), "인사를 부탁합니다", "증명을 부탁합니다"),
    ],
    ids=["english", "korean"],
)
def test_a_router_learns_which_prompts_are_hard(words, easy, hard):
    tuning = tune(rows(800, *words), "router", 0.05)
    assert tuning.policy.score(hard) > tuning.policy.score(easy) + 0.2
    assert 0.35 < tuning.kept / len(tuning.held_out) < 0.65


def test_a_cascade_learns_from_the_answer_or_from_confidence():
    plain = rows(600, "ask", "ask")
    by_words = [Outcome(r.prompt, r.weak_ok, True, "Yes." if r.weak_ok else "Maybe so") for r in plain]
    policy = tune(by_words, "cascade", 0.05).policy
    assert policy.score("ask", "Maybe so") > policy.score("ask", "Yes.") + 0.5
    assert not policy.uses_confidence
    by_confidence = [Outcome(r.prompt, r.weak_ok, True, "Yes.", 0.9 if r.weak_ok else 0.5) for r in plain]
    policy = tune(by_confidence, "cascade", 0.05).policy
    assert policy.score("ask", "Yes.", 0.5) > policy.score("ask", "Yes.", 0.9) + 0.5


def test_the_bound_seldom_breaks_and_is_not_far_too_careful():
    """A score s is harmed with chance s, so the true harm under a threshold t is t² / 2."""
    dice, harms = random.Random(0), []
    for _ in range(500):
        scores = sorted(dice.random() for _ in range(300))
        held_out = [Scored(score, HARMED if dice.random() < score else SAFE) for score in scores]
        harms.append(pick_threshold(held_out, 0.05) ** 2 / 2)
    assert sum(harm > 0.05 for harm in harms) <= 25
    assert sum(harms) / 500 > 0.025


@pytest.mark.parametrize("count", [170, 300])
def test_one_odd_row_does_not_leave_nothing_kept(count):
    """The easy prompts all have one score, so a test that allows no harmed row would refuse them all."""
    clean = [Outcome(row.prompt, row.prompt.startswith("greet"), True) for row in rows(count)]
    for letter in "abcdef":
        tuning = tune([*clean, Outcome(f"greet {letter * 9}", False, True)], "router", 0.05)
        assert tuning.kept / len(tuning.held_out) > 0.35


@pytest.mark.parametrize("rate", [0.001, 0.05, 0.5, 0.99])
@pytest.mark.parametrize("events", [0, 1, 2])
def test_the_rows_needed_for_some_events_are_the_fewest(rate, events):
    needed = binomial.rows_needed(rate, events)
    assert binomial.most_allowed(needed - 1, rate) < events <= binomial.most_allowed(needed, rate)


def test_prompts_that_tie_with_a_harmed_one_are_not_kept():
    alike = [Outcome(f"Case {n}", n % 2 == 0, True) for n in range(1000, 1400)]
    assert tune(alike, "router", 0.05).kept == 0


def test_all_is_kept_where_the_weak_model_is_never_worse():
    tuning = tune([Outcome(row.prompt, True, True) for row in rows(200)], "router", 0.05)
    assert tuning.kept == len(tuning.held_out)


def test_neither_order_nor_repeats_change_the_policy():
    once = rows(200)
    assert tune(once[::-1] * 3, "router", 0.05).policy == tune(once, "router", 0.05).policy


def test_a_common_prompt_that_would_be_harmed_is_not_kept():
    common = Outcome("greet everyone", False, True)
    policy = tune(rows(800) + [common] * 200, "router", 0.05).policy
    assert policy.needs_strong(policy.score(common.prompt))


def test_a_router_learns_from_symbols_and_a_cascade_from_numbers_left_out():
    policy = tune(rows(800, "sum up", "sum up $1.50"), "router", 0.05).policy
    assert policy.score("$9.99") > policy.score("9 99")
    sums = [Outcome(f"{r.prompt} 3 4", r.weak_ok, True, "3 4" if r.weak_ok else "3 5") for r in rows(600)]
    policy = tune(sums, "cascade", 0.05).policy
    assert policy.score("Add 6 7", "6 8") > policy.score("Add 6 7", "6 7") + 0.3


def test_the_number_of_rows_that_it_asks_for_is_enough():
    with pytest.raises(InvalidRequestError, match="at least 122 different prompts, and there are 121"):
        tune(rows(121) * 2, "router", 0.05)
    assert len(tune(rows(122), "router", 0.05).held_out) == 72


@pytest.mark.parametrize(("count", "rate"), [(71, 0.05), (72, 0.05), (300, 0.05), (500, 0.3)])
def test_the_allowed_count_is_the_exact_binomial_one(count, rate):
    def at_most(k):
        return sum(comb(count, n) * rate**n * (1 - rate) ** (count - n) for n in range(k + 1))

    allowed = binomial.most_allowed(count, rate)
    assert at_most(allowed) <= 0.025 < at_most(allowed + 1)


def test_intervals_are_clopper_pearson_s():
    assert binomial.interval(5, 10) == pytest.approx((0.1871, 0.8129), abs=1e-4)
    assert binomial.interval(0, 10) == pytest.approx((0, 0.3085), abs=1e-4)
    assert binomial.interval(10, 10) == pytest.approx((0.6915, 1), abs=1e-4)


def test_apgr_is_a_half_for_a_blind_ranking():
    def of(ranked):
        return apgr(curve([Scored(0, row) for row in ranked]))

    assert of([SAFE, HARMED] * 10) == pytest.approx(0.5)
    assert of([SAFE] * 10 + [HARMED] * 10) == pytest.approx(0.75)
    assert of([SAFE] * 10) is None
