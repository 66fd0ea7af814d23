"""Whose turn is next: down the candidates, then whoever is worth waiting for."""

from __future__ import annotations

import random
from collections.abc import Iterator
from math import inf

from msgspec import Struct

from registry.budget.queues import Waiter
from registry.core.errors import ProviderError
from registry.core.ports import Clock, Driver
from registry.core.refusal import Refusal
from registry.selection.plan import Candidate, Plan

SPARE_RETRIES = 2
LONGEST_RETRY_AFTER = 30.0
"""The longest that a server may keep a call waiting, unless the call has a deadline of its own."""
_BACKOFF_SECONDS = 0.25
_A_MOMENT = 1e-6
_TRANSIENT = ("connection", "server", "rate_limit")
_OF_ONE_SERVER = (*_TRANSIENT, "timeout", "model_not_found")
_OUTAGES = {"connection", "server", "timeout", "model_not_found", "quota"}


class NextAttempt(Struct, frozen=True):
    """The candidate to try next, and how long to wait first."""

    candidate: Candidate
    tried: frozenset[int] = frozenset()
    """The servers that this round has already used."""
    wait: float = 0.0
    last_resort: bool = False


class Setback(Struct):
    """How a candidate's latest turn ended."""

    first_cause: str
    reason: str = ""
    error: ProviderError | None = None
    refusal: Refusal | None = None
    server: int = 0
    pool_size: int = 1
    mendable: bool = False
    count: int = 0
    polls: int = 0
    ready_at: float = inf
    """When another turn could work; never, if waiting cannot help."""


class RetrySchedule:
    """Decides the order of one call's attempts and the waits between them."""

    def __init__(self, plan: Plan, clock: Clock, call_ends_at: float) -> None:
        self._plan = plan
        self._clock = clock
        self._call_ends_at = call_ends_at
        self._failures = 0
        self._waiting: dict[Candidate, Setback] = {}
        self.waiter = Waiter(call_ends_at)
        self.setbacks: dict[Candidate, Setback] = {}

    def turns(self) -> Iterator[NextAttempt]:
        """Each turn that does not end the call is reported by `refused` or `failed` before the next."""
        for candidate in self._plan.candidates:
            yield NextAttempt(candidate)
            if self.setbacks[candidate].error:
                yield from self._further_turns(candidate)
        if not self._failures:
            yield from self._probe()
            yield from self._waited_turns()
            return
        yield from self._waited_turns()
        # Only now, since a server that hangs would keep the call from a retry that is likelier to work.
        if all(setback.error.error_kind in _OUTAGES for setback in self.setbacks.values() if setback.error):
            yield from self._probe()

    async def wait(self, turn: NextAttempt, driver: Driver) -> NextAttempt:
        """Waits for this turn, or for whichever candidate's queue lets the call through first."""
        queues, waiter = self.waiter.queues, self.waiter
        places = {
            refusal.queue: (refusal, setback.ready_at if refusal.retry_after else 0)
            for setback in self._waiting.values()
            if (refusal := setback.refusal) and refusal.queue
        }
        if queues is None or not places:
            self.leave_queues()
            await driver.sleep(turn.wait)
            return turn
        queues.stand(waiter, places)
        while True:
            first, woken, signal = queues.look(waiter)
            now, ready = self._clock.monotonic(), []
            for candidate, setback in self._waiting.items():
                queue = setback.refusal.queue if setback.refusal else None
                if queue in woken:
                    setback.ready_at = now
                if queue is None or queue in first:
                    ready.append((max(setback.ready_at, now), candidate.position))
            ready_at, position = min([*ready, (waiter.waits_until, turn.candidate.position)])
            candidate = self._plan.candidates[position]
            if ready_at <= now:
                self._waiting = {candidate: self.setbacks[candidate]}
                return NextAttempt(candidate)
            refusal = self.setbacks[candidate].refusal
            is_timed = ready_at < waiter.waits_until and not (refusal and refusal.retry_after == 0)
            await driver.wait_until_done(
                signal, self._clock.skip(ready_at - now) if is_timed else ready_at - now
            )

    def leave_queues(self) -> None:
        if self.waiter.places and self.waiter.queues is not None:
            self.waiter.queues.stand(self.waiter, {})

    def refused(self, candidate: Candidate, refusal: Refusal) -> None:
        setback = self.setbacks.setdefault(candidate, Setback(refusal.cause, refusal.reason))
        setback.error, setback.refusal, setback.ready_at = None, refusal, inf
        if refusal.cause == "rate_limit" and not (refusal.queue or refusal.by_server):
            return
        wait = refusal.retry_after
        if wait == 0:
            queues = self.waiter.queues
            wait = _BACKOFF_SECONDS if queues is None else queues.poll_seconds(setback.polls)
            setback.polls += 1
        elif (
            wait is None or refusal.cause != "rate_limit" or (refusal.by_server and not self._will_wait(wait))
        ):
            return
        setback.ready_at = self._clock.monotonic() + wait

    def failed(
        self, candidate: Candidate, error: ProviderError, server: int, pool_size: int, mendable: bool
    ) -> None:
        setback = self.setbacks.setdefault(candidate, Setback(error.error_kind))
        setback.reason, setback.error, setback.refusal = f"{error.error_kind}: {error}", error, None
        setback.server, setback.pool_size, setback.mendable, setback.ready_at = (
            server,
            pool_size,
            mendable,
            inf,
        )
        setback.count += 1
        self._failures += 1
        if error.error_kind in _TRANSIENT and error.retryable and self._will_wait(error.retry_after or 0):
            backoff = _BACKOFF_SECONDS * 2 ** min(setback.count - 1, 4) * random.uniform(0.75, 1.25)
            setback.ready_at = self._clock.monotonic() + max(error.retry_after or 0, backoff)

    def _further_turns(self, candidate: Candidate) -> Iterator[NextAttempt]:
        """A mended request, then the model's other servers, then its `retries`."""
        setback, retries = self.setbacks[candidate], self._plan.policy.retries
        tried: frozenset[int] = frozenset()
        while setback.error:
            if setback.mendable:
                yield NextAttempt(candidate, tried)
                continue
            tried |= {setback.server}
            if setback.error.error_kind in _OF_ONE_SERVER and len(tried) < setback.pool_size:
                error, ready_at = setback.error, setback.ready_at
                yield NextAttempt(candidate, tried)
                if setback.refusal and setback.refusal.cause == "breaker":
                    # The other servers are sick, which is no reason to give up on this one.
                    setback.error, setback.refusal, setback.ready_at, setback.pool_size = (
                        error,
                        None,
                        ready_at,
                        0,
                    )
            elif retries and setback.ready_at < self._call_ends_at:
                retries, tried = retries - 1, frozenset()
                yield NextAttempt(candidate, wait=setback.ready_at - self._clock.monotonic())
            else:
                return

    def _probe(self) -> Iterator[NextAttempt]:
        """Trying a model that its breaker kept from being asked is better than certain failure."""
        for candidate, setback in self.setbacks.items():
            if setback.first_cause == "breaker" and setback.refusal and setback.refusal.cause == "breaker":
                yield NextAttempt(candidate, last_resort=True)
                if setback.refusal and setback.refusal.cause == "breaker":
                    return

    def _waited_turns(self) -> Iterator[NextAttempt]:
        """Spare retries of transient errors, and waits for a limit to make room."""
        spare, ends_at = SPARE_RETRIES, self._call_ends_at
        if ends_at == inf:
            self.waiter.waits_until = self._clock.monotonic() + self._plan.policy.timeout
        while spare and (waiting := {c: s for c, s in self.setbacks.items() if self._is_worth_waiting(s)}):
            candidate = min(waiting, key=lambda each: (waiting[each].ready_at, each.position))
            self._waiting = waiting
            yield NextAttempt(
                candidate, wait=max(waiting[candidate].ready_at - self._clock.monotonic(), _A_MOMENT)
            )
            if len(self._waiting) == 1:  # `wait` leaves only the candidate whose turn it gave.
                [candidate] = self._waiting
            self._waiting, setback = {}, self.setbacks[candidate]
            while setback.error and setback.mendable:
                yield NextAttempt(candidate)
            spare -= setback.error is not None

    def _is_worth_waiting(self, setback: Setback) -> bool:
        if (refusal := setback.refusal) is None:
            return setback.ready_at < self._call_ends_at
        return (
            self._clock.monotonic()
            if refusal.retry_after == 0 and setback.ready_at < inf
            else setback.ready_at
        ) < self.waiter.waits_until

    def _will_wait(self, seconds: float) -> bool:
        return self._call_ends_at < inf or seconds <= LONGEST_RETRY_AFTER
