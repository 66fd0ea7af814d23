"""Which model a context gets. Nothing here touches the network."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from registry.core.context import ExecutionContext
from registry.core.descriptors import ModelCapabilities
from registry.core.errors import BudgetExceededError, ModelSelectionError
from registry.core.ports import ChatModel
from registry.core.refusal import Refusal
from registry.models.entry import ModelEntry
from registry.models.model_registry import DynamicModelRegistry
from registry.selection.metadata import describe, write_outcome
from registry.selection.plan import Candidate, Plan
from registry.selection.planner import Planner
from registry.settings.schema import BreakerSettings


class ModelSelectionStrategy(Protocol):
    def select_model(self, context: ExecutionContext) -> ChatModel:
        """One of the registry's models, or `ModelSelectionError`. The client still applies every guard."""


class DynamicModelSelectionStrategy:
    def __init__(
        self,
        registry: DynamicModelRegistry,
        planner: Planner,
        health_refusal: Callable[[ModelEntry, BreakerSettings], Refusal | None],
    ) -> None:
        self.registry = registry
        self._planner = planner
        self._health_refusal = health_refusal

    def select_model(self, context: ExecutionContext) -> ChatModel:
        plan = self._planner.plan(context)
        chosen, refusals = None, {}
        for candidate in plan.candidates:
            refusal = candidate.refusal or self._health_refusal(
                candidate.entry, plan.snapshot.settings.breaker
            )
            if refusal is None:
                chosen = candidate
                break
            refusals[candidate] = refusal
        write_outcome(context, describe(plan, chosen, refusals))
        if chosen is None:
            raise nothing_to_call(plan, refusals)
        return self.registry.live_model(chosen.entry)

    def get_supported_models(self) -> set[str]:
        return {model.model_id for model in self.registry.get_all_models()}

    def is_model_available(self, model_id: str) -> bool:
        snapshot = self.registry.snapshot()
        entry = snapshot.find(model_id)
        return (
            entry is not None
            and (entry.refusal or self._health_refusal(entry, snapshot.settings.breaker)) is None
        )

    def get_model_capabilities(self, model_id: str) -> ModelCapabilities | None:
        descriptor = self.registry.get_descriptor(model_id)
        return descriptor.capabilities if descriptor else None


def nothing_to_call(plan: Plan, refusals: Mapping[Candidate, Refusal]) -> ModelSelectionError:
    reasons = {candidate.entry.id: refusal.reason for candidate, refusal in refusals.items()}
    causes = frozenset(refusal.cause for refusal in refusals.values())
    if reasons:
        message = "No model can take this request:" + "".join(
            f"\n  {id_}: {why}" for id_, why in reasons.items()
        )
    elif plan.selection.embedding:
        message = (
            "No embedding model is set. Name one, or give a `models:` entry `type: embedding` and `primary`."
        )
    else:
        message = (
            f"No model is set for this request. Set layer{plan.selection.layer or 1}.model or default-model."
        )
    error = (BudgetExceededError if "budget" in causes else ModelSelectionError)(message)
    error.reasons, error.causes = reasons, causes
    waits = [refusal.retry_after for refusal in refusals.values() if refusal.retry_after is not None]
    error.retry_after = min(waits, default=None)
    return error
