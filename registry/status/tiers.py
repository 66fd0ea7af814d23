"""Lists a tier's models as its plan has them, and says who answered its latest calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import structs

from registry.core.ledger import CallRecord
from registry.selection.plan import Plan
from registry.status.diagnosis import IN_A_ROW
from registry.status.report import Finding, LastCall, ModelStatus, TierStatus
from registry.status.words import in_words, tier_title

_CALLS_SHOWN = 20


def judge_tier(plan: Plan, models: Mapping[str, ModelStatus], calls: Sequence[CallRecord]) -> TierStatus:
    """`models` are those that the viewer may use, and `calls` the latest that it may see."""
    tier, placed = plan.tier, dict(models)
    assert tier is not None
    for each in plan.candidates:
        if each.refusal and (model := models.get(each.entry.id)):
            placed[model.id] = structs.replace(model, finding=Finding.of_refusal(each.refusal))
    own = [placed[model_id] for model_id in tier.chain if model_id in placed]
    latest = [call for call in calls if call.tier == tier.name and call.operation != "embed"][:_CALLS_SHOWN]
    failing = {model.id for model in own if model.finding.failing or model.health == "down"}
    # Some failures, such as a refused key, end a call although a backup is well.
    ends = [call.attempts[-1].model_id in failing and call.error_kind for call in latest if call.attempts]
    is_down = len(failing) == len(own) or (len(ends) >= IN_A_ROW and all(ends[:IN_A_ROW]))
    weight = sum(tier.weights.values())
    return TierStatus(
        tier.name,
        tier_title(tier.name),
        plan.policy.local_only,
        "down" if is_down else "healthy",
        own,
        placed.get(tier.canary or ""),
        tier.settings.canary.percent if tier.settings.canary else None,
        {model.id: tier.weights[model.id] / weight for model in own if tier.weights.get(model.id)},
        _last_call(latest[0]) if latest else None,
        Counter([call.model_id for call in latest]).most_common(),
    )


def _last_call(call: CallRecord) -> LastCall:
    was_cut = call.error_kind and any(attempt.ending == "cut" for attempt in call.attempts)
    cause = "cut" if was_cut else call.error_kind or call.fallback_cause or ""
    return LastCall(call.started_at, call.model_id, in_words(cause))
