"""Call records as the status page shows them, with each reason put into words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from registry.core.ledger import Attempt, CallRecord
from registry.gateway.exchange import Caller
from registry.models.snapshot import Snapshot
from registry.status.budgets import budget_name, budget_of
from registry.status.words import in_words, tier_title

_FIGURES = ("usage", "cost_nanos", "latency_ms")
_CALLER = ("allowance", "team", "user_id")
_SHOWN = ("request_id", "started_at", "model_id", "error_kind", "fallback_cause", *_CALLER, *_FIGURES)
_ROLES = {"backup": "backup", "canary": "canary", "weight": "by weight"}
_SOURCES = {
    "explicit_model": "Asked for by name",
    "primary_chat_model": "Default model",
    "primary_embedding_model": "Default model",
    "custom_strategy": "The application's choice",
}
_NOTES = {"cache_hits": "from the cache", "hedges": "hedged", "cut_streams": "after a cut stream"}


class CallViews:
    """Shows records to one viewer. A caller learns of no other caller, no other model and no address."""

    def __init__(self, viewer: Caller, snapshot: Snapshot) -> None:
        self._viewer, self._snapshot = viewer, snapshot
        self.key = viewer.key if viewer.role == "caller" else None
        """The only key whose calls the viewer may see."""

    def may_see(self, record: CallRecord) -> bool:
        viewer = self._viewer
        return self.key in (None, record.allowance) and (
            not viewer.signed_in or record.user_id == viewer.user
        )

    def of(self, record: CallRecord) -> dict[str, Any]:
        return {
            **{name: getattr(record, name) for name in _SHOWN},
            "asked_for": record.requested_model or record.requested_tier or "auto",
            "why": _why_unanswered(record) if record.error_kind else _why_chosen(record),
            "steps": [step for step in self._steps(record) if self._may_name(step["model"])],
        }

    def _may_name(self, model_id: str) -> bool:
        entry = self._snapshot.entries.get(model_id)
        return self.key is None or (entry is not None and self._viewer.may_use(entry, self._snapshot))

    def _steps(self, record: CallRecord) -> Iterator[dict[str, Any]]:
        over = {model_id: f"over {budget_name(*budget_of(scope))}" for model_id, scope in record.refused_by}
        for model_id, cause in record.passed_over:
            yield {"model": model_id, "result": over.get(model_id) or in_words(cause), "lost": True}
        for attempt in record.attempts:
            yield {
                "model": attempt.model_id,
                "server": None if self.key and "://" in attempt.server else attempt.server,
                "result": _result(attempt),
                "lost": attempt.error_kind is not None,
                **{name: getattr(attempt, name) for name in _FIGURES},
            }


def _result(attempt: Attempt) -> str:
    kind = attempt.error_kind or "answered"
    why = f" ({in_words(kind)})" if attempt.ending == "cut" and kind != "connection" else ""
    return in_words(attempt.ending or kind) + why


def _why_chosen(record: CallRecord) -> str:
    source, title = record.source or "", tier_title(record.tier or "")
    if ":escalation" in source:
        why = f"Escalated from {title}"
    elif source == "primary_chat_model" and record.fallback_cause:
        why = "Fallback among the default models"
    elif record.tier and source not in _SOURCES:
        why = f"{title} {_ROLES.get(source.removeprefix(f'tier:{record.tier}').split(':')[-1], 'primary')}"
    else:
        why = _SOURCES.get(source) or in_words(source).capitalize()
    intent = [f"for intent {source.split(':')[1]}"] if source.startswith("intent:") else []
    return ", ".join([why, *intent, *_notes(record)])


def _why_unanswered(record: CallRecord) -> str:
    for cut in (each for each in reversed(record.attempts) if each.ending == "cut"):
        if cut.error_kind == "cancelled":
            return f"The caller stopped the answer of {cut.model_id}"
        return f"The answer of {cut.model_id} was cut"
    why = f"{'Unanswered' if record.attempts else 'Refused'}: {in_words(record.error_kind or '')}"
    return ", ".join([why, *_notes(record)])


def _notes(record: CallRecord) -> list[str]:
    return [_NOTES[name] for name, number in record.counts if number and name in _NOTES]
