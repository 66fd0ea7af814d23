"""A chat as the attempt loop sees it: what the caller has seen, and what earlier attempts have shown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from registry.advisors.chain import AdvisedCall
from registry.core.errors import BadRequestError, ProviderError, RegistryError, StreamInterruptedError
from registry.core.messages import Message
from registry.core.reply import Completion, Restart, StreamEvent, TextDelta, ToolCallDelta
from registry.core.request import ChatRequest
from registry.execution.chat_work import ChatWork
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.selection.plan import CallPolicy, Candidate, Plan


class ChatJob:
    """One chat call's state between its attempts."""

    shows_events = False
    """The caller sees reasoning and can start again; one who iterates over plain text can do neither."""
    shows_tool_deltas = False
    advice: AdvisedCall | None = None
    given: Completion | None = None
    finish_reason: str | None = None
    shown: ChatWork | None = None
    """The attempt that the caller has last heard from, and in the end the one that answered."""

    _restart: Restart | None = None
    _continues = False
    _showed_a_call = False
    _too_small = 0

    def __init__(
        self,
        request: ChatRequest,
        route_of: Callable[[ModelEntry], Route],
        output: Any = None,
        streams: bool = False,
    ) -> None:
        self.request = request
        self.operation = "stream" if streams else "chat"
        self.counts: dict[str, int] = {}
        self._route_of = route_of
        self._output = output
        self._streams = streams
        self._notes: dict[str, Any] = {}
        self._text: list[str] = []
        self._corrections: dict[Candidate, tuple[Message, ...]] = {}

    @property
    def notes(self) -> dict[str, Any]:
        advised = self.shown.advised if self.shown else None
        return self._notes | advised.metadata if advised else self._notes

    async def prepare(self, plan: Plan, candidate: Candidate) -> ChatWork:
        request = self.request
        if correction := self._corrections.get(candidate):
            request = structs.replace(request, messages=(*request.messages, *correction))
        work = ChatWork(candidate, request)
        if candidate.refusal:
            return work
        work.output, work.given, work.too_small = self._output, self.given, self._too_small
        if self._streams:
            work.streams = work.outlasts_timeout = True
            work.shows_events, work.shows_tool_deltas = self.shows_events, self.shows_tool_deltas
            work.restart = self._restart
        if self._continues:
            route = self._route_of(candidate.entry)
            prefill = route.link is not None and route.link.codec.accepts_prefill(route.target)
            work.continue_from("".join(self._text), prefill)
        if self.advice:
            await work.advise(self.advice, plan)
        return work

    def deliver(self, work: ChatWork, events: Sequence[StreamEvent]) -> None:
        self.shown = work
        if type(events[0]) is Restart:
            self._restart, self._text, self._showed_a_call = None, [], False
            self._notes["streamRestarts"] = self._notes.get("streamRestarts", 0) + 1
        self._text += [event.text for event in events if type(event) is TextDelta]
        if self.shows_tool_deltas and any(type(event) is ToolCallDelta for event in events):
            self._showed_a_call = True

    def answered(self, work: ChatWork) -> None:
        self.shown, self.finish_reason = work, work.completion.finish_reason

    def can_mend(self, work: ChatWork, error: ProviderError, route: Route) -> bool:
        if isinstance(error, BadRequestError) and (option := error.rejected_option):
            was_set = getattr(work.request.options, option, None) is not None
            return (was_set or option == "max_tokens") and route.learn_rejected(option)
        if work.rejected is None or self.given or work.candidate in self._corrections:
            return False
        from registry.output.structured import correction

        self._corrections[work.candidate] = correction(work.rejected, error)
        return True

    def recover(self, work: ChatWork, error: ProviderError, policy: CallPolicy) -> bool:
        entry = work.candidate.entry
        if error.error_kind == "context_length":
            self._too_small = max(self._too_small, entry.descriptor.capabilities.context_window or 0)
        if self.shown is None:
            return True
        if policy.stream_recovery == "restart" and self.shows_events:
            self._restart = self._restart or Restart(f"{entry.id}: {error.error_kind}")
            return True
        length, request = sum(map(len, self._text)), self.request
        is_structured = self._showed_a_call or (length and (request.output or request.tools))
        if policy.stream_recovery != "continue" or is_structured:
            return False
        if length:
            self._continues = True
            seams = self._notes.setdefault("streamSeams", [])
            if not seams or seams[-1]["offset"] != length:
                seams.append({"offset": length, "modelId": entry.id, "cause": error.error_kind})
        return True

    def final_error(self, error: RegistryError) -> RegistryError:
        if self.shown is None or error.error_kind == "content_filter":
            return error
        interrupted = StreamInterruptedError(f"The stream broke off, so its text is incomplete. {error}")
        interrupted.error_kind, interrupted.retry_after = error.error_kind, error.retry_after
        interrupted.partial_text = "".join(self._text)
        return interrupted
