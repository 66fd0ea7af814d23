"""What a caller who streams is shown of one attempt's answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, json

from registry.advisors.chain import StreamFilter
from registry.core.reply import Completion, Delta, Restart, StreamEvent, TextDelta, ToolCallDelta
from registry.execution.continuation import OverlapTrimmer

if TYPE_CHECKING:
    from registry.output.streamed import BareJson


class Reading(Struct, frozen=True):
    """How the caller reads a stream. By default it is plain text, which cannot be taken back."""

    events: bool = False
    tool_deltas: bool = False
    bare_json: bool = False
    partials: bool = False


class StreamView:
    """Passes one attempt's deltas through the advisors' filters, and keeps those that the caller reads."""

    filters: Sequence[StreamFilter] = ()
    bare_json: BareJson | None = None
    trimmer: OverlapTrimmer | None = None
    restart: Restart | None = None
    """To go before this attempt's first events."""
    held: list[StreamEvent] | None = None
    """Gathers the events of an answer that may not be shown until it has been judged."""

    _calls_begun: frozenset[int] = frozenset()

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def relay(self, deltas: Sequence[Delta]) -> Sequence[StreamEvent]:
        deltas = self._kept(deltas, last=False)
        return self.shown(deltas) if deltas else ()

    def last_deltas(self, completion: Completion, unseen: Sequence[Delta]) -> Sequence[Delta]:
        if self._reading.tool_deltas:
            unseen = [*unseen, *self._whole_calls(completion, unseen)]
        return self._kept(unseen, last=True)

    def shown(self, events: Sequence[StreamEvent]) -> Sequence[StreamEvent]:
        # The old text is only taken back once there is something to put in its place.
        if restart := self.restart:
            self.restart, events = None, (restart, *events)
        if self.held is None:
            return events
        self.held += events
        return ()

    def _kept(self, deltas: Sequence[Delta], last: bool) -> Sequence[Delta]:
        for delta in deltas:
            if type(delta) is ToolCallDelta:
                self._calls_begun |= {delta.index}
        for each in self.filters:
            deltas = [*(new for delta in deltas for new in each.feed(delta)), *(each.flush() if last else ())]
        if bare_json := self.bare_json:
            deltas = [new for delta in deltas for new in bare_json.feed(delta)]
        if not self._reading.events:
            deltas = [delta for delta in deltas if type(delta) is TextDelta]
        if trimmer := self.trimmer:
            kept = [
                TextDelta(trimmer.feed(each.text)) if type(each) is TextDelta else each for each in deltas
            ]
            deltas = [each for each in kept if each != TextDelta("")]
        return deltas

    def _whole_calls(self, completion: Completion, unseen: Sequence[Delta]) -> list[Delta]:
        """One delta for each call that came in one piece, so that a caller can rely on deltas alone."""
        begun = self._calls_begun | {delta.index for delta in unseen if type(delta) is ToolCallDelta}
        return [
            ToolCallDelta(index, call.id, call.name, json.encode(call.arguments).decode())
            for index, call in enumerate(completion.tool_calls)
            if index not in begun
        ]
