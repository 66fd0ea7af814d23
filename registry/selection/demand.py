"""What a request asks of a model, as the guards need to know it."""

from __future__ import annotations

import re
from typing import Protocol

from msgspec import structs

from registry.core.messages import CacheMarker
from registry.core.refusal import Refusal
from registry.core.reply import Usage
from registry.core.request import ChatRequest
from registry.core.tokens import Size, request_size
from registry.health.routes import Route
from registry.models.entry import ModelEntry
from registry.selection.answer_limit import (
    FIRST_STREAM_TOKENS,
    FIRST_TRY_TOKENS,
    LONGEST_ANSWER_TOKENS,
    AnswerLimit,
)
from registry.selection.plan import Candidate

SHORTEST_ANSWER_TOKENS = 256
"""A budget that cannot pay for this many refuses the call, unless the caller asks for fewer."""
_USUAL_ANSWER_TOKENS = 256
_THINKING = re.compile(
    r"\bo\d|gpt-([5-9]|oss)|gemini-(?!1|2\.0)|grok-(?!2)|claude-[a-z]+-[5-9]|think|reason|\br1\b|qwq|qwen-?3|magistral"
)


class Demand(Protocol):
    """One request, as it would go to one candidate."""

    stand_in: ModelEntry | None
    """Takes the model's place where an advisor has its answer, so that no server or budget is needed."""
    limit: AnswerLimit | None
    """Under a budget: our own limit on the answer, where nobody set one."""

    @property
    def outlasts_timeout(self) -> bool:
        """It is many waits, as a stream is, so its reservation must last longer than one."""

    def refusal(self) -> Refusal | None:
        """Why the model cannot do this."""

    def forecast(self, route: Route, under_budget: bool) -> tuple[Usage, int]:
        """The most that it can use, for budgets; and the tokens to expect, for rate limits."""


class ChatDemand:
    """A chat request with one candidate's options."""

    streams = False
    stand_in: ModelEntry | None = None
    limit: AnswerLimit | None = None
    too_small = 0
    """The largest context window that has refused this request."""
    belongs_to: str | None = None
    """Another model, which has begun this answer and alone may finish it."""
    _size: Size | None = None

    def __init__(self, candidate: Candidate, request: ChatRequest) -> None:
        self.candidate = candidate
        options = candidate.options.merged(request.options)
        self.request = request if options is request.options else structs.replace(request, options=options)

    @property
    def outlasts_timeout(self) -> bool:
        return self.streams

    @property
    def size(self) -> Size:
        """Worked out once, when the guards ask, and so after advisors have changed the request."""
        if self._size is None:
            self._size = request_size(self.request)
        return self._size

    def refusal(self) -> Refusal | None:
        can, request = self.candidate.entry.capabilities, self.request
        if self.belongs_to:
            return Refusal("capability", f"only {self.belongs_to} may finish the answer that it began")
        if can.tool_calling is False and request.tools:
            return Refusal("capability", "it cannot call tools")
        if can.multimodal is False and any(message.images for message in request.messages):
            return Refusal("capability", "it cannot read images")
        window = can.context_window
        if window and (window <= self.too_small or window < self.size.at_least):
            return Refusal("context_length", f"its context window of {window} tokens is too small")
        return None

    def limit_answer(self, route: Route, fair_tokens: int, recent_tokens: int) -> None:
        """`fair_tokens` leaves room in the budget for other calls. `recent_tokens` is a recent answer's."""
        request = self.request
        if request.options.max_tokens:
            self.limit = None  # An advisor may have set it since the last attempt.
            return
        if not self.streams:
            usual = FIRST_TRY_TOKENS
        elif request.tools or request.output:
            usual = fair_tokens  # A tool call or JSON can't be continued once a part has been shown.
        else:
            usual = FIRST_STREAM_TOKENS
        first_try = max(min(max(usual, 2 * recent_tokens), fair_tokens), FIRST_TRY_TOKENS)
        self.limit = self.limit or AnswerLimit()
        self.limit.choose(route, first_try + (request.options.reasoning_budget or 0))

    def forecast(self, route: Route, under_budget: bool) -> tuple[Usage, int]:
        request, can = self.request, route.target.capabilities
        size, wanted = self.size, request.options.max_tokens
        wanted = wanted and min(wanted, can.max_output_tokens or wanted)
        expected = size.about + (wanted or _USUAL_ANSWER_TOKENS)
        if not under_budget:
            return Usage(), expected
        answer = self.limit.tokens if self.limit else wanted or 0
        if route.link and not route.link.codec.caps_reasoning(route.target):
            answer += can.max_output_tokens or LONGEST_ANSWER_TOKENS
        prompt = size.at_most_for(route.entry.name, can.context_window)
        written = _extra_body_text(route)
        prompt += len(written.encode(errors="replace"))
        if "context_management" in written:  # Compaction reads the prompt and writes a summary first.
            prompt, answer = 2 * prompt + answer, 2 * answer
        long_write = "'ttl'" in written or _has_long_cache_marker(request)
        return Usage(prompt, answer, hour_cache_write_tokens=prompt if long_write else 0), expected

    def bounded(self, route: Route) -> tuple[ChatRequest, tuple[str, ...]]:
        """The request with a token limit that the model and the budget allow, and what was changed."""
        request = self.request
        wanted, most = request.options.max_tokens, route.target.capabilities.max_output_tokens
        if self.limit and self.limit.must_be_sent:
            allowed, why = self.limit.tokens, "to bound the cost"
        elif wanted and most and wanted > most:
            allowed, why = most, "the model's limit"
        else:
            return request, ()
        options = structs.replace(request.options, max_tokens=allowed)
        return structs.replace(request, options=options), (f"set max_tokens to {allowed}, {why}",)

    def is_streamed(self, route: Route) -> bool:
        """By the server too, and not only to the caller."""
        return self.streams and route.link is not None and route.target.capabilities.streaming is not False

    def may_think_unseen(self, route: Route) -> bool:
        """So that what it has sent says little about what it has written."""
        if (reasons := route.target.capabilities.reasoning) is not None:
            return reasons
        options = self.request.options
        asked = options.reasoning_budget or options.reasoning_effort not in (None, "none")
        return bool(asked or _THINKING.search(f"{route.entry.name} {_extra_body_text(route)}".lower()))


def _extra_body_text(route: Route) -> str:
    """Enough to size it and to search it, whichever vendor's fields it holds."""
    of_model, of_runtime = route.entry.extra_body, route.link and route.link.runtime.extra_body
    return f"{of_model} {of_runtime}" if of_model or of_runtime else ""


def _has_long_cache_marker(request: ChatRequest) -> bool:
    return any(
        isinstance(part, CacheMarker) and part.ttl not in (None, "5m")
        for message in request.messages
        if not isinstance(message.content, str)
        for part in message.content
    )
