"""The error that ends a call: every attempt, what to check, and when a retry can work."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from registry.core.errors import BudgetExceededError, ProviderError, RegistryError, RequestTimeoutError
from registry.core.ledger import Attempt
from registry.execution.schedule import Schedule
from registry.selection.plan import Plan
from registry.selection.strategy import nothing_to_call
from registry.upstream.advice import advice

_UNSUITED = ("bad_request", "context_length", "model_not_found")
"""A guard may foresee these in a later call. Beside a spent budget, the error is the same either way."""


def final_error(
    schedule: Schedule,
    attempts: Sequence[Attempt],
    last: ProviderError | None,
    out_of_time: bool,
    streams: bool,
) -> RegistryError:
    plan, failures = schedule.plan, schedule.failures
    refusals = {candidate: failure.refusal for candidate, failure in failures.items() if failure.refusal}
    if last is None and (refusals or not out_of_time):
        refusal = nothing_to_call(plan, refusals)
        escalated = [f"{each.model_id}'s answer was escalated: {each.error}." for each in attempts[-1:]]
        refusal.args = (" ".join([*escalated, str(refusal)]),)
        return refusal

    lines = [
        f"{each.model_id} at {each.server}: {each.error_kind}: {each.error or 'it lost to a hedge'}"
        for each in attempts
    ]
    lines += [
        f"{candidate.entry.id}: passed over: {refusal.reason}" for candidate, refusal in refusals.items()
    ]
    tips = dict.fromkeys(_hint(plan, each, out_of_time, streams) for each in attempts)
    waits = [
        ended_by.retry_after
        for failure in failures.values()
        if (ended_by := failure.error or failure.refusal)
    ]
    retry_after = min(filter(None, waits), default=None)
    if retry_after:
        tips[f"A retry can work in {ceil(retry_after)} s."] = None

    error: RegistryError = RequestTimeoutError("") if last is None or out_of_time else last
    is_unsuited = all(each.error.error_kind in _UNSUITED for each in failures.values() if each.error)
    if is_unsuited and not out_of_time:
        refusal = nothing_to_call(plan, refusals)
        error = refusal if isinstance(refusal, BudgetExceededError) else error
    headline = "The call ran out of time." if out_of_time else "No model answered."
    error.args = ("\n".join([headline, *(f"  {line}" for line in lines), *filter(None, tips)]),)
    error.retry_after = retry_after
    return error


def _hint(plan: Plan, attempt: Attempt, out_of_time: bool, streams: bool) -> str:
    """Advice for one failed attempt. It names only what would change the result under these settings."""
    candidate = next((each for each in plan.candidates if each.entry.id == attempt.model_id), None)
    kind, policy = attempt.error_kind or "", (candidate or plan).policy
    if kind == "timeout":
        if out_of_time:
            return "If the model is only slow, raise the context's timeout_ms, or your SDK's timeout."
        limits = f"timeout-ms (now {policy.timeout * 1000:.0f})"
        if streams and policy.first_token_timeout != policy.timeout:
            first = f"first-token-timeout-ms (now {policy.first_token_timeout * 1000:.0f})"
            limits = f"{first} for its first word, or {limits} for later ones"
        return f"If the model is only slow, raise {limits}."
    if kind == "content_filter":
        if kind in policy.fail_over_on or not plan.selection.allow_fallback:
            return ""
        lone = sum(not each.refusal for each in plan.candidates) < 2
        backup = "add a backup that this request may use, and " if lone else ""
        return f"To let another model answer such calls, {backup}list content_filter under fail-over-on."
    return advice(candidate.entry, kind, plan.snapshot.settings) if candidate else ""
