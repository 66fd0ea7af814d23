"""The error that ends a call: every attempt, what to check, and when a retry can work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil

from registry.core.errors import ProviderError, RegistryError, RequestTimeoutError
from registry.core.reply import Attempt
from registry.execution.schedule import Setback
from registry.models.entry import ModelEntry
from registry.selection.plan import Candidate, Plan
from registry.selection.strategy import nothing_to_call

_ADVICE = {
    "connection": "Check that the server is running and that runtimes.{runtime}.base-url is right.",
    "timeout": "If the model is only slow, raise timeout-ms.",
    "authentication": "Check the key of runtime '{runtime}'.",
    "quota": "Check the credit and spending limits of the account behind runtime '{runtime}'.",
    "model_not_found": "Check the name '{name}': `modelreg check` compares it with the server's list.",
    "context_length": "Shorten the prompt, or use a model with a larger context window.",
    "content_filter": "To let another model answer such calls, list content_filter under fail-over-on.",
}
_OLLAMA_ADVICE = {
    "connection": "Check that `ollama serve` is running, and OLLAMA_HOST or runtimes.{runtime}.base-url.",
    "model_not_found": "Run `ollama pull {name}`.",
    "context_length": "Shorten the prompt, or raise the model's capabilities.context-window.",
}


def advice(entry: ModelEntry, kind: str) -> str:
    if entry.runtime is None:
        return ""
    template = _OLLAMA_ADVICE.get(kind) if entry.runtime.provider.name == "ollama" else None
    return (template or _ADVICE.get(kind, "")).format(runtime=entry.runtime.id, name=entry.name)


def final_error(
    plan: Plan,
    attempts: Sequence[Attempt],
    setbacks: Mapping[Candidate, Setback],
    last: ProviderError | None,
    out_of_time: bool,
) -> RegistryError:
    refusals = {candidate: loss.refusal for candidate, loss in setbacks.items() if loss.refusal}
    if last is None and (refusals or not out_of_time):
        return nothing_to_call(plan, refusals)

    entries = {candidate.entry.id: candidate.entry for candidate in plan.candidates}
    lines = [f"{each.model_id} at {each.server}: {each.error_kind}: {each.error}" for each in attempts]
    lines += [
        f"{candidate.entry.id}: passed over: {refusal.reason}" for candidate, refusal in refusals.items()
    ]
    tips = dict.fromkeys(advice(entries[each.model_id], each.error_kind or "") for each in attempts)
    waits = [setback.retry_after for loss in setbacks.values() if (setback := loss.error or loss.refusal)]
    retry_after = min(filter(None, waits), default=None)
    if retry_after:
        tips[f"A retry can work in {ceil(retry_after)} s."] = None

    error = RequestTimeoutError("") if last is None or out_of_time else last
    headline = "The call ran out of time (its context's timeout_ms)." if out_of_time else "No model answered."
    error.args = ("\n".join([headline, *(f"  {line}" for line in lines), *filter(None, tips)]),)
    error.retry_after = retry_after
    return error
