"""A streamed chat: what its caller has seen, and so how the call can go on after a failure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from registry.core.errors import InvalidOutputError, ProviderError, RegistryError, StreamInterruptedError
from registry.core.messages import Message
from registry.core.reply import Restart, StreamEvent, TextDelta, ToolCallDelta
from registry.core.request import ChatRequest
from registry.execution.chat_job import ChatJob
from registry.execution.chat_work import ChatWork
from registry.execution.continuation import OverlapTrimmer, continuation_messages
from registry.execution.stream_view import Reading, StreamView
from registry.health.routes import Routes
from registry.selection.plan import CallPolicy, Plan


class StreamJob(ChatJob):
    """Once some of an answer has been shown, another attempt must restart it or continue it."""

    operation = "stream"
    reading = Reading()

    _restart: Restart | None = None
    """To be shown before the next answer."""
    _continues = False
    _showed_a_call = False
    _broke_off = False

    def __init__(self, request: ChatRequest, output: Any, routes: Routes) -> None:
        super().__init__(request, output)
        self._routes = routes
        self._text: list[str] = []

    def deliver(self, work: ChatWork, events: Sequence[StreamEvent]) -> None:
        self.shown = work
        if type(events[0]) is Restart:
            self._restart, self._text, self._showed_a_call = None, [], False
            self._notes["streamRestarts"] = self._notes.get("streamRestarts", 0) + 1
        for event in events:
            if type(event) is TextDelta:
                self._text.append(event.text)
            elif type(event) is ToolCallDelta:
                self._showed_a_call = True

    def ended_early(self, work: ChatWork, error: ProviderError | None) -> None:
        if work is not self.shown:
            return
        if isinstance(error, InvalidOutputError):
            # An answer that came to its end did not break off, however little it is worth.
            has_shown = self._showed_a_call or any(map(str.strip, self._text))
            self._broke_off = has_shown and error.raw_answer is None
        else:
            self._broke_off = True
        if self._broke_off:
            self.count("cut_streams")

    def recover(self, work: ChatWork, error: ProviderError, policy: CallPolicy) -> bool:
        super().recover(work, error, policy)
        if self.shown is None:
            return True
        text, model = "".join(self._text), work.candidate.entry.id
        outgrew = work.limit is not None and work.limit.was_outgrown(error)
        if self._may_restart(policy, outgrew):
            self._restart = self._restart or Restart(f"{model}: {error.error_kind}", error.error_kind)
            return True
        if not (self._broke_off or text.strip() or self._showed_a_call):
            return True
        is_garbled = isinstance(error, InvalidOutputError) and not error.retryable and work is self.shown
        if is_garbled or not self._may_continue(policy, outgrew):
            return False
        if text.strip():
            self._continues = True
            seams = self._notes.setdefault("streamSeams", [])
            if not seams or seams[-1]["offset"] != len(text):
                seams.append({"offset": len(text), "modelId": model, "cause": error.error_kind})
        return True

    def final_error(self, error: RegistryError) -> RegistryError:
        if not self._broke_off or error.error_kind == "content_filter":
            return super().final_error(error)
        interrupted = StreamInterruptedError(f"The stream broke off, so its text is incomplete. {error}")
        interrupted.error_kind, interrupted.retry_after = error.error_kind, error.retry_after
        interrupted.partial_text = "".join(self._text)
        return interrupted

    def _may_restart(self, policy: CallPolicy, outgrew: bool) -> bool:
        """`outgrew`: only the limit that we chose has cut the answer, which is no outage to opt in for."""
        if policy.stream_recovery == "restart":
            return self.reading.events or self.reading.partials
        # Each partial value replaces the one before, so a corrected or longer answer can simply follow.
        return self.reading.partials and (outgrew or not self._broke_off)

    def _may_continue(self, policy: CallPolicy, outgrew: bool) -> bool:
        """Never within JSON or a tool call. Beside tools, only the model that began the text goes on."""
        if self._showed_a_call or (self._text and self.request.output):
            return False
        return outgrew or (policy.stream_recovery == "continue" and not (self._text and self.request.tools))

    def _set_up(self, work: ChatWork, plan: Plan) -> tuple[Message, ...]:
        work.streams, work.shows_tool_deltas = True, self.reading.tool_deltas
        work.view = view = StreamView(self.reading)
        view.restart = self._restart
        if self.reading.bare_json and self.request.output:
            from registry.output.streamed import BareJson

            view.bare_json = BareJson(self.request.output)
        if not (self._continues and self.shown):
            return ()
        any_model_may = plan.policy.stream_recovery == "continue" and not self.request.tools
        if not (any_model_may or work.candidate is self.shown.candidate):
            work.belongs_to = self.shown.candidate.entry.id
        text, route = "".join(self._text), self._routes.of(work.candidate.entry)
        view.trimmer = OverlapTrimmer(text)
        return continuation_messages(
            text, bool(route.link and route.link.codec.accepts_prefill(route.target))
        )
