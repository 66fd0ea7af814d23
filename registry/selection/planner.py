"""From a context to its plan. Plans are cached, so selection costs the same for any number of models."""

from __future__ import annotations

import logging
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import UNSET, structs

from registry.core.blocks import in_a_block
from registry.core.context import AnalysisLevel, ExecutionContext, TierId
from registry.core.errors import InvalidRequestError, did_you_mean
from registry.core.ids import random_share
from registry.core.lost_blocks import LostBlocks
from registry.core.messages import marks_of, with_protection
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.health.affinity import Conversation
from registry.models.snapshot import REMEMBERED_NAMES, Snapshot, constant_name
from registry.models.tiers import Tier, tier_name
from registry.privacy.detectors import Detector
from registry.privacy.egress import RequestT
from registry.privacy.inheritance import (
    LOST_BLOCK_FIXES,
    MESSAGES,
    after_lost_blocks,
    inherited_protection,
    inheriting,
    is_local_by_lost_block,
)
from registry.privacy.rule import Protection, of_every_tier
from registry.selection.metadata import requested_model
from registry.selection.permissions import allowed_tiers, can_embed
from registry.selection.plan import Plan, SelectionRequest, make_plan, tier_request

if TYPE_CHECKING:
    from registry.routing.intent import IntentClassifier

log = logging.getLogger("modelreg")

MAX_MODEL_NAME_LENGTH = 2048
"""Bedrock's limit for an ARN, the longest kind of name."""
_LEVELS = {level.name: level.tier for level in AnalysisLevel}


class AutomaticRoute(NamedTuple):
    """Where a prompt is sent, and why."""

    tier: TierId
    source: str
    score: float | None = None


class AutomaticRouter:
    """Routes a conversation by its last user turn, unless an earlier one binds it to a local-only tier."""

    def __init__(self, classifier: IntentClassifier | None) -> None:
        self._classifier = classifier

    def is_on(self, snapshot: Snapshot) -> bool:
        return snapshot.settings.intent_routing.enabled or snapshot.routing_policy is not None

    def route(self, snapshot: Snapshot, request: ChatRequest) -> AutomaticRoute:
        last = self._route_of(snapshot, request.prompt)
        private = {tier.id for tier in snapshot.tiers.values() if tier.settings.local_only}
        if private and snapshot.tiers.resolve(last.tier) not in private:
            # The whole history is sent with each turn.
            for turn in [message.text for message in request.messages if message.role == "user"][:-1]:
                if snapshot.tiers.resolve((earlier := self._route_of(snapshot, turn)).tier) in private:
                    return earlier._replace(score=last.score)
        return last

    def _route_of(self, snapshot: Snapshot, prompt: str) -> AutomaticRoute:
        policy = snapshot.routing_policy
        if policy is None or snapshot.settings.intent_routing.enabled:
            intent = (self._classifier or snapshot.derived[_intent_rules]).classify(prompt)
            # A policy knows only the two layers, so it does not overrule an intent with a tier of its own.
            if policy is None or isinstance(snapshot.tiers.resolve(intent.tier), str):
                return AutomaticRoute(intent.tier, f"intent:{intent.name}")
        score = policy.score(prompt)
        return AutomaticRoute(2 if policy.needs_strong(score) else 1, "routing_policy", score)


class Planner:
    """Turns a context into its plan."""

    _has_warned = False

    def __init__(self, router: AutomaticRouter, detectors: Sequence[Detector], blocks: LostBlocks) -> None:
        self._router = router
        self._has_detectors = bool(detectors)
        self._blocks = blocks

    def inherit(
        self, snapshot: Snapshot, context: ExecutionContext, request: RequestT
    ) -> tuple[ExecutionContext, RequestT]:
        """Binds the context by a block that it may have lost, and by the marks, which leave the request."""
        if context.local_only is None and (lost := self._blocks.of_this_call(in_a_block() is not None)):
            context = after_lost_blocks(
                snapshot, context, lost, lambda each: self.plan(snapshot, each, canary=False).protection
            )
            if not self._has_warned and is_local_by_lost_block(context):
                self._has_warned = True
                log.warning("A call outside every `use_context` block is local-only. %s.", LOST_BLOCK_FIXES)
        if isinstance(request, ChatRequest) and (marks := marks_of(request.messages)):
            named = self.plan(snapshot, context, canary=False).named if context.chooses else None
            unmarked = structs.replace(request, messages=with_protection(request.messages, UNSET))
            return inheriting(context, marks, MESSAGES, named), unmarked
        return context, request

    def plan(
        self,
        snapshot: Snapshot,
        context: ExecutionContext,
        request: ChatRequest | EmbeddingRequest | None = None,
        canary: bool | None = None,
    ) -> Plan:
        """The request's plan. `canary` settles the random draw of a call without a user."""
        may_name_a_model = context.preferred_model is not None or context.metadata
        asked = (
            snapshot.revision,
            requested_model(context, snapshot) if may_name_a_model else (None, None),
            context.analysis_level,
            context.security_task_type,
            context.tier,
            context.local_only,
            context.allow_fallback,
            context.inherited,
            self._has_detectors or bool(context.identifiers),
            allowed_tiers(context.allowance) if context.allowance else (),
            isinstance(request, EmbeddingRequest),
        )
        try:
            plan: Plan = snapshot.derived[_plans_by_context](*asked)
        except TypeError:  # A value that can't key a cache is a mistake, which this names.
            plan = _asked_plan(snapshot, *asked)
        for outer in context.outer:
            plan = _plan(
                snapshot, _under(self.plan(snapshot, outer, canary=False).protection, plan.selection)
            )

        chat, score, selection = request if isinstance(request, ChatRequest) else None, None, plan.selection
        if chat and selection.tier is None and selection.model is None and self._router.is_on(snapshot):
            route = self._router.route(snapshot, chat)
            plan, score = _routed(snapshot, selection, route), route.score
        if tier := plan.tier:
            if tier.weights and selection.model is None and chat and chat.messages:
                plan = _changed(plan, drawn=_drawn(tier, context.user_id, chat))
            if plan.group and _goes_to_canary(tier, context.user_id, canary):
                plan = _changed(plan, canary=True)
        return plan if score is None else replace(plan, routing_score=score)

    def escalated(self, plan: Plan, to: TierId) -> Plan:
        """The stronger tier's own models, under every rule of the plan that the request began with."""
        tier = _tier_id(to, plan.snapshot)
        wanted = SelectionRequest(tier=tier, tier_source=f"tier:{tier}:escalation", with_default=False)
        return self.within(wanted, plan)

    def starting_with(self, plan: Plan, model_id: str) -> Plan:
        is_canary = plan.group is not None and plan.tier is not None and plan.tier.canary == model_id
        return _changed(plan, chosen=model_id, canary=is_canary)

    def within(self, wanted: SelectionRequest, own: Plan) -> Plan:
        """The plan that a strategy made for another context, under the rules of the caller's own."""
        tightened = structs.replace(
            _under(own.protection, wanted),
            has_terms=wanted.has_terms or own.selection.has_terms,
            allow_fallback=wanted.allow_fallback and own.selection.allow_fallback,
            allowed=(*wanted.allowed, *own.selection.allowed),
        )
        return _plan(own.snapshot, tightened)


def _plan(snapshot: Snapshot, selection: SelectionRequest) -> Plan:
    # The revision counts what was registered or learned since the snapshot was loaded.
    plan: Plan = snapshot.derived[_plans](snapshot.revision, selection)
    return plan


def _plans(snapshot: Snapshot) -> Callable[[int, SelectionRequest], Plan]:
    return lru_cache(REMEMBERED_NAMES)(lambda _revision, selection: make_plan(snapshot, selection))


def _plans_by_context(snapshot: Snapshot) -> Callable[..., Plan]:
    return lru_cache(REMEMBERED_NAMES, typed=True)(partial(_asked_plan, snapshot))


def _asked_plan(snapshot: Snapshot, _revision: int, *asked: Any) -> Plan:
    """The plan that a context's own fields give."""
    (model, model_source_key), level, task, tier, local_only, allow_fallback, *rest = asked
    inherited, has_terms, allowed, embedding = rest
    tier, tier_source = _tier(level, task, tier, snapshot)
    selection = SelectionRequest(
        model=None if model is None else _model_name(model),
        model_source_key=model_source_key,
        tier=tier,
        tier_source=tier_source,
        local_only=bool(local_only),
        allow_fallback=bool(allow_fallback),
        allowed=allowed,
        embedding=embedding,
        inherited=inherited_protection(inherited),
        has_terms=has_terms,
    )
    return _plan(snapshot, _as_meant(snapshot, selection) if selection.model else selection)


def _changed(plan: Plan, **changes: object) -> Plan:
    return _plan(plan.snapshot, structs.replace(plan.selection, **changes))


def _routed(snapshot: Snapshot, selection: SelectionRequest, route: AutomaticRoute) -> Plan:
    """The plan of the tier that it was routed to, or layer 1's if its own rules leave it no model there."""
    # Earlier turns may have been routed to any tier, and the whole history is sent with each.
    selection = _under(of_every_tier(snapshot, "the request is routed"), selection)
    tier = _tier_id(route.tier, snapshot)
    routed = structs.replace(selection, tier=tier, tier_source=route.source, routed=True)
    if _has_a_model(plan := _plan(snapshot, routed)):
        return plan
    on_layer1 = _plan(snapshot, _under(plan.protection, structs.replace(routed, tier=1)))
    return on_layer1 if _has_a_model(on_layer1) else plan


def _intent_rules(snapshot: Snapshot) -> IntentClassifier:
    from registry.routing.intent import RuleBasedClassifier

    return RuleBasedClassifier(snapshot.settings.intent_routing.intents)


def _has_a_model(plan: Plan) -> bool:
    return not all(each.refusal for each in plan.candidates)


def _under(protection: Protection, selection: SelectionRequest) -> SelectionRequest:
    """The same request, bound also by these rules."""
    return structs.replace(selection, inherited=selection.inherited | protection)


def _as_meant(snapshot: Snapshot, selection: SelectionRequest) -> SelectionRequest:
    """Reads a tier's name in the model's place as that tier. On `embed`, a chat model only lends rules."""
    name, tiers = selection.model or "", snapshot.tiers
    if selection.embedding and can_embed(snapshot.resolve(name)) and not tiers.id_of(name):
        return selection
    if tier_id := tiers.id_of(name):
        if selection.tier is None:
            return structs.replace(selection, model=None, tier=tier_id, tier_source=f"tier:{tier_id}")
        named = make_plan(snapshot, tier_request(tier_id))
        primary = named.tier.chain[0] if named.tier and named.tier.chain and not selection.embedding else None
        return structs.replace(_under(named.protection, selection), model=primary)
    if selection.embedding and snapshot.default_embedding_model and (entry := snapshot.find(name)):
        chat = make_plan(snapshot, SelectionRequest(model=name))
        if entry.descriptor.tier or entry.id == snapshot.default_model:
            return structs.replace(_under(chat.protection, selection), model=None)
    return selection


def _goes_to_canary(tier: Tier, user_id: object, settled: bool | None) -> bool:
    """Draws a call for the canary. A user's place is fixed, so raising `percent` moves nobody back."""
    percent = tier.settings.canary.percent if tier.settings.canary else 0
    if user_id is None:
        return random_share() * 100 < percent if settled is None else settled
    digest = sha256(f"{tier.name}\n{tier.canary}\n{user_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48 * 100 < percent


def _drawn(tier: Tier, user_id: str | None, request: ChatRequest) -> str:
    """Draws a model by the conversation's opening, since caches and signed reasoning stay with a model."""
    point = int.from_bytes(Conversation(request.messages, user_id).key) % sum(tier.weights.values())
    return list(tier.weights)[bisect(list(accumulate(tier.weights.values())), point)]


def _model_name(model: object) -> str:
    if not isinstance(model, str) or len(model) > MAX_MODEL_NAME_LENGTH or not model.strip().isprintable():
        raise InvalidRequestError(
            f"A model's name is one line of at most {MAX_MODEL_NAME_LENGTH} characters."
        )
    return model.strip()


def _tier(level: object, task: object, tier: object, snapshot: Snapshot) -> tuple[TierId | None, str | None]:
    if level is not None:
        return _tier_of("analysis_level", level, _LEVELS, snapshot)
    if task is not None:
        return _tier_of("security_task_type", task, snapshot.task_tiers, snapshot)
    if tier is None:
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
