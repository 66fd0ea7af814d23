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
from registry.models.entry import ModelEntry
from registry.selection.demand import ChatDemand
from registry.selection.plan import Plan

if TYPE_CHECKING:
    from registry.output.extraction import Found


class ChatWork(ChatDemand):
    """The job fills this in before the attempt, and reads its results after."""

    view: StreamView | None = None
    streams = False
    shows_tool_deltas = False
    output: Any = None
    given: Completion | None = None
    """An advisor's answer, which stands in for the model's."""
    stand_in: ModelEntry | None = None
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
        request, adjustments = self.bounded(route, under_budget)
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
        view, is_empty = self.view, not completion.tool_calls and not completion.text.strip()
        last = view.last_deltas(completion, unseen) if view else ()
        if self._advice and self.advised:
            completion = await self._advice.after_attempt(completion, self.advised)
        is_cut = completion.finish_reason == "length"
        if (
            (used := completion.usage)
            and not used.estimated
            and used.output_tokens < self.protocol_limit // 2
        ):
            self.protocol_limit = 0  # It stopped far short of that limit, so the server's own one cut it.
        if view and view.trimmer:
            last = [*last, *([TextDelta(rest)] if (rest := view.trimmer.finish(is_cut)) else ())]
            completion = structs.replace(completion, text=view.trimmer.text)
        if is_cut and (is_empty or self.own_limit or self.protocol_limit or self.output is not None):
            raise self._truncated(completion, is_empty)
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
            completion.text,
            completion.reasoning,
            list(completion.tool_calls),
            completion.finish_reason,
            last.model_id,
            last.usage,
            outcome.cost,
            outcome.attempts,
            outcome.metadata,
            outcome.request_id,
            found.value if found else None,
            found.source if found else None,
            (*messages, completion.message()),
            completion.annotations,
            completion.logprobs,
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

    def _truncated(self, completion: Completion, is_empty: bool) -> TruncatedAnswerError:
        limit, cut = self._sent_limit, "cut the answer off" + (" before it had any text" if is_empty else "")
        if self.own_limit:
            why = f"the limit of {limit} tokens, which modelreg set to keep within the budget, {cut}"
        elif self.protocol_limit:
            why = f"the token limit that modelreg chose for this protocol {cut}; set max_tokens"
        elif limit is None:
            why = f"the server's own token limit or context window {cut}; set max_tokens, or ask for less"
        elif limit == self.request.options.max_tokens:
            why = f"the token limit {cut}; raise max_tokens above {limit}"
        else:
            why = f"the model's limit of {limit} tokens {cut}; ask for less"
        error = TruncatedAnswerError(why)
        error.partial_text = completion.text
        return error
