"""What our own advisors would do to a request, for `explain`."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from registry.advisors.attempt import ModelAttempt
from registry.advisors.chain import AdvisedCall, AdvisorChain
from registry.core.context import ExecutionContext
from registry.core.ports import Clock, Deadline, Driver
from registry.core.refusal import Refusal
from registry.core.request import ChatRequest
from registry.selection.plan import Plan


async def preview(
    chain: AdvisorChain, driver: Driver, plan: Plan, context: ExecutionContext, request: ChatRequest
) -> list[ChatRequest | Refusal]:
    """For each candidate: what it would get, or why it would get nothing.

    The application's advisors are left out, since they may call a model or change something.
    """
    context = replace(context, use_cache=False)
    advice = AdvisedCall(chain.shipped(), context, driver, Deadline(Clock(), inf), counts={})
    previews: list[ChatRequest | Refusal] = []
    for candidate in plan.candidates:
        attempt = ModelAttempt(plan, candidate, request)
        if not candidate.refusal:
            await advice.before_attempt(attempt)
        assert isinstance(attempt.request, ChatRequest)
        previews.append(attempt.refusal or attempt.request)
    return previews
