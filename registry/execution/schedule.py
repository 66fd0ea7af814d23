"""Whose turn is next: down the candidates, then whoever is worth waiting for."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from math import inf

from msgspec import Struct

from registry.budget.queues import Waiter, WaitQueues
from registry.core.errors import ProviderError
from registry.core.ports import Clock, Driver
from registry.core.refusal import Refusal
from registry.health.board import ServerLease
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
    """The guard or `error_kind` that ended its first turn."""
    reason: str = ""
    error: ProviderError | None = None
    refusal: Refusal | None = None
    server: int = 0
    """Where the error came from: a position in the pool."""
    pool_size: int = 1
    mendable: bool = False
    """A changed request may work at once."""
    failures: int = 0
    polls: int = 0
    """How often it was refused for want of room that calls in flight hold."""
    ready_at: float = inf
    """When another turn could work; never, if waiting cannot help."""

    @property
    def is_behind_breaker(self) -> bool:
        return self.refusal is not None and self.refusal.cause == "breaker"


class RetrySchedule:
    """Decides the order of one call's attempts and the waits between them."""

    tried_early: frozenset[Candidate] = frozenset()
    """Those that have had their first turn as a hedge."""
    _waiting: Mapping[Candidate, Setback] = {}
    """Those that are worth waiting for, during a wait with no other turn left."""
    _waited_for: Candidate
    """Whose turn the last wait led to."""

    def __init__(self, plan: Plan, clock: Clock, call_ends_at: float) -> None:
        self._plan = plan
        self._clock = clock
        self._call_ends_at = call_ends_at
        self.waiter = Waiter(call_ends_at)
        self.setbacks: dict[Candidate, Setback] = {}

    def turns(self) -> Iterator[NextAttempt]:
        """Each turn that does not end the call is reported by `refused` or `failed` before the next."""
        for candidate in self._plan.candidates:
            if candidate not in self.tried_early:
                yield NextAttempt(candidate)
            yield from self._further_turns(candidate)
        if not any(setback.failures for setback in self.setbacks.values()):
            yield from self._probe()
            yield from self._waited_turns()
            return
        yield from self._waited_turns()
        # Only now, since a server that hangs would keep the call from a retry that is likelier to work.
        if all(setback.error.error_kind in _OUTAGES for setback in self.setbacks.values() if setback.error):
            yield from self._probe()

    async def wait(self, turn: NextAttempt, driver: Driver) -> NextAttempt:
        """Waits for this turn, or for whichever candidate's queue lets the call through first."""
        places = {
            refusal.queue: (refusal, setback.ready_at if refusal.retry_after else 0)
            for setback in self._waiting.values()
            if (refusal := setback.refusal) and refusal.queue
        }
        if (queues := self.waiter.queues) is None or not places:
            self.leave_queues()
            await driver.sleep(turn.wait)
            self._waited_for = turn.candidate
            return turn
        queues.stand(self.waiter, places)
        self._waited_for = await self._wait_in_queues(queues, turn.candidate, driver)
        return NextAttempt(self._waited_for)

    async def _wait_in_queues(self, queues: WaitQueues, last_try: Candidate, driver: Driver) -> Candidate:
        """The first candidate that is ready and has no call ahead of it, or `last_try` when time is up."""
        waiter = self.waiter
        while True:
            first_in, woken_in, signal = queues.look(waiter)
            now = self._clock.monotonic()
            chances = [(waiter.waits_until, last_try.position)]
            for candidate, setback in self._waiting.items():
                queue = setback.refusal.queue if setback.refusal else None
                if queue in woken_in:
                    setback.ready_at = now
                if queue is None or queue in first_in:
                    chances.append((max(setback.ready_at, now), candidate.position))
            ready_at, position = min(chances)
            candidate, seconds = self._plan.candidates[position], ready_at - now
            if seconds <= 0:
                return candidate
            # A test's clock can skip to a known moment, but not to the end of another call.
            refusal = self.setbacks[candidate].refusal
            is_timed = ready_at < waiter.waits_until and not (refusal and refusal.retry_after == 0)
            await driver.wait_until_done(signal, self._clock.skip(seconds) if is_timed else seconds)

    def leave_queues(self) -> None:
        if self.waiter.places and self.waiter.queues is not None:
            self.waiter.queues.stand(self.waiter, {})

    def refused(self, candidate: Candidate, refusal: Refusal) -> None:
        setback = self.setbacks.setdefault(candidate, Setback(refusal.cause, refusal.reason))
        setback.error, setback.refusal = None, refusal
        setback.ready_at = self._clock.monotonic() + self._wait_after(refusal, setback.polls)
        setback.polls += refusal.retry_after == 0

    def failed(self, candidate: Candidate, error: ProviderError, lease: ServerLease, mendable: bool) -> None:
        setback = self.setbacks.setdefault(candidate, Setback(error.error_kind))
        setback.reason, setback.error, setback.refusal = f"{error.error_kind}: {error}", error, None
        setback.server, setback.pool_size = lease.position, len(lease.pool.endpoints)
        setback.mendable, setback.ready_at = mendable, inf
        setback.failures += 1
        if error.error_kind in _TRANSIENT and error.retryable and self._will_wait(error.retry_after or 0):
            backoff = _BACKOFF_SECONDS * 2 ** min(setback.failures - 1, 4) * random.uniform(0.75, 1.25)
            setback.ready_at = self._clock.monotonic() + max(error.retry_after or 0, backoff)

    def _wait_after(self, refusal: Refusal, polls: int) -> float:
        """A call waits for calls in flight and for rate limits, but not for a breaker or a spent budget."""
        wait, is_rate_limit = refusal.retry_after, refusal.cause == "rate_limit"
        if wait is None or (is_rate_limit and not (refusal.queue or refusal.by_server)):
            return inf
        if wait == 0:
            return _BACKOFF_SECONDS if self.waiter.queues is None else self.waiter.queues.poll_seconds(polls)
        return wait if is_rate_limit and (not refusal.by_server or self._will_wait(wait)) else inf

    def _further_turns(self, candidate: Candidate) -> Iterator[NextAttempt]:
        """After a failure: a mended request, then the model's other servers, then its `retries`."""
        setback, retries = self.setbacks[candidate], self._plan.policy.retries
        tried: frozenset[int] = frozenset()
        while error := setback.error:
            if setback.mendable:
                yield NextAttempt(candidate, tried)
                continue
            tried |= {setback.server}
            if error.error_kind in _OF_ONE_SERVER and len(tried) < setback.pool_size:
                ready_at = setback.ready_at
                yield NextAttempt(candidate, tried)
                if not setback.is_behind_breaker:
                    continue
                # The other servers are sick, which is no reason to give up on this one.
                setback.error, setback.refusal, setback.ready_at = error, None, ready_at
            if not (retries and setback.ready_at < self._call_ends_at):
                return
            retries, tried = retries - 1, frozenset()
            yield NextAttempt(candidate, wait=setback.ready_at - self._clock.monotonic())

    def _probe(self) -> Iterator[NextAttempt]:
        """Trying a model that its breaker kept from being asked is better than certain failure."""
        for candidate, setback in self.setbacks.items():
            if setback.first_cause == "breaker" and setback.is_behind_breaker:
                yield NextAttempt(candidate, last_resort=True)
                if setback.is_behind_breaker:  # Another call is probing it.
                    return

    def _waited_turns(self) -> Iterator[NextAttempt]:
        """Spare retries of transient errors, and waits for a limit to make room."""
        spare = SPARE_RETRIES
        if self._call_ends_at == inf:
            self.waiter.waits_until = self._clock.monotonic() + self._plan.policy.timeout
        while spare and (waiting := {c: s for c, s in self.setbacks.items() if self._is_worth_waiting(s)}):
            soonest = min(waiting, key=lambda each: (waiting[each].ready_at, each.position))
            self._waiting = waiting
            yield NextAttempt(
                soonest, wait=max(waiting[soonest].ready_at - self._clock.monotonic(), _A_MOMENT)
            )
            self._waiting, setback = {}, self.setbacks[self._waited_for]
            while setback.error and setback.mendable:
                yield NextAttempt(self._waited_for)
            spare -= setback.error is not None

    def _is_worth_waiting(self, setback: Setback) -> bool:
        if setback.refusal is None:
            return setback.ready_at < self._call_ends_at
        if setback.refusal.retry_after == 0 and setback.ready_at < inf:  # Room may come at any moment.
            return self._clock.monotonic() < self.waiter.waits_until
        return setback.ready_at < self.waiter.waits_until

    def _will_wait(self, seconds: float) -> bool:
        return self._call_ends_at < inf or seconds <= LONGEST_RETRY_AFTER
