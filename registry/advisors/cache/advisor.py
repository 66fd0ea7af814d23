"""The advisor behind `cache`.

It acts on each attempt, past the egress step. So its key holds the request just as that model would
get it, it stores no identifier, and a backup's answer never stands in for the primary's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from registry.advisors.cache.entries import Entries, Entry
from registry.advisors.cache.flights import Contents, Flight, Flights
from registry.advisors.cache.keys import keys_of
from registry.advisors.chain import AdvisedCall, InnerAdvisor, ModelAttempt
from registry.budget.prices import Prices
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidOutputError
from registry.core.ledger import Usage
from registry.core.messages import Message
from registry.core.reply import Completion, Embeddings, Reply
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.core.tokens import answer_size, request_size
from registry.privacy.egress import Egress


class CacheAdvisor:
    """What the calls of one configuration share."""

    def __init__(self, entries: Entries, prices: Prices) -> None:
        self.entries = entries
        self.prices = prices
        self.flights = Flights()

    def for_call(self, call: AdvisedCall) -> _CallCache:
        return _CallCache(self, call)


@dataclass(slots=True)
class _Lookup:
    """What one call has learnt about one request to one model."""

    model_id: str
    keys: list[bytes]
    seconds: float
    found: list[Entry | None]
    flight: Flight | None
    """Set where this call is the one that others wait for."""
    new: dict[bytes, bytes]


class _CallCache(InnerAdvisor):
    _prompt: tuple[Message, ...] = ()
    _texts: tuple[str, ...] = ()
    _first_ttl_ms: int | None = None

    def __init__(self, shared: CacheAdvisor, call: AdvisedCall) -> None:
        self._shared = shared
        self._entries = shared.entries
        self._call = call
        self._lookups: dict[tuple[bytes, ...], _Lookup] = {}

    def before(self, request: ChatRequest, context: ExecutionContext) -> None:
        self._prompt = request.messages

    def before_embedding(self, request: EmbeddingRequest, context: ExecutionContext) -> None:
        self._texts = request.texts

    async def before_send(
        self, attempt: ModelAttempt, sent: ChatRequest | EmbeddingRequest, egress: Egress
    ) -> None:
        context = self._call.context
        seconds = self._ttl_ms(attempt) / 1000 if context.use_cache and not attempt.answer else 0
        # A local model gets the real values, and its answer may hold them in any words.
        is_stored = seconds and (not attempt.local or await egress.may_be_stored(sent))
        keys = keys_of(attempt, sent, context, self._prompt) if is_stored else None
        if isinstance(attempt.request, EmbeddingRequest) and self._lookups:
            # A further attempt is for the last of the same texts.
            [lookup] = self._lookups.values()
            self._give_vectors(attempt, lookup.found[-len(attempt.request.texts) :])
            return
        name = tuple(keys or ())
        for other, lookup in self._lookups.items():
            # This call has moved on, and two that wait for each other would never end.
            if other != name and not attempt.is_hedge:
                self._release(lookup, ())
        if not keys:
            return
        if name in self._lookups:  # A retry, perhaps because the stored answer would not do.
            attempt.state[_Lookup] = self._lookups[name]
            return
        lookup = _Lookup(attempt.model_id, keys, seconds, [], None, {})
        attempt.state[_Lookup] = self._lookups[name] = lookup
        await self._look_up(lookup, attempt)
        if isinstance(attempt.request, EmbeddingRequest):
            self._give_vectors(attempt, lookup.found)
        elif (entry := lookup.found[0]) and isinstance(entry.value, Completion):
            attempt.answer, attempt.metadata["cacheHit"] = entry.value, True
            attempt.adjustments.append("answered from the cache")
        self._count(attempt, [entry for entry in lookup.found if entry])

    def stream_filter(self, attempt: ModelAttempt, context: ExecutionContext) -> Flight | None:
        lookup: _Lookup | None = attempt.state.get(_Lookup)
        return lookup.flight if lookup else None

    async def after_send(self, completion: Completion, attempt: ModelAttempt, egress: Egress) -> None:
        if attempt.answer:
            return
        self._call.counts.pop("cache_hits", None)
        lookup: _Lookup | None = attempt.state.get(_Lookup)
        if lookup is None or not isinstance(attempt.request, ChatRequest):
            return
        usage = completion.usage or Usage(request_size(attempt.request).about, answer_size(completion).about)
        said = Message("assistant", (completion.text, completion.reasoning), tuple(completion.tool_calls))
        is_stored = completion.finish_reason != "length" and await egress.may_be_stored(ChatRequest((said,)))
        if not (is_stored and (content := self._entries.encoded(completion, usage))):
            self._release(lookup, ())
            return
        lookup.new[lookup.keys[0]] = content
        if lookup.flight:
            lookup.flight.finish([content])

    def after(self, reply: Reply[Any], context: ExecutionContext) -> None:
        """Stores the answers, since only now are they known to be what was asked for."""
        if reply.finish_reason == "length" or not any(each.new for each in self._lookups.values()):
            return
        # An answer that could not be used would else fail its model on every repeat.
        failed = {each.model_id: each.error_kind for each in reply.attempts} | {reply.model_id: None}
        for lookup in self._lookups.values():
            if failed.get(lookup.model_id) == InvalidOutputError.error_kind:
                lookup.new.clear()
        self._store()

    def after_embedding(self, embeddings: Embeddings, context: ExecutionContext) -> None:
        for lookup in self._lookups.values():
            missing = [at for at, entry in enumerate(lookup.found) if entry is None]
            share = embeddings.usage.input_tokens / (sum([len(self._texts[at]) for at in missing]) or 1)
            for at in missing:
                usage = Usage(round(share * len(self._texts[at])))
                if content := self._entries.encoded(embeddings.vectors[at], usage):
                    lookup.new[lookup.keys[at]] = content
            if lookup.flight:
                lookup.flight.finish([lookup.new.get(key) for key in lookup.keys])
        self._store()

    def ended(self, error: BaseException | None, context: ExecutionContext) -> None:
        went_away = error is not None and not isinstance(error, Exception)
        for lookup in self._lookups.values():
            self._release(lookup, None if went_away else ())

    def _ttl_ms(self, attempt: ModelAttempt) -> int:
        """How long to keep an answer. A tier that says nothing of caching takes the first tier's time."""
        plan = attempt.plan
        if self._first_ttl_ms is None:
            self._first_ttl_ms = plan.policy.cache_ttl_ms
        return plan.policy.cache_ttl_ms if plan.tier and plan.tier.settings.cache else self._first_ttl_ms

    async def _look_up(self, lookup: _Lookup, attempt: ModelAttempt) -> None:
        shared = () if attempt.is_hedge else await self._lead_or_follow(lookup, attempt.policy.timeout)
        contents = shared or [None] * len(lookup.keys)
        lookup.found = [self._entries.decoded(content, lookup.seconds) for content in contents]
        if not all(lookup.found):
            stored = await self._entries.read(lookup.keys, self._call.driver)
            pairs = zip(lookup.found, stored, strict=True)
            lookup.found = [
                entry or self._entries.decoded(content, lookup.seconds) for entry, content in pairs
            ]
            if all(lookup.found):
                self._release(lookup, stored)

    async def _lead_or_follow(self, lookup: _Lookup, timeout: float) -> Contents:
        """Waits for an identical call, or leads. It precedes the store's read, to miss no new answer."""
        flights, driver = self._shared.flights, self._call.driver
        # A blocking call must not wait for an async one, whose event loop it may be holding up.
        own = Flight((driver, *lookup.keys))
        contents = await flights.follow(own, driver, min(timeout, self._call.deadline.remaining()))
        lookup.flight = own if contents is None else None
        return contents or ()

    def _release(self, lookup: _Lookup, contents: Contents | None) -> None:
        if flight := lookup.flight:
            lookup.flight = None
            self._shared.flights.leave(flight)
            flight.finish(contents)

    def _store(self) -> None:
        for lookup in self._lookups.values():
            if lookup.new:
                self._entries.write(lookup.new, lookup.seconds, self._call.driver)

    def _give_vectors(self, attempt: ModelAttempt, found: list[Entry | None]) -> None:
        attempt.vectors = {at: e.value for at, e in enumerate(found) if e and isinstance(e.value, list)}
        if attempt.vectors:
            attempt.adjustments.append(f"{len(attempt.vectors)} of {len(found)} texts came from the cache")
        if len(attempt.vectors) == len(self._texts):
            attempt.metadata["cacheHit"] = True

    def _count(self, attempt: ModelAttempt, hits: list[Entry]) -> None:
        if not hits:
            return
        counts, price = self._call.counts, self._shared.prices.of(attempt.entry)
        counts["cache_hits"] = 1
        if saved := price.nanos(sum([each.usage for each in hits[1:]], hits[0].usage)) if price else 0:
            counts["cache_saved_nanos"] = counts.get("cache_saved_nanos", 0) + saved
