"""The one attempt loop. It serves sync and async, streamed and whole, chat and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING

from msgspec import structs

from registry.budget.queues import Waiter
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidOutputError, ProviderError, RegistryError
from registry.core.ports import Deadline, Driver
from registry.core.refusal import Refusal
from registry.core.reply import Attempt, StreamEvent
from registry.execution.attempt import ReadResult, RunningAttempt
from registry.execution.final_error import final_error
from registry.execution.job import Job
from registry.execution.recorder import CallRecorder
from registry.execution.schedule import NextAttempt
from registry.execution.services import Services
from registry.execution.stage import Stage
from registry.selection.attempt_reservation import AttemptReservation
from registry.selection.plan import Candidate, Plan
from registry.selection.scope import current_scope

if TYPE_CHECKING:
    from registry.execution.hedging import Hedge
    from registry.execution.review import AnswerReview, Doubt

_TIMER_SLACK = 0.002
"""Timers round to milliseconds, so one can fire just before the deadline that it was set for."""


class Call:
    """Tries a job on a plan's candidates until one answers, or none is left."""

    _running: RunningAttempt | None = None
    _hedge: Hedge | None = None
    _under_review: Attempt | None = None
    """Settled, but not recorded until it is known what became of its answer."""
    _last_error: ProviderError | None = None

    def __init__(
        self,
        services: Services,
        driver: Driver,
        plan: Plan,
        context: ExecutionContext,
        job: Job,
        deadline: Deadline,
    ) -> None:
        self._services = services
        self._driver = driver
        self._context = context
        self._job = job
        self._deadline = deadline
        self._scope = current_scope.get()
        self._stage = Stage(plan, deadline)
        self.recorder = CallRecorder(services, plan, context, job, self._stage.schedule.setbacks, self._scope)

    async def advance(self) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` once a model has answered in full."""
        try:
            while True:
                if self._running is None:
                    self._take(await self._next_attempt(self._stage))
                if (attempt := self._running) is None:
                    break
                if self._stage.plan.policy.hedge_after_ms != "off" and self._job.may_hedge(attempt.work):
                    attempt, result = await self._hedged_read(attempt)
                else:
                    result = await attempt.read()
                if result is None:
                    self._running, settled = None, attempt.settle(True)
                    if (review := self._job.review) is None or await self._stands(review, attempt, settled):
                        self._job.answered(attempt.work)
                        self.recorder.answered(attempt.candidate, settled)
                        return None
                elif isinstance(result, ProviderError):
                    if not self._survive(attempt, result):
                        break
                else:
                    self._job.deliver(attempt.work, result)
                    return result
        except BaseException as error:
            usual_kind = "error" if isinstance(error, Exception) else "cancelled"
            self.abandon(getattr(error, "error_kind", usual_kind))
            raise
        raise self._give_up()

    def abandon(self, kind: str = "cancelled") -> None:
        """Closes the upstream connection and settles. It never waits, so it works during cancellation."""
        if self._hedge:
            self._hedge.stop(kind)
        if settled := self._under_review:
            self._under_review = None
            self.recorder.attempted(settled)
        if attempt := self._running:
            self._running = None
            self._job.ended_early(attempt.work, None)
            self.recorder.attempted(attempt.settle(False, kind))
        self.recorder.unanswered(kind)

    async def _next_attempt(self, stage: Stage) -> RunningAttempt | None:
        schedule = stage.schedule
        try:
            for turn in stage.turns:
                if turn.wait > 0:
                    turn = await schedule.wait(turn, self._driver)
                if self._out_of_time():
                    break
                attempt = await self._start(stage, turn, schedule.waiter)
                if isinstance(attempt, RunningAttempt):
                    return attempt
                schedule.refused(turn.candidate, attempt)
        finally:
            schedule.leave_queues()
        stage.turns = iter(())  # A turn that the deadline cut short was not reported, so none may follow.
        return None

    async def _start(
        self, stage: Stage, turn: NextAttempt, waiter: Waiter | None = None
    ) -> RunningAttempt | Refusal:
        """Takes one turn through the guards. A hedge has no `waiter`, since it never queues."""
        work = await self._job.prepare(stage.plan, turn.candidate, is_hedge=waiter is None)
        reservation = AttemptReservation(stage.plan, turn.candidate, self._context, work, self._scope)
        reservation.tried, reservation.last_resort = turn.tried, turn.last_resort
        reservation.waiter = waiter
        if refusal := await self._services.guards.reserve(reservation, self._driver):
            return refusal
        return RunningAttempt(self._services, self._driver, reservation, work, self._deadline)

    def _take(self, attempt: RunningAttempt | None) -> None:
        self._running = attempt
        if attempt:
            self.recorder.turn_to(attempt.candidate)

    async def _hedged_read(self, first: RunningAttempt) -> tuple[RunningAttempt, ReadResult]:
        from registry.execution.hedging import Hedge

        self._running = None
        self._hedge = Hedge(self._services, self._driver, self._stage, self._job, self.recorder)
        self._running, result = await self._hedge.run(first, self._start, self._survive)
        return self._running, result

    async def _stands(self, review: AnswerReview, attempt: RunningAttempt, settled: Attempt) -> bool:
        """Whether a whole answer passes its review. If not, it is recorded, and the next attempt is due."""
        self._under_review = settled
        doubt = await review.doubt(self._stage.plan, attempt.work, self.recorder.so_far(settled))
        escalated = doubt is not None and await self._escalate(attempt.candidate, settled, doubt)
        self._under_review = None
        if escalated:
            return False
        if doubt and doubt.refused:
            self._refuse(attempt, settled, doubt)
            return False
        return True

    async def _escalate(self, doubted: Candidate, settled: Attempt, doubt: Doubt) -> bool:
        """Moves the call to the stronger tier, unless there is none that this request may use."""
        if doubt.stronger is None:
            return False
        job, stage = self._job, Stage(doubt.stronger, self._deadline)
        job.note("escalationReason", doubt.reason)
        attempt = None if stage.ruled_out(doubted) else await self._next_attempt(stage)
        if attempt is None:
            job.count("escalations_refused")
            if why := stage.ruled_out(doubted):
                job.note("escalationRefused", why)
                return False
        else:
            job.count("escalations")
        job.note("escalatedFrom", doubted.entry.id)
        self._stage, self._last_error = stage, None
        self.recorder.escalated(_ended(settled, "escalated", doubt), stage.plan, stage.schedule.setbacks)
        self._take(attempt)
        return True

    def _refuse(self, attempt: RunningAttempt, settled: Attempt, doubt: Doubt) -> None:
        self._last_error = error = InvalidOutputError(doubt.reason)
        self.recorder.attempted(_ended(settled, error.error_kind, doubt))
        self._stage.schedule.failed(attempt.candidate, error, attempt.lease, self._is_yet_to_ask(attempt))

    def _is_yet_to_ask(self, attempt: RunningAttempt) -> bool:
        """The answer that would not do was a stored one, so the model itself still gets its turn."""
        setback = self._stage.schedule.setbacks.get(attempt.candidate)
        return attempt.work.stand_in is not None and not (setback and setback.failures)

    def _survive(self, attempt: RunningAttempt, error: ProviderError) -> bool:
        """Settles a failed attempt, and says whether the call goes on."""
        job, kind, policy = self._job, error.error_kind, self._stage.plan.policy
        self._running, self._last_error = None, error
        # The caller's own deadline is no fault of the server's.
        outcome = False if kind == "timeout" and self._out_of_time() else error
        self.recorder.attempted(attempt.settle(outcome, kind, str(error)))
        job.ended_early(attempt.work, error)
        route = attempt.reservation.route
        mendable = job.can_mend(attempt.work, error, route) or self._is_yet_to_ask(attempt)
        self._stage.schedule.failed(attempt.candidate, error, attempt.lease, mendable)
        return policy.fails_over_on(error) and job.recover(attempt.work, error, policy)

    def _give_up(self) -> RegistryError:
        recorder, plan, setbacks = self.recorder, self._stage.plan, self._stage.schedule.setbacks
        streams, out_of_time = self._job.operation == "stream", self._out_of_time()
        error = self._job.final_error(
            final_error(plan, recorder.attempts, setbacks, self._last_error, out_of_time, streams)
        )
        error.attempts, error.request_id = tuple(recorder.attempts), recorder.request_id
        recorder.unanswered(error.error_kind)
        return error

    def _out_of_time(self) -> bool:
        return self._deadline.at < inf and self._deadline.remaining() <= _TIMER_SLACK


def _ended(settled: Attempt, kind: str, doubt: Doubt) -> Attempt:
    return structs.replace(settled, error_kind=kind, error=doubt.reason)
