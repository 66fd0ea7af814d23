"""One try of one candidate: advised, cleared to leave, admitted by the guards, read, and settled."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic

from msgspec import Struct

from registry.advisors.chain import STORED_ANSWER, AdvisedCall, ModelAttempt
from registry.budget.queues import Waiter
from registry.core.clock import AttemptTimer, Deadline
from registry.core.context import ExecutionContext
from registry.core.errors import ContentFilterError, ProviderError
from registry.core.ledger import NO_USAGE, Attempt
from registry.core.ports import LATER, Pending
from registry.core.redaction import short_line, without_secrets
from registry.core.refusal import Refusal
from registry.core.reply import StreamEvent
from registry.execution.services import Services
from registry.privacy.egress import Egress, Outbound, RequestT
from registry.selection.guards import Admission, CallScope, Demand, Outcome, Turn
from registry.selection.plan import Candidate, Plan
from registry.upstream.exchange import Exchange

ReadResult = Sequence[StreamEvent] | ProviderError | None
"""The next events for a caller who streams, the attempt's failure, or `None` for a whole answer."""


class CallSetup(Struct, frozen=True):
    """What a call settles as it begins, and gives to each of its attempts."""

    services: Services
    context: ExecutionContext
    deadline: Deadline
    egress: Egress
    advice: AdvisedCall | None
    scope: CallScope | None


class CallAttempt(Struct, Generic[RequestT], eq=False):
    """It owns its request, reservation, timer and connection, so two attempts of a call can run at once."""

    _call: CallSetup
    plan: Plan
    candidate: Candidate
    request: RequestT
    """With the real values, whatever the model is sent."""

    advised: ModelAttempt | None = None
    metadata: Mapping[str, Any] | None = None
    """Added to the reply's, if this attempt answers."""
    begun: bool = False
    """Some of the answer has come, whether or not the caller has seen it."""
    held: list[StreamEvent] | None = None
    """The events of a stream that may not be shown until its answer has been reviewed."""
    ending: str | None = None
    """For its record."""

    # Set as it is admitted.
    turn: Turn = LATER
    admission: Admission = LATER
    _outbound: Outbound[RequestT] = LATER
    _exchange: Exchange = LATER
    _timer: AttemptTimer = LATER
    _adjustments: Sequence[str] = ()
    _started: float = 0

    async def admit(self, turn: Turn, waiter: Waiter | None) -> Refusal | None:
        """Gets ready to send, or says why not. A hedge has no `waiter`, since it never queues."""
        call, candidate, services = self._call, self.candidate, self._call.services
        if advice := call.advice:
            self.advised = advised = ModelAttempt(self.plan, candidate, self.request, waiter is None)
            self.metadata, self._adjustments = advised.metadata, advised.adjustments
            self.request = await advice.before_attempt(advised, self.request)
            if advised.refusal:
                return advised.refusal

        outbound = await call.egress.clear(
            candidate.entry, candidate.protection, self.request, candidate.source
        )
        if type(outbound) is Refusal:
            return outbound
        self._outbound = outbound
        if advice:
            await advice.before_send(advised, outbound.request, call.egress)

        admission = await services.guards.reserve(
            self._demand(), turn, waiter, services.driver, call.deadline
        )
        if type(admission) is Refusal:
            return admission
        self.turn, self.admission, policy = turn, admission, candidate.policy
        self._timer = AttemptTimer(
            services.clock,
            call.deadline.at,
            call.deadline.at,
            call.deadline,
            policy.timeout,
            policy.first_token_timeout,
        )
        try:
            self._exchange = self._open()
        except BaseException:
            services.guards.release(admission, services.driver)
            raise
        if outbound.masked:
            self.metadata = {**(self.metadata or {}), "identifierCounts": outbound.masked.counts}
            self._adjustments = (*self._adjustments, *outbound.masked.adjustments)
        self._started = now = services.clock.monotonic()
        if now >= admission.route.next_check:
            services.monitor.check_if_due(admission.route, self.plan.snapshot.settings)
        return None

    async def read(self) -> ReadResult:
        try:
            return await self._read()
        except ProviderError as error:
            # Its traceback's frames refer to it, so the prompt would stay in memory until a collection.
            failure = error.with_traceback(None).with_message(str(error))
        # Outside the `except`, so that a cancellation here does not carry the server's own words along.
        failure.args = (await self._safe_text(failure, str(failure)),)
        if isinstance(failure, ContentFilterError) and failure.refusal:
            failure.refusal = await self._safe_text(failure, failure.refusal)
        return failure

    def settle(
        self,
        outcome: Outcome,
        kind: str | None = None,
        error: str | None = None,
        reading: Pending | None = None,
    ) -> Attempt:
        """Closes the connection, gives back what was reserved, charges what was used, and gives the record.

        `reading` is a `read` that another thread or task is in. It is stopped, and closes as it comes out.
        """
        services, exchange, entry = self._call.services, self._exchange, self.candidate.entry
        if reading is None:
            exchange.close()
        else:
            self._timer.end()
            reading.cancel()
            reading.add_done_callback(self._close_after)
        bill, seconds = self.admission.bill, services.clock.monotonic() - self._started
        usage = NO_USAGE
        nanos: int | None = 0
        if exchange.billable:
            stopped_after = seconds if outcome is False and exchange.streamed else None
            usage, nanos = bill.cost(exchange.usage(), exchange.whole, stopped_after)
        services.guards.release(self.admission, services.driver, outcome, nanos or 0, usage)
        answerer, server = self.admission.route.entry, self.admission.lease.endpoint.server
        return Attempt(
            model_id=entry.id,
            runtime=entry.runtime_id,
            latency_ms=seconds * 1000,
            error_kind=kind,
            error=error,
            provider=entry.descriptor.provider or "",
            server="the cache" if answerer is STORED_ANSWER else server.url,
            started_at=bill.made_at,
            usage=usage,
            cost_nanos=nanos,
            adjustments=tuple(self._adjustments) + exchange.adjustments,
            local=(local := answerer.local),
            masked=not local and self._outbound.masked is not None,
            audited=not local and self._outbound.audit is not None,
            ending=self.ending,
        )

    @abstractmethod
    def _demand(self) -> Demand:
        """What the guards are to judge, once the advisors and the egress step have had their say."""

    @abstractmethod
    def _open(self) -> Exchange:
        """The exchange with the admitted model. It sends nothing until it is read."""

    @abstractmethod
    async def _read(self) -> Sequence[StreamEvent] | None:
        """As `read`, but raises its failure."""

    async def _safe_text(self, failure: ProviderError, text: str) -> str:
        """One short line with no secret or identifier in it."""
        entry = self.candidate.entry
        text = without_secrets(text, entry.runtime.secrets if entry.runtime else ())
        # A failure to connect quotes no prompt, and its addresses are the server's.
        if failure.error_kind != "connection":
            text = await self._call.egress.mask_error(self._outbound, text)
        return short_line(text)

    def _close_after(self, reading: Pending) -> None:
        if not reading.cancelled():
            reading.exception()  # Taken, or asyncio would log it as lost.
        self._exchange.close()
