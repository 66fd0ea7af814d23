"""The strategy that chooses each chat's model, and how its choice becomes the call's plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, Protocol

from msgspec import Struct

from registry.core.blocks import read_context
from registry.core.context import CHOICE_FIELDS, ExecutionContext, selecting_for
from registry.core.descriptors import ModelCapabilities
from registry.core.errors import BudgetExceededError, ConfigError, ModelSelectionError
from registry.core.ports import ChatModel, Driver
from registry.core.refusal import Refusal
from registry.core.reply import Completion
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import Snapshot
from registry.models.tiers import model_key
from registry.selection.guards import Guards
from registry.selection.metadata import describe, write_outcome
from registry.selection.plan import Candidate, Plan
from registry.selection.planner import Planner
from registry.upstream.discovery import ModelDiscovery

Complete = Callable[[Any, ExecutionContext, bool], Completion]
"""Calls as a client does, but asks no strategy, which may be the caller. The flag is the canary's draw."""

NO_REQUEST = ChatRequest(())
_BINDING_FIELDS = ("local_only", "identifiers", "inherited", "outer", "allowance", "user_id")
_ASKING_FIELDS = (*CHOICE_FIELDS, *_BINDING_FIELDS, "allow_fallback")
_what_is_asked = attrgetter(*_ASKING_FIELDS)


class ModelSelectionStrategy(Protocol):
    """Chooses the model for each chat call. The container's is asked once a call."""

    def select_model(self, context: ExecutionContext) -> ChatModel:
        """One of the registry's models, or `ModelSelectionError`. The client still applies every guard."""


class RegisteredModel(Struct, eq=False):
    """One model of the registry, by its ID."""

    _complete: Complete
    model_id: str

    def complete(self, request: Any) -> Completion:
        """Blocks. It asks this model and no other. `request` is a `ChatRequest` or a prompt."""
        context = replace(
            read_context(None), preferred_model=self.model_id, allow_fallback=False, metadata={}
        )
        return self._complete(request, context, False)

    def __repr__(self) -> str:
        return f"RegisteredModel({self.model_id!r})"


class SelectedModel(Struct, eq=False):
    """The default strategy's choice: the plan of a request, with its backups and rules, as a model."""

    _complete: Complete
    _guards: Guards
    plan: Plan
    context: ExecutionContext
    _request: ChatRequest | None
    chosen: Candidate | None = None
    refusals: dict[Candidate, Refusal] | None = None
    """Why the candidates before `chosen` are passed over. Both are unset until `model_id` is read."""

    @property
    def model_id(self) -> str:
        """The model that is tried first. Reading it runs the guards, and may ask the state store."""
        if self.refusals is None:
            refusals = {}
            for verdict in self._guards.dry_run(self.plan, self.context, self._request or NO_REQUEST):
                if verdict.refusal is None:
                    self.chosen = verdict.candidate
                    break
                refusals[verdict.candidate] = verdict.refusal
            self.refusals = refusals
            write_outcome(self.context, describe(self.plan, self.chosen, refusals), self.plan.snapshot)
        # With no candidate free now, a call probes one or waits for one.
        waited_for = (each for each, why in self.refusals.items() if why.retry_after is not None)
        first = self.chosen or next(waited_for, None)
        return first.entry.id if first else ""

    def complete(self, request: Any) -> Completion:
        """Blocks. It does all that `client.chat` does with that context."""
        return self._complete(request, read_context(self.context), self.plan.selection.canary)

    def __repr__(self) -> str:
        return f"SelectedModel({self.model_id!r})"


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
        """Outside a call, it also writes the context's metadata, and raises if no candidate passes."""
        if in_call := selecting_for.get():
            request, snapshot, canary = in_call
            plan = self._planner.plan(snapshot, context, request, canary)
            return SelectedModel(self._complete, self._guards, plan, context, request)
        context = replace(read_context(context))  # The caller may go on to change its own.
        snapshot = self.registry.snapshot()
        plan = self._planner.plan(snapshot, self._planner.inherit(snapshot, context, NO_REQUEST)[0])
        model = SelectedModel(self._complete, self._guards, plan, context, None)
        if not (model.model_id and model.chosen):
            raise nothing_to_call(plan, model.refusals or {})
        return model

    def get_supported_models(self) -> set[str]:
        return {model.model_id for model in self.registry.get_all_models()}

    def is_model_available(self, model_id: str) -> bool:
        if (entry := (snapshot := self.registry.snapshot()).find(model_id)) is None:
            return False
        context = ExecutionContext(preferred_model=entry.id, allow_fallback=False)
        plan = self._planner.plan(snapshot, context, EmbeddingRequest(()) if entry.embedding else None)
        return any(
            not each.refusal for each in self._guards.dry_run(plan, context, NO_REQUEST, with_store=False)
        )

    def get_model_capabilities(self, model_id: str) -> ModelCapabilities | None:
        entry = self.registry.snapshot().find(model_id)
        return entry.capabilities if entry else None


class Selector:
    """Asks the container's strategy, whatever it is, and turns its choice into a call's plan."""

    def __init__(
        self, strategy: Callable[[], ModelSelectionStrategy], planner: Planner, discovery: ModelDiscovery
    ) -> None:
        self._strategy = strategy
        self._planner = planner
        self._discovery = discovery

    async def select(
        self,
        snapshot: Snapshot,
        context: ExecutionContext,
        request: ChatRequest | None,
        driver: Driver,
        canary: bool | None = None,
    ) -> tuple[Plan, Mapping[str, Refusal]]:
        """The plan and, if the strategy has read its first model, why those before that are passed over."""
        asked, token = _what_is_asked(context), selecting_for.set((request, snapshot, canary))
        try:
            model = self._strategy().select_model(context)
        finally:
            selecting_for.reset(token)
        if _what_is_asked(context) != asked:
            plan = self._plan_for(model, self._plan_after_edit(snapshot, context, asked, request))
        elif type(model) is SelectedModel and model.context is context and model.plan.snapshot is snapshot:
            plan = model.plan
        else:
            plan = self._plan_for(model, self._planner.plan(snapshot, context, request, canary=False))
        if not plan.candidates and not snapshot.entries:
            await driver.call(self._discovery.ensure_a_model, snapshot)
            return self._planner.plan(snapshot, context, request), {}
        if type(model) is not SelectedModel or not (model.chosen and model.refusals):
            return plan, {}
        # A spent budget refuses again, and only a real reservation tells the observers and the status so.
        return plan, {
            each.entry.id: why
            for each, why in model.refusals.items()
            if why.cause != "budget" or why.retry_after is not None
        }

    def _plan_after_edit(
        self,
        snapshot: Snapshot,
        context: ExecutionContext,
        asked: tuple[Any, ...],
        request: ChatRequest | None,
    ) -> Plan:
        """The plan of a context that the strategy has changed. That may move the call, but lifts no rule."""
        callers = replace(context, **dict(zip(_ASKING_FIELDS, asked, strict=True)))
        bound = context.within(callers)
        for name in _BINDING_FIELDS:
            setattr(context, name, getattr(bound, name))
        moved = self._planner.plan(snapshot, context, request, canary=False)
        own = self._planner.plan(snapshot, callers, request, canary=False)
        return self._planner.within(moved.selection, own)

    def _plan_for(self, model: object, own: Plan) -> Plan:
        """The plan that tries the strategy's model first, under the rules of the caller's own plan."""
        if isinstance(model, SelectedModel):
            return self._planner.within(model.plan.selection, own)
        beans = own.snapshot.ids_by_bean
        model_id = model.model_id if isinstance(model, RegisteredModel) else beans.get(id(model))
        if model_id is None:
            raise ConfigError(
                "A strategy must return one of the registry's models: use registry.get_model(name)."
            )
        return self._planner.starting_with(own, model_id)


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
