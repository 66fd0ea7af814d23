"""From a context to its plan. Plans are cached, so selection costs the same for any number of models."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate

from msgspec import structs

from registry.core.context import AnalysisLevel, ExecutionContext, TierId
from registry.core.errors import InvalidRequestError, did_you_mean
from registry.core.ids import random_share
from registry.core.request import ChatRequest
from registry.health.affinity import Conversation
from registry.models.model_registry import DynamicModelRegistry
from registry.models.snapshot import REMEMBERED_NAMES, Snapshot, constant_name
from registry.models.tiers import Tier, tier_name
from registry.selection.automatic import AutomaticRoute, AutomaticRouter
from registry.selection.metadata import requested_model
from registry.selection.permissions import allowed_tiers, can_embed
from registry.selection.plan import CallPolicy, Plan, SelectionRequest, make_plan, strictest, tier_request

MAX_MODEL_NAME_LENGTH = 2048
"""Bedrock's limit for an ARN, the longest kind of name."""
_LEVELS = {level.name: level.tier for level in AnalysisLevel}


class Planner:
    """Turns a context into its plan."""

    def __init__(self, registry: DynamicModelRegistry, router: AutomaticRouter) -> None:
        self._registry = registry
        self._router = router
        self._cached = lru_cache(REMEMBERED_NAMES)(
            lambda snapshot, _revision, asked: make_plan(snapshot, asked)
        )
        self._cached_for: Snapshot | None = None

    def reload_under_way(self) -> Future[None] | None:
        """For a new call to wait on, so that it never runs under rules that an edit has replaced."""
        self._registry.snapshot()
        return self._registry.reloading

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
            self._cached.cache_clear()
            self._cached_for = snapshot

        selection = _selection_request(context, snapshot, embedding)
        for outer in context.outer:
            selection = _under(self.plan(outer, canary=False).policy, selection)
        score = None
        if selection.model:
            selection = _as_meant(snapshot, selection)
        if request and selection.tier is None and selection.model is None and self._router.is_on(snapshot):
            route = self._router.route(snapshot, request)
            selection, score = self._routed(snapshot, selection, route), route.score

        plan = self._plan(snapshot, selection)
        if tier := plan.tier:
            if tier.weights and selection.model is None and request and request.messages:
                plan = self._changed(plan, drawn=_drawn(tier, context.user_id, request))
            if plan.group and _goes_to_canary(tier, context.user_id, canary):
                plan = self._changed(plan, canary=True)
        return plan if score is None else replace(plan, routing_score=score)

    def escalated(self, plan: Plan, to: TierId) -> Plan:
        """The stronger tier's own models, under every rule of the plan that the request began with."""
        tier = _tier_id(to, plan.snapshot)
        wanted = SelectionRequest(tier=tier, tier_source=f"tier:{tier}:escalation", with_default=False)
        return self.within(wanted, plan)

    def starting_with(self, plan: Plan, model_id: str) -> Plan:
        is_canary = plan.group is not None and plan.tier is not None and plan.tier.canary == model_id
        return self._changed(plan, chosen=model_id, canary=is_canary)

    def within(self, wanted: SelectionRequest, own: Plan) -> Plan:
        """The plan that a strategy made for another context, under the rules of the caller's own."""
        tightened = structs.replace(
            _under(own.policy, wanted),
            allow_fallback=wanted.allow_fallback and own.selection.allow_fallback,
            allowed=(*wanted.allowed, *own.selection.allowed),
        )
        return self._plan(own.snapshot, tightened)

    def _routed(
        self, snapshot: Snapshot, selection: SelectionRequest, route: AutomaticRoute
    ) -> SelectionRequest:
        """Layer 1 takes a request whose own rules leave it no model where it was routed."""
        routed = structs.replace(selection, tier=_tier_id(route.tier, snapshot), tier_source=route.source)
        if _has_a_model(plan := self._plan(snapshot, routed)):
            return routed
        on_layer1 = _under(plan.policy, structs.replace(routed, tier=1))
        return on_layer1 if _has_a_model(self._plan(snapshot, on_layer1)) else routed

    def _changed(self, plan: Plan, **changes: object) -> Plan:
        return self._plan(plan.snapshot, structs.replace(plan.selection, **changes))

    def _plan(self, snapshot: Snapshot, selection: SelectionRequest) -> Plan:
        # The revision counts what was registered or learned since the snapshot was loaded.
        return self._cached(snapshot, snapshot.revision, selection)


def _selection_request(context: ExecutionContext, snapshot: Snapshot, embedding: bool) -> SelectionRequest:
    model, model_source_key = requested_model(context, snapshot)
    tier, tier_source = _tier(context, snapshot)
    return SelectionRequest(
        model=None if model is None else _model_name(model),
        model_source_key=model_source_key,
        tier=tier,
        tier_source=tier_source,
        local_only=bool(context.local_only),
        allow_fallback=bool(context.allow_fallback),
        allowed=allowed_tiers(context.allowance) if context.allowance else (),
        embedding=embedding,
    )


def _has_a_model(plan: Plan) -> bool:
    return not all(each.refusal for each in plan.candidates)


def _under(policy: CallPolicy, selection: SelectionRequest) -> SelectionRequest:
    """Also bound by another plan's rules on what may leave the premises."""
    return structs.replace(
        selection,
        local_only=selection.local_only or policy.local_only,
        identifiers=strictest(selection.identifiers, policy.identifiers),
    )


def _as_meant(snapshot: Snapshot, selection: SelectionRequest) -> SelectionRequest:
    """A tier's name as the model means that tier. On `embed`, a chat model only lends its rules."""
    name, tiers = selection.model or "", snapshot.tiers
    if selection.embedding and can_embed(snapshot.resolve(name)) and not tiers.id_of(name):
        return selection
    if tier_id := tiers.id_of(name):
        if selection.tier is None:
            return structs.replace(selection, model=None, tier=tier_id, tier_source=f"tier:{tier_id}")
        named = make_plan(snapshot, tier_request(tier_id))
        primary = named.tier.chain[0] if named.tier and named.tier.chain and not selection.embedding else None
        return structs.replace(_under(named.policy, selection), model=primary)
    if selection.embedding and snapshot.default_embedding_model and (entry := snapshot.find(name)):
        chat = make_plan(snapshot, SelectionRequest(model=name))
        if entry.descriptor.tier or entry.id == snapshot.default_model:
            return structs.replace(_under(chat.policy, selection), model=None)
    return selection


def _goes_to_canary(tier: Tier, user_id: object, settled: bool | None) -> bool:
    """A user's place is fixed for each canary, so raising `percent` moves nobody back."""
    percent = tier.settings.canary.percent if tier.settings.canary else 0
    if user_id is None:
        return random_share() * 100 < percent if settled is None else settled
    digest = sha256(f"{tier.name}\n{tier.canary}\n{user_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48 * 100 < percent


def _drawn(tier: Tier, user_id: str | None, request: ChatRequest) -> str:
    """By the conversation's opening, since a cached prompt and signed reasoning stay with their model."""
    point = int.from_bytes(Conversation(request.messages, user_id).key) % sum(tier.weights.values())
    return list(tier.weights)[bisect(list(accumulate(tier.weights.values())), point)]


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
