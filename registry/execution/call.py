"""The one attempt loop. It serves sync and async, streamed and whole, chat and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from registry.core.context import ExecutionContext
from registry.core.errors import ProviderError, RegistryError
from registry.core.ports import Deadline, Driver
from registry.core.reply import StreamEvent
from registry.execution.attempt import RunningAttempt
from registry.execution.final_error import final_error
from registry.execution.job import Job
from registry.execution.recorder import CallRecorder
from registry.execution.schedule import RetrySchedule
from registry.execution.services import Services
from registry.selection.guards import AttemptReservation
from registry.selection.plan import Plan
from registry.selection.scope import current_scope
from registry.transports.requests import cleaned

_TIMER_SLACK = 0.002
"""Timers round to milliseconds, so one can fire just before the deadline that it was set for."""


class Call:
    """Tries a job on a plan's candidates until one answers, or none is left."""

    _running: RunningAttempt | None = None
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
        self._plan = plan
        self._context = context
        self._job = job
        self._deadline = deadline
        self._scope = current_scope.get()
        self._schedule = RetrySchedule(plan, services.clock, deadline.at)
        self._turns = self._schedule.turns()
        self.recorder = CallRecorder(services, plan, context, job, self._schedule.setbacks, self._scope)

    async def advance(self) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` once a model has answered in full."""
        try:
            while attempt := self._running or await self._next_attempt():
                try:
                    events = await attempt.exchange.read(self._driver, attempt.lease.position, attempt.timer)
                except ProviderError as raised:
                    error = cleaned(raised, attempt.reservation.candidate.entry.runtime)
                else:
                    if events is None:
                        self._running = None
                        self._job.answered(attempt.work)
                        self.recorder.answered(attempt.reservation.candidate, attempt.settle(True))
                    else:
                        self._job.deliver(attempt.work, events)
                    return events
                if not self._survive(attempt, error):
                    break
        except BaseException as exit_:
            self.abandon(
                getattr(exit_, "error_kind", "error" if isinstance(exit_, Exception) else "cancelled")
            )
            raise
        raise self._give_up()

    def abandon(self, kind: str = "cancelled") -> None:
        """Closes the upstream connection and settles. It never waits, so it works during cancellation."""
        if attempt := self._running:
            self._running = None
            self._job.ended_early(attempt.work, None)
            self.recorder.attempted(attempt.settle(False, kind))
        self.recorder.unanswered(kind)

    async def _next_attempt(self) -> RunningAttempt | None:
        for turn in self._turns:
            if turn.wait > 0:
                await self._driver.sleep(turn.wait)
            if self._out_of_time():
                break
            work = await self._job.prepare(self._plan, turn.candidate)
            reservation = AttemptReservation(self._plan, turn.candidate, self._context, work, self._scope)
            reservation.tried, reservation.last_resort = turn.tried, turn.last_resort
            reservation.stand_in = work.stand_in
            if refusal := await self._services.guards.reserve(reservation, self._driver):
                self._schedule.refused(turn.candidate, refusal)
                continue
            self._running = RunningAttempt(self._services, self._driver, reservation, work, self._deadline)
            self.recorder.turn_to(turn.candidate)
            return self._running
        return None

    def _survive(self, attempt: RunningAttempt, error: ProviderError) -> bool:
        """Settles a failed attempt, and says whether the call goes on."""
        candidate, route = attempt.reservation.candidate, attempt.reservation.route
        kind, policy = error.error_kind, self._plan.policy
        self._running, self._last_error = None, error
        # The caller's own deadline is no fault of the server's.
        outcome = False if kind == "timeout" and self._out_of_time() else error
        self.recorder.attempted(attempt.settle(outcome, kind, str(error)))
        self._job.ended_early(attempt.work, error)
        mendable = self._job.can_mend(attempt.work, error, route)
        self._schedule.failed(candidate, error, attempt.lease.position, len(route.pool.endpoints), mendable)
        return policy.fails_over_on(error) and self._job.recover(attempt.work, error, policy)

    def _give_up(self) -> RegistryError:
        recorder, setbacks = self.recorder, self._schedule.setbacks
        streams, out_of_time = self._job.operation == "stream", self._out_of_time()
        error = self._job.final_error(
            final_error(self._plan, recorder.attempts, setbacks, self._last_error, out_of_time, streams)
        )
        error.attempts, error.request_id = tuple(recorder.attempts), recorder.request_id
        recorder.unanswered(error.error_kind)
        return error

    def _out_of_time(self) -> bool:
        return self._deadline.at < inf and self._deadline.remaining() <= _TIMER_SLACK
