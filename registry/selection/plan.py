"""The ordered candidates of a request, and the rules that its call runs under."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, structs

from registry.core.context import TierId
from registry.core.descriptors import ModelOptions
from registry.core.errors import AuthenticationError, RegistryError
from registry.core.refusal import Refusal
from registry.models.entries import options_of
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.models.tiers import Tier, tier_name
from registry.privacy.rule import (
    LOCAL_ONLY,
    UNPROTECTED,
    Placement,
    Protection,
    call_protection,
    candidate_protection,
    in_local_only_tier,
    misspelling_refusal,
    not_local,
)
from registry.selection.permissions import AllowedTiers, configured_refusal
from registry.settings.schema import DEFAULT_TIMEOUT_MS, ModelSettings

_NOT_CHOSEN = Refusal("switched", "the application's strategy passed it over")


class SelectionRequest(Struct, frozen=True, gc=False):
    """All of a context that bears on the plan, in a form that can key a cache."""

    model: str | None = None
    model_source_key: str | None = None
    tier: TierId | None = None
    tier_source: str | None = None
    routed: bool = False
    """The tier was chosen by the prompt, and not by the caller."""
    local_only: bool = False
    allow_fallback: bool = True
    allowed: AllowedTiers = ()
    embedding: bool = False
    canary: bool = False
    with_default: bool = True
    """Whether the default model stands behind the tier's own. It does not in an escalation."""
    inherited: Protection = UNPROTECTED
    """What binds it from elsewhere, such as from its messages or from the tier that it was escalated from."""
    has_terms: bool = False
    """The application gave identifiers or detectors."""
    chosen: str | None = None
    """The choice of an application's own strategy."""
    drawn: str | None = None
    """The model that goes first, of those that share the tier's load."""


@dataclass(frozen=True, slots=True)
class CallPolicy:
    """The call keys in force: the tier's over the top level's. Times are in seconds."""

    timeout: float
    first_token_timeout: float
    retries: int
    local_only: bool
    fail_over_on: tuple[str, ...]
    stream_recovery: str
    hedge_after_ms: int | str = "off"
    spill_after: float = 0
    cache_ttl_ms: int = 0
    identifiers: str = "off"

    def fails_over_on(self, error: RegistryError) -> bool:
        """True unless a key or a prompt was refused: that is news for the caller, and no outage."""
        if isinstance(error, AuthenticationError) and not error.sent:
            return True
        return (
            error.error_kind not in ("authentication", "content_filter")
            or error.error_kind in self.fail_over_on
        )


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """One model's place in a plan."""

    position: int
    entry: ModelEntry
    source: str
    options: ModelOptions
    refusal: Refusal | None
    """Set where the configuration alone rules it out."""
    policy: CallPolicy
    """The plan's, with the model's own timeouts and retries."""
    protection: Protection


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """The models that one request may try, in order. It pins the snapshot that it was made from."""

    snapshot: Snapshot
    selection: SelectionRequest
    tier: Tier | None
    """The tier whose rules apply."""
    policy: CallPolicy
    protection: Protection
    """Of the whole call. A candidate's place may add to it."""
    candidates: tuple[Candidate, ...]
    group: tuple[str, str] | None = None
    """Where the tier's canary could have this request: `canary` or `primary`, and that model."""
    requested_tier: str | None = None
    routing_score: float | None = None

    @property
    def named(self) -> str:
        """The tier that it is for, else the model."""
        if self.selection.model and self.selection.tier is None:
            return self.snapshot.resolve(self.selection.model).id
        return self.tier.name if self.tier else ""


def make_plan(snapshot: Snapshot, selection: SelectionRequest) -> Plan:
    tier = _governing_tier(snapshot, selection)
    named = snapshot.resolve(selection.model) if selection.model and selection.tier is None else None
    places: dict[str, Placement] = {}
    for name, source, listed_by in _names(snapshot, selection, tier):
        entry = snapshot.resolve(name)
        places.setdefault(entry.id, Placement(entry, source, listed_by, named))
    ordered = list(places.values())
    of_call = LOCAL_ONLY if selection.local_only else UNPROTECTED
    of_call |= call_protection(snapshot, tier, selection.has_terms)
    if selection.tier is None and ordered and in_local_only_tier(snapshot, ordered[0].entry):
        of_call |= Protection(f"{ordered[0].entry.id} is in a local-only tier")
    of_call |= selection.inherited
    policy = _policy(snapshot, tier, of_call)
    # A strategy's choice from the usual list keeps those after it as backups; any other stands alone.
    chosen = selection.chosen
    if chosen and chosen not in places:
        ordered = [Placement(snapshot.resolve(chosen), "custom_strategy")]
    first = list(places).index(chosen) if chosen in places else 0
    if not selection.allow_fallback:
        ordered, first = ordered[first : first + 1], 0

    defaults = options_of(snapshot.settings.options)
    overrides = options_of(tier.settings.options if tier else None)
    candidates, so_far = [], of_call
    for position, place in enumerate(ordered):
        entry = place.entry
        # A call that fails over keeps the rules of the models before this one.
        protection = candidate_protection(snapshot, place, tier, so_far)
        so_far = structs.replace(protection, local_only=of_call.local_only, fix=of_call.fix)
        refusal = _refusal(snapshot, selection, place, protection)
        own = snapshot.settings.models.get(entry.id)
        candidates.append(
            Candidate(
                position=position,
                entry=entry,
                source=place.source,
                options=defaults.merged(entry.descriptor.options).merged(overrides),
                refusal=refusal or (_NOT_CHOSEN if position < first else None),
                policy=_policy(snapshot, tier, of_call, own) if own else policy,
                protection=protection,
            )
        )
    requested = tier_name(selection.tier) if selection.tier and not selection.routed else None
    group = _group(selection, tier)
    return Plan(snapshot, selection, tier, policy, of_call, tuple(candidates), group, requested)


def tier_request(tier: TierId, canary: bool = False) -> SelectionRequest:
    return SelectionRequest(tier=tier, tier_source=f"tier:{tier}", canary=canary)


def _governing_tier(snapshot: Snapshot, selection: SelectionRequest) -> Tier | None:
    tiers = snapshot.tiers
    if selection.tier in tiers or selection.embedding:
        return tiers.get(selection.tier or 0)
    if selection.model:
        keeps_backups = selection.tier is None and selection.allow_fallback
        return tiers.led_by(snapshot.resolve(selection.model).id) if keeps_backups else None
    return None if snapshot.default_model else tiers.get(1)


def _names(
    snapshot: Snapshot, selection: SelectionRequest, tier: Tier | None
) -> Iterator[tuple[str, str, Tier | None]]:
    """The candidates in order, perhaps with repeats: each name, its source, and the tier that lists it."""
    if selection.model:
        yield selection.model, "explicit_model", None
    if selection.embedding:
        # Vectors of different models don't mix, so there is never a second candidate.
        if not selection.model and snapshot.default_embedding_model:
            yield snapshot.default_embedding_model, "primary_embedding_model", None
        return
    if tier:
        source = selection.tier_source if selection.tier == tier.id else f"tier:{tier.id}"
        if selection.canary and tier.canary:
            yield tier.canary, f"{source}:canary", tier
        chain = _in_turn(tier, selection) if selection.model or selection.tier == tier.id else ()
        for position, name in enumerate(chain):
            role = ":backup" if position else ":weight" if name == selection.drawn else ""
            yield name, f"{source}{role}", tier
    if not selection.with_default:
        return
    layer1 = snapshot.tiers.get(1)
    if snapshot.default_model:
        yield snapshot.default_model, "primary_chat_model", None
    elif layer1:
        yield from ((name, "primary_chat_model", layer1) for name in _in_turn(layer1, selection))


def _in_turn(tier: Tier, selection: SelectionRequest) -> list[str]:
    """The tier's models, with the one that was drawn by weight moved to the front."""
    return sorted(tier.chain, key=lambda name: name != selection.drawn)


def _group(selection: SelectionRequest, tier: Tier | None) -> tuple[str, str] | None:
    is_steered = selection.model or selection.chosen or selection.embedding or not selection.with_default
    if is_steered or not (tier and tier.canary):
        return None
    return ("canary", tier.canary) if selection.canary else ("primary", tier.chain[0])


def _refusal(
    snapshot: Snapshot,
    selection: SelectionRequest,
    place: Placement,
    protection: Protection,
) -> Refusal | None:
    entry, name = place.entry, selection.model
    if place.source == "explicit_model" and name and (slip := misspelling_refusal(snapshot, name, entry)):
        return slip
    refusal = configured_refusal(entry, snapshot, selection.allowed, selection.embedding)
    # A model that only lacks its key here may have it where the service runs, so this comes first.
    is_usable = refusal is None or refusal.cause not in ("unknown", "capability")
    if protection.local_only and not entry.local and is_usable:
        return not_local(entry, protection)
    return refusal


def _policy(
    snapshot: Snapshot,
    tier: Tier | None,
    protection: Protection,
    model: ModelSettings | None = None,
) -> CallPolicy:
    defaults, of_tier = snapshot.settings, tier.settings if tier else None

    def setting(name: str, default: Any) -> Any:
        values = (getattr(each, name, None) for each in (model, of_tier, defaults))
        return next((value for value in values if value is not None), default)

    timeout_ms = setting("timeout_ms", DEFAULT_TIMEOUT_MS)
    return CallPolicy(
        timeout=timeout_ms / 1000,
        first_token_timeout=setting("first_token_timeout_ms", timeout_ms) / 1000,
        retries=setting("retries", 0),
        local_only=bool(protection.local_only),
        fail_over_on=setting("fail_over_on", ()),
        stream_recovery=setting("stream_recovery", "error"),
        hedge_after_ms=setting("hedge_after_ms", "off"),
        spill_after=setting("spill_after_ms", 0) / 1000,
        cache_ttl_ms=cache.ttl_ms if (cache := setting("cache", None)) else 0,
        identifiers=protection.identifiers,
    )
