"""The key of a cached answer: a digest of all that can change the answer, and of who may see it."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from msgspec import UNSET, msgpack, structs

from registry.advisors.chain import ModelAttempt
from registry.core.context import ExecutionContext, user_of
from registry.core.request import ChatRequest, EmbeddingRequest

_FORMAT = 1
"""Of keys and entries. Raising it leaves the old entries unread until they expire."""


def keys_of(
    attempt: ModelAttempt, request: ChatRequest | EmbeddingRequest, context: ExecutionContext, prompt: object
) -> list[bytes] | None:
    """The keys of a request as it is sent: one for a chat, and one for each text to embed.

    `None` where the request can't be written down.
    `prompt` is the chat's messages before masking: two people's requests never share an entry.
    """
    try:
        scope = _encode((_FORMAT, _model(attempt), _audience(attempt, context)))
        if isinstance(request, ChatRequest):
            unmasked = None if prompt == request.messages else prompt
            # Whether the vendor keeps a request has no bearing on its answer.
            request = structs.replace(request, options=structs.replace(request.options, store=UNSET))
            return [sha256(scope + _encode(("chat", request, unmasked))).digest()]
        return [
            sha256(scope + _encode(("embed", request.dimensions, text))).digest() for text in request.texts
        ]
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def _model(attempt: ModelAttempt) -> tuple[object, ...]:
    entry, runtime, tier = attempt.entry, attempt.entry.runtime, attempt.plan.tier
    place: tuple[object, ...] = (type(entry.bean).__module__, type(entry.bean).__qualname__)
    if runtime:
        place = (
            *(runtime.id, runtime.provider.name, sorted([server.url for server in runtime.servers])),
            *(runtime.region, runtime.project, runtime.location, runtime.api_version, runtime.api),
            *(runtime.headers, runtime.extra_body),
        )
    return (
        *(entry.id, entry.name, entry.descriptor.version, entry.descriptor.capabilities),
        *(entry.api, entry.extra_body, place, tier and (tier.name, tier.chain)),
    )


def _audience(attempt: ModelAttempt, context: ExecutionContext) -> tuple[object, ...]:
    callers = [each.name for each in context.allowance.each()] if context.allowance else []
    user, policy = user_of(context), attempt.plan.policy
    return callers, user, policy.local_only, policy.identifiers, attempt.local


def _as_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(type(value).__name__)


_encode = msgpack.Encoder(enc_hook=_as_builtin).encode
