"""Which model a context gets. No model's server is asked."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol

from msgspec import Struct

from registry.core.context import ExecutionContext, read_context
from registry.core.descriptors import ModelCapabilities
from registry.core.errors import BudgetExceededError, ModelSelectionError
from registry.core.ports import ChatModel
from registry.core.refusal import Refusal
from registry.core.request import ChatRequest
from registry.models.model_registry import DynamicModelRegistry
from registry.models.tiers import model_key
from registry.selection.attempt_reservation import AttemptReservation
from registry.selection.bound_models import Complete, SelectedModel
from registry.selection.demand import ChatDemand
from registry.selection.guards import Guards
from registry.selection.metadata import describe, write_outcome
from registry.selection.plan import Candidate, Plan
from registry.selection.planner import Planner
from registry.selection.scope import current_scope

NO_REQUEST = ChatRequest(())


class ModelSelectionStrategy(Protocol):
    """Chooses the model for each chat call. The container's is asked once a call."""

    def select_model(self, context: ExecutionContext) -> ChatModel:
        """One of the registry's models, or `ModelSelectionError`. The client still applies every guard."""


class PendingCall(Struct):
    """What passes between a call and the default strategy, through any wrapper around it."""

    canary: bool | None
    """Settles the canary's draw, as `explain` does."""
    model: SelectedModel | None = None
    error: ModelSelectionError | None = None


pending_call: ContextVar[PendingCall | None] = ContextVar("modelreg_pending_call", default=None)


class DynamicModelSelectionStrategy:
    """The default strategy: the first of a request's candidates that passes every guard."""

    def __init__(
        self, registry: DynamicModelRegistry, planner: Planner, guards: Guards, complete: Complete
    ) -> None:
        self.registry = registry
        self._planner = planner
        self._guards = guards
        self._complete = complete

    def select_model(self, context: ExecutionContext) -> SelectedModel:
        if (pending := pending_call.get()) is None:
            context = replace(read_context(context))  # The caller may go on to change its own.
        request = context.request
        plan = self._planner.plan(context, request, canary=pending.canary if pending else None)
        # A call reserves in the store next, and must not block its event loop on it here.
        chosen, refusals = self._first_to_pass(plan, context, request, with_store=pending is None)
        write_outcome(context, describe(plan, chosen, refusals), plan.snapshot)
        model = SelectedModel(self._complete, chosen.entry.id if chosen else "", plan, context)
        error = None if chosen else nothing_to_call(plan, refusals)
        if pending:
            pending.model, pending.error = model, error
        if error:
            raise error
        return model

    def get_supported_models(self) -> set[str]:
        return {model.model_id for model in self.registry.get_all_models()}

    def is_model_available(self, model_id: str) -> bool:
        if (entry := self.registry.snapshot().find(model_id)) is None:
            return False
        context = ExecutionContext(preferred_model=entry.id, allow_fallback=False)
        plan = self._planner.plan(context, embedding=entry.embedding)
        return self._first_to_pass(plan, context, None, with_store=False)[0] is not None

    def get_model_capabilities(self, model_id: str) -> ModelCapabilities | None:
        entry = self.registry.snapshot().find(model_id)
        return entry.capabilities if entry else None

    def _first_to_pass(
        self, plan: Plan, context: ExecutionContext, request: ChatRequest | None, with_store: bool
    ) -> tuple[Candidate | None, dict[Candidate, Refusal]]:
        refusals: dict[Candidate, Refusal] = {}
        for candidate in plan.candidates:
            demand = ChatDemand(candidate, request or NO_REQUEST)
            attempt = AttemptReservation(plan, candidate, context, demand, current_scope.get())
            if (refusal := self._guards.check(attempt, with_store=with_store)) is None:
                return candidate, refusals
            refusals[candidate] = refusal
        return None, refusals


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
        message = f"No model is set for this request. Set {model_key(plan.selection.tier)} or default-model."
    error = (BudgetExceededError if "budget" in causes else ModelSelectionError)(message)
    error.reasons, error.causes = reasons, causes
    waits = [refusal.retry_after for refusal in refusals.values() if refusal.retry_after is not None]
    error.retry_after = min(waits, default=None)
    return error
