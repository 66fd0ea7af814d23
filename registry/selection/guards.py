"""The guards that every candidate passes, once for each attempt.

In order:
1. the configuration, in the plan: a model that is unknown, unavailable, not local or not allowed;
2. the egress step, in `privacy/egress.py`: the prompt may not go there, or must be masked first;
3. the code around the call: a pipeline run does not go back to a model that it has left;
4. capabilities: tools, images, documents and the context window;
5. for background work, a free slot on a local server, which it waits for;
6. health: breakers and cooldowns;
7. budgets and rate limits.

`reserve` runs the last five. The last three take something, which `release` gives back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from math import inf
from typing import Protocol

from msgspec import Struct, structs

from registry.budget.answer_limit import AnswerLimit
from registry.budget.bill import Bill
from registry.budget.guard import BudgetGuard
from registry.budget.queues import BUSY_SERVER, Waiter
from registry.core.blocking import run_blocking
from registry.core.clock import Clock, Deadline
from registry.core.context import ExecutionContext
from registry.core.errors import ProviderError
from registry.core.ledger import NO_USAGE, CallRecord, Usage
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.core.tokens import has_pdf, request_size
from registry.health.board import HealthBoard, ServerLease
from registry.health.slots import TimedCall
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.privacy.detectors import Detector
from registry.privacy.egress import Egress
from registry.selection.plan import Candidate, Plan
from registry.upstream.pacing import Pace, Paces
from registry.upstream.routes import Route, Routes

Outcome = ProviderError | bool
"""True for an answer, the server's error, or False for an end that says nothing about the server."""
Rewrite = Callable[[Snapshot, ModelEntry, ChatRequest], ChatRequest]


class CallScope(Protocol):
    """Code around a call, such as a pipeline step, that may rule candidates out and hears how it ended."""

    def passes_over(self, plan: Plan, candidate: Candidate) -> str | None:
        """The reason to leave this candidate out, if there is one."""

    def finished(self, plan: Plan, record: CallRecord) -> None: ...


current_scope: ContextVar[CallScope | None] = ContextVar("modelreg_call_scope", default=None)


class Turn(Struct, frozen=True):
    """The candidate to try next, and how long to wait first."""

    candidate: Candidate
    tried: frozenset[int] = frozenset()
    """The servers that this round has already used."""
    wait: float = 0.0
    last_resort: bool = False
    """No other candidate is left, so it may probe a server whose breaker is open."""


class Demand(Struct, frozen=True):
    """What one attempt asks of its candidate."""

    plan: Plan
    candidate: Candidate
    context: ExecutionContext
    request: ChatRequest | EmbeddingRequest
    """As it would be sent."""
    scope: CallScope | None
    stand_in: ModelEntry | None = None
    """Takes the model's place where an advisor has its answer, so that no server or budget is needed."""
    streams: bool = False
    too_small: int = 0
    """The largest context window that has refused this request."""
    belongs_to: str | None = None
    """Another model, which has begun this answer and alone may finish it."""
    limit: AnswerLimit | None = None
    """What earlier attempts have shown about our own limit on the answer."""


class Admission(Struct, frozen=True):
    """What an attempt holds once it has passed the guards."""

    route: Route
    lease: ServerLease
    bill: Bill
    slot: tuple[Pace, TimedCall] | None


class Verdict(Struct, frozen=True):
    """What a call would do with one candidate now."""

    candidate: Candidate
    sent: ChatRequest | None
    """What it would get, if the prompt may go there."""
    refusal: Refusal | None


class Guards:
    """Says why a candidate must be passed over, or reserves all that its attempt needs."""

    def __init__(
        self,
        routes: Routes,
        health: HealthBoard,
        budgets: BudgetGuard,
        detectors: Sequence[Detector],
        blocking_driver: Driver,
        clock: Clock,
    ) -> None:
        self._routes = routes
        self._health = health
        self._budgets = budgets
        self._detectors = detectors
        self._blocking_driver = blocking_driver
        self._no_deadline = Deadline(clock, inf, inf)
        self._paces = Paces(clock)
        self.queues = budgets.queues

    async def reserve(
        self, demand: Demand, turn: Turn, waiter: Waiter | None, driver: Driver, deadline: Deadline
    ) -> Admission | Refusal:
        """Takes all that the attempt needs, or nothing."""
        bill = self._check_model(demand, waiter)
        if type(bill) is Refusal:
            return bill
        plan, route, request = demand.plan, bill.route, demand.request
        breaker, chat = plan.snapshot.settings.breaker, request if type(request) is ChatRequest else None
        user_id, slot = demand.context.user_id, None
        if demand.context.priority == "background" and (pace := await self._paces.of(route, driver)):
            # A hedge has no waiter, and takes a slot only if one is free.
            until = deadline if waiter else Deadline.after(0, deadline.clock)
            queued = self.queues.waiting_for_slot(waiter, route.entry.id)
            if (timed := await pace.enter(driver, until, demand.candidate.policy.timeout, queued)) is None:
                return BUSY_SERVER
            slot = pace, timed
        lease = self._health.acquire(route.pool, breaker, turn.tried, turn.last_resort, chat, user_id)
        if type(lease) is Refusal:
            if slot:
                slot[0].leave(slot[1], None)
            return lease
        admission = Admission(route, lease, bill, slot)
        if not (bill.caps or bill.limits):
            return admission
        timeout, is_last = demand.candidate.policy.timeout, demand.candidate is plan.candidates[-1]
        try:
            refusal = await self._budgets.reserve(bill, timeout, waiter, is_last, driver)
        except BaseException:
            self.release(admission, driver)
            raise
        if refusal:
            self.release(admission, driver)
        return refusal or admission

    def release(
        self,
        admission: Admission,
        driver: Driver,
        outcome: Outcome = False,
        nanos: int = 0,
        usage: Usage = NO_USAGE,
    ) -> None:
        bill = admission.bill
        self._health.release(admission.lease, bill.snapshot.settings.breaker, outcome)
        if slot := admission.slot:
            slot[0].leave(slot[1], usage if outcome is True else None)
        if bill.stored or nanos:
            self._budgets.settle(bill, driver, nanos, usage)

    def dry_run(
        self,
        plan: Plan,
        context: ExecutionContext,
        request: ChatRequest,
        *,
        with_store: bool = True,
        rewrite: Rewrite | None = None,
    ) -> Iterator[Verdict]:
        """Judges each candidate in turn by all the guards, and takes nothing. It blocks.

        The application's advisors are left out, since they may call a model or change something.
        """
        snapshot = plan.snapshot
        egress = Egress(snapshot, context, self._detectors, self._blocking_driver, self._no_deadline)
        for candidate in plan.candidates:
            asked = rewrite(snapshot, candidate.entry, request) if rewrite else request
            cleared = candidate.refusal or run_blocking(
                egress.clear(candidate.entry, candidate.protection, asked)
            )
            if isinstance(cleared, Refusal):
                yield Verdict(candidate, None, cleared)
                continue
            sent = structs.replace(cleared.request, options=candidate.options.merged(request.options))
            bill = self._check_model(Demand(plan, candidate, context, sent, current_scope.get()), None)
            if isinstance(bill, Refusal):
                refusal: Refusal | None = bill
            elif not (refusal := self._health.refusal(bill.route.pool, snapshot.settings.breaker)):
                is_bound = with_store and (bill.caps or bill.limits)
                refusal = self._budgets.check(bill, candidate.policy.timeout) if is_bound else None
            yield Verdict(candidate, sent, refusal)

    def _check_model(self, demand: Demand, waiter: Waiter | None) -> Bill | Refusal:
        """Runs the guards that take nothing. An attempt that passes them gets its route and its bill."""
        candidate, request, size = demand.candidate, demand.request, None
        if demand.scope and (reason := demand.scope.passes_over(demand.plan, candidate)):
            return Refusal("switched", reason)
        if isinstance(request, ChatRequest):
            entry, can = candidate.entry, candidate.entry.capabilities
            size = request_size(request) if can.context_window else None
            if (size.pdfs if size else has_pdf(request)) and not self._reads_pdfs(entry):
                return Refusal("capability", "it reads only text documents, and no PDF or other file")
            if demand.belongs_to:
                return Refusal("capability", f"only {demand.belongs_to} may finish the answer that it began")
            if can.tool_calling is False and request.tools:
                return Refusal("capability", "it cannot call tools")
            if can.multimodal is False and any(message.images for message in request.messages):
                return Refusal("capability", "it cannot read images")
            if (
                size
                and (window := can.context_window)
                and (window <= demand.too_small or window < size.at_least)
            ):
                return Refusal("context_length", f"its context window of {window} tokens is too small")
        route, snapshot = self._routes.of(demand.stand_in or candidate.entry), demand.plan.snapshot
        return self._budgets.bill(
            snapshot, route, demand.context, request, demand.streams, size, demand.limit, waiter
        )

    def _reads_pdfs(self, entry: ModelEntry) -> bool:
        if entry.capabilities.documents is False:
            return False
        route = self._routes.of(entry)
        return route.link is None or route.link.codec.takes_documents(route.target)
