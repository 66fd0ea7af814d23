"""What the configuration alone decides about a model and a caller. Plans and the gateway both ask here."""

from __future__ import annotations

from registry.core.context import Allowance, TierId
from registry.core.refusal import Refusal
from registry.models.entry import ModelEntry
from registry.models.families import quirks_of
from registry.models.snapshot import Snapshot
from registry.privacy.rule import LOCAL_ONLY, not_local

AllowedTiers = tuple[tuple[frozenset[TierId] | None, frozenset[str] | None], ...]
"""The `layers` and `models` of each allowance that limits a caller's choice."""


def allowed_tiers(allowance: Allowance | None) -> AllowedTiers:
    if allowance is None:
        return ()
    every = allowance.each()
    return tuple([(each.layers, each.models) for each in every if (each.layers, each.models) != (None, None)])


def may_use_tier(tier: TierId | None, snapshot: Snapshot, allowed: AllowedTiers) -> bool:
    """True if each allowance lists the tier, or one of its models."""
    if not allowed:
        return True
    members = set(snapshot.tiers[tier].models) if tier and tier in snapshot.tiers else set()
    return all(
        tier in _tier_ids(tiers, snapshot) or members & _model_ids(models, snapshot)
        for tiers, models in allowed
    )


def permission_refusal(
    entry: ModelEntry, snapshot: Snapshot, local_only: bool, allowed: AllowedTiers
) -> Refusal | None:
    if local_only and not entry.local:
        return not_local(entry, LOCAL_ONLY)
    for tiers, models in allowed:
        # Embedding models are in no tier, so only a list of models limits them.
        if entry.id in _model_ids(models, snapshot) or (entry.embedding and models is None):
            continue
        configured = _tier_ids(tiers, snapshot) & snapshot.tiers.keys()
        if not any(entry.id in snapshot.tiers[tier].models for tier in configured):
            place = "it is in no tier" if models is None else "it is no model"
            return Refusal("not_allowed", f"{place} that this caller may use")
    return None


def configured_refusal(
    entry: ModelEntry, snapshot: Snapshot, allowed: AllowedTiers, embedding: bool
) -> Refusal | None:
    unusable = entry.refusal
    if unusable and unusable.cause == "unknown":
        return unusable
    if entry.embedding and not embedding:
        return Refusal("capability", "an embedding model cannot chat")
    if embedding and not entry.embedding:
        if not can_embed(entry):
            return Refusal(
                "capability", "it is not known to embed. If it does, give it `type: embedding` in `models`"
            )
        allowed = tuple([each for each in allowed if each[1] is not None])
    return permission_refusal(entry, snapshot, False, allowed) or unusable


def can_embed(entry: ModelEntry) -> bool:
    """True if it is known to embed. Many servers give vectors from a chat model, which spoil an index."""
    return entry.embedding or (entry.bean is None and quirks_of(entry.name).embeds)


def _tier_ids(tiers: frozenset[TierId] | None, snapshot: Snapshot) -> set[TierId]:
    return {tier if isinstance(tier, int) else snapshot.tiers.id_of(tier) or tier for tier in tiers or ()}


def _model_ids(models: frozenset[str] | None, snapshot: Snapshot) -> set[str]:
    return {snapshot.resolve(name).id for name in models or ()}
