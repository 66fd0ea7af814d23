"""Runs advisors around a call: in order on the way in, and in reverse on the way out.

An advisor is any object with some of the methods in `HOOKS`. docs/container.md says what each may return.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, Protocol, TypeVar

from registry.advisors.attempt import ModelAttempt
from registry.core.context import ExecutionContext
from registry.core.errors import ConfigError
from registry.core.ports import Deadline, Driver
from registry.core.reply import Completion, Delta, Embeddings, Reply
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import Snapshot

T = TypeVar("T")
log = logging.getLogger("modelreg")

HOOKS = (
    *("before", "after", "before_embedding", "after_embedding"),
    *("before_attempt", "after_attempt", "stream_filter", "ended", "for_call"),
)


class StreamFilter(Protocol):
    """Changes what one attempt's stream shows. It may hold text back, and give it later."""

    def feed(self, delta: Delta) -> Iterable[Delta]: ...

    def flush(self) -> Iterable[Delta]:
        """At the end of a whole answer: all that was held back."""


class DriverAdvisor:
    """Marks an advisor whose async methods await only the call's driver, and keep its deadline."""


ShippedAdvisor = Callable[[Snapshot], object | None]
"""Gives one of our own advisors for a configuration, or `None` where that leaves it off."""


def checked_advisor(advisor: T) -> T:
    if isinstance(advisor, type) or not any(callable(getattr(advisor, hook, None)) for hook in HOOKS):
        raise ConfigError(
            f"An advisor is an object, not a class, with some of these methods: {', '.join(HOOKS)}."
        )
    for hook in ("stream_filter", "ended", "for_call"):
        if inspect.iscoroutinefunction(getattr(advisor, hook, None)):
            raise ConfigError(f"{type(advisor).__name__}.{hook} can't be async.")
    return advisor


class AdvisorChain:
    """The application's advisors, and then those of ours that the configuration switches on."""

    def __init__(
        self, advisors: Sequence[object], shipped: Sequence[ShippedAdvisor], registry: DynamicModelRegistry
    ) -> None:
        self._own = tuple(map(checked_advisor, advisors))
        self._shipped = shipped
        self._registry = registry
        self._current: tuple[Snapshot | None, tuple[object, ...]] = None, ()

    def current(self) -> tuple[object, ...]:
        snapshot, (built_for, advisors) = self._registry.snapshot(), self._current
        if snapshot is not built_for:
            advisors = (*self._own, *filter(None, (build(snapshot) for build in self._shipped)))
            self._current = snapshot, advisors
        return advisors

    def shipped(self) -> tuple[object, ...]:
        return self.current()[len(self._own) :]


class AdvisedCall:
    """One call's passage through the advisors."""

    answered_by: str | None = None
    """The advisor that answered in place of a model."""

    def __init__(
        self,
        advisors: Sequence[object],
        context: ExecutionContext,
        driver: Driver,
        deadline: Deadline,
        counts: dict[str, int],
    ) -> None:
        self._entered: Sequence[object] = ()
        self._callers_context = context
        # A copy for each call, so that an advisor's change does not outlive it in a reused context.
        self.context = replace(context)
        self.driver = driver
        self.deadline = deadline
        self.counts = counts
        """For the call's record in the ledger."""
        made = (each.for_call(self) if hasattr(each, "for_call") else each for each in advisors)
        self._advisors: Sequence[object] = [each for each in made if each is not None]

    async def before(self, request: ChatRequest) -> tuple[ChatRequest, Completion | None]:
        return await self._enter("before", request, Completion)

    async def before_embedding(self, request: EmbeddingRequest) -> tuple[EmbeddingRequest, list[Any] | None]:
        return await self._enter("before_embedding", request, list)

    async def before_attempt(self, attempt: ModelAttempt) -> None:
        for advisor in () if self.answered_by else self._advisors:
            changed = await self._run(advisor, "before_attempt", (type(attempt.request),), attempt)
            attempt.request = changed or attempt.request
            if attempt.refusal:
                return

    def stream_filters(self, attempt: ModelAttempt) -> list[StreamFilter]:
        hooks = (getattr(advisor, "stream_filter", None) for advisor in reversed(self._advisors))
        return [made for hook in hooks if hook and (made := hook(attempt, self.context)) is not None]

    async def after_attempt(self, completion: Completion, attempt: ModelAttempt) -> Completion:
        return completion if self.answered_by else await self._leave("after_attempt", completion, attempt)

    async def after(self, reply: Reply[Any]) -> Reply[Any]:
        messages, said = reply.messages, (reply.text, list(reply.tool_calls))
        reply = await self._leave("after", reply)
        if reply.messages is messages and (reply.text, reply.tool_calls) != said:
            # Else the next turn would carry what an advisor has taken out of this one.
            reply.messages = (*messages[:-1], reply.as_completion().message())
        return reply

    async def after_embedding(self, embeddings: Embeddings) -> Embeddings:
        return await self._leave("after_embedding", embeddings)

    def end(self, error: BaseException | None) -> None:
        """Once, on every exit. It never waits, so it works during cancellation."""
        entered, self._entered = self._entered, ()
        for advisor in reversed(entered):
            if hook := getattr(advisor, "ended", None):
                try:
                    hook(error, self.context)
                except Exception:
                    log.exception("%s.ended failed", type(advisor).__name__)

    async def _enter(self, hook: str, request: T, answer: type) -> tuple[T, Any]:
        given = None
        for position, advisor in enumerate(self._advisors):
            self._entered = self._advisors[: position + 1]
            result = await self._run(advisor, hook, (type(request), answer), request)
            if isinstance(result, answer):
                given, self.answered_by = result, type(advisor).__name__
                self._advisors = self._advisors[:position]
                break
            request = result or request
        # An advisor may choose another tier or tighten a rule, but not lift one of the caller's.
        if self.context != self._callers_context:
            bound = self.context.within(self._callers_context)
            for field in fields(bound):
                setattr(self.context, field.name, getattr(bound, field.name))
        return request, given

    async def _leave(self, hook: str, value: T, *more: object) -> T:
        for advisor in reversed(self._advisors):
            value = await self._run(advisor, hook, (type(value),), value, *more) or value
        return value

    async def _run(self, advisor: object, hook: str, allowed: tuple[type, ...], *arguments: object) -> Any:
        if (method := getattr(advisor, hook, None)) is None:
            return None
        result = method(*arguments, self.context)
        if result is not None and inspect.isawaitable(result):
            # Ours wait only through the driver, so the blocking one needs no thread for them.
            is_ours = isinstance(advisor, DriverAdvisor)
            result = await (result if is_ours else self.driver.wait_for(result, self.deadline.timeout()))
        if result is not None and not isinstance(result, allowed):
            name, kinds = type(advisor).__name__, " or a ".join(kind.__name__ for kind in allowed)
            raise ConfigError(f"{name}.{hook} returned a {type(result).__name__}. Return None, or a {kinds}.")
        return result
