"""Under a budget an answer needs a worst case. This chooses one where nobody set `max_tokens`."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from registry.core.errors import ProviderError, TruncatedAnswerError
from registry.health.routes import Route

LONGEST_ANSWER_TOKENS = 131_072
"""Taken for a model whose own limit is unknown, and for reasoning that `max_tokens` does not bound."""
FIRST_TRY_TOKENS = 16_384
"""A whole call can be asked again, so it first reserves no more than nearly every answer needs."""
FIRST_STREAM_TOKENS = 32_768
"""A stream of text can be continued, but that leaves a seam, which should be rarer still."""
_SHORTER_ANSWERS = (
    (re.compile(r"gpt-4o|gpt-4-|gpt-3"), 16_384),
    (re.compile(r"gpt-4\.1"), 32_768),
    (re.compile(r"gemini-[123]|claude-(3|\w+-4(-[0-5])?(?![-.]?\d(?!\d)))"), 65_536),
)
_TOO_LARGE = re.compile(
    r"(?=.*(max\w*tokens|maximum tokens|in the completion))"
    r"(?=.*(too large|too big|at most|exceed|less than|greater than|maximum|range|<=|\d > \d))",
    re.IGNORECASE | re.DOTALL,
)


class AnswerLimit(NamedTuple):
    """What one call's earlier attempts have shown about a candidate's answer."""

    is_long: bool = False
    """It was cut at the first try's limit."""
    refused: int | None = None
    """The server took this limit for too large, so its own is lower."""

    def after(
        self, error: ProviderError, route: Route, tokens: int, could_be_higher: bool
    ) -> AnswerLimit | None:
        """For another attempt, where a limit of `tokens` that we chose has caused this error."""
        if isinstance(error, TruncatedAnswerError):
            return self._replace(is_long=True) if could_be_higher else None
        text = str(error)[:2000]
        if error.error_kind not in ("bad_request", "context_length") or not _TOO_LARGE.match(text):
            return None
        if error.error_kind == "bad_request" and "context" not in text:  # Else it depends on the prompt.
            route.refused_max_tokens = min(tokens, route.refused_max_tokens or tokens)
        return self._replace(refused=tokens)

    def longest(self, route: Route) -> tuple[int, bool]:
        """The most tokens that the model can write, and whether it stops there without being told."""
        can, entry = route.target.capabilities, route.entry
        refused = [tokens for tokens in (self.refused, route.refused_max_tokens) if tokens]
        if refused:
            return min(refused), True
        if can.max_output_tokens:
            return can.max_output_tokens, False
        if entry.runtime and entry.runtime.provider.price_source and not entry.price:
            return _longest_by_name(entry.name), True
        return (
            (can.context_window, True)
            if can.context_window and route.link
            else (LONGEST_ANSWER_TOKENS, False)
        )


@lru_cache(256)
def _longest_by_name(name: str) -> int:
    return next((tokens for family, tokens in _SHORTER_ANSWERS if family.search(name)), LONGEST_ANSWER_TOKENS)
