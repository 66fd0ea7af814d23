"""One call, from its request to its record. Its loop serves sync and async, whole and streamed."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Generator, Sequence
from functools import lru_cache
from math import inf
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import UNSET, Struct, UnsetType

from registry.advisors.chain import AdvisedCall
from registry.budget.queues import Waiter
from registry.core.clock import Deadline
from registry.core.context import ExecutionContext
from registry.core.errors import ProviderError, RegistryError
from registry.core.ids import new_id
from registry.core.ledger import NO_USAGE, Attempt, CallRecord
from registry.core.observers import AttemptFinished, ModelSwitched
from registry.core.ports import LATER
from registry.core.protection import CarriedProtection
from registry.core.refusal import Refusal
from registry.core.reply import Accept, Embeddings, Reply, StreamEvent
from registry.core.request import ChatRequest
from registry.execution.attempt import CallSetup, ReadResult
from registry.execution.final_error import final_error
from registry.execution.hedging import AttemptT, Race
from registry.execution.schedule import Schedule
from registry.execution.services import Services
from registry.models.snapshot import Snapshot
from registry.privacy.audit import CallAudit, UnrecordedError
from registry.privacy.egress import Egress, RequestT
from registry.privacy.inheritance import to_carry
from registry.privacy.rule import UNPROTECTED
from registry.selection.guards import Turn, current_scope
from registry.selection.metadata import describe, write_outcome
from registry.selection.plan import Candidate, Plan

log = logging.getLogger("modelreg.fallback")

ResultT = TypeVar("ResultT", Reply[Any], Embeddings)
Turns = Generator[Turn, None, None]

_TIMER_SLACK = 0.002
"""Timers round to milliseconds, so one can fire just before the deadline that it was set for."""


class Call(Struct, Generic[RequestT, AttemptT, ResultT], eq=False):
    """Tries one request on its candidates until one answers. Nothing happens until the first `advance`.

    A kind of work, such as a chat, fills in the methods at the end of this class.
    """

    operation: ClassVar[str]

    _services: Services
    asked: RequestT
    _context: ExecutionContext
    output: Any = None
    """For a chat: the type or schema of the answer."""
    accept: Accept | None = None
    asks_strategy: bool = True
    canary: bool | None = None
    """Settles the canary's draw, where a strategy was asked beforehand."""

    result: ResultT = LATER
    finished: bool = False
    """It has an answer, so `result` is set."""

    # Set as it begins.
    _request: RequestT = LATER
    """As the advisors have left it."""
    _given: Any = None
    """An advisor's answer, which stands in for the model's."""
    _advice: AdvisedCall | None = None
    _deadline: Deadline | None = None
    _setup: CallSetup = LATER
    _plan: Plan | None = None
    """The one that the call began with. An escalation moves `_schedule` on to another."""
    _schedule: Schedule = LATER
    _turns: Turns = LATER
    _request_id: str = ""
    _started_at: float = 0
    _started: float = 0
    _queued: float = 0
    """The seconds that it has waited for a budget, a limit or a local server's slot."""

    # How far it has come.
    _running: AttemptT | None = None
    _race: Race[AttemptT] | None = None
    _shown: AttemptT | None = None
    """The attempt that the caller has last heard from, and in the end the one that answered."""
    _chosen: Candidate | None = None
    _attempts: tuple[Attempt, ...] = ()
    _last_error: ProviderError | None = None
    _escalated_from: tuple[str, ...] = ()
    """The models of earlier tiers that were considered."""
    _passed_over: tuple[tuple[str, str], ...] = ()
    _refused_by: tuple[tuple[str, str], ...] = ()
    _notes: dict[str, Any] = {}
    """For the reply's metadata."""
    _counts: dict[str, int] = {}
    """For the ledger."""
    _finish_reason: str | None = None
    _is_reviewed: bool = False
    _is_interrupted: bool = False
    _is_recorded: bool = False

    @property
    def metadata(self) -> dict[str, Any]:
        """Who is answering, and why."""
        return self._describe(self._chosen) if self._plan else {}

    @property
    def protection(self) -> CarriedProtection | UnsetType:
        """The mark for its messages. It is known once a model has begun to answer."""
        if self._plan is None:
            return UNSET
        context, own, met = self._context, self._plan.protection, self._setup.egress.identifiers
        if not (own.local_only or context.identifiers or context.inherited) and met is UNPROTECTED:
            return UNSET
        return to_carry(self._plan.snapshot, context, own | met, self._plan.named)

    async def advance(self) -> Sequence[StreamEvent] | None:
        """The next events for a caller who streams, or `None` at the end, when `result` is set."""
        if self.finished:
            return None
        try:
            if self._plan is None:
                await self._begin()
            while attempt := self._running or await self._next_attempt(self._schedule, self._turns):
                if attempt is not self._running:
                    self._turn_to(attempt)
                if attempt.plan.policy.hedge_after_ms != "off" and self._may_hedge(attempt):
                    attempt, read = await self._hedged_read(attempt)
                else:
                    read = await attempt.read()
                if isinstance(read, ProviderError):
                    if not self._goes_on_after(attempt, read):
                        break
                elif read is not None:
                    self._show(attempt, read)
                    return read
                else:
                    self._running, record = None, attempt.settle(True)
                    if not self._is_reviewed or await self._passes_review(attempt, record):
                        result = self._answered(attempt, record)
                        self.result = await self._advice.after(result) if self._advice else result
                        self.finished = True
                        return attempt.held or None
            raise self._give_up()
        except BaseException as error:
            self._end(error)
            raise

    def abandon(self) -> None:
        """Closes the upstream connection and settles. It never waits, so it works during cancellation."""
        self._end(GeneratorExit())

    def interrupt(self) -> None:
        """Makes a blocking `advance` on another thread run out of time."""
        self._is_interrupted = True
        if self._deadline:
            self._deadline.end()

    async def _begin(self) -> None:
        """Takes the call's one snapshot, runs the advisors, and asks the strategy for the plan."""
        services, context, driver = self._services, self._context, self._services.driver
        if not isinstance(snapshot := services.registry.latest(), Snapshot):
            await driver.wait_until_done(snapshot, None)
            snapshot = snapshot.result()
        clock, limit = services.clock, context.timeout_ms
        ends_at = inf if limit is None else clock.monotonic() + limit / 1000
        self._deadline = deadline = Deadline(clock, ends_at, ends_at)
        if self._is_interrupted:
            deadline.end()

        advice = unadvised = None
        context, self._request = services.planner.inherit(snapshot, context, self.asked)
        if advisors := snapshot.derived[services.advisors.build]:
            self._advice = advice = AdvisedCall(advisors, context, driver, deadline)
            advised, self._given = await advice.before(unadvised := self._request)
            context = advice.context
            if advised is not unadvised:  # It may have added earlier messages.
                context, self._request = services.planner.inherit(snapshot, context, advised)
                advice.context = context
        self._context = context

        if self.asks_strategy and self._given is None and isinstance(request := self._request, ChatRequest):
            plan, refused = await services.selector.select(snapshot, context, request, driver)
        else:
            plan, refused = services.planner.plan(snapshot, context, self._request, self.canary), {}
            plan = advice.own_plan(plan) if advice else plan

        self._request_id, audit = str(context.request_id or new_id()), None
        if snapshot.settings.audit != "off":
            services.audit_writer.note(snapshot)
            audit = CallAudit(services.audit_writer, driver, snapshot, context, self._request_id)
        egress = Egress(snapshot, context, services.detectors, driver, deadline, unadvised, audit, not advice)
        scope = current_scope.get() or services.scope
        self._setup = CallSetup(services, context, deadline, egress, advice, scope)
        waiter = Waiter(context, deadline.at, deadline.at)
        self._schedule = Schedule(plan, clock, services.guards.queues, waiter)
        self._turns = self._schedule.turns(refused)
        self._plan, self._started_at, self._started = plan, clock.now(), clock.monotonic()

    async def _next_attempt(self, schedule: Schedule, turns: Turns) -> AttemptT | None:
        """Takes turns until a candidate is admitted, or none is left."""
        try:
            for turn in turns:
                if turn.wait > 0:
                    turn = await schedule.wait(turn, self._services.driver)
                if self._setup.deadline.at < inf and self._is_out_of_time():
                    break
                if (refusal := turn.candidate.refusal) is None:
                    attempt = self._prepare(schedule.plan, turn.candidate)
                    if (refusal := await attempt.admit(turn, schedule.waiter)) is None:
                        return attempt
                schedule.refused(turn.candidate, refusal)
        finally:
            if schedule.waiter.places:
                schedule.leave_queues()
            if schedule.waiter.waited:
                self._queued, schedule.waiter.waited = self._queued + schedule.waiter.waited, 0
                self._notes["waitedMs"] = round(self._queued * 1000, 1)
        turns.close()  # A turn that the deadline cut short was not reported, so none may follow.
        return None

    async def _hedged_read(self, first: AttemptT) -> tuple[AttemptT, ReadResult]:
        """Reads an attempt and, if it is slow to begin, a second one. Returns the one to go on with."""
        schedule, policy = self._schedule, first.plan.policy
        race = Race(self._services, first, self.operation)
        self._running, self._race = None, race
        if await race.needs_hedge(policy.hedge_after_ms):
            race.add(await self._admit_hedge(first))
        attempt, read = await race.next_to_end()
        if isinstance(read, ProviderError) and race.running:
            # An error such as a content filter's ends the call if it is the first's. If it is the hedge's,
            # that model keeps its own turn, or the call could go on past it.
            if fails_over := policy.fails_over_on(read):
                schedule.tried_as_hedge(attempt.candidate, first.candidate)
            if fails_over or attempt is not first:
                self._goes_on_after(attempt, read)
                attempt, read = await race.next_to_end()
        self._running = attempt
        for slower in () if isinstance(read, ProviderError) else race.running:
            slower.ending = "hedged"
        self._attempted(*race.finish())
        if attempt is not first:
            schedule.lost_to_hedge(first.candidate, attempt.candidate)
            self._turn_to(attempt)
            if not isinstance(read, ProviderError):
                self._count("hedge_wins")
        return attempt, read

    async def _admit_hedge(self, first: AttemptT) -> AttemptT | None:
        for turn in self._schedule.hedge_turns(first.turn, first.admission.lease):
            if (refusal := turn.candidate.refusal) is None:
                hedge = self._prepare(first.plan, turn.candidate)
                if (refusal := await hedge.admit(turn, None)) is None:
                    self._count("hedges")
                    self._notes["hedged"] = True
                    return hedge
            if turn.candidate is not first.candidate:
                self._schedule.refused_as_hedge(turn.candidate, refusal)
        return None

    def _goes_on_after(self, attempt: AttemptT, error: ProviderError) -> bool:
        """Settles a failed attempt, and says whether another may follow."""
        self._running = None
        if isinstance(error, UnrecordedError):  # No fault of the model's, so it counts as passed over.
            if (record := attempt.settle(False, error.error_kind, str(error))).usage.input_tokens:
                self._attempted(record)  # Earlier batches of its texts were sent.
            self._schedule.refused(attempt.candidate, Refusal("store", str(error)))
            return self._recover(attempt, error)
        self._last_error = error
        # The caller's own deadline is no fault of the server's.
        outcome = False if error.error_kind == "timeout" and self._is_out_of_time() else error
        self._ended_early(attempt, error)
        self._attempted(attempt.settle(outcome, error.error_kind, str(error)))
        self._schedule.failed(
            attempt.candidate, error, attempt.admission.lease, self._retries(attempt, error)
        )
        return attempt.plan.policy.fails_over_on(error) and self._recover(attempt, error)

    def _is_out_of_time(self) -> bool:
        return self._setup.deadline.remaining() <= _TIMER_SLACK

    def _give_up(self) -> RegistryError:
        streams, out_of_time = self.operation == "stream", self._is_out_of_time()
        error = final_error(self._schedule, self._attempts, self._last_error, out_of_time, streams)
        error = self._with_partial_answer(error)
        error.attempts, error.request_id = self._attempts, self._request_id
        return error

    def _end(self, error: BaseException) -> None:
        """Settles what still runs, and records a call that ends without an answer."""
        kind = getattr(error, "error_kind", "error" if isinstance(error, Exception) else "cancelled")
        if self._race:
            self._attempted(*self._race.stop(kind))
        if attempt := self._running:
            self._running = None
            self._ended_early(attempt, None)
            self._attempted(attempt.settle(False, kind))
        if self._plan and not self._is_recorded:
            self._record(None, kind)
        if self._advice:
            self._advice.end(error)

    # Who hears of it: the context's metadata, the ledger, the log and the observers.

    def _turn_to(self, attempt: AttemptT) -> None:
        before, candidate = self._chosen, attempt.candidate
        self._running, self._chosen = attempt, candidate
        if not self._services.observers.listening:
            return
        if before is None and self._escalated_from:
            left, cause = self._escalated_from[-1], "escalated"
        elif (before := before or attempt.plan.candidates[0]) is not candidate:
            left, cause = before.entry.id, self._schedule.failures[before].first_cause
        else:
            return
        switch = ModelSwitched(self._request_id, left, candidate.entry.id, cause)
        self._services.observers.notify(switch.of(self._context))

    def _attempted(self, *records: Attempt) -> None:
        self._attempts += records
        if self._services.observers.listening:
            for record in records:
                self._services.observers.notify(AttemptFinished(self._request_id, record).of(self._context))

    def _note_refusals(self) -> None:
        """Keeps what the guards refused in the present plan, which the call is about to leave."""
        self._passed_over += self._schedule.passed_over()
        self._refused_by += self._schedule.refusing_budgets()

    def _count(self, name: str) -> None:
        self._counts[name] = self._counts.get(name, 0) + 1

    def _describe(self, chosen: Candidate | None) -> dict[str, Any]:
        metadata = describe(self._schedule.plan, chosen, self._schedule.failures)
        if self._escalated_from:
            metadata["modelSelectionCandidates"][:0] = self._escalated_from
            if self._plan and self._plan.routing_score is not None:
                metadata["routingScore"] = self._plan.routing_score
        if self._notes:
            metadata |= self._notes
        return {**metadata, **self._shown.metadata} if self._shown and self._shown.metadata else metadata

    def _record(
        self, answered: Candidate | None, error_kind: str | None
    ) -> tuple[CallRecord, dict[str, Any]]:
        """Reports the call's end, once. Returns its record and its metadata."""
        plan, setup, attempts, schedule = self._plan, self._setup, self._attempts, self._schedule
        assert plan is not None
        self._is_recorded, context, metadata = True, setup.context, self._describe(answered)
        write_outcome(context, metadata, plan.snapshot)
        asked, fell_back = plan.selection, self._chosen is not None and self._chosen.position > 0
        if setup.egress.counts or setup.advice:
            self._counts |= setup.egress.counts | (setup.advice.counts if setup.advice else {})
        if schedule.failures:
            self._note_refusals()
        # By position: Python builds a dict for more than 15 keywords, which would cost 2% of a call.
        record = CallRecord(
            self._request_id,
            self._started_at,
            self.operation,
            None if context.user_id is None else str(context.user_id),
            context.allowance.name if context.allowance else None,
            asked.tier if isinstance(asked.tier, int) else None,
            asked.model,
            answered.entry.id if answered else None,
            answered.source if answered else None,
            schedule.failures[schedule.plan.candidates[0]].first_cause if fell_back else None,
            error_kind,
            self._finish_reason if answered else None,
            (setup.services.clock.monotonic() - self._started) * 1000,
            attempts[-1].usage if attempts else NO_USAGE,
            attempts[0].cost_nanos if len(attempts) == 1 else total_nanos(attempts),
            attempts,
            self._passed_over,
            plan.tier.name if plan.tier else None,
            plan.group,
            tuple(self._counts.items()) if self._counts else (),
            context.allowance.team.name if context.allowance and context.allowance.team else None,
            dict(context.labels) if context.labels else None,
            context.priority or "interactive",
            self._queued * 1000,
            self._refused_by,
            plan.requested_tier,
        )
        setup.services.usage_writer.record(record)
        if setup.scope:
            setup.scope.finished(plan, record)
        setup.services.observers.call_finished(record, context)
        if answered and answered.position:
            self._log_fallback(answered)
        return record, metadata

    def _log_fallback(self, answered: Candidate) -> None:
        """Logs kinds of error only, never a provider's words, which may quote the prompt."""
        plan, failures = self._schedule.plan, self._schedule.failures
        causes = {each.entry.id: failures[each].first_cause for each in plan.candidates[: answered.position]}
        if (first_cause := causes[plan.candidates[0].entry.id]) == "hedged":
            return
        lost = ", ".join([f"{model_id} ({cause})" for model_id, cause in causes.items()])
        if len(self._attempts) > 1:
            log.warning("%s answered request %r in place of %s", answered.entry.id, self._request_id, lost)
        elif first_cause != "switched":
            _log_standing_fallback(id(plan), lost, answered.entry.id, self._started // 60)

    # What a kind of work fills in.

    @abstractmethod
    def _prepare(self, plan: Plan, candidate: Candidate) -> AttemptT:
        """An attempt with the request that suits this candidate, after what earlier attempts have shown."""

    @abstractmethod
    def _answered(self, attempt: AttemptT, record: Attempt) -> ResultT:
        """Records the call, and gives its result."""

    @abstractmethod
    def _recover(self, attempt: AttemptT, error: ProviderError) -> bool:
        """Gets ready for another attempt. False if what the caller has seen rules one out."""

    def _retries(self, attempt: AttemptT, error: ProviderError) -> bool:
        """True if the same model gets another try at once, with a request changed to suit it."""
        return False

    def _may_hedge(self, attempt: AttemptT) -> bool:
        return False

    async def _passes_review(self, attempt: AttemptT, record: Attempt) -> bool:
        """Asked where `_is_reviewed` is set. If not, the attempt is recorded, and the next one is due."""
        return True

    def _show(self, attempt: AttemptT, events: Sequence[StreamEvent]) -> None:
        """The caller is about to see these."""
        self._shown = attempt

    def _ended_early(self, attempt: AttemptT, error: ProviderError | None) -> None:
        """An attempt has failed, or with no error the caller has left."""
        return

    def _with_partial_answer(self, error: RegistryError) -> RegistryError:
        return error


def total_nanos(attempts: Sequence[Attempt]) -> int | None:
    """The cost of all these attempts, or `None` if the price of one is unknown."""
    costs = [attempt.cost_nanos for attempt in attempts if attempt.cost_nanos is not None]
    return sum(costs) if len(costs) == len(attempts) else None


@lru_cache(256)
def _log_standing_fallback(_plan_id: int, lost: str, chosen: str, _minute: float) -> None:
    """Logs an outage that every call steps around. It is cached, to make that one line a minute."""
    log.warning("%s is answering in place of %s", chosen, lost)
