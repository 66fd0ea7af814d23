"""The privacy rule: a call's protection is the strictest of all that bears on its data.

Each source gives a `Protection`, and `|` merges them. docs/guards.md lists the sources in one table.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import or_

from msgspec import Struct, structs

from registry.core.protection import IdentifiersRule
from registry.core.refusal import Refusal
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.models.tiers import Tier

_STRICTNESS = ("off", "mask", "keep_local")


class Protection(Struct, frozen=True, gc=False):
    """What must hold before a model gets a prompt. The egress step enforces it."""

    local_only: str = ""
    """The rule, in words, by which the model must be local. Empty if there is none."""
    identifiers: IdentifiersRule = "off"
    identifiers_source: str = ""
    """Where the rule on identifiers comes from, in words."""
    confirm_local: bool = False
    """A rule counts on the model's being local, which only its server can confirm."""
    fix: str = ""
    """What would lift `local_only`, where that is not plain."""

    def __or__(self, other: Protection) -> Protection:
        """The stricter of each rule. Where both have the same, this one's source is named."""
        stricter = other if is_stricter(other.identifiers, self.identifiers) else self
        local = self if self.local_only else other
        return Protection(local.local_only, stricter.identifiers, stricter.identifiers_source, fix=local.fix)


UNPROTECTED = Protection()
LOCAL_ONLY = Protection("the request is local-only")


class Placement(Struct, frozen=True):
    """How a model came to be a candidate."""

    entry: ModelEntry
    source: str
    """For `modelSelectionSource`."""
    listed_by: Tier | None = None
    """The tier whose list gave it."""
    named: ModelEntry | None = None
    """The model of a request that names no tier."""


def call_protection(snapshot: Snapshot, tier: Tier | None, has_terms: bool) -> Protection:
    """What the configuration asks of a whole call. `has_terms`: code gave identifiers or detectors."""
    if tier and tier.settings.local_only:
        local_only = f"{tier.name} is local-only"
    else:
        local_only = "the top level is local-only" if snapshot.settings.local_only else ""
    return Protection(local_only) | (
        _identifiers_rule(snapshot, tier) or _rule_for_terms(snapshot, has_terms)
    )


def candidate_protection(
    snapshot: Snapshot, place: Placement, tier: Tier | None, call: Protection
) -> Protection:
    """Adds the rules of a candidate's place to those that its call has met so far."""
    entry, every = place.entry, snapshot.tiers.values()
    # A model that no list gave takes the rules of every tier that it is in.
    tiers = [place.listed_by] if place.listed_by else [each for each in every if entry.id in each.models]
    of_place = _strictest_of(snapshot, tiers) if tiers else of_every_tier(snapshot, "the model is in no tier")
    found = call | _fallback_rule(snapshot, place, tier) | of_place
    # `ollama cp` can give a cloud model any name, so the name alone does not show it.
    may_be_forwarded = entry.free and entry.runtime is not None
    is_counted_on = (
        found != UNPROTECTED
        or place.named not in (None, entry)
        or _strictest_of(snapshot, every) != UNPROTECTED
    )
    return structs.replace(found, confirm_local=may_be_forwarded and is_counted_on)


def of_every_tier(snapshot: Snapshot, why: str) -> Protection:
    """For a call whose texts may be any tier's: the strictest rule on identifiers that one has."""
    strictest = _strictest_of(snapshot, snapshot.tiers.values())
    if snapshot.settings.identifiers == "off" or strictest == UNPROTECTED:
        return UNPROTECTED
    return structs.replace(strictest, identifiers_source=f"{strictest.identifiers_source}, since {why}")


def merged(protections: Iterable[Protection]) -> Protection:
    return reduce(or_, protections, UNPROTECTED)


def is_stricter(rule: IdentifiersRule, than: IdentifiersRule) -> bool:
    return _STRICTNESS.index(rule) > _STRICTNESS.index(than)


def in_local_only_tier(snapshot: Snapshot, entry: ModelEntry) -> bool:
    """True if naming this model, and no tier, would be a way around a local-only tier."""
    tiers = snapshot.tiers.values()
    return entry.free and any(tier.settings.local_only and entry.id in tier.models for tier in tiers)


def misspelling_refusal(snapshot: Snapshot, name: str, entry: ModelEntry) -> Refusal | None:
    """Refuses a slip in a local model's name that looks like a cloud's, as with an alias such as gpt-4o."""
    is_guess = entry.id not in snapshot.entries and not entry.prefixed
    if is_guess and entry.runtime and not entry.free and (meant := snapshot.private_near_miss(name)):
        fix = f"Did you mean '{meant}'? If not, write {entry.runtime.id}/{name}"
        return Refusal("unknown", f"unknown model. {fix}")
    return None


def not_local(entry: ModelEntry, rule: Protection) -> Refusal:
    """The refusal of a model that is not local, under this rule."""
    if entry.runtime is None:
        why = "this model of the application's does not set `local = True`"
    elif entry.forwarded:
        why = "its server forwards this model to a cloud"
    else:
        doubtful = " (if it is, say `local: true`)" if entry.runtime.free else ""
        why = f"runtime '{entry.runtime.id}' is not local{doubtful}"
    return Refusal("local_only", f"{rule.local_only}, and {why}" + (f". {rule.fix}" if rule.fix else ""))


def _identifiers_rule(snapshot: Snapshot, tier: Tier | None) -> Protection | None:
    """The tier's rule, else the top level's. `None` where neither sets one."""
    if tier and tier.settings.identifiers:
        return Protection("", tier.settings.identifiers, tier.name)
    rule = snapshot.settings.identifiers
    return Protection("", rule, "the top level") if rule else None


def _rule_for_terms(snapshot: Snapshot, has_terms: bool) -> Protection:
    """Whoever gives identifiers means them to be hidden."""
    rules = snapshot.settings.identifier_rules
    is_given = has_terms or (rules and (rules.terms or rules.patterns or rules.find))
    return Protection("", "mask", "the identifiers that were given") if is_given else UNPROTECTED


def _strictest_of(snapshot: Snapshot, tiers: Iterable[Tier]) -> Protection:
    return merged(filter(None, (_identifiers_rule(snapshot, tier) for tier in tiers)))


def _fallback_rule(snapshot: Snapshot, place: Placement, tier: Tier | None) -> Protection:
    """Why a candidate of a call that is not local-only must be local all the same, if it must."""
    entry, named = place.entry, place.named
    if place.listed_by and place.listed_by.settings.local_only:
        return Protection(f"{place.listed_by.name} is local-only")
    is_default = place.source == "primary_chat_model" and place.listed_by is not tier
    if is_default and tier and tier.chain and _needs_listing(entry, [*map(snapshot.resolve, tier.chain)]):
        fix = "To allow it, list it among that tier's backups"
        return Protection(f"{tier.name} lists only local models", fix=fix)
    if named is None or named is entry:
        return UNPROTECTED
    if named.id not in snapshot.entries and any(tier.settings.local_only for tier in snapshot.tiers.values()):
        return Protection(f"'{named.id}' is not configured, so it may be a local-only model misspelt")
    if _needs_listing(entry, [named]) and not _is_listed_backup(snapshot, named.id, entry.id):
        return Protection(f"the request named '{named.id}', whose tier lists no such backup")
    return UNPROTECTED


def _needs_listing(fallback: ModelEntry, asked: list[ModelEntry]) -> bool:
    """True if the models asked for are on the premises, so that an unlisted fallback must be local."""
    stays_on_the_premises = fallback.free and not all(each.local for each in asked)
    return all(each.free for each in asked) and not stays_on_the_premises


def _is_listed_backup(snapshot: Snapshot, model_id: str, backup_id: str) -> bool:
    chains = (tier.chain for tier in snapshot.tiers.values() if model_id in tier.chain)
    return any(backup_id in chain[chain.index(model_id) :] for chain in chains)
