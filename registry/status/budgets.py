"""Judges a budget by the calls that it refused, since worst cases are refused before a cap is met."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import product, takewhile

from registry.core.ledger import CallRecord
from registry.core.limits import TOTAL_SCOPE, allowance_scope, model_scope, split_day, team_scope, user_scope
from registry.status.diagnosis import IN_A_ROW, RECENT_SECONDS
from registry.status.report import BudgetState, Health
from registry.usage.report import BudgetStatus

Verdicts = Mapping[tuple[str, str], Sequence[Sequence[str]]]
"""By a budget's scope and period, the models that it refused in each call that it bound, latest first."""

_RUNNING_LOW = Decimal("0.8")
_USER_BUDGETS_SHOWN = 5


def budget_of(stored_scope: str) -> tuple[str, str]:
    """The scope and period of an entry in a record's `refused_by`."""
    day, scope = split_day(stored_scope)
    return scope, "daily" if day else "monthly"


def verdicts_in(calls: Sequence[CallRecord]) -> Verdicts:
    verdicts = defaultdict(list)
    for call in calls:
        refused = {model_id: budget_of(scope) for model_id, scope in call.refused_by}
        paid = [model_scope(attempt.model_id) for attempt in call.attempts if attempt.cost_nanos]
        if paid:
            payers = (allowance_scope, call.allowance), (team_scope, call.team), (user_scope, call.user_id)
            paid += [TOTAL_SCOPE, *(scope_of(name) for scope_of, name in payers if name)]
        for budget in {*refused.values(), *product(paid, ("daily", "monthly"))}:
            verdicts[budget].append([model_id for model_id in refused if refused[model_id] == budget])
    return verdicts


def judge_budget(budget: BudgetStatus, now: float, verdicts: Verdicts) -> BudgetState:
    low, refused_at = budget.spent >= budget.cap * _RUNNING_LOW, budget.refused_at
    seen = verdicts.get((budget.scope, budget.period), ())
    latest = [*takewhile(bool, seen)]
    in_a_row, refusals = len(latest) if seen else 1, sum(map(bool, seen))
    health: Health = "healthy"
    problem = None
    if budget.spent >= budget.cap:
        health, problem = "down", "is spent, and refuses calls"
    elif (refused_at is not None and low and in_a_row) or (
        refused_lately(budget, now) and in_a_row >= IN_A_ROW
    ):
        health, problem = "down", "refuses calls that could cost more than is left"
    elif refused_lately(budget, now):
        count = f"{refusals} calls" if refusals > 1 else "a call"
        health, problem = "degraded", f"refused {count} that could cost more than was left"
    elif low:
        health, problem = "degraded", f"is {budget.spent * 100 // budget.cap}% spent"
    return BudgetState(
        budget.scope,
        _owner(budget.scope),
        budget.period,
        health,
        problem,
        refused_at,
        budget.cap,
        budget.spent,
        frozenset().union(*latest),
    )


def fullest(
    budgets: Sequence[BudgetStatus], now: float, verdicts: Verdicts | None = None
) -> list[BudgetState]:
    """The users' budgets that have refused a call, latest first, and then the few nearest their caps."""
    refusing = sorted((each for each in budgets if each.refused_at), key=lambda each: -(each.refused_at or 0))
    used = [each for each in budgets if each.spent and each.cap and not each.refused_at]
    used.sort(key=lambda budget: budget.spent / budget.cap, reverse=True)
    return [judge_budget(budget, now, verdicts or {}) for budget in refusing + used[:_USER_BUDGETS_SHOWN]]


def refused_lately(budget: BudgetStatus, now: float) -> bool:
    """True if it refused a call in the last few minutes."""
    return budget.refused_at is not None and now - budget.refused_at <= RECENT_SECONDS


def budget_name(scope: str, period: str) -> str:
    return f"the total {period} budget" if scope == TOTAL_SCOPE else f"the {period} budget of {_owner(scope)}"


def name_of(budget: BudgetState) -> str:
    return budget_name(budget.scope, budget.period)


def headline(budget: BudgetState) -> str:
    problem = "refuses calls" if budget.health == "down" else (budget.problem or "").partition(" that ")[0]
    return f"T{name_of(budget)[1:]} {problem}"


def _owner(scope: str) -> str:
    return "all models" if scope == TOTAL_SCOPE else scope.replace(":", " ", 1)
