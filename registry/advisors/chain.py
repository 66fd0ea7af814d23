"""Runs advisors around a call: in order on the way in, and in reverse on the way out.

An advisor is any object with some of the methods in `HOOKS`. docs/container.md says what each may return.
"""

from __future__ import annotations

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, cast

from msgspec import UNSET

from registry.core.blocks import applied, current_context, inside
from registry.core.clock import Deadline
from registry.core.context import ExecutionContext
from registry.core.descriptors import NO_OPTIONS, ModelDescriptor
from registry.core.errors import ConfigError
from registry.core.messages import with_protection
from registry.core.ports import Driver
from registry.core.refusal import Refusal
from registry.core.reply import Completion, Delta, Reply
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.privacy.egress import Egress, RequestT
from registry.privacy.rule import UNPROTECTED
from registry.selection.plan import Candidate, Plan

T = TypeVar("T")
log = logging.getLogger("modelreg")

HOOKS = (
    *("before", "after", "before_embedding", "after_embedding"),
    *("before_attempt", "after_attempt", "stream_filter", "ended", "for_call"),
)
_IN_THIS_PROCESS: Any = SimpleNamespace(local=True)


class ModelAttempt:
    """One try of a call on one model. Each try has its own, so nothing here reaches the next model."""

    refusal: Refusal | None = None
    """Set by `before_attempt` to pass this model over. Later advisors then don't see the attempt."""
    answer: Completion | None = None
    """Set by `before_attempt` to an earlier answer of this model, which is then not asked or paid."""

    def __init__(
        self, plan: Plan, candidate: Candidate, request: ChatRequest | EmbeddingRequest, is_hedge: bool
    ) -> None:
        self.plan = plan
        self.policy = candidate.policy
        self.is_hedge = is_hedge
        """It starts beside a slow attempt, so nothing should make it wait."""
        self.entry = entry = candidate.entry
        self.model_id = entry.id
        self.provider = entry.descriptor.provider
        self.local = entry.local
        self.request = request
        """As the advisors before have left it, with this model's options."""
        self.vectors: dict[int, list[float]] = {}
        """As `answer`, for embeddings: by a text's position. Only the other texts are sent."""
        self.adjustments: list[str] = []
        """Add a few words for each change. They are recorded with the attempt."""
        self.metadata: dict[str, Any] = {}
        """Added to the reply's metadata, if this attempt answers."""
        self.state: dict[Any, Any] = {}
        """For what an advisor keeps from one of this attempt's hooks to the next."""


class StreamFilter(Protocol):
    """Changes what one attempt's stream shows. It may hold text back, and give it later."""

    def feed(self, delta: Delta) -> Iterable[Delta]: ...

    def flush(self) -> Iterable[Delta]:
        """At the end of a whole answer: all that was held back."""


class InnerAdvisor(ABC):
    """An advisor of ours past the egress step. It sees placeholders, and can change no request."""

    @abstractmethod
    async def before_send(
        self, attempt: ModelAttempt, sent: ChatRequest | EmbeddingRequest, egress: Egress
    ) -> None:
        """May set the attempt's `answer` or `vectors`. It waits only through the call's driver."""

    @abstractmethod
    async def after_send(self, completion: Completion, attempt: ModelAttempt, egress: Egress) -> None:
        """Gets the answer as the model gave it."""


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

    def __init__(self, advisors: Sequence[object], shipped: Sequence[ShippedAdvisor]) -> None:
        self._own = tuple(map(checked_advisor, advisors))
        self._shipped = shipped

    def build(self, snapshot: Snapshot) -> tuple[object, ...]:
        return (*self._own, *filter(None, (build(snapshot) for build in self._shipped)))


class AdvisedCall:
    """One call's passage through the advisors."""

    _answered_by: str | None = None
    """The advisor that answered in place of a model."""

    def __init__(
        self, advisors: Sequence[object], context: ExecutionContext, driver: Driver, deadline: Deadline
    ) -> None:
        self._entered: Sequence[object] = ()
        self._callers_context = context
        # A copy for each call, so that an advisor's change does not outlive it in a reused context.
        self.context = replace(context)
        self.driver = driver
        self.deadline = deadline
        self.counts: dict[str, int] = {}
        """For the call's record in the ledger."""
        made = (each.for_call(self) if hasattr(each, "for_call") else each for each in advisors)
        self._advisors: Sequence[object] = [each for each in made if each is not None]

    async def before(self, request: RequestT) -> tuple[RequestT, Any]:
        """The request as the advisors leave it, and the answer if one of them gives it."""
        hook, answer = (
            ("before", Completion) if isinstance(request, ChatRequest) else ("before_embedding", list)
        )
        given = None
        for position, advisor in enumerate(self._advisors):
            self._entered = self._advisors[: position + 1]
            result = await self._run(advisor, hook, (type(request), answer), request)
            if isinstance(result, answer):
                given, self._answered_by = result, type(advisor).__name__
                self._advisors = self._advisors[:position]
                break
            request = result or request
        # An advisor may choose another tier or tighten a rule, but not lift one of the caller's.
        if self.context != self._callers_context:
            bound = self.context.within(self._callers_context)
            for field in fields(bound):
                setattr(self.context, field.name, getattr(bound, field.name))
        return request, given

    def own_plan(self, plan: Plan) -> Plan:
        """The plan, or one with no model if an advisor has answered. That call is recorded at no cost."""
        if self._answered_by is None:
            return plan
        entry = _entry(f"advisor:{self._answered_by}")
        return replace(
            plan,
            candidates=(Candidate(0, entry, entry.id, NO_OPTIONS, None, plan.policy, UNPROTECTED),),
            group=None,
        )

    async def before_attempt(self, attempt: ModelAttempt, request: RequestT) -> RequestT:
        """The request for this attempt's model."""
        for advisor in () if self._answered_by else self._advisors:
            changed = await self._run(advisor, "before_attempt", (type(request),), attempt)
            attempt.request = changed or attempt.request
            if attempt.refusal:
                break
        made = cast("RequestT", attempt.request)
        if len(getattr(made, "texts", ())) != len(getattr(request, "texts", ())):
            raise ConfigError("An advisor's before_attempt must keep the number of texts to embed.")
        return made

    async def before_send(
        self, attempt: ModelAttempt, sent: ChatRequest | EmbeddingRequest, egress: Egress
    ) -> None:
        for advisor in self._advisors:
            if isinstance(advisor, InnerAdvisor):
                await advisor.before_send(attempt, sent, egress)

    async def after_send(self, completion: Completion, attempt: ModelAttempt, egress: Egress) -> None:
        for advisor in self._advisors:
            if isinstance(advisor, InnerAdvisor):
                await advisor.after_send(completion, attempt, egress)

    def stream_filters(self, attempt: ModelAttempt) -> list[StreamFilter]:
        hooks = (getattr(advisor, "stream_filter", None) for advisor in reversed(self._advisors))
        return [made for hook in hooks if hook and (made := hook(attempt, self.context)) is not None]

    async def after_attempt(self, completion: Completion, attempt: ModelAttempt) -> Completion:
        return completion if self._answered_by else await self._leave("after_attempt", completion, attempt)

    async def after(self, result: T) -> T:
        """The reply or the embeddings as the advisors leave them. This ends the call for them."""
        if isinstance(result, Reply):
            messages, said = result.messages, (result.text, list(result.tool_calls))
            result = await self._leave("after", result)
            if result.messages is messages and (result.text, result.tool_calls) != said:
                # Else the next turn would carry what an advisor has taken out of this one.
                result.messages = (*messages[:-1], result.as_completion().message())
            if result.messages is not messages and (mark := messages[-1].protection) is not UNSET:
                result.messages = with_protection(result.messages, mark)
        else:
            result = await self._leave("after_embedding", result)
        self.end(None)
        return result

    def end(self, error: BaseException | None) -> None:
        """Tells the advisors once that the call has ended. It never waits, so it works in cancellation."""
        entered, self._entered = self._entered, ()
        for advisor in reversed(entered):
            if hook := getattr(advisor, "ended", None):
                try:
                    hook(error, self.context)
                except Exception:
                    log.exception("%s.ended failed", type(advisor).__name__)

    async def _leave(self, hook: str, value: T, *more: object) -> T:
        for advisor in reversed(self._advisors):
            value = await self._run(advisor, hook, (type(value),), value, *more) or value
        return value

    async def _run(self, advisor: object, hook: str, allowed: tuple[type, ...], *arguments: object) -> Any:
        if (method := getattr(advisor, hook, None)) is None:
            return None
        result = await run_inside(self.context, self.driver, self.deadline, method, *arguments, self.context)
        if result is not None and not isinstance(result, allowed):
            name, kinds = type(advisor).__name__, " or a ".join(kind.__name__ for kind in allowed)
            raise ConfigError(f"{name}.{hook} returned a {type(result).__name__}. Return None, or a {kinds}.")
        return result


async def run_inside(
    call: ExecutionContext,
    driver: Driver,
    deadline: Deadline,
    function: Callable[..., Any],
    *arguments: object,
) -> Any:
    """Runs the application's function, sync or async. The calls that it makes inherit this call's rules."""
    with applied(partial(_with_tiers_rules, call, current_context())):
        result = function(*arguments)
        if result is not None and inspect.isawaitable(result):
            return await driver.wait_for(result, deadline.timeout())
        return result


def _with_tiers_rules(call: ExecutionContext, around: ExecutionContext | None) -> ExecutionContext:
    """The block for an advisor's calls. The call may have no plan yet, so its context stands for its tier."""
    return replace(inside(call, around), outer=(*call.outer, replace(call, outer=())))


@lru_cache(64)
def _entry(name: str) -> ModelEntry:
    descriptor = ModelDescriptor(name, provider="advisor")
    return ModelEntry(id=name, descriptor=descriptor, name=name, rule="an advisor", bean=_IN_THIS_PROCESS)


STORED_ANSWER = _entry("advisor:stored")
"""Takes a model's place before the guards where an advisor has its answer: free, local and never down."""
