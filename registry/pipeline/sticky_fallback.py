"""Watches the calls of one step, notes where they changed model, and keeps a tier on its new one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from threading import Lock

from registry.core.errors import RegistryError
from registry.core.ledger import CallRecord
from registry.selection.plan import Candidate, Plan

_OF_ONE_REQUEST = (
    *("bad_request", "capability", "content_filter"),
    *("context_length", "invalid_output", "local_only", "escalated"),
)
"""Causes that say nothing against the model, so the next call tries it again."""

Losses = dict[str, str]
"""The cause by which each model lost a call, in order."""


class StickyFallback:
    """The `CallScope` of one step. It only leaves candidates out, so every other guard still holds."""

    model: str | None = None
    attempts = 0

    def __init__(self, models: Mapping[str, str]) -> None:
        self._models = dict(models)
        self._failed_again: dict[str, Losses] = {}
        """The tiers whose new model has failed too. They choose freely until some model answers."""
        self._excluded: defaultdict[str, Losses] = defaultdict(dict)
        self._failures: dict[str | None, tuple[Plan, Losses]] = {}
        self._lock = Lock()
        self.switches: dict[tuple[str, str], str] = {}

    def models(self, step_finished: bool) -> dict[str, str]:
        """Each tier's model for the next step. One that failed in a step that still finished is dropped."""
        dropped = self._failed_again if step_finished else ()
        return {tier: model for tier, model in self._models.items() if tier not in dropped}

    def passes_over(self, plan: Plan, candidate: Candidate) -> str | None:
        if not (self._models or self._excluded):
            return None
        with self._lock:
            kept = self._kept(plan)
        return None if candidate.entry.id in kept else f"this run has moved on to {kept[0]}"

    def finished(self, plan: Plan, record: CallRecord) -> None:
        with self._lock:
            self.attempts += len(record.attempts)
            self._failures.pop(record.request_id, None)  # Calls may share a request ID.
            tier, losses = _tier(plan), _losses(plan, record)
            if record.model_id:
                self.model = record.model_id
                self._answered(plan, tier, losses, record.model_id)
            elif losses and record.error_kind != "cancelled":
                if (model := self._models.get(tier)) in losses and record.error_kind != "content_filter":
                    self._failed_again[tier] = {model: losses[model]}
                if set(_usable(plan)) - losses.keys() - self._excluded[tier].keys():
                    self._failures[record.request_id] = plan, losses

    def switch_after(self, error: BaseException) -> bool:
        """Excludes the models behind an error that escaped the step, if its call left another untried."""
        if isinstance(error, BaseExceptionGroup):
            switched = [self.switch_after(each) for each in error.exceptions]
            return all(switched)
        with self._lock:
            if not isinstance(error, RegistryError) or error.request_id not in self._failures:
                return False
            plan, losses = self._failures.pop(error.request_id)
            if may_switch := plan.policy.fails_over_on(error):
                self._excluded[_tier(plan)].update(losses)
            return may_switch

    def _kept(self, plan: Plan) -> list[str]:
        tier, usable = _tier(plan), _usable(plan)
        kept = [model for model in usable if model not in self._excluded[tier]] or usable
        model = None if tier in self._failed_again else self._models.get(tier)
        return kept[kept.index(model) :] if model in kept else kept

    def _answered(self, plan: Plan, tier: str, losses: Losses, model: str) -> None:
        usable = _usable(plan)
        if usable == [model]:
            return
        before = {**self._failed_again.pop(tier, {}), **self._excluded[tier], **losses}
        left = {other: cause for other, cause in before.items() if other != model and other in usable}
        for from_model, to_model in pairwise([*left, model]):
            self.switches.setdefault((from_model, to_model), left[from_model])
        if left and next(iter(left.values())) not in _OF_ONE_REQUEST:
            # After an escalation, the tier's own model is the last one that the call left.
            self._models[tier] = model if model in usable else [*left][-1]


def _tier(plan: Plan) -> str:
    """The key under which a call's fallback is kept: the model that it names, or else its tier."""
    selection = plan.selection
    if selection.model or selection.embedding:
        return f"model:{selection.model or ''}"
    if selection.tier is None and plan.snapshot.default_model:
        return "default"
    tier = selection.tier or 1
    return f"layer{tier}" if isinstance(tier, int) else f"tier:{tier}"


def _usable(plan: Plan) -> list[str]:
    return [candidate.entry.id for candidate in plan.candidates if not candidate.refusal]


def _losses(plan: Plan, record: CallRecord) -> Losses:
    causes = {model: cause for model, cause in record.passed_over if cause != "switched"}
    for each in reversed(record.attempts):
        # An attempt that lost to a hedge has not failed.
        if each.error_kind and (each.error_kind != "cancelled" or not record.model_id):
            causes[each.model_id] = each.error_kind
    usable = _usable(plan)
    if record.model_id in usable and "hedges" in dict(record.counts):
        # A hedge that failed on a later model was never the call's model.
        usable = usable[: usable.index(record.model_id)]
    return {model: causes[model] for model in usable if model in causes}
