"""One attempt at a chat: its own request, and the checks that its answer must pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import structs

from registry.advisors.answers import STAND_IN
from registry.advisors.attempt import ModelAttempt
from registry.advisors.chain import AdvisedCall
from registry.core.errors import InvalidOutputError, TruncatedAnswerError
from registry.core.messages import Message
from registry.core.refusal import Refusal
from registry.core.reply import Completion, Reply, StreamEvent, TextDelta
from registry.execution.job import Exchange
from registry.execution.own_chat import BeanChat, GivenAnswer
from registry.execution.recorder import CallOutcome
from registry.execution.server_chat import Deltas, ServerChat
from registry.execution.stream_view import StreamView
from registry.health.routes import Route
from registry.selection.demand import ChatDemand
from registry.selection.plan import Plan

if TYPE_CHECKING:
    from registry.output.extraction import Found


class ChatWork(ChatDemand):
    """The job fills this in before the attempt, and reads its results after."""

    view: StreamView | None = None
    shows_tool_deltas = False
    output: Any = None
    given: Completion | None = None
    """An advisor's answer, which stands in for the model's."""
    rejected_options: frozenset[str] = frozenset()
    """Those that this model has refused in this call."""

    begun = False
    protocol_limit = 0
    """The token limit that the codec chose, where the protocol needs one."""
    completion: Completion
    found: Found | None = None
    wants_correction = False
    advised: ModelAttempt | None = None

    _advice: AdvisedCall | None = None
    _sent_limit: int | None = None

    async def advise(self, advice: AdvisedCall, plan: Plan, is_hedge: bool) -> None:
        self._advice, self.advised = advice, ModelAttempt(plan, self.candidate, self.request)
        self.advised.is_hedge = is_hedge
        await advice.before_attempt(self.advised)
        assert isinstance(self.advised.request, type(self.request))
        self.request = self.advised.request
        if self.advised.answer:
            self.given, self.stand_in = self.advised.answer, STAND_IN

    def refusal(self) -> Refusal | None:
        return (self.advised.refusal if self.advised else None) or super().refusal()

    def exchange(self, route: Route, under_budget: bool) -> Exchange:
        request, adjustments = self.bounded(route)
        self._sent_limit = request.options.max_tokens
        if self._advice and self.advised:
            adjustments += tuple(self.advised.adjustments)
            if self.view:
                self.view.filters = self._advice.stream_filters(self.advised)
        exchange: Exchange
        if self.given:
            exchange = GivenAnswer(self, self.given)
        elif route.link:
            exchange = ServerChat(self, request, route, route.link, under_budget)
        else:
            exchange = BeanChat(self, request, route.entry.bean)
        exchange.adjustments = adjustments
        return exchange

    def relay(self, deltas: Deltas) -> Sequence[StreamEvent]:
        self.begun = True
        return self.view.relay(deltas) if self.view else ()

    async def accept(self, completion: Completion, unseen: Deltas) -> Sequence[StreamEvent]:
        view = self.view
        is_empty = not completion.tool_calls and not completion.text.strip()
        last = view.last_deltas(completion, unseen) if view else ()
        if self._advice and self.advised:
            completion = await self._advice.after_attempt(completion, self.advised)
        is_cut = completion.finish_reason == "length"
        if view and view.trimmer:
            if rest := view.trimmer.finish(is_cut, bool(completion.tool_calls)):
                last = [*last, TextDelta(rest)]
            completion = structs.replace(completion, text=view.trimmer.text)
        if is_cut:
            self._check_cut(completion, is_empty)
        try:
            self._check(completion, is_empty)
            if view and view.bare_json:
                parsed = self.found.parsed if self.found else None
                last = [*last, *view.bare_json.rest(completion.text, parsed, bool(completion.tool_calls))]
        except InvalidOutputError as error:
            error.raw_answer = completion.text
            raise
        self.completion = completion
        return view.shown([*last, *completion.tool_calls]) if view else ()

    def reply(self, messages: Sequence[Message], outcome: CallOutcome) -> Reply[Any]:
        """`messages` are the caller's own: what an advisor adds would else pile up with each turn."""
        completion, found, last = self.completion, self.found, outcome.attempts[-1]
        return Reply(
            text=completion.text,
            reasoning=completion.reasoning,
            tool_calls=list(completion.tool_calls),
            finish_reason=completion.finish_reason,
            model_id=last.model_id,
            usage=last.usage,
            cost=outcome.cost,
            attempts=outcome.attempts,
            metadata=outcome.metadata,
            request_id=outcome.request_id,
            output=found.value if found else None,
            output_source=found.source if found else None,
            messages=(*messages, completion.message()),
            annotations=completion.annotations,
            logprobs=completion.logprobs,
        )

    def _check(self, completion: Completion, is_empty: bool) -> None:
        if completion.tool_calls:
            self.request.check_calls(completion.tool_calls)
        elif self.output is not None:
            from registry.output.extraction import find_json

            self.wants_correction = True
            self.found = find_json(completion.text, self.output, completion.reasoning)
        # After tool results, a model may have nothing more to say. A stored answer is held to the same rule.
        elif is_empty and (self.stand_in or not self.given) and self.request.messages[-1].role != "tool":
            raise InvalidOutputError(
                "the answer has reasoning, but no text" if completion.reasoning else "the answer has no text"
            )

    def _check_cut(self, completion: Completion, is_empty: bool) -> None:
        """Cut text is a reply where the limit was the user's or the model's. Any other cut is an error."""
        limit, used = self._sent_limit, completion.usage
        cut = "cut the answer off" + (" before it had any text" if is_empty else "")
        # One that stopped far short of the codec's limit was cut by the server's own.
        stopped_short = used and not used.estimated and used.output_tokens < self.protocol_limit // 2
        if self.limit and self.limit.may_cut:
            why = f"the limit of {limit} tokens, which modelreg set to keep within the budget, {cut}"
            why += "; set max_tokens to allow a longer one" if self.limit.could_be_higher else ""
        elif self.protocol_limit and not stopped_short:
            why = f"the token limit that modelreg chose for this protocol {cut}; set max_tokens"
        elif not is_empty and self.output is None:
            return
        elif limit is None:
            why = f"the server's own token limit or context window {cut}; set max_tokens, or ask for less"
        elif limit == self.request.options.max_tokens:
            why = f"the token limit {cut}; raise max_tokens above {limit}"
        else:
            why = f"the model's limit of {limit} tokens {cut}; ask for less"
        error = TruncatedAnswerError(why)
        error.partial_text = completion.text
        raise error
