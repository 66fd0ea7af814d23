"""Keeps a request's cache markers within the rules that Claude and Bedrock share."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from registry.core.messages import CacheMarker, Message
from registry.core.request import ToolSpec
from registry.providers.common.content import fit_marker

MAX_MARKERS = 4


def with_allowed_markers(
    tools: Sequence[ToolSpec], messages: Sequence[Message], ttls: Sequence[str], notes: list[str]
) -> tuple[Sequence[ToolSpec], Sequence[Message]]:
    """Keeps the last four markers, which cover all before them. No long-lived one may follow a short one."""
    markers = [fit_marker(tool.cache, ttls, notes) for tool in tools if tool.cache]
    for message in messages:
        if not isinstance(message.content, str):
            markers += [part for part in message.content if isinstance(part, CacheMarker)]
    if not markers:
        return tools, messages

    allowed: list[CacheMarker | None] = [None] * (len(markers) - MAX_MARKERS)
    if allowed:
        notes.append(f"kept the last {MAX_MARKERS} cache markers")
    for marker in markers[-MAX_MARKERS:]:
        if marker.ttl and allowed and allowed[-1] == CacheMarker():
            notes.append(f"changed a cache marker's ttl to {ttls[0]}")
            marker = CacheMarker()
        allowed.append(marker)

    remaining = iter(allowed)
    tools = [structs.replace(tool, cache=next(remaining)) if tool.cache else tool for tool in tools]
    fitted = []
    for message in messages:
        parts = [next(remaining) if isinstance(part, CacheMarker) else part for part in message.parts]
        fitted.append(message.with_parts(filter(None, parts)))
    return tools, fitted
