"""An attempt that has passed the guards, and is settled however it ends."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from registry.budget.prices import FREE
from registry.core.errors import ContentFilterError, ProviderError
from registry.core.ports import Deadline, Driver, Pending
from registry.core.redaction import short_line, without_secrets
from registry.core.reply import NO_USAGE, Attempt, StreamEvent, Usage
from registry.execution.http_exchange import HttpExchange
from registry.execution.job import AttemptTimer, Work
from registry.execution.services import Services
from registry.selection.attempt_reservation import AttemptReservation
from registry.selection.demand import ChatDemand
from registry.selection.guards import Outcome

ReadResult = Sequence[StreamEvent] | ProviderError | None
"""The next events for a caller who streams, the attempt's failure, or `None` for a whole answer."""

_TOKENS_AFTER_CLOSING = 300
"""What a model may write before it notices that its stream was closed."""
_FAST_TOKENS_A_SECOND = 200
"""For what a slow reader had not yet taken from the connection."""


class RunningAttempt:
    """It owns its reservation, timer, request and connection, and shares none with another attempt."""

    def __init__(
        self,
        services: Services,
        driver: Driver,
        reservation: AttemptReservation,
        work: Work,
        deadline: Deadline,
    ) -> None:
        assert reservation.lease is not None
        self._services = services
        self._driver = driver
        self.reservation = reservation
        self.candidate = reservation.candidate
        self.lease = reservation.lease
        self.work = work
        self._timer = AttemptTimer(deadline, reservation.plan.policy)
        try:
            self._exchange = work.exchange(reservation.route, bool(reservation.caps))
        except BaseException:
            services.guards.release(reservation, driver)
            raise
        settings = reservation.plan.snapshot.settings
        if self.candidate.must_be_local and isinstance(self._exchange, HttpExchange):
            self._exchange.confirms_local = services.monitor.enabled and settings.health_interval_ms > 0
        services.monitor.check_if_due(reservation.route, settings)
        self._started = services.clock.monotonic()

    async def read(self) -> ReadResult:
        try:
            return await self._exchange.read(self._driver, self.lease.position, self._timer)
        except ProviderError as error:
            failure = error
        # Outside the `except`, so that a cancellation here does not carry the server's own words along.
        return await self._safe_copy(failure)

    def settle(self, outcome: Outcome, kind: str | None = None, error: str | None = None) -> Attempt:
        """Closes the connection, gives back what the guards reserved, and charges what was used."""
        self._exchange.close()
        return self._settle(outcome, kind, error)

    def cancel(self, reading: Pending, kind: str) -> Attempt:
        """As `settle`, while another thread or task is in `read`. It closes once that has come out."""

        def close(_: object) -> None:
            if not reading.cancelled():
                reading.exception()  # Taken, or asyncio would log it as lost.
            self._exchange.close()

        self._timer.end()
        reading.cancel()
        reading.add_done_callback(close)
        return self._settle(False, kind, None)

    def _settle(self, outcome: Outcome, kind: str | None, error: str | None) -> Attempt:
        reservation, entry = self.reservation, self.candidate.entry
        seconds = self._services.clock.monotonic() - self._started
        usage, nanos = self._bill(outcome, seconds) if self._exchange.billable else (NO_USAGE, 0)
        self._services.guards.release(reservation, self._driver, outcome, nanos or 0, usage)
        return Attempt(
            model_id=entry.id,
            runtime=entry.runtime_id,
            latency_ms=seconds * 1000,
            error_kind=kind,
            error=error,
            provider=entry.descriptor.provider or "",
            server=self.lease.endpoint.server.url,
            started_at=reservation.made_at,
            usage=usage,
            cost_nanos=nanos,
            adjustments=self._exchange.adjustments,
        )

    def _bill(self, outcome: Outcome, seconds: float) -> tuple[Usage, int | None]:
        """What was used, and its cost if the price is known. Under a budget, an estimate errs high."""
        reservation, price = self.reservation, self.reservation.price
        stored = reservation.stored if reservation.caps else None
        usage = self._exchange.usage(generous=stored is not None)
        if price is FREE:
            return usage, 0
        if price is None:
            return usage, None
        if not (stored and usage.estimated):
            return usage, price.nanos(usage)
        usage = structs.replace(usage, input_tokens=min(usage.input_tokens, reservation.worst.input_tokens))
        most = self._most_used(usage, outcome, seconds)
        return usage, min(price.worst_nanos(most), stored.nanos) if most else stored.nanos

    def _most_used(self, estimate: Usage, outcome: Outcome, seconds: float) -> Usage | None:
        """The most that the provider can bill without having said so; `None` for the whole reservation."""
        worst, route, work = self.reservation.worst, self.reservation.route, self.work
        answer = estimate.output_tokens
        if not self._exchange.whole:
            # A model goes on with a whole answer that nobody waits for, but stops when its stream is closed.
            if not (outcome is False and isinstance(work, ChatDemand) and work.is_streamed(route)):
                return None
            if work.may_think_unseen(route):
                return None
            answer = max(answer, int(seconds * _FAST_TOKENS_A_SECOND)) + _TOKENS_AFTER_CLOSING
        return structs.replace(worst, input_tokens=estimate.input_tokens, output_tokens=answer)

    async def _safe_copy(self, error: ProviderError) -> ProviderError:
        """With no secret or identifier in its texts."""
        runtime, advised = self.candidate.entry.runtime, self.work.advised
        # A failure to connect quotes no prompt, and its addresses are the server's.
        mask = advised.mask_error if advised and error.error_kind != "connection" else None

        async def safe(text: str) -> str:
            text = without_secrets(text, runtime.secrets if runtime else ())
            return short_line(await mask(text) if mask else text)

        copy = error.with_message(await safe(str(error)))
        if isinstance(copy, ContentFilterError) and copy.refusal:
            copy.refusal = await safe(copy.refusal)
        return copy
