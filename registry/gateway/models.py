"""What a request's `model` may be. A name that the operator did not list reaches nothing."""

from __future__ import annotations

from typing import Any

from registry.core.context import ExecutionContext
from registry.gateway.access import Caller
from registry.gateway.errors import ApiError, invalid
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot

MAX_USER_CHARACTERS = 256


def context_for(
    name: object, user: object, caller: Caller, snapshot: Snapshot, embedding: bool = False
) -> ExecutionContext:
    if not isinstance(name, str):
        raise invalid("model", "model must be a tier such as layer1, auto, or a name from /v1/models.")
    if user is not None and not (isinstance(user, str) and len(user) <= MAX_USER_CHARACTERS):
        raise invalid("user", f"user must be a string of at most {MAX_USER_CHARACTERS} characters.")
    context = ExecutionContext(user_id=user, allowance=caller.allowance, local_only=caller.local_only)
    if name == "auto" and not embedding:
        context.tier = caller.only_tier(snapshot)
    elif (tier := snapshot.tiers.id_of(name)) and not (embedding and snapshot.find(name)):
        if embedding:
            raise invalid("model", "A tier has no embeddings. Name an embedding model, or auto.")
        if not caller.may_use_tier(tier, snapshot):
            raise _not_allowed(name)
        context.tier = tier
    else:
        context.preferred_model = _named(name, caller, snapshot, embedding).id
    return context


def _named(name: str, caller: Caller, snapshot: Snapshot, embedding: bool) -> ModelEntry:
    if name == "auto":
        if snapshot.default_embedding_model is None:
            message = "There is no default embedding model. Name one from /v1/models."
            raise ApiError(404, "model_not_found", message, "model")
        name = snapshot.default_embedding_model
    if (entry := snapshot.find(name)) is None:
        raise not_found(name)
    if not caller.may_use(entry, snapshot):
        raise _not_allowed(name)
    if entry.embedding and not embedding:
        raise invalid("model", f"'{name}' is an embedding model, so it cannot chat.")
    return entry


def listing(caller: Caller, snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """OpenAI's model objects, by name."""
    tiers = [
        tier for tier in snapshot.tiers.values() if tier.chain and caller.may_use_tier(tier.id, snapshot)
    ]
    names = [name for tier in tiers for name in (tier.name, *tier.settings.aliases)]
    owners = dict.fromkeys((*names, "auto"), "modelreg")
    for entry in list(snapshot.entries.values()):
        if caller.may_use(entry, snapshot):
            for name in _names(entry):
                owners.setdefault(name, entry.runtime_id)
    return {
        name: {"id": name, "object": "model", "created": 0, "owned_by": by} for name, by in owners.items()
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


def _not_allowed(name: str) -> ApiError:
    return ApiError(403, "model_not_allowed", f"This key may not use '{name}'.", "model")
