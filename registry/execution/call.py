"""The one attempt loop. It serves sync and async, streamed and whole, chat and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from registry.core.context import ExecutionContext
from registry.core.errors import ProviderError, RegistryError
from registry.core.ports import Deadline, Driver
from registry.core.refusal import Refusal
from registry.core.reply import StreamEvent
from registry.execution.attempt import AttemptReservation
from registry.execution.final_error import final_error
from registry.execution.job import AttemptTimer, Job
from registry.execution.recorder import CallRecorder
from registry.execution.schedule import NextAttempt, RetrySchedule
from registry.execution.services import Services
from registry.selection.plan import Plan
from registry.selection.scope import current_scope
from registry.transports.requests import cleaned

_TIMER_SLACK = 0.002
"""Timers round to milliseconds, so one can fire just before the deadline that it was set for."""


class Call:
    _ticket: AttemptReservation | None = None
    _last_error: ProviderError | None = None

    def __init__(
        self, services: Services, driver: Driver, plan: Plan, context: ExecutionContext, job: Job
    ) -> None:
        self._services = services
        self._driver = driver
        self._plan = plan
        self._allowance = context.allowance
        self._job = job
        self._scope = current_scope.get()
        clock = services.clock
        ends_at = inf if context.timeout_ms is None else clock.monotonic() + context.timeout_ms / 1000
        self._limits = AttemptTimer(Deadline(clock, ends_at), plan.policy, ends_at)
        self._schedule = RetrySchedule(plan, clock, ends_at)
        self._turns = self._schedule.turns()
        self.recorder = CallRecorder(services, plan, context, job, self._schedule.setbacks, self._scope)

    async def advance(self) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` once a model has answered in full."""
        try:
            while ticket := self._ticket or await self._next_ticket():
                try:
                    events = await ticket.exchange.read(self._driver, ticket.lease.position, self._limits)
                except ProviderError as raised:
                    error = cleaned(raised, ticket.candidate.entry.runtime)
                else:
                    if events is None:
                        self._ticket = None
                        self.recorder.answered(ticket.candidate, ticket.settle(True))
                    return events
                if not self._survive(ticket, error):
                    break
        except BaseException as exit_:
            self.abandon(exit_.error_kind if isinstance(exit_, RegistryError) else "cancelled")
            raise
        raise self._give_up()

    def abandon(self, kind: str = "cancelled") -> None:
        """Closes the upstream connection and settles. It never waits, so it works during cancellation."""
        if ticket := self._ticket:
            self._ticket = None
            self.recorder.attempted(ticket.settle(False, kind))
        self.recorder.unanswered(kind)

    async def _next_ticket(self) -> AttemptReservation | None:
        for turn in self._turns:
            if turn.wait > 0:
                await self._driver.sleep(turn.wait)
            if self._out_of_time():
                break
            ticket = AttemptReservation(self._services, self._driver, self._plan, turn)
            if refusal := self._standing_refusal(turn) or await ticket.admit(
                turn, self._job, self._allowance
            ):
                self._schedule.refused(turn.candidate, refusal)
                continue
            self._ticket = ticket
            self.recorder.turn_to(turn.candidate)
            return ticket
        return None

    def _standing_refusal(self, turn: NextAttempt) -> Refusal | None:
        candidate = turn.candidate
        if (
            self._scope
            and not candidate.refusal
            and (reason := self._scope.passes_over(self._plan, candidate))
        ):
            return Refusal("switched", reason)
        return candidate.refusal or self._job.refusal(candidate)

    def _survive(self, ticket: AttemptReservation, error: ProviderError) -> bool:
        """Settles a failed attempt, and says whether the call goes on."""
        candidate, kind, policy = ticket.candidate, error.error_kind, self._plan.policy
        self._ticket, self._last_error = None, error
        # The caller's own deadline is no fault of the server's.
        verdict = False if kind == "timeout" and self._out_of_time() else error
        self.recorder.attempted(ticket.settle(verdict, kind, str(error)))
        mendable = self._job.can_mend(error, candidate, ticket.route)
        self._schedule.failed(
            candidate, error, ticket.lease.position, len(ticket.route.pool.endpoints), mendable
        )
        return policy.fails_over_on(error) and self._job.recover(error, candidate, policy)

    def _give_up(self) -> RegistryError:
        recorder = self.recorder
        error = self._job.final_error(
            final_error(
                self._plan, recorder.attempts, self._schedule.setbacks, self._last_error, self._out_of_time()
            )
        )
        error.attempts, error.request_id = tuple(recorder.attempts), recorder.request_id
        recorder.unanswered(error.error_kind)
        return error

    def _out_of_time(self) -> bool:
        ends_at = self._limits.call_ends_at
        return ends_at < inf and self._services.clock.monotonic() >= ends_at - _TIMER_SLACK
