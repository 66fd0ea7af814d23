"""The guard of budgets and rate limits."""

from __future__ import annotations

from bisect import bisect_right
from contextvars import ContextVar
from functools import partial

from msgspec import structs

from registry.budget.caps import Charge, caller_limits, caps_for
from registry.budget.meter import Meter, Verdict
from registry.budget.prices import FREE, NEEDS_PRICE, Prices
from registry.budget.queues import queue_name, queues_of
from registry.core.context import user_of
from registry.core.errors import StoreError
from registry.core.ids import new_id
from registry.core.limits import allowance_scope, split_day
from registry.core.money import day_of, month_of, to_usd
from registry.core.ports import Clock, Driver
from registry.core.refusal import Refusal
from registry.core.reply import Usage
from registry.selection.answer_limit import FIRST_TRY_TOKENS, AnswerLimit
from registry.selection.attempt_reservation import AttemptReservation
from registry.selection.demand import SHORTEST_ANSWER_TOKENS, ChatDemand
from registry.stores.contract import LOCK_WAIT_SECONDS, Denial, Reservation, Settlement, StoreBusyError
from registry.usage.writer import UsageWriter

_GRACE_SECONDS = 30
_LONG_JOB_SECONDS = 900
_LOCK_TURN_SECONDS = 0.25
"""The longest that one more try at a locked store takes."""
_CALLS_A_BUDGET = 4
"""A limit of our own leaves room for this many at once, where that makes it no shorter than a first try's."""

callers_wait: ContextVar[bool] = ContextVar("modelreg_callers_wait", default=True)
"""Whether a call waits for its own caller's rate limit. A server tells its callers when to retry instead."""


class LimitGuard:
    """Reserves an attempt's worst case in the store."""

    def __init__(self, prices: Prices, meter: Meter, usage_writer: UsageWriter, clock: Clock) -> None:
        self._prices = prices
        self._meter = meter
        self._usage_writer = usage_writer
        self._clock = clock
        self._long_answers: dict[str, int] = {}

    def check(self, attempt: AttemptReservation) -> Refusal | None:
        while isinstance(needed := self._needed(attempt), Reservation):
            verdict = self._meter.check(needed)
            if verdict is None or (isinstance(verdict, StoreError) and not needed.caps):
                return None
            if not _shortened(attempt, verdict):
                return _refusal(verdict, needed)
        return needed

    async def reserve(self, attempt: AttemptReservation, driver: Driver) -> Refusal | None:
        meter, began = self._meter, None
        while isinstance(needed := self._needed(attempt), Reservation):
            if attempt.waiter:
                attempt.waiter.queues = meter.queues
            if meter.queues and (refusal := meter.queues.turn_away(attempt.waiter, queues_of(needed))):
                return refusal
            # Kept before the store answers, so that a call which is cancelled meanwhile gives it back.
            attempt.stored = needed
            verdict = await meter.admit(needed, driver)
            attempt.stored = None
            if isinstance(verdict, StoreBusyError):
                began = began or self._clock.monotonic()
                if self._clock.monotonic() < _stops_waiting_for_lock(attempt, began):
                    continue
            if isinstance(verdict, StoreError) and not needed.caps:
                verdict = meter.admit_locally(needed)
            if verdict is None:
                attempt.stored = needed
                if attempt.waiter:
                    attempt.waiter.was_admitted = True
                return None
            if not _shortened(attempt, verdict):
                if isinstance(verdict, Denial) and verdict.cause == "budget" and verdict.retry_after is None:
                    self._usage_writer.note_refusal(needed, verdict.scope)
                return _refusal(verdict, needed)
        return needed

    def release(self, attempt: AttemptReservation, driver: Driver, nanos: int, usage: Usage) -> None:
        context = attempt.context
        if stored := attempt.stored:
            tokens = usage.input_tokens + usage.output_tokens
            self._meter.settle(Settlement(stored, nanos if stored.caps else 0, tokens), driver)
            if context.allowance:
                self._usage_writer.note_callers_caps(stored)
        if nanos:
            day, entry = day_of(attempt.made_at, attempt.plan.snapshot.zone), attempt.route.entry
            charge = Charge(day, entry.id, context.allowance, user_of(context), tuple(attempt.caps))
            self._usage_writer.count_spend(charge, nanos)
            if usage.service_tier:
                self._prices.note_service_tier(entry, usage.service_tier)
            if not usage.estimated:
                self._note_answer(entry.id, usage.output_tokens)

    def _note_answer(self, model_id: str, tokens: int) -> None:
        """So that a run of long answers is not cut and asked for again each time. The memory fades."""
        tokens = max(tokens, self._long_answers.pop(model_id, 0) * 49 // 50)
        if tokens > FIRST_TRY_TOKENS // 2:
            self._long_answers[model_id] = tokens

    def _needed(self, attempt: AttemptReservation) -> Reservation | Refusal | None:
        """What the store must hold for this attempt; `None` where no budget or limit binds it."""
        plan, route, demand, context = attempt.plan, attempt.route, attempt.demand, attempt.context
        attempt.made_at = now = self._clock.now()
        attempt.price = price = self._prices.of(route.entry)
        if price is not FREE:
            attempt.caps = caps_for(plan.snapshot, route.entry, context, now)
        limits = route.limits
        if context.allowance:
            limits += caller_limits(context.allowance, not (attempt.waiter and attempt.waiter.was_admitted))
        if not (attempt.caps or limits):
            return None
        if attempt.caps:
            if price is None:
                return Refusal("budget", f"it {NEEDS_PRICE}")
            if isinstance(demand, ChatDemand):
                fair_tokens = price.answer_tokens(min(attempt.caps.values()) // _CALLS_A_BUDGET)
                demand.limit_answer(route, fair_tokens, self._long_answers.get(route.entry.id, 0))
        attempt.worst, expected_tokens = demand.forecast(route, bool(attempt.caps))
        least = None
        if demand.limit and demand.limit.tokens > SHORTEST_ANSWER_TOKENS:
            least = _worst_nanos(attempt, demand.limit, SHORTEST_ANSWER_TOKENS)
        margin = _LONG_JOB_SECONDS if demand.outlasts_timeout else _GRACE_SECONDS
        return Reservation(
            id=new_id(),
            at=now,
            expires_at=now + plan.policy.timeout + margin,
            month=month_of(now, plan.snapshot.zone),
            nanos=price.worst_nanos(attempt.worst) if price and attempt.caps else 0,
            caps=attempt.caps,
            tokens=expected_tokens,
            limits=limits,
            least_nanos=least,
            holder=self._meter.lease.holder,
        )


def _stops_waiting_for_lock(attempt: AttemptReservation, began: float) -> float:
    """Half of the call's time is kept for whatever can answer without the store."""
    if attempt.waiter is None:
        return began
    left = attempt.waiter.call_ends_at - began
    nothing_else = attempt.caps and attempt.candidate is attempt.plan.candidates[-1]
    return began + min(LOCK_WAIT_SECONDS, left if nothing_else else left / 2) - _LOCK_TURN_SECONDS


def _worst_nanos(attempt: AttemptReservation, limit: AnswerLimit, tokens: int) -> int:
    """What the attempt could cost if its limit were `tokens`."""
    output_tokens = attempt.worst.output_tokens - limit.tokens + tokens
    return (attempt.price or FREE).worst_nanos(structs.replace(attempt.worst, output_tokens=output_tokens))


def _shortened(attempt: AttemptReservation, verdict: Verdict) -> bool:
    """Lowers our own limit to the longest answer that the budget can still pay for."""
    limit = attempt.demand.limit
    if not (limit and isinstance(verdict, Denial) and verdict.left_nanos is not None):
        return False
    cost = partial(_worst_nanos, attempt, limit)
    limit.affordable_tokens = bisect_right(range(limit.tokens), verdict.left_nanos, key=cost) - 1
    return True


def _refusal(verdict: Denial | StoreError, reservation: Reservation) -> Refusal:
    if isinstance(verdict, StoreError):
        return Refusal("store", f"its budget cannot be checked: {verdict}")
    day, scope = split_day(verdict.scope)
    if verdict.cause == "budget":
        cap = to_usd(reservation.caps[verdict.scope]).normalize()
        budget = f"the {'daily' if day else 'monthly'} budget ({scope}, ${cap:f})"
        if verdict.retry_after is None:
            worst = to_usd(reservation.least_nanos or reservation.nanos).normalize()
            reason = f"{budget} has less left than this call could cost (${worst:f})"
        else:
            reason = f"calls in flight have reserved what is left of {budget}"
    elif verdict.retry_after is None:
        reason = f"the request alone exceeds the tokens a minute of {scope}"
    else:
        reason = f"the rate limit of {scope} is reached"
    is_callers_own = verdict.cause == "rate_limit" and scope.startswith(allowance_scope(""))
    queue = queue_name(verdict.cause, verdict.scope) if callers_wait.get() or not is_callers_own else None
    return Refusal(verdict.cause, reason, verdict.retry_after, queue=queue)
