"""One attempt at a chat: its own request, and its own reading of the answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import json, structs

from registry.advisors.answers import STAND_IN
from registry.advisors.attempt import ModelAttempt
from registry.advisors.chain import AdvisedCall, StreamFilter
from registry.core.refusal import Refusal
from registry.core.reply import Completion, Delta, Restart, StreamEvent, TextDelta, ToolCallDelta
from registry.core.request import ChatRequest
from registry.execution.continuation import OverlapTrimmer, continuation_messages
from registry.execution.job import Exchange
from registry.execution.own_chat import BeanChat, GivenAnswer
from registry.execution.server_chat import Deltas, ServerChat
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.selection.demand import ChatDemand
from registry.selection.plan import Plan

if TYPE_CHECKING:
    from registry.output.extraction import Extracted


class ChatWork(ChatDemand):
    """The job fills this in before the attempt, and reads its results after."""

    streams = False
    shows_events = False
    shows_tool_deltas = False
    output: Any = None
    given: Completion | None = None
    """An advisor's answer, which stands in for the model's."""
    stand_in: ModelEntry | None = None
    restart: Restart | None = None
    """To go before this attempt's first events."""

    completion: Completion
    extracted: Extracted[Any] | None = None
    rejected: str | None = None
    """An answer that was whole, but not the JSON that was asked for."""
    advised: ModelAttempt | None = None

    _advice: AdvisedCall | None = None
    _filters: Sequence[StreamFilter] = ()
    _trimmer: OverlapTrimmer | None = None
    _calls_begun: frozenset[int] = frozenset()

    def continue_from(self, shown: str, prefill: bool) -> None:
        self._trimmer, self._text = OverlapTrimmer(shown), [shown]
        messages = (*self.request.messages, *continuation_messages(shown, prefill))
        self.request = structs.replace(self.request, messages=messages)

    async def advise(self, advice: AdvisedCall, plan: Plan) -> None:
        self._advice, self.advised = advice, ModelAttempt(plan, self.candidate, self.request)
        await advice.before_attempt(self.advised)
        assert isinstance(self.advised.request, ChatRequest)
        self.request = self.advised.request
        if self.advised.answer:
            self.given, self.stand_in = self.advised.answer, STAND_IN

    def refusal(self) -> Refusal | None:
        return (self.advised.refusal if self.advised else None) or super().refusal()

    def exchange(self, route: Route, under_budget: bool) -> Exchange:
        request, adjustments = self.bounded(route, under_budget)
        if self._advice and self.advised:
            adjustments += tuple(self.advised.adjustments)
            self._filters = self._advice.stream_filters(self.advised) if self.streams else ()
        exchange: Exchange
        if self.given:
            exchange = GivenAnswer(self, self.given)
        elif route.link:
            exchange = ServerChat(self, request, route, route.link, under_budget)
        else:
            exchange = BeanChat(self, request, route.entry.bean)
        exchange.adjustments = adjustments
        return exchange

    def relay(self, deltas: Deltas, last: bool = False) -> Sequence[StreamEvent]:
        if self.shows_tool_deltas:
            self._calls_begun |= {delta.index for delta in deltas if type(delta) is ToolCallDelta}
        for each in self._filters:
            deltas = [*(new for delta in deltas for new in each.feed(delta)), *(each.flush() if last else ())]
        if not self.shows_events:
            deltas = [delta for delta in deltas if type(delta) is TextDelta]
        if self._trimmer:
            deltas = self._trimmed(self._trimmer, deltas, last)
        # The old text is only taken back once there is something to put in its place.
        if (restart := self.restart) and (deltas or last):
            self.restart = None
            return (restart, *deltas)
        return deltas

    async def accept(self, completion: Completion, unseen: Deltas) -> Sequence[StreamEvent]:
        if self.shows_tool_deltas:
            unseen = [*unseen, *self._whole_calls(completion, unseen)]
        if self._advice and self.advised:
            completion = await self._advice.after_attempt(completion, self.advised)
        if self.output is not None:
            from registry.output.structured import read_output

            self.rejected = None if completion.finish_reason == "length" else completion.text
            self.extracted, self.rejected = read_output(completion, self.output), None
        self.completion = completion
        if not self.streams:
            return ()
        events = self.relay(unseen, last=True)
        if self._trimmer:
            self.completion = structs.replace(completion, text="".join(self._text))
        return [*events, *completion.tool_calls]

    def _trimmed(self, trimmer: OverlapTrimmer, deltas: Deltas, last: bool) -> Deltas:
        kept = [TextDelta(trimmer.feed(each.text)) if type(each) is TextDelta else each for each in deltas]
        if last:
            kept.append(TextDelta(trimmer.flush()))
        self._text += [each.text for each in kept if type(each) is TextDelta]
        return [each for each in kept if each != TextDelta("")]

    def _whole_calls(self, completion: Completion, unseen: Deltas) -> list[Delta]:
        """One delta for each call that came in one piece, so that a caller can rely on deltas alone."""
        begun = self._calls_begun | {delta.index for delta in unseen if type(delta) is ToolCallDelta}
        return [
            ToolCallDelta(index, call.id, call.name, json.encode(call.arguments).decode())
            for index, call in enumerate(completion.tool_calls)
            if index not in begun
        ]
