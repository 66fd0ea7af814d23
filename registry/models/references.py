"""Checks that each setting which names a tier or a model names exactly one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from registry.core.errors import did_you_mean
from registry.models.tiers import tier_name, tier_path

if TYPE_CHECKING:
    from registry.models.snapshot import Snapshot


def check_references(snapshot: Snapshot) -> None:
    settings, tiers = snapshot.settings, snapshot.tiers
    for each in tiers.values():
        if escalate := each.settings.escalate:
            path = (*tier_path(each.id), "escalate", "to")
            tiers.require(escalate.to, path)
            stronger = tiers.get(tiers.resolve(escalate.to) or 0)
            if stronger is None or stronger is each or not stronger.chain:
                raise snapshot.configuration.error(path, "`escalate.to` must be another tier, with a model.")
    for name, tier in settings.task_types.items():
        tiers.require(tier, ("task_types", name))
    for name, intent in settings.intent_routing.intents.items():
        tiers.require(intent.tier or 1, ("intent_routing", "intents", name, "tier"))
    for name, key in settings.gateway.keys.items():
        for model in key.models or ():
            if snapshot.find(model) is None:
                problem = f"There is no model '{model}'.{did_you_mean(model, list(snapshot.names))}"
                raise snapshot.configuration.error(("gateway", "keys", name, "models"), problem)
        for tier in key.layers or ():
            tiers.require(tier_name(tier), ("gateway", "keys", name, "layers"))
    for pattern in settings.gateway.wildcards:
        runtime, _, name = pattern.partition("/")
        if runtime not in settings.runtimes or not name.endswith("*") or "*" in name[:-1]:
            problem = "a wildcard is RUNTIME/* or RUNTIME/START*, where RUNTIME is one of `runtimes`."
            raise snapshot.configuration.error(("gateway", "wildcards"), problem)
    for name, model_id in snapshot.names.items():
        named = tiers.id_of(name)
        if named and named in tiers and tiers[named].chain[:1] != (model_id,):
            problem = f"'{name}' names both the tier '{tier_name(named)}' and the model '{model_id}'."
            raise snapshot.configuration.error(tier_path(named), f"{problem} Rename one.")
