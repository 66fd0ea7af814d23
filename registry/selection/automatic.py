"""The tier of a request that names neither tier nor model: by a learned policy, or by its words."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from registry.core.context import TierId
from registry.core.request import ChatRequest
from registry.models.snapshot import Snapshot
from registry.routing.intent import IntentClassifier, RuleBasedClassifier


class AutomaticRoute(NamedTuple):
    """Where a prompt is sent, and why."""

    tier: TierId
    source: str
    score: float | None = None


class AutomaticRouter:
    """Routes a conversation by its last user turn, unless an earlier one binds it to a local-only tier."""

    def __init__(self, classifier: IntentClassifier | None) -> None:
        self._classifier = classifier
        self._rules = lru_cache(1)(
            lambda snapshot: RuleBasedClassifier(snapshot.settings.intent_routing.intents)
        )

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
            intent = (self._classifier or self._rules(snapshot)).classify(prompt)
            # A policy knows only the two layers, so it does not overrule an intent with a tier of its own.
            if policy is None or isinstance(snapshot.tiers.resolve(intent.tier), str):
                return AutomaticRoute(intent.tier, f"intent:{intent.name}")
        score = policy.score(prompt)
        return AutomaticRoute(2 if policy.needs_strong(score) else 1, "routing_policy", score)
