"""From a context to its plan. Plans are cached, so selection costs the same for any number of models."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256

from registry.core.context import AnalysisLevel, ExecutionContext, TierId
from registry.core.errors import InvalidRequestError, did_you_mean
from registry.core.ids import random_share
from registry.core.request import ChatRequest
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import REMEMBERED_NAMES, Snapshot, constant_name
from registry.models.tiers import Tier, tier_name
from registry.routing.intent import IntentClassifier, RuleBasedClassifier
from registry.selection.metadata import requested_model
from registry.selection.permissions import allowed_tiers
from registry.selection.plan import Plan, SelectionRequest, make_plan

MAX_MODEL_NAME_LENGTH = 2048
"""Bedrock's limit for an ARN, the longest kind of name."""
_LEVELS = {level.name: level.tier for level in AnalysisLevel}


class Planner:
    """Turns a context into its plan."""

    def __init__(self, registry: DynamicModelRegistry, classifier: IntentClassifier | None) -> None:
        self._registry = registry
        self._classifier = classifier
        self._plan = lru_cache(REMEMBERED_NAMES)(_plan_at_revision)
        self._rules = lru_cache(1)(
            lambda snapshot: RuleBasedClassifier(snapshot.settings.intent_routing.intents)
        )
        self._cached_for: Snapshot | None = None

    def plan(
        self,
        context: ExecutionContext,
        request: ChatRequest | None = None,
        embedding: bool = False,
        canary: bool | None = None,
    ) -> Plan:
        """`canary` settles what would else be drawn at random, for a call without a user."""
        snapshot = self._registry.snapshot()
        if snapshot is not self._cached_for:
            self._plan.cache_clear()
            self._cached_for = snapshot
        given, model_source_key = requested_model(context)
        model = None if given is None else _model_name(given)
        tier, source = _tier(context, snapshot)
        local_only = bool(context.local_only)
        if model and not embedding and (named := snapshot.tiers.get(snapshot.tiers.id_of(model) or 0)):
            local_only = local_only or bool(named.settings.local_only)
            model = named.chain[0] if tier and named.chain else None
            tier, source = (tier, source) if tier else (named.id, f"tier:{named.id}")
        if tier is None and model is None and request and snapshot.settings.intent_routing.enabled:
            intent = (self._classifier or self._rules(snapshot)).classify(request.prompt)
            tier, source = _tier_id(intent.tier, snapshot), f"intent:{intent.name}"
        selection = SelectionRequest(
            model,
            model_source_key,
            tier,
            source,
            local_only,
            bool(context.allow_fallback),
            allowed_tiers(context.allowance),
            embedding,
        )
        plan = self._plan(snapshot, snapshot.revision, selection)
        if plan.group and plan.tier and _goes_to_canary(plan.tier, context.user_id, canary):
            return self._changed(plan, selection._replace(canary=True))
        return plan

    def starting_with(self, plan: Plan, model_id: str) -> Plan:
        return self._changed(plan, plan.selection._replace(chosen=model_id))

    def within(self, wanted: SelectionRequest, own: Plan) -> Plan:
        """The plan that a strategy made for another context, under the rules of the caller's own."""
        tightened = wanted._replace(
            local_only=wanted.local_only or own.policy.local_only,
            allow_fallback=wanted.allow_fallback and own.selection.allow_fallback,
            allowed=(*wanted.allowed, *own.selection.allowed),
        )
        return self._changed(own, tightened)

    def _changed(self, plan: Plan, selection: SelectionRequest) -> Plan:
        return self._plan(plan.snapshot, plan.snapshot.revision, selection)


def _goes_to_canary(tier: Tier, user_id: object, settled: bool | None) -> bool:
    """A user's place is fixed for each canary, so raising `percent` moves nobody back."""
    percent = tier.settings.canary.percent if tier.settings.canary else 0
    if user_id is None:
        return random_share() * 100 < percent if settled is None else settled
    digest = sha256(f"{tier.name}\n{tier.canary}\n{user_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48 * 100 < percent


def _plan_at_revision(snapshot: Snapshot, _revision: int, selection: SelectionRequest) -> Plan:
    return make_plan(snapshot, selection)


def _model_name(model: object) -> str:
    if not isinstance(model, str) or len(model) > MAX_MODEL_NAME_LENGTH or not model.strip().isprintable():
        raise InvalidRequestError(
            f"A model's name is one line of at most {MAX_MODEL_NAME_LENGTH} characters."
        )
    return model.strip()


def _tier(context: ExecutionContext, snapshot: Snapshot) -> tuple[TierId | None, str | None]:
    if context.analysis_level is not None:
        return _tier_of("analysis_level", context.analysis_level, _LEVELS, snapshot)
    if context.security_task_type is not None:
        return _tier_of("security_task_type", context.security_task_type, snapshot.task_tiers, snapshot)
    if (tier := context.tier) is None:
        return None, None
    tier_id = _tier_id(tier, snapshot)
    return tier_id, f"tier:{tier:d}" if isinstance(tier, int) else f"tier:{tier_name(tier_id)}"


def _tier_id(tier: object, snapshot: Snapshot) -> TierId:
    if not (isinstance(tier, str) or (isinstance(tier, int) and tier >= 1)):
        raise InvalidRequestError(f"tier must be a tier's name or a whole number from 1, not {tier!r:.80}.")
    if (tier_id := snapshot.tiers.resolve(tier)) is None:
        raise InvalidRequestError(snapshot.tiers.unknown(tier))
    return tier_id


def _tier_of(
    field: str, value: object, tiers: Mapping[str, TierId], snapshot: Snapshot
) -> tuple[TierId, str]:
    name = constant_name(str(getattr(value, "name", value)))
    if name not in tiers:
        hint = did_you_mean(name, tiers) or f" Use one of: {', '.join(tiers)}."
        raise InvalidRequestError(f"Unknown {field} {value!r}.{hint}")
    return _tier_id(tiers[name], snapshot), f"{field}:{name}"
