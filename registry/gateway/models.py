"""Makes a request's context. Its `model` reaches only what the operator has listed."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote_to_bytes

from registry.core.blocks import read_context
from registry.core.context import CHOICE_FIELDS, ExecutionContext, TierId
from registry.gateway.callers import user_for
from registry.gateway.errors import ApiError, invalid
from registry.gateway.exchange import Caller, Request
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot

MAX_NAME_CHARACTERS = 256
_PLAIN_NAME = re.compile(r"[\w.-]+(?:/\w[\w.:@+-]*)+", re.ASCII)
"""Some providers take a model's name in the URL's path."""


def context_for(
    request: Request, name: object, user: object, snapshot: Snapshot, embedding: bool = False
) -> ExecutionContext:
    if not isinstance(name, str):
        raise invalid("model", "model must be a tier such as layer1, auto, or a name from /v1/models.")
    request.model, request.user = name, user_for(request, user, snapshot.settings)
    context = _chosen(request, name, _caller_of(request), snapshot, embedding)
    if request.caller:
        return context
    # The request is the application's own, so the application's context says the rest.
    own = read_context(request.context)
    if name == "auto" and not embedding and own.chooses:
        context = replace(context, **{field: getattr(own, field) for field in CHOICE_FIELDS})
    context.local_only = own.local_only
    context.timeout_ms = own.timeout_ms
    context.allow_fallback = own.allow_fallback
    context.metadata = dict(own.metadata)
    context.user_id = own.user_id or request.user
    request.id = context.request_id = own.request_id or request.id
    # An application's tier still binds when the SDK's caller names another.
    return context.within(own, keep_tier_rules=True)


def _caller_of(request: Request) -> Caller:
    if request.caller:
        return request.caller
    own = read_context(request.context)
    return Caller(own.allowance, bool(own.local_only))


def _chosen(
    request: Request, name: str, caller: Caller, snapshot: Snapshot, embedding: bool
) -> ExecutionContext:
    context = ExecutionContext(
        request_id=request.id, user_id=request.user, allowance=caller.allowance, local_only=caller.local_only
    )
    if caching := request.headers.get(b"cache-control", b"").lower():
        context.use_cache = not (b"no-cache" in caching or b"no-store" in caching)
    if labels := request.headers.get(b"x-modelreg-labels"):
        context.labels = _labels(labels)
    priority = request.headers.get(b"x-modelreg-priority", b"").strip().lower()
    if priority not in (b"", b"interactive", b"background"):
        raise invalid(None, "x-modelreg-priority is interactive or background.")
    if priority == b"background" or caller.priority == "background":
        context.priority = "background"
    if name == "auto" and not embedding:
        context.tier = caller.only_tier(snapshot)
    elif tier := _tier_for(name, snapshot, embedding):
        if embedding:
            raise invalid("model", "A tier has no embeddings. Name an embedding model, or auto.")
        if not caller.may_use_tier(tier, snapshot):
            raise _not_allowed(f"This caller may not use '{name}'.")
        context.tier = tier
    else:
        context.preferred_model = _named(name, caller, snapshot, embedding).id
    return context


def _labels(header: bytes) -> dict[str, str]:
    """Reads `purpose=triage, ward=7`. The call checks their number and length."""
    pairs = [item.split(b"=", 1) for item in header.split(b",") if item.strip()]
    with suppress(ValueError):
        labels = {_label_text(name): _label_text(value) for name, value in pairs}
        if len(labels) == len(pairs):
            return labels
    raise invalid(None, "Write x-modelreg-labels as NAME=VALUE, NAME=VALUE, in UTF-8, with each name once.")


def _label_text(written: bytes) -> str:
    return unquote_to_bytes(written.strip()).decode()


def _tier_for(name: str, snapshot: Snapshot, embedding: bool) -> TierId | None:
    """The tier of this name, or that of `other-names` if nothing has the name."""
    tier, other = snapshot.tiers.id_of(name), snapshot.settings.gateway.other_names
    if embedding:
        return None if snapshot.find(name) else tier
    if tier or other is None or snapshot.find(name) or _behind_a_wildcard(name, snapshot):
        return tier
    tier = snapshot.tiers.resolve(other)
    models = snapshot.tiers[tier].models if tier and tier in snapshot.tiers else ()
    stays = models and all(snapshot.entries[model].free for model in models)
    # A slip in a local model's name must not send its prompt to a cloud.
    return tier if stays or not snapshot.private_near_miss(name) else None


def _named(name: str, caller: Caller, snapshot: Snapshot, embedding: bool) -> ModelEntry:
    if name == "auto":
        if snapshot.default_embedding_model is None:
            message = "There is no default embedding model. Name one from /v1/models."
            raise ApiError(404, "model_not_found", message, "model")
        name = snapshot.default_embedding_model
    if (entry := snapshot.find(name) or _behind_a_wildcard(name, snapshot)) is None:
        raise not_found(name)
    if caller.local_only and not entry.local:
        raise _not_allowed(f"The request is local-only, and '{name}' is not a local model.")
    if not caller.may_use(entry, snapshot):
        raise _not_allowed(f"This caller may not use '{name}'.")
    if entry.embedding and not embedding:
        raise invalid("model", f"'{name}' is an embedding model, so it cannot chat.")
    return entry


def _behind_a_wildcard(name: str, snapshot: Snapshot) -> ModelEntry | None:
    """An unlisted model that a wildcard covers. A name that shows its provider needs no prefix."""
    starts = tuple(pattern.removesuffix("*") for pattern in snapshot.settings.gateway.wildcards)
    if not starts or len(name) > MAX_NAME_CHARACTERS:
        return None
    if "/" not in name and not snapshot.private_near_miss(name):
        name = f"{snapshot.resolve(name).runtime_id}/{name}"
    if not (name.startswith(starts) and _PLAIN_NAME.fullmatch(name)):
        return None
    entry = snapshot.resolve(name)
    # A name such as openai/gpt-oss-20b only looks prefixed, and would be sent to another runtime.
    return entry if entry.runtime_id == name.partition("/")[0] else None


def listing(request: Request, snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """Model objects by name, with the fields of both OpenAI's and Anthropic's."""
    caller = _caller_of(request)
    tiers = [
        tier for tier in snapshot.tiers.values() if tier.chain and caller.may_use_tier(tier.id, snapshot)
    ]
    names = [name for tier in tiers for name in (tier.name, *tier.settings.aliases)]
    owners = dict.fromkeys((*names, "auto"), "modelreg")
    for entry in list(snapshot.entries.values()):
        if caller.may_use(entry, snapshot):
            for name in _names(entry):
                owners.setdefault(name, entry.runtime_id)
    constant = {"object": "model", "type": "model", "created": 0, "created_at": "1970-01-01T00:00:00Z"}
    return {
        name: {"id": name, "display_name": name, "owned_by": by, **constant} for name, by in owners.items()
    }


def not_found(name: str) -> ApiError:
    return ApiError(
        404,
        "model_not_found",
        f"There is no model {name[:100]!r}. See /v1/models, or add it to a tier's or model's `aliases`.",
        "model",
    )


def _names(entry: ModelEntry) -> tuple[str, ...]:
    return (entry.id, *entry.binding.aliases) if entry.binding else (entry.id,)


def _not_allowed(message: str) -> ApiError:
    return ApiError(403, "model_not_allowed", message, "model", error_kind="no_candidate")
