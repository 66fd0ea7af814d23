"""Embeds texts in batches. Batches that are done stay done when another server takes over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from registry.advisors.answers import STAND_IN
from registry.advisors.attempt import ModelAttempt
from registry.core.errors import ConfigError, InvalidRequestError, ProviderError, ServerError
from registry.core.ports import Driver, Vectors
from registry.core.refusal import Refusal
from registry.core.reply import NO_USAGE, Embeddings, Usage
from registry.core.request import EmbeddingRequest
from registry.core.tokens import Size, utf8_length
from registry.execution.http_exchange import HttpExchange
from registry.execution.job import AttemptTimer, Exchange, Job
from registry.execution.own_chat import OwnExchange
from registry.execution.recorder import CallOutcome
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.providers.codec import WireRequest
from registry.selection.answer_limit import AnswerLimit
from registry.selection.plan import CallPolicy, Candidate, Plan
from registry.transports.requests import RuntimeLink, read_body

_TOKENS_AROUND_A_TEXT = 4


class EmbeddingJob(Job):
    """One embedding call's state between its attempts."""

    operation = "embed"
    given: Vectors | None = None
    """An advisor's vectors, which stand in for the model's."""

    def __init__(self, request: EmbeddingRequest) -> None:
        super().__init__()
        self.request = request
        self.vectors: list[list[float]] = []
        self.usage = NO_USAGE

    async def prepare(self, plan: Plan, candidate: Candidate, is_hedge: bool) -> EmbeddingWork:
        left = EmbeddingRequest(self.request.texts[len(self.vectors) :], self.request.dimensions)
        width = left.dimensions or (len(self.vectors[0]) if self.vectors else 0)
        work = EmbeddingWork(left, width, self.given)
        if self.advice and not candidate.refusal:
            work.advised = advised = ModelAttempt(plan, candidate, left)
            await self.advice.before_attempt(advised)
            sent = advised.request
            if not isinstance(sent, EmbeddingRequest) or len(sent.texts) != len(left.texts):
                raise ConfigError("An advisor's before_attempt must keep the number of texts to embed.")
            work.leave_out(sent, advised.vectors)
        return work

    def answered(self, work: EmbeddingWork) -> None:
        self.vectors += work.vectors_in_order()
        self.usage += work.usage
        self._notes = work.advised.metadata if work.advised else {}

    def recover(self, work: EmbeddingWork, error: ProviderError, policy: CallPolicy) -> bool:
        self.answered(work)  # Keeps the batches that were done before the error.
        return self.given is None

    def embeddings(self, outcome: CallOutcome) -> Embeddings:
        return Embeddings(
            vectors=self.vectors,
            model_id=outcome.attempts[-1].model_id,
            usage=self.usage,
            cost=outcome.cost,
            attempts=outcome.attempts,
            metadata=outcome.metadata,
            request_id=outcome.request_id,
        )


class EmbeddingWork:
    """One attempt at the texts that are still without a vector."""

    outlasts_timeout = True
    begun = False
    advised: ModelAttempt | None = None
    stand_in: ModelEntry | None = None
    limit: AnswerLimit | None = None

    def __init__(self, request: EmbeddingRequest, width: int, given: Vectors | None) -> None:
        self.request = request
        self.vectors: list[list[float]] = []
        self.usage = NO_USAGE
        self._width = width
        self._given = given

    def leave_out(self, request: EmbeddingRequest, known: Mapping[int, list[float]]) -> None:
        """Asks only for the texts whose vectors no advisor has."""
        texts = tuple([text for position, text in enumerate(request.texts) if position not in known])
        self.request = EmbeddingRequest(texts, request.dimensions)
        self._width = self._width or len(next(iter(known.values()), ()))
        if known and not texts:
            self._given, self.stand_in = (), STAND_IN

    def vectors_in_order(self) -> list[list[float]]:
        """The advisors' and the model's, up to the first text that has none."""
        if not (known := self.advised.vectors if self.advised else None):
            return self.vectors
        new = iter(self.vectors)
        merged = (known[at] if at in known else next(new, []) for at in range(len(known) + len(self.vectors)))
        return list(takewhile(bool, merged))

    def refusal(self) -> Refusal | None:
        return self.advised.refusal if self.advised else None

    def forecast(self, route: Route, under_budget: bool) -> tuple[Usage, int]:
        texts = self.request.texts
        return _estimate(texts, generous=True), _estimate(texts, generous=False).input_tokens

    def exchange(self, route: Route, under_budget: bool) -> Exchange:
        exchange: Exchange = (
            _ServerEmbedding(self, route, route.link, under_budget)
            if route.link
            else _OwnEmbedding(self, route.entry.bean, self._given, under_budget)
        )
        exchange.adjustments = tuple(self.advised.adjustments) if self.advised else ()
        return exchange

    def add(self, vectors: list[list[float]], texts: int, usage: Usage) -> None:
        if len(vectors) != texts:
            raise ServerError(f"{len(vectors)} vectors came back for {texts} texts")
        self._width = width = self._width or (len(vectors[0]) if vectors else 0)
        if any(len(vector) != width for vector in vectors):
            raise ServerError(f"a vector does not have the expected {width} dimensions")
        self.vectors += vectors
        self.usage += usage


def _estimate(texts: Sequence[str], generous: bool) -> Usage:
    size = Size(utf8_length(texts), _TOKENS_AROUND_A_TEXT * len(texts))
    return Usage(size.at_most if generous else size.about, estimated=True)


class _OwnEmbedding(OwnExchange):
    whole = True

    def __init__(self, work: EmbeddingWork, bean: Any, given: Vectors | None, under_budget: bool) -> None:
        self._work = work
        self._bean = bean
        self._given = given
        self._usage = NO_USAGE if given is not None else _estimate(work.request.texts, under_budget)

    def usage(self, generous: bool) -> Usage:
        return self._usage

    async def read(self, driver: Driver, server: int, timer: AttemptTimer) -> None:
        request, found = self._work.request, self._given
        timer.restart()
        with self._as_provider_errors():
            if found is None:
                found = await driver.call(self._bean.embed, request, timeout=timer.remaining())
            vectors = [list(map(float, vector)) for vector in found]
        self._work.add(vectors, len(request.texts), self._usage)


class _ServerEmbedding(HttpExchange):
    # Input is all that embeddings cost, so what was sent bounds the bill.
    whole = True
    _unanswered: Sequence[str] = ()

    def __init__(self, work: EmbeddingWork, route: Route, link: RuntimeLink, under_budget: bool) -> None:
        super().__init__(route, link, under_budget)
        self._work = work

    def usage(self, generous: bool) -> Usage:
        used = self._work.usage
        return used + _estimate(self._unanswered, generous) if self._unanswered else used

    async def read(self, driver: Driver, server: int, timer: AttemptTimer) -> None:
        work = self._work
        try:
            while len(work.vectors) < len(work.request.texts):
                timer.restart()
                self.billable, self._unanswered = False, self._next_batch()
                await self._embed(self._unanswered, driver, server, timer)
                self._unanswered = ()
        finally:
            self._unanswered = self._unanswered if self.billable else ()
            self.billable = True

    async def _embed(self, batch: Sequence[str], driver: Driver, server: int, timer: AttemptTimer) -> None:
        body = await read_body(await self._open(driver, server, lambda: self._encode(batch), timer))
        self.close()
        vectors, usage = self._link.codec.decode_embedding(self._route.target, body)
        self._work.add(vectors, len(batch), usage or _estimate(batch, self._under_budget))

    def _encode(self, batch: Sequence[str]) -> WireRequest:
        try:
            return self._link.codec.encode_embedding(self._route.target, batch, self._work.request.dimensions)
        except UnicodeError:
            raise InvalidRequestError("A text holds a lone surrogate, which is not valid Unicode.") from None

    def _next_batch(self) -> Sequence[str]:
        start, size = len(self._work.vectors), 0
        batch = self._work.request.texts[start : start + self._link.codec.embedding_batch(self._route.target)]
        for count, text in enumerate(batch):
            size += utf8_length([text])
            if count and size > self._link.codec.embedding_batch_bytes:
                return batch[:count]
        return batch
