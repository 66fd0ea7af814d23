"""Judges a whole answer: by the caller's `accept`, and by its tier's `escalate` settings."""

from __future__ import annotations

import logging
from functools import lru_cache
from typing import Any

from msgspec import Struct

from registry.advisors.chain import run_inside
from registry.core.reply import Accept, Reply
from registry.core.request import ChatRequest
from registry.execution.attempt import CallSetup
from registry.models.tiers import Tier
from registry.selection.plan import Candidate, Plan

log = logging.getLogger("modelreg.fallback")


class Objection(Struct, frozen=True):
    """Why an answer will not do as it is."""

    reason: str
    refused: bool
    """The caller refused it, so it cannot stand even where no stronger tier may be asked."""
    stronger: Plan | None


class AnswerReview:
    """One call's judge. It exists only where the call has `accept`, or its tier has `escalate`."""

    set_aside: str | None = None
    """The text of the last answer that was refused or escalated."""

    def __init__(self, call: CallSetup, accept: Accept | None, asked: ChatRequest) -> None:
        self._planner, self._driver, self._deadline = (
            call.services.planner,
            call.services.driver,
            call.deadline,
        )
        self._context = call.context
        self._accept = accept
        self._asked = asked
        self._tiers_left: set[object] = set()
        self.notes: dict[str, Any] = {}

    def may_object(self, plan: Plan, candidate: Candidate) -> bool:
        """True if this candidate's answer is judged, so that its stream must be held back."""
        return bool(self._accept or self._tier_that_checks(plan, candidate))

    def needs_confidence(self, plan: Plan, candidate: Candidate) -> bool:
        """True if its tier goes by the answer's log probabilities."""
        if (tier := self._tier_that_checks(plan, candidate)) is None or not tier.settings.escalate:
            return False
        policy = plan.snapshot.cascade_policy(tier)
        return bool(tier.settings.escalate.below_confidence or (policy and policy.uses_confidence))

    async def objection(self, plan: Plan, candidate: Candidate, reply: Reply[Any]) -> Objection | None:
        tier = self._tier_that_checks(plan, candidate)
        # A call of a tool, or an empty turn after one, has no answer to be confident of.
        is_answer = reply.text.strip() and not reply.tool_calls
        reason = self._tiers_objection(plan, tier, reply) if tier and is_answer else None
        if refused := self._accept is not None and not await self._is_accepted(self._accept, reply):
            reason = "accept= refused the answer"
        if reason is None:
            return None
        self.set_aside = reply.text
        self._tiers_left.add(plan.tier and plan.tier.id)
        return Objection(reason, refused, self._stronger(plan, candidate))

    async def _is_accepted(self, accept: Accept, reply: Reply[Any]) -> bool:
        return bool(await run_inside(self._context, self._driver, self._deadline, accept, reply))

    def _tiers_objection(self, plan: Plan, tier: Tier, reply: Reply[Any]) -> str | None:
        assert tier.settings.escalate
        confidence, least = reply.confidence, tier.settings.escalate.below_confidence
        if policy := plan.snapshot.cascade_policy(tier):
            self.notes["routingScore"] = score = policy.score(self._asked.prompt, reply.text, confidence)
            if policy.needs_strong(score):
                return f"the policy's score is {score:.3g}, and its threshold {policy.threshold:.3g}"
        if not least:
            return None
        if confidence is None:
            _warn_of_no_confidence(reply.model_id, tier.name)
            return "it came with no log probabilities, so its confidence is unknown"
        return f"its confidence is {confidence:.3g}, below {least:g}" if confidence < least else None

    def _tier_that_checks(self, plan: Plan, candidate: Candidate) -> Tier | None:
        rule = plan.tier.settings.escalate if plan.tier else None
        checks = rule and (rule.below_confidence or rule.policy) and self._stronger(plan, candidate)
        return plan.tier if checks else None

    def _stronger(self, plan: Plan, candidate: Candidate) -> Plan | None:
        selection, rule = plan.selection, plan.tier.settings.escalate if plan.tier else None
        # One who names a model and no tier has not chosen where else the prompt may go.
        if rule is None or not selection.allow_fallback or (selection.model and selection.tier is None):
            return None
        stronger = self._planner.escalated(plan, rule.to)
        goes_back = stronger.tier and stronger.tier.id in self._tiers_left
        leader = [each.entry.id for each in stronger.candidates[:1]]
        return None if goes_back or leader == [candidate.entry.id] else stronger


@lru_cache(256)
def _warn_of_no_confidence(model_id: str, tier: str) -> None:
    """Logs that an answer has no confidence. It is cached, so that it is said once."""
    log.warning("%s gives no log probabilities, so %s escalates all of its answers", model_id, tier)
