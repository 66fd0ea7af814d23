"""What a request asks of a model, as the guards need to know it."""

from __future__ import annotations

import re
from typing import Protocol

from msgspec import structs

from registry.core.errors import ProviderError, TruncatedAnswerError
from registry.core.messages import CacheMarker
from registry.core.refusal import Refusal
from registry.core.reply import Usage
from registry.core.request import ChatRequest
from registry.core.tokens import Size, request_size
from registry.health.routes import Route
from registry.selection.answer_limit import (
    FIRST_STREAM_TOKENS,
    FIRST_TRY_TOKENS,
    LONGEST_ANSWER_TOKENS,
    AnswerLimit,
)
from registry.selection.plan import Candidate

__all__ = ["SHORTEST_ANSWER_TOKENS", "AnswerLimit", "ChatDemand", "Demand"]

SHORTEST_ANSWER_TOKENS = 256
"""A budget that cannot pay for this many refuses the call, unless the caller asks for fewer."""
_USUAL_ANSWER_TOKENS = 256
_THINKING = re.compile(
    r"\bo\d|gpt-([5-9]|oss)|gemini-(?!1|2\.0)|grok-(?!2)|claude-[a-z]+-[5-9]|think|reason|\br1\b|qwq|qwen-?3|magistral"
)


class Demand(Protocol):
    """One request, as it would go to one candidate."""

    outlasts_timeout: bool
    """It is many waits, as a stream is, so its reservation must last longer than one."""

    def refusal(self) -> Refusal | None:
        """Why the model cannot do this."""

    def forecast(self, route: Route, under_budget: bool) -> tuple[Usage, int]:
        """The most that it can use, for budgets; and the tokens to expect, for rate limits."""


class ChatDemand:
    """A chat request with one candidate's options."""

    outlasts_timeout = False
    own_limit = False
    """Set by `bounded` where the token limit is ours, and not the user's or the model's."""
    own_tokens = 0
    """The longest answer that the reservation covers, where we chose it."""
    affordable_tokens = LONGEST_ANSWER_TOKENS * 100
    """Lowered by the guard to what the budget can pay for."""
    fair_tokens = affordable_tokens
    """Lowered by the guard to what leaves room in a small budget for other calls."""
    recent_tokens = 0
    """The longest of the model's recent answers, as the guard remembers them."""
    limit = AnswerLimit()
    _could_be_higher = False
    _size: Size | None = None
    too_small = 0
    """The largest context window that has refused this request."""
    belongs_to: str | None = None
    """Another model, which has begun this answer and alone may finish it."""

    def __init__(self, candidate: Candidate, request: ChatRequest) -> None:
        self.candidate = candidate
        options = candidate.options.merged(request.options)
        self.request = request if options is request.options else structs.replace(request, options=options)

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

    def forecast(self, route: Route, under_budget: bool) -> tuple[Usage, int]:
        request, can = self.request, route.target.capabilities
        size, wanted = self.size, request.options.max_tokens
        wanted = wanted and min(wanted, can.max_output_tokens or wanted)
        expected = size.about + (wanted or _USUAL_ANSWER_TOKENS)
        if not under_budget:
            return Usage(), expected
        answer = wanted or self._choose_limit(route)
        if route.link and not route.link.codec.caps_reasoning(route.target):
            answer += can.max_output_tokens or LONGEST_ANSWER_TOKENS
        prompt = size.at_most_for(route.entry.name, can.context_window)
        written = _extra_body_text(route)
        prompt += len(written.encode(errors="replace"))
        if "context_management" in written:  # Compaction reads the prompt and writes a summary first.
            prompt, answer = 2 * prompt + answer, 2 * answer
        long_write = "'ttl'" in written or _has_long_cache_marker(request)
        return Usage(prompt, answer, hour_cache_write_tokens=prompt if long_write else 0), expected

    def bounded(self, route: Route, under_budget: bool) -> tuple[ChatRequest, tuple[str, ...]]:
        """The request with a token limit that the model and the budget allow, and what was changed."""
        request = self.request
        wanted, limit = request.options.max_tokens, route.target.capabilities.max_output_tokens
        if wanted is None and under_budget:
            allowed, why = self.own_tokens or self._choose_limit(route), "to bound the cost"
            longest, stops_there = self.limit.longest(route)
            if allowed >= longest and stops_there:
                return request, ()
            self.own_limit = allowed != limit
        elif wanted and limit and wanted > limit:
            allowed, why = limit, "the model's limit"
        else:
            return request, ()
        options = structs.replace(request.options, max_tokens=allowed)
        return structs.replace(request, options=options), (f"set max_tokens to {allowed}, {why}",)

    def next_limit(self, error: ProviderError, route: Route) -> AnswerLimit | None:
        """Where our own limit caused this error and another could work: what the next attempt needs."""
        return (
            self.limit.after(error, route, self.own_tokens, self._could_be_higher) if self.own_limit else None
        )

    def needs_higher_limit(self, error: ProviderError) -> bool:
        """Our first limit has cut the answer, and the budget may well pay for the rest."""
        return self.own_limit and self._could_be_higher and isinstance(error, TruncatedAnswerError)

    def is_streamed(self, route: Route) -> bool:
        return (
            self.outlasts_timeout
            and route.link is not None
            and route.target.capabilities.streaming is not False
        )

    def may_think_unseen(self, route: Route) -> bool:
        """So that what it has sent says little about what it has written."""
        if (reasons := route.target.capabilities.reasoning) is not None:
            return reasons
        options = self.request.options
        asked = options.reasoning_budget or options.reasoning_effort not in (None, "none")
        return bool(asked or _THINKING.search(f"{route.entry.name} {_extra_body_text(route)}".lower()))

    def _choose_limit(self, route: Route) -> int:
        most = self.own_tokens = min(self.limit.longest(route)[0], self.affordable_tokens)
        if not self.limit.is_long:
            request, first = self.request, FIRST_TRY_TOKENS
            if self.outlasts_timeout:  # Tool calls and JSON can't be continued once a part has been shown.
                first = most if request.tools or request.output else FIRST_STREAM_TOKENS
            first = max(min(max(first, 2 * self.recent_tokens), self.fair_tokens), FIRST_TRY_TOKENS)
            self.own_tokens = min(most, first + (request.options.reasoning_budget or 0))
        self._could_be_higher = self.own_tokens < most
        return self.own_tokens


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
