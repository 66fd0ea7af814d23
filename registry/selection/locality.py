"""The locality rule: a prompt goes to a model that is not local only where the YAML or the caller chose that.

`local-only` on the request, its tier or the top level binds the whole call. Here are the cases where
nobody said so, and a default or a guess would else take a prompt off the premises.
"""

from __future__ import annotations

from registry.core.refusal import Refusal
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.models.tiers import Tier
from registry.selection.permissions import not_local


def in_local_only_tier(snapshot: Snapshot, entry: ModelEntry) -> bool:
    """Naming such a model, and no tier, must not be a way around that tier."""
    tiers = snapshot.tiers.values()
    return entry.free and any(tier.settings.local_only and entry.id in tier.models for tier in tiers)


def misspelling_refusal(snapshot: Snapshot, name: str, entry: ModelEntry) -> Refusal | None:
    """A slip in a local model's name can look like a cloud's, where it has an alias such as gpt-4o."""
    is_guess = entry.id not in snapshot.entries and not entry.prefixed
    if is_guess and entry.runtime and not entry.free and (meant := snapshot.private_near_miss(name)):
        fix = f"Did you mean '{meant}'? If not, write {entry.runtime.id}/{name}"
        return Refusal("unknown", f"unknown model. {fix}")
    return None


def fallback_refusal(
    snapshot: Snapshot, entry: ModelEntry, listed_by: Tier | None, named: ModelEntry | None
) -> Refusal | None:
    """`listed_by` is the tier that gave this candidate. `named` is the model of a request with no tier."""
    if entry.local:
        return None
    if listed_by and listed_by.settings.local_only:
        return not_local(entry, f"{listed_by.name} is local-only")
    if named is None or named is entry:
        return None
    if named.id not in snapshot.entries and any(tier.settings.local_only for tier in snapshot.tiers.values()):
        return not_local(entry, f"'{named.id}' is not configured, so it may be a local-only model misspelt")
    stays_on_the_premises = entry.free and not named.local
    if named.free and not stays_on_the_premises and not _is_listed_backup(snapshot, named.id, entry.id):
        return not_local(entry, f"the request named '{named.id}', whose tier lists no such backup")
    return None


def _is_listed_backup(snapshot: Snapshot, model_id: str, backup_id: str) -> bool:
    chains = (tier.chain for tier in snapshot.tiers.values() if model_id in tier.chain)
    return any(backup_id in chain[chain.index(model_id) :] for chain in chains)
