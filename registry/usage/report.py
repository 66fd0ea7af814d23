"""What the usage ledger answers with. Money is in US dollars."""

from __future__ import annotations

from decimal import Decimal
from typing import Literal

from msgspec import Struct

Period = Literal["monthly", "daily"]


class UsageRow(Struct, frozen=True):
    """The calls, tokens and cost of one model, day, user, caller, team or tier."""

    name: str | None
    """Such as a model or a day (`2026-12-31`); `None` for the total, and for calls with none."""
    calls: int
    """In a model's row, this and the other counts are of attempts."""
    failures: int
    fallbacks: int
    """Calls that went past their first candidate; 0 in a model's row."""
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: Decimal
    """The part that is known."""
    unpriced: int
    """Calls with an attempt whose price is unknown."""
    estimated: int
    """Calls whose tokens, and so their cost, are estimates."""
    cache_write_tokens: int = 0
    reported_cost: Decimal = Decimal(0)
    """The part of `cost` that providers reported. modelreg estimated the rest from prices."""
    cache_hits: int | None = None
    """This and the next two are `None` in the tables of a month with calls by modelreg 0.2 or older."""
    cache_saved: Decimal | None = None
    """What the cache hits would have cost."""
    saved: Decimal | None = None
    """Its share of the report's `saving`."""


class Breakdown(Struct, frozen=True):
    """The calls of some days, added up by one or two dimensions."""

    by: tuple[str, ...]
    rows: list[tuple[tuple[str | None, ...], UsageRow]]
    """Each with its name in each dimension. Days are in order, and other names dearest first."""
    total: UsageRow
    missing_calls: int
    """How many calls of those days are left out, since their records are past `ledger-retention-days`."""


class DestinationRow(Struct, frozen=True):
    """How many attempts went to one server, and how."""

    server: str
    local: int = 0
    masked: int = 0
    clear: int = 0


class BudgetStatus(Struct, frozen=True):
    """One budget, and how much of it is used."""

    scope: str
    """`total`, `model:ID`, `key:NAME` or `user:ID`."""
    cap: Decimal
    spent: Decimal
    reserved: Decimal
    period: Period = "monthly"
    refused_at: float | None = None
    """When it last refused a call in this period, under this cap."""


class FallbackRate(Struct, frozen=True):
    """How often one cause moved calls past their first candidate."""

    cause: str
    calls: int
    rate: float
    """The share of all calls, from 0 to 1."""


class Latency(Struct, frozen=True):
    """Of answered calls, each within 1% of the true percentile."""

    p50_ms: float
    p95_ms: float
    p99_ms: float


class Saving(Struct, frozen=True):
    """Answered chats and streams, against the same tokens at the price of layer 2's model."""

    cost: Decimal
    layer2_cost: Decimal
    saved: Decimal
    """Negative where layer 2 would have been cheaper."""


class CanaryRow(Struct, frozen=True):
    """The calls that a tier gave first to its primary, or first to its canary, whoever then answered."""

    tier: str
    role: str
    """`primary` or `canary`."""
    usage: UsageRow
    """Named for the model."""
    latency: Latency | None


class UsageReport(Struct, frozen=True):
    """One month's calls, spend, fallbacks and latency."""

    month: str
    timezone: str
    total: UsageRow
    by_model: list[UsageRow]
    """Dearest first, as is `by_user`."""
    by_day: list[UsageRow]
    """The days with calls, in order."""
    by_user: list[UsageRow]
    by_caller: list[UsageRow]
    """By the name of the allowance or gateway key."""
    by_tier: list[UsageRow]
    canaries: list[CanaryRow]
    """For each tier with a canary, its primary and then its canary."""
    budgets: list[BudgetStatus]
    fallback_rate: float
    fallbacks: list[FallbackRate]
    """Commonest cause first."""
    latency: Latency | None
    """`None` where no call was answered."""
    saving: Saving | None
    """`None` where no chat was answered, or a price on either side is unknown."""
    user_budgets: list[BudgetStatus] = []
    """The `per-user` budgets of the month's ten dearest users."""
    cancelled: int = 0
    """Calls whose caller left before their end."""
    counts: dict[str, int] = {}
    """What features counted, such as `cache_hits`, `escalations` and `hedges`."""
    by_team: list[UsageRow] = []
    destinations: list[DestinationRow] = []
    """Busiest first."""


class TrafficBucket(Struct, frozen=True):
    """The calls of one stretch of time."""

    start: int
    """Seconds since the epoch."""
    seconds: int
    calls: int
    fallbacks: int
    failures: int
    cancelled: int = 0
