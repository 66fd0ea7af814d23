"""A chat as the attempt loop sees it: what the caller has seen, and what earlier attempts have shown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from registry.advisors.chain import AdvisedCall
from registry.core.errors import (
    BadRequestError,
    InvalidOutputError,
    ProviderError,
    RegistryError,
    StreamInterruptedError,
)
from registry.core.messages import Message
from registry.core.reply import Completion, Restart, StreamEvent, TextDelta, ToolCallDelta
from registry.core.request import ChatRequest
from registry.execution.chat_work import ChatWork
from registry.execution.continuation import OverlapTrimmer, continuation_messages
from registry.execution.job import Job
from registry.execution.stream_view import Reading, StreamView
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.selection.demand import AnswerLimit
from registry.selection.plan import CallPolicy, Candidate, Plan


class ChatJob(Job):
    """One chat call's state between its attempts."""

    reading = Reading()
    advice: AdvisedCall | None = None
    given: Completion | None = None
    shown: ChatWork | None = None
    """The attempt that the caller has last heard from, and in the end the one that answered."""

    _restart: Restart | None = None
    _continues = False
    _showed_a_call = False
    _broke_off = False
    _too_small = 0
    _unusable: InvalidOutputError | None = None
    """The last failure that came with an answer, cut or whole."""

    def __init__(
        self,
        request: ChatRequest,
        route_of: Callable[[ModelEntry], Route],
        output: Any = None,
        streams: bool = False,
    ) -> None:
        super().__init__()
        self.request = request
        self.operation = "stream" if streams else "chat"
        self._route_of = route_of
        self._output = output
        self._streams = streams
        self._text: list[str] = []
        self._corrections: dict[Candidate, tuple[Message, ...]] = {}
        self._limits: dict[Candidate, AnswerLimit] = {}
        self._rejected_options: dict[Candidate, frozenset[str]] = {}

    @property
    def notes(self) -> dict[str, Any]:
        advised = self.shown.advised if self.shown else None
        notes = self._notes | self.review.notes if self.review else self._notes
        return notes | advised.metadata if advised else notes

    async def prepare(self, plan: Plan, candidate: Candidate, is_hedge: bool) -> ChatWork:
        work = ChatWork(candidate, self.request)
        if candidate.refusal:
            return work
        work.output, work.given, work.too_small = self._output, self.given, self._too_small
        if candidate in self._limits:
            work.limit = self._limits[candidate]
        if self._continues and self.shown and plan.policy.stream_recovery != "continue":
            work.belongs_to = None if candidate is self.shown.candidate else self.shown.candidate.entry.id
        if candidate in self._rejected_options:
            work.rejected_options = self._rejected_options[candidate]
        if self._streams:
            work.streams = work.outlasts_timeout = True
            work.view, work.shows_tool_deltas = self._view(), self.reading.tool_deltas
        if self.review:
            self.review.prepare(plan, work)
        if turns := self._continuation(candidate) if self._continues else self._corrections.get(candidate):
            work.request = structs.replace(work.request, messages=(*work.request.messages, *turns))
        if self.advice:
            await work.advise(self.advice, plan, is_hedge)
        return work

    def may_hedge(self, work: ChatWork) -> bool:
        return self.shown is None and work.given is None

    def deliver(self, work: ChatWork, events: Sequence[StreamEvent]) -> None:
        self.shown = work
        if type(events[0]) is Restart:
            self._restart, self._text, self._showed_a_call = None, [], False
            self._notes["streamRestarts"] = self._notes.get("streamRestarts", 0) + 1
        self._text += [event.text for event in events if type(event) is TextDelta]
        if self.reading.tool_deltas and any(type(event) is ToolCallDelta for event in events):
            self._showed_a_call = True

    def answered(self, work: ChatWork) -> None:
        self.shown, self.finish_reason = work, work.completion.finish_reason

    def ended_early(self, work: ChatWork, error: ProviderError | None) -> None:
        if work is not self.shown:
            return
        has_shown = self._showed_a_call or any(map(str.strip, self._text))
        # An answer that came to its end did not break off, however little it is worth.
        self._broke_off = not isinstance(error, InvalidOutputError) or (
            has_shown and error.raw_answer is None
        )
        if self._broke_off:
            self.count("cut_streams")

    def can_mend(self, work: ChatWork, error: ProviderError, route: Route) -> bool:
        candidate = work.candidate
        if limit := work.next_limit(error, route):
            self._limits[candidate] = limit
            return True
        if isinstance(error, BadRequestError) and (option := error.rejected_option):
            self._rejected_options[candidate] = work.rejected_options | {option}
            was_set = getattr(work.request.options, option, None) is not None
            return (was_set or option in ("max_tokens", "thoughts")) and option not in work.rejected_options
        if not (work.wants_correction and isinstance(error, InvalidOutputError)):
            return False
        if self.given or candidate in self._corrections:
            return False
        from registry.output.structured import correction

        self._corrections[candidate] = correction(error)
        return True

    def recover(self, work: ChatWork, error: ProviderError, policy: CallPolicy) -> bool:
        if error.error_kind == "context_length":
            window = work.candidate.entry.descriptor.capabilities.context_window
            self._too_small = max(self._too_small, window or 0)
        if isinstance(error, InvalidOutputError) and (error.partial_text or error.raw_answer is not None):
            self._unusable = error
        return self.shown is None or self._recover_stream(work, error, policy)

    def final_error(self, error: RegistryError) -> RegistryError:
        if self.review and self.review.set_aside is not None:
            error.raw_answer = self.review.set_aside
        if self._broke_off and error.error_kind != "content_filter":
            interrupted = StreamInterruptedError(f"The stream broke off, so its text is incomplete. {error}")
            interrupted.error_kind, interrupted.retry_after = error.error_kind, error.retry_after
            interrupted.partial_text = "".join(self._text)
            return interrupted
        if unusable := self._unusable:
            error.partial_text = unusable.partial_text
            error.raw_answer = error.raw_answer if unusable.raw_answer is None else unusable.raw_answer
        return error

    def _view(self) -> StreamView:
        view = StreamView(self.reading)
        view.restart = self._restart
        if self._continues:
            view.trimmer = OverlapTrimmer("".join(self._text))
        if self.reading.bare_json and self.request.output:
            from registry.output.streamed import BareJson

            view.bare_json = BareJson(self.request.output)
        return view

    def _continuation(self, candidate: Candidate) -> tuple[Message, ...]:
        route = self._route_of(candidate.entry)
        prefill = route.link is not None and route.link.codec.accepts_prefill(route.target)
        return continuation_messages("".join(self._text), prefill)

    def _recover_stream(self, work: ChatWork, error: ProviderError, policy: CallPolicy) -> bool:
        text, model, reading = "".join(self._text), work.candidate.entry.id, self.reading
        if policy.stream_recovery == "restart" and (reading.events or reading.partials):
            restarts = True
        else:
            # Each partial value replaces the one before, so a corrected answer can simply follow.
            restarts = reading.partials and not self._broke_off
        if restarts:
            self._restart = self._restart or Restart(f"{model}: {error.error_kind}", error.error_kind)
            return True
        if not (self._broke_off or text.strip() or self._showed_a_call):
            return True
        is_structured = self._showed_a_call or (text and (self.request.output or self.request.tools))
        is_garbled = isinstance(error, InvalidOutputError) and not error.retryable and work is self.shown
        may_continue = policy.stream_recovery == "continue" or work.needs_higher_limit(error)
        if not may_continue or is_structured or is_garbled:
            return False
        if text.strip():
            self._continues = True
            seams = self._notes.setdefault("streamSeams", [])
            if not seams or seams[-1]["offset"] != len(text):
                seams.append({"offset": len(text), "modelId": model, "cause": error.error_kind})
        return True
