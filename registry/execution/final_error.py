"""The error that ends a call: every attempt, what to check, and when a retry can work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil

from registry.core.errors import ProviderError, RegistryError, RequestTimeoutError
from registry.core.reply import Attempt
from registry.execution.schedule import Setback
from registry.health.advice import advice
from registry.selection.plan import Candidate, Plan
from registry.selection.strategy import nothing_to_call


def final_error(
    plan: Plan,
    attempts: Sequence[Attempt],
    setbacks: Mapping[Candidate, Setback],
    last: ProviderError | None,
    out_of_time: bool,
) -> RegistryError:
    refusals = {candidate: setback.refusal for candidate, setback in setbacks.items() if setback.refusal}
    if last is None and (refusals or not out_of_time):
        return nothing_to_call(plan, refusals)

    entries = {candidate.entry.id: candidate.entry for candidate in plan.candidates}
    lines = [f"{each.model_id} at {each.server}: {each.error_kind}: {each.error}" for each in attempts]
    lines += [
        f"{candidate.entry.id}: passed over: {refusal.reason}" for candidate, refusal in refusals.items()
    ]
    tips = dict.fromkeys(advice(entries[each.model_id], each.error_kind or "") for each in attempts)
    waits = [
        ended_by.retry_after
        for setback in setbacks.values()
        if (ended_by := setback.error or setback.refusal)
    ]
    retry_after = min(filter(None, waits), default=None)
    if retry_after:
        tips[f"A retry can work in {ceil(retry_after)} s."] = None

    error = RequestTimeoutError("") if last is None or out_of_time else last
    headline = "The call ran out of time (its context's timeout_ms)." if out_of_time else "No model answered."
    error.args = ("\n".join([headline, *(f"  {line}" for line in lines), *filter(None, tips)]),)
    error.retry_after = retry_after
    return error
