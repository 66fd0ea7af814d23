"""What a `FaultServer` can do with a request."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Mishap = Literal["drop", "hang", "cut", "end", "stall", "keep_alive", "trickle", "error_event", "garbage"]


@dataclass(frozen=True)
class Act:
    """What a fault server does with one request."""

    text: str | None = None
    """`None`: the server's usual answer."""
    reasoning: str = ""
    tool_calls: Sequence[tuple[str, Mapping[str, Any]]] = ()
    finish_reason: str = "stop"
    usage: tuple[int, int] | None = (10, 5)
    delay: float = 0.0
    word_delay: float = 0.0
    confidence: float | None = None
    """From 0 to 1: the answer comes with log probabilities that give this `reply.confidence`."""
    mishap: Mishap | None = None
    after: int = 0
    """How many words are streamed before the mishap."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    packets: Sequence[bytes] | None = None


def answer(
    text: str | None = None,
    *,
    reasoning: str = "",
    tool_calls: Sequence[tuple[str, Mapping[str, Any]]] = (),
    finish_reason: str = "stop",
    usage: tuple[int, int] | None = (10, 5),
    delay: float = 0.0,
    word_delay: float = 0.0,
    confidence: float | None = None,
) -> Act:
    """`tool_calls` are names with arguments; `usage` is input and output tokens; delays are seconds."""
    return Act(text, reasoning, tool_calls, finish_reason, usage, delay, word_delay, confidence)


def raw(*packets: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Act:
    """Exactly this body, each packet sent apart."""
    return Act(status=status, headers=headers or {}, packets=packets)


def error(
    status: int = 500, message: str = "failed", *, code: str | None = None, retry_after: float | None = None
) -> Act:
    body = json.dumps({"error": {"message": message, "type": code, "code": code}}).encode()
    headers = {} if retry_after is None else {"retry-after": f"{retry_after:g}"}
    return raw(body, status=status, headers=headers)


def content_filter() -> Act:
    return answer("", finish_reason="content_filter")


def drop() -> Act:
    """Takes the request, and closes the connection without a word."""
    return Act(mishap="drop")


def hang() -> Act:
    """Takes the request, and never replies."""
    return Act(mishap="hang")


def cut(after: int = 1, *, cleanly: bool = False) -> Act:
    """Closes in mid-answer. `cleanly` ends the HTTP body properly, as a proxy would."""
    return Act(mishap="end" if cleanly else "cut", after=after)


def stall(after: int = 1) -> Act:
    return Act(mishap="stall", after=after)


def keep_alive(after: int = 0) -> Act:
    """Sends comments or blank lines for ever, and no more content."""
    return Act(mishap="keep_alive", after=after)


def trickle() -> Act:
    """Sends twenty bytes a second."""
    return Act(mishap="trickle")


def error_event(after: int = 0) -> Act:
    """A 200 that turns into an error."""
    return Act(mishap="error_event", after=after)


def garbage(after: int = 1) -> Act:
    """One event that is not JSON, and then the rest of the answer."""
    return Act(mishap="garbage", after=after)
