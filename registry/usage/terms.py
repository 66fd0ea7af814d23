"""The budgets and prices that a usage report is read against."""

from __future__ import annotations

from registry.budget.prices import Prices
from registry.core.limits import TOTAL_SCOPE, allowance_scope, model_scope
from registry.core.money import to_nanos
from registry.core.reply import Usage
from registry.models.model_registry import DynamicModelRegistry
from registry.usage.ledger import UsageTerms


def current_terms(registry: DynamicModelRegistry, prices: Prices) -> UsageTerms:
    snapshot = registry.snapshot()
    caps = {TOTAL_SCOPE: snapshot.monthly_nanos}
    caps |= {model_scope(entry.id): entry.monthly_nanos for entry in snapshot.entries.values()}
    for name, key in snapshot.settings.gateway.keys.items():
        caps[allowance_scope(name)] = None if key.monthly_usd is None else to_nanos(key.monthly_usd)
    strong = snapshot.tiers[2].chain if 2 in snapshot.tiers else ()
    price = prices.of(snapshot.entries[strong[0]]) if strong else None

    def layer2_cost(usage: Usage) -> int | None:
        return price.nanos(usage) if price else None

    return UsageTerms(
        snapshot.zone, {scope: cap for scope, cap in caps.items() if cap is not None}, layer2_cost
    )
