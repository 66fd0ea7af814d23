"""What the configuration alone decides about a model and a caller. Plans and the gateway both ask here."""

from __future__ import annotations

from registry.core.context import Allowance, TierId
from registry.core.refusal import Refusal
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot

AllowedTiers = tuple[frozenset[TierId], ...]
"""The `layers` of each allowance that binds a caller."""


def allowed_tiers(allowance: Allowance | None) -> AllowedTiers:
    return tuple([each.layers for each in allowance.each() if each.layers is not None]) if allowance else ()


def may_use_tier(tier: TierId | None, snapshot: Snapshot, allowed: AllowedTiers) -> bool:
    return all(tier in _ids(tiers, snapshot) for tiers in allowed)


def permission_refusal(
    entry: ModelEntry, snapshot: Snapshot, local_only: bool, allowed: AllowedTiers
) -> Refusal | None:
    if local_only and not entry.local:
        return Refusal("local_only", f"the request is local-only, and {_why_not_local(entry)}")
    for tiers in allowed:
        if not any(
            entry.id in snapshot.tiers[tier].models for tier in _ids(tiers, snapshot) & snapshot.tiers.keys()
        ):
            return Refusal("not_allowed", "it is in no tier that this caller may use")
    return None


def configured_refusal(
    entry: ModelEntry, snapshot: Snapshot, local_only: bool, allowed: AllowedTiers, embedding: bool
) -> Refusal | None:
    unusable = entry.refusal
    if unusable and unusable.cause == "unknown":
        return unusable
    if entry.embedding and not embedding:
        return Refusal("capability", "an embedding model cannot chat")
    if embedding and entry.bean and not entry.embedding:
        return Refusal("capability", "a ChatModel has no embeddings")
    # Embedding models are in no tier, so an allowance's tiers say nothing of them.
    return permission_refusal(entry, snapshot, local_only, () if embedding else allowed) or unusable


def _ids(tiers: frozenset[TierId], snapshot: Snapshot) -> set[TierId]:
    return {tier if isinstance(tier, int) else snapshot.tiers.id_of(tier) or tier for tier in tiers}


def _why_not_local(entry: ModelEntry) -> str:
    if entry.runtime is None:
        return "this model of the application's does not set `local = True`"
    if entry.forwarded:
        return "its server forwards this model to a cloud"
    doubtful = " (if it is, say `local: true`)" if entry.runtime.free else ""
    return f"runtime '{entry.runtime.id}' is not local{doubtful}"
