"""Whose turn is next: down the candidates, then whoever is worth waiting for."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterator, Mapping
from math import inf

from msgspec import Struct

from registry.budget.queues import Waiter, WaitQueues
from registry.core.clock import Clock
from registry.core.errors import ProviderError
from registry.core.ports import LATER, Driver
from registry.core.refusal import Refusal
from registry.health.board import ServerLease
from registry.selection.guards import Turn
from registry.selection.plan import Candidate, Plan

SPARE_RETRIES = 2
LONGEST_RETRY_AFTER = 30.0
"""The longest that a server may keep a call waiting, unless the call has a deadline of its own."""
_RULES_OF_THE_REQUEST = ("local_only", "not_allowed")
_BACKOFF_SECONDS = 0.25
_A_MOMENT = 1e-6
_TRANSIENT = ("connection", "server", "rate_limit")
_OF_ONE_SERVER = (*_TRANSIENT, "timeout", "model_not_found")
_OUTAGES = {"connection", "server", "timeout", "model_not_found", "quota"}


class Failure(Struct):
    """How a candidate's latest turn ended."""

    first_cause: str
    """The guard or `error_kind` that ended its first turn."""
    reason: str = ""
    error: ProviderError | None = None
    refusal: Refusal | None = None
    server: int = 0
    """Where the error came from: a position in the pool."""
    pool_size: int = 1
    retries_now: bool = False
    """A changed request may work at once."""
    count: int = 0
    """How many of its attempts have failed."""
    polls: int = 0
    """How often it was refused for want of room that calls in flight hold."""
    ready_at: float = inf
    """When another turn could work; never, if waiting cannot help."""

    @property
    def is_behind_breaker(self) -> bool:
        return self.refusal is not None and self.refusal.cause == "breaker"


class Schedule(Struct, eq=False):
    """Decides the order of a call's attempts in one plan, and the waits between them."""

    plan: Plan
    _clock: Clock
    _queues: WaitQueues
    waiter: Waiter
    failures: dict[Candidate, Failure] = {}
    _tried_as_hedge: frozenset[Candidate] = frozenset()
    _waiting: Mapping[Candidate, Failure] = {}
    """Those that are worth waiting for, during a wait for room or for a spare retry."""
    _waited_for: Candidate = LATER
    """Whose turn the last wait led to."""

    def turns(self, refused: Mapping[str, Refusal]) -> Generator[Turn, None, None]:
        """Each turn that does not end the call is reported by `refused` or `failed` before the next.

        `refused` has the models, by ID, that the guards have just passed over for the strategy.
        """
        for candidate in self.plan.candidates:
            if refused and candidate.entry.id in refused:
                self.refused(candidate, refused[candidate.entry.id])
            elif candidate not in self._tried_as_hedge:
                yield Turn(candidate)
            if candidate.policy.spill_after:
                yield from self._turns_before_spilling(candidate)
            yield from self._further_turns(candidate)
        if not any(failure.count for failure in self.failures.values()):
            yield from self._probe()
            yield from self._waited_turns()
            return
        yield from self._waited_turns()
        # Only now, since a server that hangs would keep the call from a retry that is likelier to work.
        if all(failure.error.error_kind in _OUTAGES for failure in self.failures.values() if failure.error):
            yield from self._probe()

    async def wait(self, turn: Turn, driver: Driver) -> Turn:
        """Waits for this turn, or for whichever candidate's queue lets the call through first."""
        places = {
            refusal.queue: (refusal, failure.ready_at if refusal.retry_after else 0)
            for failure in self._waiting.values()
            if (refusal := failure.refusal) and refusal.queue
        }
        if not places:
            self.leave_queues()
            await driver.sleep(turn.wait)
            self._waited_for = turn.candidate
            return turn
        self._queues.stand(self.waiter, places)
        self._waited_for = await self._wait_in_queues(turn.candidate, driver)
        return Turn(self._waited_for)

    async def _wait_in_queues(self, last_try: Candidate, driver: Driver) -> Candidate:
        """The first candidate that is ready and has no call ahead of it, or `last_try` when time is up."""
        waiter = self.waiter
        while True:
            first_in, woken_in, signal = self._queues.look(waiter)
            now = self._clock.monotonic()
            chances = [(waiter.waits_until, last_try.position)]
            for candidate, failure in self._waiting.items():
                queue = failure.refusal.queue if failure.refusal else None
                if queue in woken_in:
                    failure.ready_at = now
                if queue is None or queue in first_in:
                    chances.append((max(failure.ready_at, now), candidate.position))
            ready_at, position = min(chances)
            candidate, seconds = self.plan.candidates[position], ready_at - now
            if seconds <= 0:
                return candidate
            # A test's clock can skip to a known moment, but not to the end of another call.
            refusal = self.failures[candidate].refusal
            is_timed = ready_at < waiter.waits_until and not (refusal and refusal.retry_after == 0)
            await driver.wait_until_done(signal, self._clock.skip(seconds) if is_timed else seconds)

    def leave_queues(self) -> None:
        if self.waiter.places:
            self._queues.stand(self.waiter, {})

    def refused(self, candidate: Candidate, refusal: Refusal) -> None:
        if refusal.queue:
            refusal = self._queues.unless_full(self.waiter, refusal)
        failure = self.failures.setdefault(candidate, Failure(refusal.cause, refusal.reason))
        failure.error, failure.refusal = None, refusal
        failure.ready_at = self._clock.monotonic() + self._wait_after(refusal, failure.polls)
        failure.polls += refusal.retry_after == 0

    def failed(
        self, candidate: Candidate, error: ProviderError, lease: ServerLease, retries_now: bool
    ) -> None:
        failure = self.failures.setdefault(candidate, Failure(error.error_kind))
        failure.reason, failure.error, failure.refusal = f"{error.error_kind}: {error}", error, None
        failure.server, failure.pool_size = lease.position, len(lease.pool.endpoints)
        failure.retries_now, failure.ready_at = retries_now, inf
        failure.count += 1
        if error.error_kind in _TRANSIENT and error.retryable and self._will_wait(error.retry_after or 0):
            backoff = _BACKOFF_SECONDS * 2 ** min(failure.count - 1, 4) * random.uniform(0.75, 1.25)
            failure.ready_at = self._clock.monotonic() + max(error.retry_after or 0, backoff)

    def hedge_turns(self, first: Turn, lease: ServerLease) -> Iterator[Turn]:
        """Another server of the same model, and then each later candidate that has not failed."""
        if len(tried := first.tried | {lease.position}) < len(lease.pool.endpoints):
            yield Turn(first.candidate, tried)
        for candidate in self.plan.candidates[first.candidate.position + 1 :]:
            if not (candidate in self.failures and self.failures[candidate].error):
                yield Turn(candidate)

    def refused_as_hedge(self, candidate: Candidate, refusal: Refusal) -> None:
        self.failures.setdefault(candidate, Failure(refusal.cause, refusal.reason))

    def tried_as_hedge(self, candidate: Candidate, beside: Candidate) -> None:
        if candidate is not beside:
            self._tried_as_hedge |= {candidate}

    def lost_to_hedge(self, slow: Candidate, hedge: Candidate) -> None:
        """Notes a candidate that was only slow, so that it gets another turn if nobody else answers."""
        self.tried_as_hedge(hedge, slow)
        now = self._clock.monotonic()
        self.failures.setdefault(slow, Failure("hedged", "hedged: it was slow to begin", ready_at=now))

    def passed_over(self) -> tuple[tuple[str, str], ...]:
        """Each model that a guard refused, with that guard's name."""
        failures = self.failures.items()
        return tuple(
            [(each.entry.id, failure.refusal.cause) for each, failure in failures if failure.refusal]
        )

    def refusing_budgets(self) -> tuple[tuple[str, str], ...]:
        """Each model that a budget refused, with that budget's scope."""
        refusals = [(each.entry.id, failure.refusal) for each, failure in self.failures.items()]
        return tuple([(model_id, each.budget) for model_id, each in refusals if each and each.budget])

    def ruled_out(self, weaker: Candidate) -> str | None:
        """Why this request may use none of the plan's models, apart from the one that it comes from."""
        failures, reasons = self.failures, []
        for candidate in self.plan.candidates:
            refusal = candidate.refusal or (failures[candidate].refusal if candidate in failures else None)
            if refusal and refusal.cause in _RULES_OF_THE_REQUEST:
                reasons.append(f"{candidate.entry.id}: {refusal.reason}")
            elif candidate.entry.id != weaker.entry.id:
                return None
        return "; ".join(reasons) or None

    def _wait_after(self, refusal: Refusal, polls: int) -> float:
        """Seconds until a refused candidate's next turn. No call waits for a breaker or a spent budget."""
        wait, is_rate_limit = refusal.retry_after, refusal.cause == "rate_limit"
        if wait is None or (is_rate_limit and not (refusal.queue or refusal.by_server)):
            return inf
        if wait == 0:
            return self._queues.poll_seconds(polls) if refusal.queue else _BACKOFF_SECONDS
        return wait if is_rate_limit and (not refusal.by_server or self._will_wait(wait)) else inf

    def _turns_before_spilling(self, candidate: Candidate) -> Iterator[Turn]:
        """Waits a while in a full limit's queue, though a later candidate might answer at once."""
        if all(later.refusal for later in self.plan.candidates[candidate.position + 1 :]):
            return
        waiter, failure, now = self.waiter, self.failures[candidate], self._clock.monotonic()
        # Half of the call's time is kept for the later ones.
        waiter.waits_until = now + min(candidate.policy.spill_after, (waiter.call_ends_at - now) / 2)
        while failure.refusal and failure.refusal.queue and self._is_worth_waiting(failure):
            yield from self._wait_for({candidate: failure})
        waiter.waits_until = waiter.call_ends_at

    def _further_turns(self, candidate: Candidate) -> Iterator[Turn]:
        """After a failure: a changed request, then the model's other servers, then its `retries`."""
        failure, retries = self.failures[candidate], candidate.policy.retries
        tried: frozenset[int] = frozenset()
        while error := failure.error:
            if failure.retries_now:
                yield Turn(candidate, tried)
                continue
            tried |= {failure.server}
            if error.error_kind in _OF_ONE_SERVER and len(tried) < failure.pool_size:
                ready_at = failure.ready_at
                yield Turn(candidate, tried)
                if not failure.is_behind_breaker:
                    continue
                # The other servers are sick, which is no reason to give up on this one.
                failure.error, failure.refusal, failure.ready_at = error, None, ready_at
            if not (retries and failure.ready_at < self.waiter.call_ends_at):
                return
            retries, tried = retries - 1, frozenset()
            yield Turn(candidate, wait=failure.ready_at - self._clock.monotonic())

    def _probe(self) -> Iterator[Turn]:
        """Turns for the models that their breakers kept from being asked, in place of certain failure."""
        for candidate, failure in self.failures.items():
            if failure.first_cause == "breaker" and failure.is_behind_breaker:
                yield Turn(candidate, last_resort=True)
                if failure.is_behind_breaker:  # Another call is probing it.
                    return

    def _waited_turns(self) -> Iterator[Turn]:
        """Spare retries of transient errors, and waits for a limit to make room."""
        spare = SPARE_RETRIES
        if self.waiter.call_ends_at == inf:
            self.waiter.waits_until = self._clock.monotonic() + self.plan.policy.timeout
        while spare and (waiting := {c: s for c, s in self.failures.items() if self._is_worth_waiting(s)}):
            yield from self._wait_for(waiting)
            failure = self.failures[self._waited_for]
            while failure.error and failure.retries_now:
                yield Turn(self._waited_for)
            spare -= failure.error is not None

    def _wait_for(self, waiting: Mapping[Candidate, Failure]) -> Iterator[Turn]:
        soonest = min(waiting, key=lambda each: (waiting[each].ready_at, each.position))
        self._waiting = waiting
        yield Turn(soonest, wait=max(waiting[soonest].ready_at - self._clock.monotonic(), _A_MOMENT))
        self._waiting = {}

    def _is_worth_waiting(self, failure: Failure) -> bool:
        if failure.refusal is None:
            return failure.ready_at < self.waiter.call_ends_at
        if failure.refusal.retry_after == 0 and failure.ready_at < inf:  # Room may come at any moment.
            return self._clock.monotonic() < self.waiter.waits_until
        return failure.ready_at < self.waiter.waits_until

    def _will_wait(self, seconds: float) -> bool:
        return self.waiter.call_ends_at < inf or seconds <= LONGEST_RETRY_AFTER
