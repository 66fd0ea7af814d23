"""Reads a requested model from a context's metadata, and writes the outcome of selection back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from registry.core.context import ExecutionContext
from registry.models.snapshot import Snapshot
from registry.selection.plan import Candidate, Plan

_REQUEST_KEYS = ("requestedModelId", "preferredModel", "runtimeModelId", "modelId")
_TWO_WAY_KEYS = ("requestedModelId", "runtimeModelId")
"""A caller may ask for a model under these, and selection also writes its outcome there."""
_DISPLACED = "callerModelKeys"
"""In a context alone: each two-way key that held the caller's own request, with that and what replaced it."""
_OUTCOME_KEYS = {
    _DISPLACED,
    "requestedModelSourceKey",
    "selectedModelId",
    "selectedModelProvider",
    "modelSelectionSource",
    "modelSelectionFailure",
    "routingScore",
    "cacheHit",
    "identifierCounts",
    "escalatedFrom",
    "escalationReason",
    "escalationRefused",
    "hedged",
    "waitedMs",
    "trimmedMessages",
    "safeModeReplacements",
    "streamSeams",
    "streamRestarts",
}
"""Those that only some calls write. A reused context must not keep them from an earlier call."""


class HasReason(Protocol):
    """A refusal or a failure, in words."""

    @property
    def reason(self) -> str: ...


def requested_model(context: ExecutionContext, snapshot: Snapshot) -> tuple[object, str | None]:
    """The explicit model as the caller gave it, and the key that held it."""
    if _is_set(context.preferred_model):
        return context.preferred_model, "executionContext.preferredModel"
    if context.metadata:
        metadata = dict(context.metadata)  # A call that shares the context may be writing to it.
        for key in _REQUEST_KEYS:
            if key in metadata and _is_set(value := _callers_own(metadata, key, snapshot)):
                return value, f"executionContext.metadata.{key}"
    return None, None


def describe(plan: Plan, chosen: Candidate | None, failures: Mapping[Candidate, HasReason]) -> dict[str, Any]:
    earlier = plan.candidates[: chosen.position] if chosen else tuple(failures)
    considered = [candidate.entry.id for candidate in earlier] if earlier else []
    outcome: dict[str, Any] = {}
    if plan.selection.model:
        outcome["requestedModelId"] = plan.selection.model
        outcome["requestedModelSourceKey"] = plan.selection.model_source_key
    if chosen:
        considered.append(chosen.entry.id)
        outcome["selectedModelId"] = outcome["runtimeModelId"] = chosen.entry.id
        outcome["selectedModelProvider"] = chosen.entry.descriptor.provider
        outcome["modelSelectionSource"] = chosen.source
    if plan.routing_score is not None:
        outcome["routingScore"] = plan.routing_score
    outcome["modelSelectionFallbackUsed"] = bool(earlier)
    outcome["modelSelectionCandidates"] = considered
    if earlier:
        outcome["modelSelectionFailure"] = "; ".join(
            [f"{each.entry.id}: {failures[each].reason}" for each in earlier]
        )
    return outcome


def write_outcome(context: ExecutionContext, outcome: Mapping[str, Any], snapshot: Snapshot) -> None:
    metadata = context.metadata
    if not metadata:
        metadata.update(outcome)
        return
    if metadata == outcome:  # The call ended as the strategy said that it would.
        return
    before, update, displaced = dict(metadata), dict(outcome), {}
    for key in _TWO_WAY_KEYS:
        own = _callers_own(before, key, snapshot) if key in before else None
        if own is None:
            if key not in outcome:
                metadata.pop(key, None)
        elif key in outcome:
            displaced[key] = [own, outcome[key]]
        else:
            update[key] = own
    if displaced:
        update[_DISPLACED] = displaced
    # One update, so that a thread which shares the context never reads an outcome as a request.
    had_an_outcome = "modelSelectionCandidates" in metadata
    metadata.update(update)
    if had_an_outcome:
        for key in _OUTCOME_KEYS.intersection(list(metadata)).difference(update):
            metadata.pop(key, None)


def _callers_own(metadata: Mapping[str, Any], key: str, snapshot: Snapshot) -> object:
    """The value under `key`, unless selection wrote it. The keys beside it tell, however they were copied."""
    value = metadata[key]
    match metadata.get(_DISPLACED):
        case {**displaced} if isinstance(pair := displaced.get(key), list) and len(pair) == 2:
            return pair[0] if value == pair[1] else value
    if key == "runtimeModelId":
        return None if value == metadata.get("selectedModelId") else value
    if key != "requestedModelId" or "requestedModelSourceKey" not in metadata:
        return value
    # An explicit model leads the candidates, so a value that names another one was put there since.
    led = (
        metadata.get("modelSelectionFallbackUsed") or metadata.get("modelSelectionSource") == "explicit_model"
    )
    match metadata.get("modelSelectionCandidates"):
        case [first, *_] if (
            led and isinstance(value, str) and first not in (value, snapshot.resolve(value).id)
        ):
            return value
    return None


def _is_set(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None
