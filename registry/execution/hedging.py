"""Starts a second attempt beside a slow one, and keeps whichever answers first."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator

from registry.core.errors import ProviderError
from registry.core.ports import Driver, Pending
from registry.core.refusal import Refusal
from registry.execution.attempt import ReadResult, RunningAttempt
from registry.execution.hedge_history import HedgeHistory
from registry.execution.job import Job
from registry.execution.recorder import CallRecorder
from registry.execution.schedule import NextAttempt, Setback
from registry.execution.services import Services
from registry.execution.stage import Stage

Start = Callable[[Stage, NextAttempt], Awaitable[RunningAttempt | Refusal]]
Fail = Callable[[RunningAttempt, ProviderError], object]


class Hedge:
    """The first read of an attempt that may be hedged. The attempt loop takes over from its winner."""

    def __init__(
        self, services: Services, driver: Driver, stage: Stage, job: Job, recorder: CallRecorder
    ) -> None:
        self._services = services
        self._driver = driver
        self._stage = stage
        self._job = job
        self._recorder = recorder
        self._reads: dict[RunningAttempt, Pending] = {}

    async def run(self, first: RunningAttempt, start: Start, fail: Fail) -> tuple[RunningAttempt, ReadResult]:
        """`start` takes a turn through the guards, and `fail` settles an attempt while the other goes on."""
        clock, policy = self._services.clock, self._stage.plan.policy
        history = self._services.hedge_history(first.candidate.entry.id, self._job.operation)
        began = clock.monotonic()
        self._reads[first] = self._driver.spawn(first.read())
        await self._hedge_if_slow(first, history, start)

        attempt, result = await self._next_to_end()
        first_failed = attempt is first and isinstance(result, ProviderError)
        if isinstance(result, ProviderError) and self._reads:
            # An error such as a content filter's ends the call if it is the first's. If it is the hedge's,
            # that model keeps its own turn, or the call could go on past it.
            if fails_over := policy.fails_over_on(result):
                self._note_tried(first, attempt)
            if fails_over or attempt is not first:
                fail(attempt, result)
                attempt, result = await self._next_to_end()
                first_failed = first_failed or isinstance(result, ProviderError)
        if not first_failed:
            # Also for a loser, which would have taken longer still: else the percentile would only ever fall.
            history.add_wait(clock.monotonic() - began)
        self.stop()
        if attempt is not first:
            self._hand_over(first, attempt, won=not isinstance(result, ProviderError))
        return attempt, result

    def stop(self, kind: str = "cancelled") -> None:
        """Settles those that still run. It never waits, so it works during cancellation."""
        while self._reads:
            attempt, pending = self._reads.popitem()
            self._recorder.attempted(attempt.cancel(pending, kind))

    async def _hedge_if_slow(self, first: RunningAttempt, history: HedgeHistory, start: Start) -> None:
        after_ms, pending = self._stage.plan.policy.hedge_after_ms, self._reads[first]
        history.add_call()
        if (delay := after_ms / 1000 if isinstance(after_ms, int) else history.percentile_95) is None:
            return
        await self._driver.wait_for_first([pending], delay)
        if not (pending.done() or first.work.begun) and history.hedges_left >= 1:
            history.hedges_left -= 1  # Beforehand, since other calls run while the guards reserve.
            if not await self._start_second(first, start):
                history.hedges_left += 1

    async def _start_second(self, first: RunningAttempt, start: Start) -> bool:
        for turn in self._turns(first):
            second = await start(self._stage, turn)
            if isinstance(second, RunningAttempt):
                self._reads[second] = self._driver.spawn(second.read())
                self._job.count("hedges")
                self._job.note("hedged", True)
                return True
            if turn.candidate is not first.candidate:
                self._stage.schedule.setbacks.setdefault(turn.candidate, Setback(second.cause, second.reason))
        return False

    def _turns(self, first: RunningAttempt) -> Iterator[NextAttempt]:
        """Another server of the same model, and then each later candidate that has not failed."""
        reservation, setbacks = first.reservation, self._stage.schedule.setbacks
        if len(tried := reservation.tried | {first.lease.position}) < len(reservation.route.pool.endpoints):
            yield NextAttempt(reservation.candidate, tried)
        for candidate in self._stage.plan.candidates[reservation.candidate.position + 1 :]:
            if not (candidate in setbacks and setbacks[candidate].error):
                yield NextAttempt(candidate)

    async def _next_to_end(self) -> tuple[RunningAttempt, ReadResult]:
        await self._driver.wait_for_first(list(self._reads.values()), None)
        attempt = next(each for each, pending in self._reads.items() if pending.done())
        result: ReadResult = self._reads[attempt].result()
        del self._reads[attempt]
        return attempt, result

    def _note_tried(self, first: RunningAttempt, attempt: RunningAttempt) -> None:
        if attempt.candidate is not first.candidate:
            self._stage.schedule.tried_early |= {attempt.candidate}

    def _hand_over(self, first: RunningAttempt, second: RunningAttempt, won: bool) -> None:
        self._note_tried(first, second)
        # It was only slow, so it may have another turn if nobody else gives an answer.
        slow = Setback("hedged", "hedged: it was slow to begin", ready_at=self._services.clock.monotonic())
        self._stage.schedule.setbacks.setdefault(first.candidate, slow)
        self._recorder.turn_to(second.candidate)
        if won:
            self._job.count("hedge_wins")
