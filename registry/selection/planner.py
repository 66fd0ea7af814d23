"""From a context to its plan. Plans are cached, so selection costs the same for any number of models."""

from __future__ import annotations

from functools import lru_cache

from registry.core.context import AnalysisLevel, ExecutionContext, SecurityTaskType
from registry.core.errors import InvalidRequestError, did_you_mean
from registry.core.request import ChatRequest
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import REMEMBERED_NAMES, Snapshot, constant_name
from registry.routing.intent import IntentClassifier, RuleBasedClassifier
from registry.selection.metadata import requested_model
from registry.selection.plan import Plan, SelectionRequest, make_plan

MAX_MODEL_NAME_LENGTH = 2048
"""Bedrock's limit for an ARN, the longest kind of name."""
_LEVELS = {level.name: level.tier for level in AnalysisLevel}


class Planner:
    def __init__(self, registry: DynamicModelRegistry, classifier: IntentClassifier | None) -> None:
        self._registry = registry
        self._classifier = classifier
        self._plan = lru_cache(REMEMBERED_NAMES)(_plan_at_revision)
        self._rules = lru_cache(1)(
            lambda snapshot: RuleBasedClassifier(snapshot.settings.intent_routing.intents)
        )
        self._cached_for: Snapshot | None = None

    def plan(
        self, context: ExecutionContext, request: ChatRequest | None = None, embedding: bool = False
    ) -> Plan:
        snapshot = self._registry.snapshot()
        if snapshot is not self._cached_for:
            self._plan.cache_clear()
            self._cached_for = snapshot
        model, model_source_key = requested_model(context)
        tier, source = _tier(context, snapshot)
        if tier is None and model is None and request and snapshot.settings.intent_routing.enabled:
            intent = (self._classifier or self._rules(snapshot)).classify(request.prompt)
            tier, source = intent.tier, f"intent:{intent.name}"
        selection = SelectionRequest(
            model if model is None else _model_name(model),
            model_source_key,
            tier if tier is None or tier == 1 else 2,
            source,
            context.local_only,
            context.allow_fallback,
            context.allowance.layers if context.allowance else None,
            embedding,
        )
        return self._plan(snapshot, snapshot.revision, selection)

    def starting_with(self, plan: Plan, model_id: str) -> Plan:
        return self._plan(plan.snapshot, plan.snapshot.revision, plan.selection._replace(chosen=model_id))


def _plan_at_revision(snapshot: Snapshot, _revision: int, selection: SelectionRequest) -> Plan:
    return make_plan(snapshot, selection)


def _model_name(model: object) -> str:
    if not isinstance(model, str) or len(model) > MAX_MODEL_NAME_LENGTH or not model.strip().isprintable():
        raise InvalidRequestError(
            f"A model's name is one line of at most {MAX_MODEL_NAME_LENGTH} characters."
        )
    return model.strip()


def _tier(context: ExecutionContext, snapshot: Snapshot) -> tuple[int | None, str | None]:
    if context.analysis_level is not None:
        return _named_tier("analysis_level", context.analysis_level, _LEVELS)
    if context.security_task_type is not None:
        return _named_tier("security_task_type", context.security_task_type, snapshot.task_tiers)
    tier = context.tier
    if tier is None:
        return None, None
    if not isinstance(tier, int) or tier < 1:
        raise InvalidRequestError(f"tier must be a whole number from 1, not {tier!r}.")
    return tier, f"tier:{tier:d}"


def _named_tier(
    field: str, value: AnalysisLevel | SecurityTaskType | str, tiers: dict[str, int]
) -> tuple[int, str]:
    name = constant_name(str(getattr(value, "name", value)))
    if name not in tiers:
        hint = did_you_mean(name, tiers) or f" Use one of: {', '.join(tiers)}."
        raise InvalidRequestError(f"Unknown {field} {value!r}.{hint}")
    return tiers[name], f"{field}:{name}"
