"""The learned policies that a configuration names, each checked against the models that it would route."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from registry.core.context import TierId
from registry.core.errors import ConfigError
from registry.models.tiers import Tiers, tier_path
from registry.settings.configuration import Configuration, KeyPath

if TYPE_CHECKING:
    from registry.routing.policy import Policy


def routing_policy(configuration: Configuration, tiers: Tiers) -> Policy | None:
    file = configuration.settings.routing and configuration.settings.routing.policy
    return _load(configuration, ("routing", "policy"), file, "router", tiers, 1, 2) if file else None


def cascade_policies(configuration: Configuration, tiers: Tiers) -> dict[TierId, Policy]:
    found = {}
    for tier in tiers.values():
        if (escalate := tier.settings.escalate) and escalate.policy:
            path, stronger = (*tier_path(tier.id), "escalate", "policy"), tiers.resolve(escalate.to) or 2
            found[tier.id] = _load(configuration, path, escalate.policy, "cascade", tiers, tier.id, stronger)
    return found


def _load(
    configuration: Configuration,
    path: KeyPath,
    file: str,
    kind: Literal["router", "cascade"],
    tiers: Tiers,
    weak: TierId,
    strong: TierId,
) -> Policy:
    from registry.routing.policy import load_policy

    if not all(each in tiers and tiers[each].chain for each in (weak, strong)):
        raise configuration.error(path, "a policy chooses between two tiers, and each needs a model.")
    try:
        policy = load_policy(file)
    except ConfigError as error:
        raise configuration.error(path, str(error)) from None
    if refusal := policy.refusal(kind, tiers[weak].chain[0], tiers[strong].chain[0]):
        raise configuration.error(path, f"the policy {file} cannot be used: {refusal.rstrip('.')}.")
    return policy
