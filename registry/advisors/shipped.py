"""Builds the identifiers advisor and the cache for a configuration. One that is off is not even imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from registry.advisors.detectors import Detector
from registry.budget.prices import Prices
from registry.core.ports import Clock
from registry.models.snapshot import Snapshot
from registry.settings.schema import CallSettings
from registry.stores.contract import Store


def identifier_advisor(detectors: Sequence[Detector], snapshot: Snapshot) -> object | None:
    if all(each.identifiers in (None, "off") for each in _call_settings(snapshot)):
        return None
    from registry.advisors.identifiers.advisor import IdentifierAdvisor
    from registry.advisors.identifiers.finder import Rules

    own = snapshot.settings.identifier_rules
    return IdentifierAdvisor(Rules(own.terms if own else (), own.patterns if own else {}, detectors))


def cache_advisor(
    store: Callable[[], Store], prices: Prices, clock: Clock, snapshot: Snapshot
) -> object | None:
    if not any(each.cache and each.cache.ttl_ms for each in _call_settings(snapshot)):
        return None
    from registry.advisors.cache.advisor import CacheAdvisor
    from registry.advisors.cache.entries import Entries

    return CacheAdvisor(Entries(store().cache, clock, snapshot.settings.cache_size_mb * 10**6), prices)


def _call_settings(snapshot: Snapshot) -> Iterator[CallSettings]:
    yield snapshot.settings
    yield from (tier.settings for tier in snapshot.tiers.values())
