"""Tokens' log probabilities, in the one shape that OpenAI and Ollama share."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from registry.core.reply import TokenLogprob

_IMPOSSIBLE = -9999.0
"""OpenAI's figure for a probability of zero, which llama.cpp writes as null."""


class Logprob(Struct, gc=False):
    """One token as a server reports it."""

    token: str = ""
    logprob: float | None = 0.0
    top_logprobs: list[Logprob] | None = None

    def value(self) -> float:
        return _IMPOSSIBLE if self.logprob is None else self.logprob


def token_logprobs(reported: Iterable[Logprob]) -> list[TokenLogprob]:
    return [
        TokenLogprob(
            each.token, each.value(), tuple([(top.token, top.value()) for top in each.top_logprobs or ()])
        )
        for each in reported
    ]
