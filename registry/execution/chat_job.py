"""A chat as the attempt loop sees it: each model's own request, and what the caller has seen so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import structs

from registry.core.descriptors import ModelOptions
from registry.core.errors import BadRequestError, ProviderError, RegistryError, StreamInterruptedError
from registry.core.messages import Message
from registry.core.refusal import Refusal
from registry.core.reply import Completion, Restart, StreamEvent, TextDelta
from registry.core.request import ChatRequest
from registry.core.tokens import request_size
from registry.execution.chat_exchanges import BeanChat, Deltas, ServerChat
from registry.execution.continuation import OverlapTrimmer, continuation_messages
from registry.execution.job import Exchange
from registry.health.routes import Route
from registry.selection.plan import CallPolicy, Candidate

if TYPE_CHECKING:
    from registry.output.structured import StructuredOutput

BUDGETED_MAX_TOKENS = 4096
"""Sent under a budget where nobody set `max_tokens`: an unbounded answer has no worst case to reserve."""


class ChatJob:
    shows_events = False
    """The caller sees reasoning and can start again; one who iterates over plain text can do neither."""
    completion = Completion()
    finish_reason: str | None = None
    structured: StructuredOutput | None = None
    _committed = False
    _restart: Restart | None = None
    _trimmer: OverlapTrimmer | None = None
    _too_small = 0

    def __init__(self, request: ChatRequest, output: Any = None, streams: bool = False) -> None:
        self.request = request
        self.streams = streams
        self.operation = "stream" if streams else "chat"
        self.notes: dict[str, Any] = {}
        self._shown: list[str] = []
        if output is not None:
            from registry.output.structured import StructuredOutput

            self.structured = StructuredOutput(output)

    def refusal(self, candidate: Candidate) -> Refusal | None:
        can, request = candidate.entry.descriptor.capabilities, self.request
        if can.tool_calling is False and request.tools:
            return Refusal("capability", "it cannot call tools")
        if can.multimodal is False and any(message.images for message in request.messages):
            return Refusal("capability", "it cannot read images")
        window = can.context_window
        if window and (window <= self._too_small or window < request_size(request).at_least):
            return Refusal("context_length", f"its context window of {window} tokens is too small")
        return None

    def exchange(self, candidate: Candidate, route: Route, under_budget: bool) -> Exchange:
        request, link, messages = self.request, route.link, self.request.messages
        options, adjustments = self._options(candidate, route, under_budget)
        if self.structured:
            messages += self.structured.correction(candidate)
        if self._trimmer:
            messages += self._continuation(route)
        if self.notes:
            self.notes.pop("safeModeReplacements", None)
        if link and link.safe_mode:
            messages, replaced = link.safe_mode.apply(messages)
            self.notes["safeModeReplacements"] = replaced
            adjustments += (f"safe mode replaced {replaced} terms",)
        if messages is not request.messages or options is not request.options:
            request = structs.replace(request, messages=messages, options=options)
        exchange: Exchange
        if link:
            exchange = ServerChat(self, request, route, link, under_budget)
        else:
            assert route.entry.bean is not None
            exchange = BeanChat(self, request, route.entry.bean)
        exchange.adjustments = adjustments
        return exchange

    def relay(self, deltas: Deltas) -> Sequence[StreamEvent]:
        if not self.shows_events:
            deltas = [delta for delta in deltas if type(delta) is TextDelta]
        if trimmer := self._trimmer:
            trimmed = (TextDelta(trimmer.feed(d.text)) if type(d) is TextDelta else d for d in deltas)
            deltas = [delta for delta in trimmed if delta.text]
        if not deltas:
            return ()
        self._committed = True
        self._shown += [delta.text for delta in deltas if type(delta) is TextDelta]
        return self._after_restart(deltas) if self._restart else deltas

    def accept(self, completion: Completion, unseen: Deltas) -> Sequence[StreamEvent]:
        if self.structured:
            self.structured.accept(completion)
        self.completion, self.finish_reason = completion, completion.finish_reason
        if not self.streams:
            return ()
        events = [*self.relay(unseen)]
        if self._trimmer:
            if rest := self._trimmer.flush():
                events.append(TextDelta(rest))
            self.completion = structs.replace(completion, text="".join(self._shown) + rest)
        return self._after_restart([*events, *completion.tool_calls])

    def can_mend(self, error: ProviderError, candidate: Candidate, route: Route) -> bool:
        if isinstance(error, BadRequestError) and (option := error.rejected_option):
            was_set = getattr(candidate.options.merged(self.request.options), option, None) is not None
            return (was_set or option == "max_tokens") and route.learn_rejected(option)
        return self.structured is not None and self.structured.correct(candidate, error)

    def recover(self, error: ProviderError, candidate: Candidate, policy: CallPolicy) -> bool:
        if error.error_kind == "context_length":
            self._too_small = max(
                self._too_small, candidate.entry.descriptor.capabilities.context_window or 0
            )
        if not self._committed:
            return True
        shown, request = "".join(self._shown), self.request
        if policy.stream_recovery == "restart" and self.shows_events:
            self._restart = self._restart or Restart(f"{candidate.entry.id}: {error.error_kind}")
            return True
        if policy.stream_recovery != "continue" or (shown and (request.output or request.tools)):
            return False
        if shown:
            self._trimmer = OverlapTrimmer(shown)
            seams = self.notes.setdefault("streamSeams", [])
            if not seams or seams[-1]["offset"] != len(shown):
                seams.append({"offset": len(shown), "modelId": candidate.entry.id, "cause": error.error_kind})
        return True

    def final_error(self, error: RegistryError) -> RegistryError:
        if not self._committed or error.error_kind == "content_filter":
            return error
        interrupted = StreamInterruptedError(f"The stream broke off, so its text is incomplete. {error}")
        interrupted.error_kind, interrupted.retry_after = error.error_kind, error.retry_after
        interrupted.partial_text = "".join(self._shown)
        return interrupted

    def _options(
        self, candidate: Candidate, route: Route, under_budget: bool
    ) -> tuple[ModelOptions, tuple[str, ...]]:
        options = candidate.options.merged(self.request.options)
        wanted, limit = options.max_tokens, route.target.capabilities.max_output_tokens
        if wanted is None and under_budget:
            allowed, why = min(limit or BUDGETED_MAX_TOKENS, BUDGETED_MAX_TOKENS), "to bound the cost"
        elif wanted and limit and wanted > limit:
            allowed, why = limit, "the model's limit"
        else:
            return options, ()
        return structs.replace(options, max_tokens=allowed), (f"set max_tokens to {allowed}, {why}",)

    def _continuation(self, route: Route) -> tuple[Message, ...]:
        prefill = route.link is not None and route.link.codec.accepts_prefill(route.target)
        return continuation_messages("".join(self._shown), prefill)

    def _after_restart(self, events: Sequence[StreamEvent]) -> Sequence[StreamEvent]:
        """The old text is only taken back once there is something to put in its place."""
        if (restart := self._restart) is None:
            return events
        self._restart = None
        self._shown = [event.text for event in events if type(event) is TextDelta]
        self.notes["streamRestarts"] = self.notes.get("streamRestarts", 0) + 1
        return (restart, *events)
