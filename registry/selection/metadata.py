"""Reads a requested model from a context's metadata, and writes the outcome of selection back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from registry.core.context import ExecutionContext
from registry.selection.plan import Candidate, Plan

_REQUEST_KEYS = ("requestedModelId", "preferredModel", "runtimeModelId", "modelId")
_TWO_WAY_KEYS = ("requestedModelId", "runtimeModelId")
_OUTCOME_KEYS = (
    "requestedModelSourceKey",
    "selectedModelId",
    "selectedModelProvider",
    "modelSelectionSource",
    "modelSelectionFailure",
    "safeModeReplacements",
    "streamSeams",
    "streamRestarts",
)


class _Written(str):
    """An outcome under a key that is also an input. It is no request, even when copied elsewhere."""

    displaced: object = None


class HasReason(Protocol):
    """A refusal or a failure, in words."""

    @property
    def reason(self) -> str: ...


def requested_model(context: ExecutionContext) -> tuple[object, str | None]:
    """The explicit model as the caller gave it, and the key that held it."""
    if _is_set(context.preferred_model):
        return context.preferred_model, "executionContext.preferredModel"
    if context.metadata:
        for key in _REQUEST_KEYS:
            if _is_set(value := _callers_own(context.metadata.get(key))):
                return value, f"executionContext.metadata.{key}"
    return None, None


def describe(plan: Plan, chosen: Candidate | None, setbacks: Mapping[Candidate, HasReason]) -> dict[str, Any]:
    earlier = plan.candidates[: chosen.position] if chosen else tuple(setbacks)
    considered = [candidate.entry.id for candidate in earlier]
    outcome: dict[str, Any] = {}
    if plan.selection.model:
        outcome["requestedModelId"] = plan.selection.model
        outcome["requestedModelSourceKey"] = plan.selection.model_source_key
    if chosen:
        considered.append(chosen.entry.id)
        outcome["selectedModelId"] = outcome["runtimeModelId"] = chosen.entry.id
        outcome["selectedModelProvider"] = chosen.entry.descriptor.provider
        outcome["modelSelectionSource"] = chosen.source
    outcome["modelSelectionFallbackUsed"] = bool(earlier)
    outcome["modelSelectionCandidates"] = considered
    if earlier:
        outcome["modelSelectionFailure"] = "; ".join(
            [f"{each.entry.id}: {setbacks[each].reason}" for each in earlier]
        )
    return outcome


def write_outcome(context: ExecutionContext, outcome: Mapping[str, Any]) -> None:
    metadata = context.metadata
    if "modelSelectionCandidates" in metadata:
        _erase_outcome(metadata, keep=outcome)
    # One update, so that a thread which shares the context never reads an outcome as a request.
    update = dict(outcome)
    for key in _TWO_WAY_KEYS:
        if key in outcome:
            update[key] = written = _Written(outcome[key])
            if key in metadata:
                written.displaced = _callers_own(metadata.get(key))
    metadata.update(update)


def _erase_outcome(metadata: dict[str, Any], keep: Mapping[str, Any]) -> None:
    for key in _OUTCOME_KEYS:
        if key not in keep:
            metadata.pop(key, None)
    for key in _TWO_WAY_KEYS:
        if key not in keep and isinstance(value := metadata.get(key), _Written):
            if value.displaced is None:
                metadata.pop(key, None)
            else:
                metadata[key] = value.displaced


def _callers_own(value: object) -> object:
    return value.displaced if isinstance(value, _Written) else value


def _is_set(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None
