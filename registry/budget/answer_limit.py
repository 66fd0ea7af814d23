"""Under a budget an answer needs a worst case. This chooses one where nobody set `max_tokens`."""

from __future__ import annotations

from msgspec import Struct

from registry.budget.fitting import blames_limit, makers_limit
from registry.core.errors import ProviderError, TruncatedAnswerError
from registry.upstream.routes import Route

LONGEST_ANSWER_TOKENS = 131_072
"""Taken for a model whose own limit is unknown, and for reasoning that `max_tokens` does not bound."""
FIRST_TRY_TOKENS = 16_384
"""A whole call can be asked again, so it first reserves no more than nearly every answer needs."""
FIRST_STREAM_TOKENS = 32_768
"""A stream of text can be continued, but that leaves a seam, which should be rarer still."""


class AnswerLimit(Struct, gc=False):
    """The limit of one attempt. A provider bills up to it, so it can't grow once the request has left."""

    was_cut: bool = False
    """An earlier attempt of the call had its answer cut."""
    refused: int | None = None
    """A limit that an earlier attempt has shown to be too large."""
    tokens: int = 0
    """The longest answer that the reservation covers."""
    affordable_tokens: int = LONGEST_ANSWER_TOKENS * 100
    """Lowered by the guard to what the budget can pay for."""
    must_be_sent: bool = False
    """False where the model stops there without being told."""
    may_cut: bool = False
    """It is sent, and is not simply the model's own limit."""
    could_be_higher: bool = False
    """Both the model and, as far as is known, the budget allow a longer answer."""

    def choose(self, route: Route, first_try_tokens: int) -> None:
        longest, stops_there = self._longest(route)
        most = min(longest, self.affordable_tokens)
        self.tokens = most if self.was_cut else min(most, first_try_tokens)
        self.could_be_higher = self.tokens < most
        self.must_be_sent = self.tokens < longest or not stops_there
        self.may_cut = self.must_be_sent and self.tokens != route.target.capabilities.max_output_tokens

    def was_outgrown(self, error: ProviderError) -> bool:
        """It has cut the answer, and the budget may well pay for the rest."""
        return self.may_cut and self.could_be_higher and isinstance(error, TruncatedAnswerError)

    def after(self, error: ProviderError, route: Route) -> AnswerLimit | None:
        """The next attempt's, where this limit has caused the error and another could work."""
        if self.was_outgrown(error):
            return AnswerLimit(True, self.refused)
        if not (self.may_cut and blames_limit(error)):
            return None
        # An error about the context depends on the prompt, and so says nothing of later calls.
        if error.error_kind == "bad_request" and "context" not in str(error):
            route.refused_max_tokens = min(self.tokens, route.refused_max_tokens or self.tokens)
        return AnswerLimit(self.was_cut, self.tokens)

    def _longest(self, route: Route) -> tuple[int, bool]:
        """The most tokens that the model can write, and whether it stops there without being told."""
        can, entry = route.target.capabilities, route.entry
        if self.refused or route.refused_max_tokens:
            return min(filter(None, (self.refused, route.refused_max_tokens))), True
        if can.max_output_tokens:
            return can.max_output_tokens, False
        if entry.runtime and entry.runtime.provider.price_source and not entry.price:
            return makers_limit(route) or LONGEST_ANSWER_TOKENS, True
        if can.context_window and route.link:
            return can.context_window, True
        return LONGEST_ANSWER_TOKENS, False
