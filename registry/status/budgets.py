"""Judges a budget by whether it has refused calls, since worst cases are refused before a cap is met."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

from registry.core.limits import TOTAL_SCOPE
from registry.status.diagnosis import RECENT_SECONDS
from registry.status.report import BudgetState, Health
from registry.usage.report import BudgetStatus

_RUNNING_LOW = Decimal("0.8")
_USED_UP = Decimal("0.98")
_USER_BUDGETS_SHOWN = 5


def judge_budget(budget: BudgetStatus, now: float) -> BudgetState:
    low, refused_at = budget.spent >= budget.cap * _RUNNING_LOW, budget.refused_at
    health: Health = "healthy"
    problem = None
    if budget.spent >= budget.cap:
        health, problem = "down", "is spent, and refuses calls"
    elif refused_at is not None and (low or now - refused_at <= RECENT_SECONDS):
        health, problem = "down", "refuses calls that could cost more than is left"
    elif low:
        health, problem = "degraded", f"is {budget.spent * 100 // budget.cap}% spent"
    kind, _, name = budget.scope.partition(":")
    owner = "all models" if budget.scope == TOTAL_SCOPE else f"{kind} {name}"
    return BudgetState(
        budget.scope, owner, budget.period, health, problem, refused_at, budget.cap, budget.spent
    )


def fullest(user_budgets: Sequence[BudgetStatus], now: float) -> list[BudgetState]:
    """The few users' budgets that are nearest their caps. They raise no alert, since each binds one user."""
    used = [budget for budget in user_budgets if budget.spent and budget.cap]
    used.sort(key=lambda budget: budget.spent / budget.cap, reverse=True)
    return [judge_budget(budget, now) for budget in used[:_USER_BUDGETS_SHOWN]]


def is_used_up(budget: BudgetState) -> bool:
    """So little is left that hardly any call fits."""
    return budget.cap is not None and budget.spent is not None and budget.spent >= budget.cap * _USED_UP


def name_of(budget: BudgetState, article: str = "the") -> str:
    if budget.scope == TOTAL_SCOPE:
        return f"{article} total {budget.period} budget"
    return f"{article} {budget.period} budget of {budget.title}"
