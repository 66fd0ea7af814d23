"""What a request asks of a model, as the guards need to know it."""

from __future__ import annotations

from typing import Protocol

from msgspec import structs

from registry.core.refusal import Refusal
from registry.core.reply import Usage
from registry.core.request import ChatRequest
from registry.core.tokens import request_size
from registry.health.routes import Route
from registry.selection.plan import Candidate

BUDGETED_MAX_TOKENS = 4096
"""Sent under a budget where nobody set `max_tokens`: an unbounded answer has no worst case to reserve."""
_LONGEST_REASONING = 131_072
_USUAL_ANSWER_TOKENS = 256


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
    too_small = 0
    """The largest context window that has refused this request."""

    def __init__(self, candidate: Candidate, request: ChatRequest) -> None:
        self.candidate = candidate
        options = candidate.options.merged(request.options)
        self.request = request if options is request.options else structs.replace(request, options=options)

    def refusal(self) -> Refusal | None:
        can, request = self.candidate.entry.capabilities, self.request
        if can.tool_calling is False and request.tools:
            return Refusal("capability", "it cannot call tools")
        if can.multimodal is False and any(message.images for message in request.messages):
            return Refusal("capability", "it cannot read images")
        window = can.context_window
        if window and (window <= self.too_small or window < request_size(request).at_least):
            return Refusal("context_length", f"its context window of {window} tokens is too small")
        return None

    def forecast(self, route: Route, under_budget: bool) -> tuple[Usage, int]:
        request, _ = self.bounded(route, under_budget)
        size, answer = request_size(request), request.options.max_tokens or _USUAL_ANSWER_TOKENS
        uncapped = 0
        if route.link and not route.link.codec.caps_reasoning(route.target):
            uncapped = route.target.capabilities.max_output_tokens or _LONGEST_REASONING
        return Usage(size.at_most, answer + uncapped), size.about + answer

    def bounded(self, route: Route, under_budget: bool) -> tuple[ChatRequest, tuple[str, ...]]:
        """The request with a token limit that the model and the budget allow, and what was changed."""
        request = self.request
        wanted, limit = request.options.max_tokens, route.target.capabilities.max_output_tokens
        if wanted is None and under_budget:
            allowed, why = min(limit or BUDGETED_MAX_TOKENS, BUDGETED_MAX_TOKENS), "to bound the cost"
            self.own_limit = allowed != limit
        elif wanted and limit and wanted > limit:
            allowed, why = limit, "the model's limit"
        else:
            return request, ()
        options = structs.replace(request.options, max_tokens=allowed)
        return structs.replace(request, options=options), (f"set max_tokens to {allowed}, {why}",)
