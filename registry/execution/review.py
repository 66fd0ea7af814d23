"""Judges a whole answer: by the caller's `accept`, and by its tier's `escalate` settings."""

from __future__ import annotations

import inspect
import logging
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs

from registry.core.ports import Deadline, Driver
from registry.core.reply import Accept, Reply
from registry.core.request import ChatRequest
from registry.execution.chat_work import ChatWork
from registry.execution.recorder import CallOutcome
from registry.models.tiers import Tier
from registry.selection.plan import Candidate, Plan
from registry.selection.planner import Planner

log = logging.getLogger("modelreg.fallback")


class Doubt(Struct, frozen=True):
    """Why an answer will not do as it is."""

    reason: str
    refused: bool
    """The caller refused it, so it cannot stand even where no stronger tier may be asked."""
    stronger: Plan | None


class AnswerReview:
    """One call's judge. It exists only where the call has `accept`, or its tier has `escalate`."""

    set_aside: str | None = None
    """The text of the last answer that was doubted."""

    def __init__(
        self, planner: Planner, accept: Accept | None, asked: ChatRequest, driver: Driver, deadline: Deadline
    ) -> None:
        self._planner = planner
        self._accept = accept
        self._asked = asked
        self._driver = driver
        self._deadline = deadline
        self._tiers_left: set[object] = set()
        self.notes: dict[str, Any] = {}

    def prepare(self, plan: Plan, work: ChatWork) -> None:
        """Holds back a stream that may be doubted, and asks for the confidence that its tier goes by."""
        tier = self._tier_that_checks(plan, work.candidate)
        if work.view and (tier or self._accept):
            work.view.held = []
        if tier and tier.settings.escalate:
            policy = plan.snapshot.cascade_policy(tier)
            if tier.settings.escalate.below_confidence or (policy and policy.uses_confidence):
                options = structs.replace(work.request.options, logprobs=True)
                work.request = structs.replace(work.request, options=options)

    async def doubt(self, plan: Plan, work: Any, outcome: CallOutcome) -> Doubt | None:
        candidate, reply = work.candidate, work.reply(self._asked.messages, outcome)
        tier = self._tier_that_checks(plan, candidate)
        # A call of a tool, or an empty turn after one, has no answer to be confident of.
        is_answer = reply.text.strip() and not reply.tool_calls
        reason = self._tiers_doubt(plan, tier, reply) if tier and is_answer else None
        if refused := self._accept is not None and not await self._is_accepted(self._accept, reply):
            reason = "accept= refused the answer"
        if reason is None:
            return None
        self.set_aside = reply.text
        self._tiers_left.add(plan.tier and plan.tier.id)
        return Doubt(reason, refused, self._stronger(plan, candidate))

    async def _is_accepted(self, accept: Accept, reply: Reply[Any]) -> bool:
        result = accept(reply)
        if inspect.isawaitable(result):
            result = await self._driver.wait_for(result, self._deadline.timeout())
        return bool(result)

    def _tiers_doubt(self, plan: Plan, tier: Tier, reply: Reply[Any]) -> str | None:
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
    """Cached, so that it is said once."""
    log.warning("%s gives no log probabilities, so %s escalates all of its answers", model_id, tier)
