"""Embeds texts in batches. Batches that are done stay done when another server takes over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from registry.core.errors import InvalidRequestError, ProviderError, RegistryError, ServerError
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.reply import NO_USAGE, Usage
from registry.core.tokens import Size, utf8_length
from registry.execution.http_exchange import HttpExchange
from registry.execution.job import AttemptTimer, Exchange
from registry.health.routes import Route, RuntimeLink
from registry.selection.plan import CallPolicy, Candidate
from registry.transports import requests as wire

_BATCH_BYTES = 250_000
"""OpenAI takes at most 300,000 tokens a request, and no token is shorter than a byte."""
_TOKENS_AROUND_A_TEXT = 4


class EmbeddingJob:
    operation = "embed"
    finish_reason: str | None = None

    def __init__(self, texts: Sequence[str], dimensions: int | None) -> None:
        self.texts = texts
        self.dimensions = dimensions
        self.vectors: list[list[float]] = []
        self.usage = NO_USAGE
        self.notes: dict[str, Any] = {}

    def refusal(self, candidate: Candidate) -> Refusal | None:
        return None

    def exchange(self, candidate: Candidate, route: Route, under_budget: bool) -> Exchange:
        assert route.link is not None
        return _EmbeddingExchange(self, route, route.link, under_budget)

    def can_mend(self, error: ProviderError, candidate: Candidate, route: Route) -> bool:
        return False

    def recover(self, error: ProviderError, candidate: Candidate, policy: CallPolicy) -> bool:
        return True

    def final_error(self, error: RegistryError) -> RegistryError:
        return error


def _estimate(texts: Sequence[str], generous: bool) -> Usage:
    size = Size(utf8_length(texts), _TOKENS_AROUND_A_TEXT * len(texts))
    return Usage(size.at_most if generous else size.about, estimated=True)


class _EmbeddingExchange(HttpExchange):
    def __init__(self, job: EmbeddingJob, route: Route, link: RuntimeLink, under_budget: bool) -> None:
        super().__init__(route, link, under_budget)
        self._job = job
        self._used = NO_USAGE
        self._unanswered: Sequence[str] = ()
        # Input is all that embeddings cost, so what was sent bounds the bill.
        self.whole = True

    def forecast(self) -> tuple[Usage, int]:
        left = self._job.texts[len(self._job.vectors) :]
        return _estimate(left, generous=True), _estimate(left, generous=False).input_tokens

    def usage(self, generous: bool) -> Usage:
        return self._used + _estimate(self._unanswered, generous) if self._unanswered else self._used

    async def read(self, driver: Driver, server: int, limits: AttemptTimer) -> None:
        job = self._job
        try:
            while len(job.vectors) < len(job.texts):
                limits.allow(limits.policy.timeout)
                self.billable, self._unanswered = False, self._next_batch()
                await self._embed(self._unanswered, driver, server, limits)
                self._unanswered = ()
        finally:
            self._unanswered = self._unanswered if self.billable else ()
            self.billable = True

    async def _embed(self, batch: Sequence[str], driver: Driver, server: int, limits: AttemptTimer) -> None:
        job, codec, target = self._job, self._link.codec, self._route.target
        try:
            request = codec.encode_embedding(target, batch, job.dimensions)
        except UnicodeError:
            raise InvalidRequestError("A text holds a lone surrogate, which is not valid Unicode.") from None
        body = await wire.read_body(await self._open(driver, server, request, limits.deadline))
        self.close()
        vectors, usage = codec.decode_embedding(target, body)
        if len(vectors) != len(batch):
            raise ServerError(f"{len(vectors)} vectors came back for {len(batch)} texts")
        width = job.dimensions or len((job.vectors or vectors)[0])
        if any(len(vector) != width for vector in vectors):
            raise ServerError(f"a vector does not have the expected {width} dimensions")
        usage = usage or _estimate(batch, self._under_budget)
        job.vectors += vectors
        job.usage += usage
        self._used += usage

    def _next_batch(self) -> Sequence[str]:
        start, size = len(self._job.vectors), 0
        batch = self._job.texts[start : start + self._link.codec.embedding_batch(self._route.target)]
        for count, text in enumerate(batch):
            size += utf8_length([text])
            if count and size > _BATCH_BYTES:
                return batch[:count]
        return batch
