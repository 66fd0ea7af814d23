"""A streamed chat: what its caller has seen, and so how the call can go on after a failure."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import field, structs

from registry.core.errors import InvalidOutputError, ProviderError, RegistryError, StreamInterruptedError
from registry.core.reply import Completion, Restart, StreamEvent, TextDelta, ToolCallDelta
from registry.execution.chat import ChatAttempt, ChatCall
from registry.execution.continuation import OverlapTrimmer, continuation_messages
from registry.execution.stream_view import Reading, StreamView
from registry.selection.plan import CallPolicy, Candidate, Plan


class StreamCall(ChatCall):
    """Once some of an answer has been shown, another attempt must restart it or continue it."""

    operation = "stream"

    reading: Reading = Reading()
    _text: list[str] = field(default_factory=list)
    """The pieces of text that the caller has seen."""
    _restart: Restart | None = None
    """To be shown before the next answer."""
    _continues: bool = False
    _showed_a_call: bool = False
    _broke_off: bool = False

    def so_far(self) -> Completion:
        """The answer that is being shown, as the model wrote it."""
        return self._shown.so_far() if self._shown else Completion()

    def _prepare(self, plan: Plan, candidate: Candidate) -> ChatAttempt:
        attempt, request = super()._prepare(plan, candidate), self._request
        if self._review and self._review.may_object(plan, candidate):
            attempt.held = []
        attempt.view = view = StreamView(self.reading, request, self._restart, attempt.held)
        if not (self._continues and self._shown):
            return attempt
        any_model_may = plan.policy.stream_recovery == "continue" and not request.tools
        if not (any_model_may or candidate is self._shown.candidate):
            attempt.belongs_to = self._shown.candidate.entry.id
        text, route = "".join(self._text), self._services.routes.of(candidate.entry)
        view.trimmer = OverlapTrimmer(text)
        prefill = bool(route.link and route.link.codec.accepts_prefill(route.target))
        if turns := continuation_messages(text, prefill):
            attempt.request = structs.replace(attempt.request, messages=request.messages + turns)
        return attempt

    def _show(self, attempt: ChatAttempt, events: Sequence[StreamEvent]) -> None:
        self._shown = attempt
        if type(events[0]) is Restart:
            self._restart, self._showed_a_call = None, False
            self._text.clear()
            self._notes["streamRestarts"] = self._notes.get("streamRestarts", 0) + 1
        for event in events:
            if type(event) is TextDelta:
                self._text.append(event.text)
            elif type(event) is ToolCallDelta:
                self._showed_a_call = True

    def _ended_early(self, attempt: ChatAttempt, error: ProviderError | None) -> None:
        if attempt is not self._shown:
            return
        if isinstance(error, InvalidOutputError):
            # An answer that came to its end did not break off, however little it is worth.
            has_shown = self._showed_a_call or any(map(str.strip, self._text))
            self._broke_off = has_shown and error.raw_answer is None
        else:
            self._broke_off = True
        if self._broke_off:
            attempt.ending = "cut"
            self._count("cut_streams")

    def _recover(self, attempt: ChatAttempt, error: ProviderError) -> bool:
        super()._recover(attempt, error)
        if self._shown is None:
            return True
        text, model, policy = "".join(self._text), attempt.candidate.entry.id, attempt.plan.policy
        outgrew = (limit := attempt.admission.bill.limit) is not None and limit.was_outgrown(error)
        if self._may_restart(policy, outgrew):
            self._restart = self._restart or Restart(f"{model}: {error.error_kind}", error.error_kind)
            return True
        if not (self._broke_off or text.strip() or self._showed_a_call):
            return True
        is_wrong = error.error_kind in ("invalid_output", "context_length") and not error.retryable
        if (is_wrong and attempt is self._shown) or not self._may_continue(policy, outgrew):
            return False
        if text.strip():
            self._continues = True
            seams = self._notes.setdefault("streamSeams", [])
            if not seams or seams[-1]["offset"] != len(text):
                seams.append({"offset": len(text), "modelId": model, "cause": error.error_kind})
        return True

    def _with_partial_answer(self, error: RegistryError) -> RegistryError:
        if not self._broke_off or error.error_kind == "content_filter":
            return super()._with_partial_answer(error)
        interrupted = StreamInterruptedError(f"The stream broke off, so its text is incomplete. {error}")
        interrupted.error_kind, interrupted.retry_after = error.error_kind, error.retry_after
        interrupted.partial_text = "".join(self._text)
        return interrupted

    def _may_restart(self, policy: CallPolicy, outgrew: bool) -> bool:
        """True if a new answer may replace the one shown. `outgrew`: only our own limit has cut it."""
        if policy.stream_recovery == "restart":
            return self.reading.events or self.reading.partials
        # Each partial value replaces the one before, so a corrected or longer answer can simply follow.
        return self.reading.partials and (outgrew or not self._broke_off)

    def _may_continue(self, policy: CallPolicy, outgrew: bool) -> bool:
        """True if another attempt may finish the text, which it never may within JSON or a tool call."""
        if self._showed_a_call or (self._text and self._request.output):
            return False
        return outgrew or (policy.stream_recovery == "continue" and not (self._text and self._request.tools))
