"""From the client's reply to what a protocol writes, and to the headers that say how it came about."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from registry.core.errors import ContentFilterError
from registry.core.money import to_usd
from registry.core.reply import Embeddings, Reply
from registry.gateway import sealing
from registry.gateway.errors import without_addresses
from registry.gateway.exchange import Answer, Request, header_text
from registry.gateway.protocols.base import Question
from registry.output.structured import bare_text

log = logging.getLogger("modelreg")

_MAX_NAMES_BYTES = 1500
"""All of a response's headers must fit in the 4 KiB that nginx keeps for them."""
_MAX_LOGGED_NAMES = 500


class IgnoredNames:
    """Logs each name of something that was left out once, since few people see an agent's headers."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, names: Iterable[str]) -> None:
        new = [name for name in first_names(names) if name not in self._logged]
        if new and len(self._logged) < _MAX_LOGGED_NAMES:
            self._logged.update(new)
            log.warning("Left out of a request, and not logged again: %s", ", ".join(map(ascii, new)))


def first_names(names: Iterable[str]) -> list[str]:
    """As many distinct names as a header holds."""
    kept, size = [], 0
    for name in dict.fromkeys(names):
        if (size := size + len(header_text(name := name[:100])) + 2) > _MAX_NAMES_BYTES:
            break
        kept.append(name)
    return kept


def answer_of(reply: Reply[Any], request: Request, question: Question) -> Answer:
    if request.history:
        request.history.remember(reply)
    secret, used = request.secret, question.call_ids
    request.answer = Answer(
        model=reply.model_id,
        ending=reply.finish_reason,
        usage=reply.usage,
        cost=None if reply.cost is None else float(reply.cost),
        text=bare_text(reply),
        reasoning=reply.reasoning if question.shows_reasoning else "",
        calls=sealing.sealed_calls(reply.as_completion().message(), secret, used) if reply.tool_calls else (),
        annotations=reply.annotations,
        logprobs=reply.logprobs,
        notes={"annotations": reply.annotations} if reply.annotations else None,
        signature="" if reply.tool_calls else sealing.signature_of(reply.messages[-1].thoughts, secret),
    )
    return request.answer


def refusal_of(error: ContentFilterError, request: Request) -> Answer:
    """Raises the error again if the provider itself gave an error, as for a prompt that its filter blocks."""
    if (error.status or 200) != 200 or not error.attempts:
        raise error
    last = error.attempts[-1]
    costs = [each.cost_nanos for each in error.attempts if each.cost_nanos is not None]
    request.answer = Answer(
        last.model_id,
        "refusal" if error.refusal else "content_filter",
        last.usage,
        float(to_usd(sum(costs))) if len(costs) == len(error.attempts) else None,
        refusal=error.refusal or without_addresses(last.error or "The answer was filtered."),
    )
    return request.answer


def closing_notes(reply: Reply[Any]) -> dict[str, Any]:
    """For a stream, whose headers left before this was known."""
    return {
        "source": reply.metadata["modelSelectionSource"],
        "fallback": reply.metadata["modelSelectionFallbackUsed"],
        "adjustments": reply.attempts[-1].adjustments,
        "usage_estimated": reply.usage.estimated,
    }


def selection_headers(metadata: Mapping[str, Any], ignored: Iterable[str]) -> list[tuple[bytes, bytes]]:
    headers = []
    if "selectedModelId" in metadata:
        headers = [
            (b"x-modelreg-model", header_text(metadata["selectedModelId"])),
            (b"x-modelreg-source", header_text(metadata["modelSelectionSource"])),
            (b"x-modelreg-fallback", b"true" if metadata["modelSelectionFallbackUsed"] else b"false"),
        ]
    if metadata.get("cacheHit"):
        headers.append((b"x-modelreg-cache", b"hit"))
    if ignored:
        headers.append((b"x-modelreg-ignored", b", ".join(map(header_text, first_names(ignored)))))
    return headers


def outcome_headers(reply: Reply[Any] | Embeddings, ignored: Iterable[str]) -> list[tuple[bytes, bytes]]:
    headers = selection_headers(reply.metadata, ignored)
    if adjustments := reply.attempts[-1].adjustments:
        headers.append((b"x-modelreg-adjustments", header_text("; ".join(adjustments))))
    if reply.usage.estimated:
        headers.append((b"x-modelreg-usage-estimated", b"true"))
    if reply.cost is not None:
        headers.append((b"x-modelreg-cost-usd", f"{reply.cost:f}".encode()))
    return headers
