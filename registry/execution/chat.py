"""A chat: the request that each model gets, the checks of its answer, and escalation."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import UNSET, Struct, field, structs

from registry.advisors.chain import STORED_ANSWER
from registry.budget.answer_limit import AnswerLimit
from registry.budget.queues import Waiter
from registry.core.descriptors import NO_OPTIONS
from registry.core.errors import (
    BadRequestError,
    InvalidOutputError,
    ProviderError,
    RegistryError,
    TruncatedAnswerError,
)
from registry.core.ledger import Attempt
from registry.core.messages import Message, with_protection
from registry.core.money import to_usd
from registry.core.ports import LATER
from registry.core.reply import Completion, Delta, Reply, StreamEvent
from registry.core.request import ChatRequest
from registry.execution.attempt import CallAttempt
from registry.execution.call import Call, total_nanos
from registry.execution.review import AnswerReview, Objection
from registry.execution.schedule import Schedule
from registry.execution.stream_view import StreamView
from registry.privacy.egress import with_token_limit
from registry.providers.common.schemas import forces_tool
from registry.selection.guards import Demand
from registry.selection.plan import Candidate, Plan
from registry.upstream.exchange import ChatExchange, ServerChat
from registry.upstream.own_models import OwnChat

if TYPE_CHECKING:
    from registry.output.extraction import Found


class _Changes(Struct, frozen=True):
    """How one candidate's request is changed, after what its earlier attempts have shown."""

    limit: AnswerLimit | None = None
    max_tokens: int | None = None
    """In place of the caller's, which the server has refused as too large."""
    rejected_options: frozenset[str] = frozenset()
    correction: tuple[Message, ...] = ()
    """Its answer that was not the JSON asked for, and what was wrong with it."""


_NO_CHANGES = _Changes()


class ChatAttempt(CallAttempt[ChatRequest]):
    """One try of a chat. Its call sets the first group of fields, and reads the second."""

    output: Any = None
    given: Completion | None = None
    """An advisor's answer, which stands in for the model's."""
    changes: _Changes = _NO_CHANGES
    too_small: int = 0
    """The largest context window that has refused this request."""
    view: StreamView | None = None
    belongs_to: str | None = None
    """Another model, which has begun this answer and alone may finish it."""

    completion: Completion | None = None
    found: Found | None = None
    is_stored: bool = False
    """An advisor gave an earlier answer of this model, which was then not asked."""
    wants_correction: bool = False

    _exchange: ChatExchange = LATER

    def fitting_limit(self, error: ProviderError) -> int | None:
        return self.admission.bill.fitting_limit(error, self._outbound.request.options.max_tokens)

    def so_far(self) -> Completion:
        return self._exchange.so_far()

    def _demand(self) -> Demand:
        if self.advised and self.advised.answer:
            self.given, self.is_stored = self.advised.answer, True
        return Demand(
            self.plan,
            self.candidate,
            self._call.context,
            self._outbound.request,
            self._call.scope,
            STORED_ANSWER if self.is_stored else None,
            self.view is not None,
            self.too_small,
            self.belongs_to,
            self.changes.limit and copy(self.changes.limit),
        )

    def _open(self) -> ChatExchange:
        call, outbound, view = self._call, self._outbound, self.view
        route, lease, bill = self.admission.route, self.admission.lease, self.admission.bill
        has_limit = bill.limit or outbound.request.options.max_tokens
        if has_limit and (lower := bill.token_limit(self.changes.max_tokens)):
            self._outbound = outbound = with_token_limit(outbound, lower[0])
            self._adjustments = (f"set max_tokens to {lower[0]}, {lower[1]}", *self._adjustments)
        if view:
            view.filters = [outbound.masked.restorer] if outbound.masked and outbound.masked.restorer else []
            view.filters += call.advice.stream_filters(self.advised) if call.advice and self.advised else ()
        driver, streams, under_budget = call.services.driver, view is not None, bool(bill.caps)
        if self.given or route.link is None:
            return OwnChat(outbound, driver, self._timer, under_budget, streams, self.given)
        return ServerChat(
            outbound,
            route,
            route.link,
            lease.position,
            driver,
            self._timer,
            under_budget,
            bill.max_price() if under_budget else None,
            streams=streams,
            tool_deltas=view is not None and view.reading.tool_deltas,
            rejected_options=self.changes.rejected_options,
        )

    async def _read(self) -> Sequence[StreamEvent] | None:
        if self.completion:
            return None
        exchange, view, advice = self._exchange, self.view, self._call.advice
        while (deltas := await exchange.read()) and exchange.completion is None:
            self.begun = True
            if view and (events := view.relay(deltas)):
                return events
        completion, masked = exchange.completion, self._outbound.masked
        assert completion is not None
        if self.request.tools and completion.finish_reason == "stop" and forces_tool(self.request):
            from registry.output.structured import as_required_call

            if not completion.tool_calls and (called := as_required_call(completion, self._outbound.request)):
                completion, self._adjustments = called, (*self._adjustments, "read the text as a tool call")
        is_empty = not completion.tool_calls and not completion.text.strip()
        last: Sequence[Delta] = view.last_deltas(completion, deltas) if view else ()

        if advice and self.advised:
            await advice.after_send(completion, self.advised, self._call.egress)
        if masked and masked.restorer:
            completion = masked.restorer.completion(completion)
        if advice and self.advised:
            completion = await advice.after_attempt(completion, self.advised)

        if view:
            completion, last = view.joined(completion, last)
        if completion.finish_reason == "length":
            self._check_cut(completion, is_empty)
        try:
            if self.request.tools or completion.tool_calls or self.output is not None or is_empty:
                await self._check(completion, is_empty)
            events = view.ending(completion, last, self.found.parsed if self.found else None) if view else ()
        except InvalidOutputError as error:
            error.raw_answer = completion.text
            raise
        self.completion = completion
        return events or None

    async def _check(self, completion: Completion, is_empty: bool) -> None:
        if completion.tool_calls:
            self.request.check_calls(completion.tool_calls)
        elif forces_tool(self.request) and (self.is_stored or not self.given):
            # Another model is likelier to obey, so only the last one is asked twice.
            self.wants_correction = all(
                c.refusal for c in self.plan.candidates[self.candidate.position + 1 :]
            )
            raise InvalidOutputError("the answer has no tool call, though tool_choice requires one")
        elif self.output is not None:
            from registry.output.extraction import find_json
            from registry.output.output_types import output_type

            self.wants_correction = True
            text, reasoning = completion.text, completion.reasoning
            find = partial(find_json, text, self.output, reasoning, not self.changes.correction)
            is_quick = output_type(self.output).is_quick(len(text) + len(reasoning))
            self.found = find() if is_quick else await self._call.services.driver.call(find)
        # After tool results, a model may have nothing more to say. A stored answer is held to the same rule.
        elif is_empty and (self.is_stored or not self.given) and self.request.messages[-1].role != "tool":
            raise InvalidOutputError(
                "the answer has reasoning, but no text" if completion.reasoning else "the answer has no text"
            )

    def _check_cut(self, completion: Completion, is_empty: bool) -> None:
        """Raises for a cut answer, unless it is plain text that the user's or the model's limit has cut."""
        sent, used = self._outbound.request.options.max_tokens, completion.usage
        ours, of_protocol = self.admission.bill.limit, self._exchange.protocol_limit
        cut = "cut the answer off" + (" before it had any text" if is_empty else "")
        # One that stopped far short of the codec's limit was cut by the server's own.
        stopped_short = used and not used.estimated and used.output_tokens < of_protocol // 2
        if ours and ours.may_cut:
            why = f"the limit of {sent} tokens, which modelreg set to keep within the budget, {cut}"
            why += "; set max_tokens to allow a longer one" if ours.could_be_higher else ""
        elif of_protocol and not stopped_short:
            why = f"the token limit that modelreg chose for this protocol {cut}; set max_tokens"
        elif not is_empty and self.output is None:
            return
        elif sent is None:
            why = f"the server's own token limit or context window {cut}; set max_tokens, or ask for less"
        elif sent == self.request.options.max_tokens:
            why = f"the token limit {cut}; raise max_tokens above {sent}"
        else:
            why = f"the model's limit of {sent} tokens {cut}; ask for less"
        error = TruncatedAnswerError(why)
        error.partial_text = completion.text
        raise error


class ChatCall(Call[ChatRequest, ChatAttempt, Reply[Any]]):
    """A chat whose caller waits for the whole answer."""

    operation = "chat"

    _changes: dict[Candidate, _Changes] = field(default_factory=dict)
    _too_small: int = 0
    _unusable: InvalidOutputError | None = None
    """The last failure that came with an answer, cut or whole."""
    _review: AnswerReview | None = None

    def _prepare(self, plan: Plan, candidate: Candidate) -> ChatAttempt:
        request = self._request
        if candidate.options is not NO_OPTIONS:
            request = structs.replace(request, options=candidate.options.merged(request.options))
        attempt = ChatAttempt(self._setup, plan, candidate, request)
        attempt.output, attempt.given, attempt.too_small = self.output, self._given, self._too_small
        if self._changes and (changes := self._changes.get(candidate)):
            attempt.changes = changes
            attempt.request = structs.replace(request, messages=request.messages + changes.correction)
        if self.accept or (plan.tier and plan.tier.settings.escalate and not self._given):
            self._review = self._review or AnswerReview(self._setup, self.accept, self.asked)
            self._is_reviewed = True
        if self._review and self._review.needs_confidence(plan, candidate):
            options = structs.replace(request.options, logprobs=True)
            attempt.request = structs.replace(attempt.request, options=options)
        return attempt

    def _answered(self, attempt: ChatAttempt, record: Attempt) -> Reply[Any]:
        assert attempt.completion is not None
        self._shown, self._finish_reason = attempt, attempt.completion.finish_reason
        self._attempted(record)
        call, metadata = self._record(attempt.candidate, None)
        return self._reply(attempt, call.attempts, call.cost_nanos, metadata)

    def _reply(
        self, attempt: ChatAttempt, attempts: tuple[Attempt, ...], nanos: int | None, metadata: dict[str, Any]
    ) -> Reply[Any]:
        completion, found = attempt.completion, attempt.found
        assert completion is not None
        # The caller's own messages: what an advisor adds would else pile up with each turn.
        messages, mark = (*self.asked.messages, completion.message()), self.protection
        return Reply(
            text=completion.text,
            reasoning=completion.reasoning,
            tool_calls=list(completion.tool_calls),
            finish_reason=completion.finish_reason,
            model_id=attempts[-1].model_id,
            usage=attempts[-1].usage,
            cost=None if nanos is None else to_usd(nanos),
            attempts=attempts,
            metadata=metadata,
            request_id=self._request_id,
            output=found.value if found else None,
            output_source=found.source if found else None,
            messages=messages
            if mark is UNSET and self._request is self.asked
            else with_protection(messages, mark),
            annotations=completion.annotations,
            logprobs=completion.logprobs,
        )

    def _may_hedge(self, attempt: ChatAttempt) -> bool:
        return self._shown is None and attempt.given is None

    def _retries(self, attempt: ChatAttempt, error: ProviderError) -> bool:
        changes = self._changes.get(attempt.candidate, _NO_CHANGES)
        ours, rejected = attempt.admission.bill.limit, attempt.changes.rejected_options
        if ours and (limit := ours.after(error, attempt.admission.route)):
            self._changes[attempt.candidate] = structs.replace(changes, limit=limit)
            return True
        if tokens := attempt.fitting_limit(error):
            self._changes[attempt.candidate] = structs.replace(changes, max_tokens=tokens)
            return True
        if isinstance(error, BadRequestError) and (option := error.rejected_option):
            self._changes[attempt.candidate] = structs.replace(changes, rejected_options=rejected | {option})
            was_set = getattr(attempt.request.options, option, None) is not None
            return (was_set or option in ("max_tokens", "thoughts", "store")) and option not in rejected
        if attempt.wants_correction and isinstance(error, InvalidOutputError):
            from registry.output.structured import correction

            if not (self._given or changes.correction):
                turns = correction(error, forces_tool(attempt.request))
                self._changes[attempt.candidate] = structs.replace(changes, correction=turns)
                return True
        return self._is_yet_to_ask(attempt)

    def _is_yet_to_ask(self, attempt: ChatAttempt) -> bool:
        """True if the answer that would not do was a stored one, so that the model still gets its turn."""
        earlier = self._schedule.failures.get(attempt.candidate)
        return attempt.is_stored and not (earlier and earlier.count)

    def _recover(self, attempt: ChatAttempt, error: ProviderError) -> bool:
        if (
            error.error_kind == "context_length"
            and not self._schedule.failures[attempt.candidate].retries_now
        ):
            window = attempt.candidate.entry.descriptor.capabilities.context_window
            self._too_small = max(self._too_small, window or 0)
        if isinstance(error, InvalidOutputError) and (error.partial_text or error.raw_answer is not None):
            self._unusable = error
        return True

    def _with_partial_answer(self, error: RegistryError) -> RegistryError:
        if self._review and self._review.set_aside is not None:
            error.raw_answer = self._review.set_aside
        if unusable := self._unusable:
            error.partial_text = unusable.partial_text
            error.raw_answer = error.raw_answer if unusable.raw_answer is None else unusable.raw_answer
        return error

    async def _passes_review(self, attempt: ChatAttempt, record: Attempt) -> bool:
        assert self._review is not None
        attempts = (*self._attempts, record)
        try:
            reply = self._reply(attempt, attempts, total_nanos(attempts), self.metadata)
            objection = await self._review.objection(attempt.plan, attempt.candidate, reply)
            self._notes |= self._review.notes
            if objection and await self._escalate(attempt.candidate, record, objection):
                return False
        except BaseException:
            self._attempted(record)
            raise
        if not (objection and objection.refused):
            return True
        self._last_error = error = InvalidOutputError(objection.reason)
        self._attempted(structs.replace(record, error_kind=error.error_kind, error=objection.reason))
        self._schedule.failed(attempt.candidate, error, attempt.admission.lease, self._is_yet_to_ask(attempt))
        return False

    async def _escalate(self, weaker: Candidate, record: Attempt, objection: Objection) -> bool:
        """Moves the call to the stronger tier, unless there is none that this request may use."""
        if objection.stronger is None:
            return False
        services, ends_at = self._services, self._setup.deadline.at
        schedule = Schedule(
            objection.stronger,
            services.clock,
            services.guards.queues,
            Waiter(self._context, ends_at, ends_at),
        )
        turns = schedule.turns({})
        self._notes["escalationReason"] = objection.reason
        attempt = None if schedule.ruled_out(weaker) else await self._next_attempt(schedule, turns)
        self._count("escalations" if attempt else "escalations_refused")
        if attempt is None and (why := schedule.ruled_out(weaker)):
            self._notes["escalationRefused"] = why
            return False
        self._notes["escalatedFrom"] = weaker.entry.id
        self._attempted(structs.replace(record, error_kind="escalated", error=objection.reason))
        self._escalated_from = tuple(self.metadata["modelSelectionCandidates"])
        self._note_refusals()
        self._schedule, self._turns, self._chosen, self._last_error = schedule, turns, None, None
        if attempt:
            self._turn_to(attempt)
        return True
