"""The ordered candidates of a request, and the rules that its call runs under."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from registry.core.context import TierId
from registry.core.descriptors import ModelOptions
from registry.core.errors import AuthenticationError, RegistryError
from registry.core.refusal import Refusal
from registry.models.entries import options_of
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.models.tiers import Tier
from registry.selection.locality import fallback_refusal, in_local_only_tier, misspelling_refusal
from registry.selection.permissions import AllowedTiers, configured_refusal
from registry.settings.schema import DEFAULT_TIMEOUT_MS, CallSettings

_NOT_CHOSEN = Refusal("switched", "the application's strategy passed it over")


class SelectionRequest(Struct, frozen=True, gc=False):
    """All of a context that bears on the plan, in a form that can key a cache."""

    model: str | None = None
    model_source_key: str | None = None
    tier: TierId | None = None
    tier_source: str | None = None
    local_only: bool = False
    allow_fallback: bool = True
    allowed: AllowedTiers = ()
    embedding: bool = False
    canary: bool = False
    with_default: bool = True
    """Whether the default model stands behind the tier's own. It does not in an escalation."""
    identifiers: str = "off"
    """The least strict rule on identifiers that the plan may have."""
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
    cache_ttl_ms: int = 0
    identifiers: str = "off"

    def fails_over_on(self, error: RegistryError) -> bool:
        """A refused key or prompt is news for the caller, not an outage to route around."""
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
    identifiers: str = "off"
    """The strictest rule on identifiers among the request's, and those of the tier that it comes from."""
    must_be_local: bool = False
    """A rule of this call counts on its being local, which only its server can confirm."""


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """The models that one request may try, in order. It pins the snapshot that it was made from."""

    snapshot: Snapshot
    selection: SelectionRequest
    tier: Tier | None
    """The tier whose rules apply."""
    policy: CallPolicy
    candidates: tuple[Candidate, ...]
    group: tuple[str, str] | None = None
    """Where the tier's canary could have this request: `canary` or `primary`, and that model."""
    routing_score: float | None = None


class _Source(NamedTuple):
    """A model, and where its place in the plan comes from."""

    entry: ModelEntry
    name: str
    listed_by: Tier | None


def make_plan(snapshot: Snapshot, selection: SelectionRequest) -> Plan:
    tier = _governing_tier(snapshot, selection)
    sources: dict[str, _Source] = {}
    for name, source, listed_by in _names(snapshot, selection, tier):
        entry = snapshot.resolve(name)
        sources.setdefault(entry.id, _Source(entry, source, listed_by))
    ordered = list(sources.values())
    stays_local = selection.tier is None and bool(ordered) and in_local_only_tier(snapshot, ordered[0].entry)
    policy = _policy(snapshot.settings, tier.settings if tier else None, selection, stays_local)
    # A strategy's choice from the usual list keeps those after it as backups; any other stands alone.
    chosen = selection.chosen
    if chosen and chosen not in sources:
        ordered = [_Source(snapshot.resolve(chosen), "custom_strategy", None)]
    first = list(sources).index(chosen) if chosen in sources else 0
    if not selection.allow_fallback:
        ordered, first = ordered[first : first + 1], 0
    defaults = options_of(snapshot.settings.options)
    overrides = options_of(tier.settings.options if tier else None)
    candidates = (
        Candidate(
            position=position,
            entry=each.entry,
            source=each.name,
            options=defaults.merged(each.entry.descriptor.options).merged(overrides),
            refusal=_refusal(snapshot, selection, policy, each)
            or (_NOT_CHOSEN if position < first else None),
            identifiers=_identifiers(snapshot, tier, policy, each, selection.embedding),
            must_be_local=_must_be_local(snapshot, selection, policy, each),
        )
        for position, each in enumerate(ordered)
    )
    return Plan(snapshot, selection, tier, policy, tuple(candidates), _group(selection, tier))


def strictest(*identifier_rules: str | None) -> str:
    return max(filter(None, identifier_rules), key=("off", "mask", "keep_local").index, default="off")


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
            yield name, f"{source}{':backup' if position else ''}", tier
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
    snapshot: Snapshot, selection: SelectionRequest, policy: CallPolicy, source: _Source
) -> Refusal | None:
    entry, name = source.entry, selection.model
    named = snapshot.resolve(name) if name and selection.tier is None else None
    if source.name == "explicit_model" and name and (slip := misspelling_refusal(snapshot, name, entry)):
        return slip
    refusal = configured_refusal(entry, snapshot, policy.local_only, selection.allowed, selection.embedding)
    # A model that only lacks its key here may have it where the service runs, so this comes first.
    if source.name != "custom_strategy" and (refusal is None or refusal.cause == "credentials"):
        return fallback_refusal(snapshot, entry, source.listed_by, named) or refusal
    return refusal


def _must_be_local(
    snapshot: Snapshot, selection: SelectionRequest, policy: CallPolicy, source: _Source
) -> bool:
    """`ollama cp` can give a cloud model any name, so the name alone does not show it."""
    entry, tiers = source.entry, snapshot.tiers.values()
    if not (entry.free and entry.runtime and entry.runtime.provider.name == "ollama"):
        return False
    return bool(
        policy.local_only
        or (source.listed_by and source.listed_by.settings.local_only)
        or (selection.model and selection.tier is None and source.name != "explicit_model")
        or strictest(policy.identifiers, *(tier.settings.identifiers for tier in tiers)) != "off"
    )


def _identifiers(
    snapshot: Snapshot, tier: Tier | None, policy: CallPolicy, source: _Source, embedding: bool
) -> str:
    """A model that no chain gave takes the rules of every tier that it is in."""
    model_id, every = source.entry.id, snapshot.tiers.values()
    tiers = [source.listed_by] if source.listed_by else [each for each in every if model_id in each.models]
    is_stated = snapshot.settings.identifiers or (tier and tier.settings.identifiers)
    if not (tiers or is_stated) and (embedding or model_id not in snapshot.entries):
        # No tier can list an embedding model or an unknown name, yet they get the same patients' texts.
        tiers = list(every)
    return strictest(policy.identifiers, *(each.settings.identifiers for each in tiers))


def _policy(
    defaults: CallSettings, tier: CallSettings | None, selection: SelectionRequest, local_only: bool
) -> CallPolicy:
    def setting(name: str, default: Any) -> Any:
        values = (getattr(tier, name, None), getattr(defaults, name))
        return next((value for value in values if value is not None), default)

    timeout_ms = setting("timeout_ms", DEFAULT_TIMEOUT_MS)
    return CallPolicy(
        timeout=timeout_ms / 1000,
        first_token_timeout=setting("first_token_timeout_ms", timeout_ms) / 1000,
        retries=setting("retries", 0),
        local_only=bool(
            local_only or selection.local_only or defaults.local_only or (tier and tier.local_only)
        ),
        fail_over_on=setting("fail_over_on", ()),
        stream_recovery=setting("stream_recovery", "error"),
        hedge_after_ms=setting("hedge_after_ms", "off"),
        cache_ttl_ms=cache.ttl_ms if (cache := setting("cache", None)) else 0,
        identifiers=strictest(setting("identifiers", "off"), selection.identifiers),
    )
