"""The ordered candidates of a request, with every guard that configuration alone can decide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from registry.core.descriptors import ModelOptions
from registry.core.errors import AuthenticationError, RegistryError
from registry.core.refusal import Refusal
from registry.models.entries import options_of
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.settings.schema import CallSettings

DEFAULT_TIMEOUT_MS = 300_000
"""Long enough for a large local model to load from disk and answer."""
_NOT_CHOSEN = Refusal("switched", "the application's strategy passed it over")


class SelectionRequest(NamedTuple):
    """All of a context that bears on the plan, in a form that can key a cache."""

    model: str | None = None
    model_source_key: str | None = None
    layer: int | None = None
    layer_source: str | None = None
    local_only: bool = False
    allow_fallback: bool = True
    allowed_layers: frozenset[int] | None = None
    embedding: bool = False
    chosen: str | None = None
    """The choice of an application's own strategy."""


@dataclass(frozen=True, slots=True)
class CallPolicy:
    timeout: float
    first_token_timeout: float
    retries: int
    local_only: bool
    fail_over_on: tuple[str, ...]
    stream_recovery: str

    def fails_over_on(self, error: RegistryError) -> bool:
        """A refused key or prompt is news for the caller, not an outage to route around."""
        if isinstance(error, AuthenticationError) and not error.sent:
            return True
        return (
            error.error_kind not in ("authentication", "content_filter")
            or error.error_kind in self.fail_over_on
        )


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    position: int
    entry: ModelEntry
    source: str
    options: ModelOptions
    refusal: Refusal | None


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    snapshot: Snapshot
    selection: SelectionRequest
    policy: CallPolicy
    candidates: tuple[Candidate, ...]


def make_plan(snapshot: Snapshot, selection: SelectionRequest) -> Plan:
    sources: dict[str, tuple[ModelEntry, str]] = {}
    for name, source in _names(snapshot, selection):
        entry = snapshot.resolve(name)
        sources.setdefault(entry.id, (entry, source))
    ordered = list(sources.values())
    layer = _governing_layer(snapshot, selection)
    # Naming a model of a local-only layer, and no tier, must not be a way around that layer.
    named_local = selection.layer is None and any(
        _in_local_only_layer(snapshot, entry) for entry, _ in ordered[:1]
    )
    policy = _policy(snapshot.settings, layer, selection.local_only or named_local)
    # A strategy's choice from the usual list keeps those after it as backups; any other stands alone.
    if selection.chosen and selection.chosen not in sources:
        ordered = [(snapshot.resolve(selection.chosen), "custom_strategy")]
    first = list(sources).index(selection.chosen) if selection.chosen in sources else 0

    defaults, overrides = options_of(snapshot.settings.options), options_of(layer.options if layer else None)
    candidates = (
        Candidate(
            position,
            entry,
            source,
            defaults.merged(entry.descriptor.options).merged(overrides),
            _refusal(snapshot, selection, policy, entry) or (_NOT_CHOSEN if position < first else None),
        )
        for position, (entry, source) in enumerate(ordered if selection.allow_fallback else ordered[:1])
    )
    return Plan(snapshot, selection, policy, tuple(candidates))


def _names(snapshot: Snapshot, selection: SelectionRequest) -> Iterator[tuple[str, str]]:
    if selection.model:
        yield selection.model, "explicit_model"
    if selection.embedding:
        # Vectors of different models don't mix, so there is never a second candidate.
        if not selection.model and snapshot.default_embedding_model:
            yield snapshot.default_embedding_model, "primary_embedding_model"
        return
    for position, name in enumerate(snapshot.chains.get(selection.layer or 0, ())):
        yield name, f"{selection.layer_source}{':backup' if position else ''}"
    for name in (snapshot.default_model,) if snapshot.default_model else snapshot.chains.get(1, ()):
        yield name, "primary_chat_model"


def _governing_layer(snapshot: Snapshot, selection: SelectionRequest) -> CallSettings | None:
    defaults_to_layer1 = not (selection.model or selection.embedding or snapshot.default_model)
    layers = snapshot.settings.layers
    return layers.get(selection.layer or 0) or (layers.get(1) if defaults_to_layer1 else None)


def _in_local_only_layer(snapshot: Snapshot, entry: ModelEntry) -> bool:
    layers = snapshot.settings.layers.items()
    return entry.free and any(layer.local_only and entry.id in snapshot.chains[n] for n, layer in layers)


def _policy(defaults: CallSettings, layer: CallSettings | None, local_only: bool) -> CallPolicy:
    def setting(name: str, default: Any) -> Any:
        values = (getattr(layer, name, None), getattr(defaults, name))
        return next((value for value in values if value is not None), default)

    timeout_ms = setting("timeout_ms", DEFAULT_TIMEOUT_MS)
    return CallPolicy(
        timeout=timeout_ms / 1000,
        first_token_timeout=setting("first_token_timeout_ms", timeout_ms) / 1000,
        retries=setting("retries", 0),
        local_only=bool(local_only or defaults.local_only or (layer and layer.local_only)),
        fail_over_on=setting("fail_over_on", ()),
        stream_recovery=setting("stream_recovery", "error"),
    )


def _refusal(
    snapshot: Snapshot, selection: SelectionRequest, policy: CallPolicy, entry: ModelEntry
) -> Refusal | None:
    refusal = entry.refusal
    if refusal and refusal.cause == "unknown":
        return refusal
    if policy.local_only and not entry.local:
        return Refusal("local_only", f"the request is local-only, and {_why_not_local(entry)}")
    if selection.embedding:
        return refusal or (None if entry.runtime else Refusal("capability", "a ChatModel has no embeddings"))
    if entry.embedding:
        return Refusal("capability", "an embedding model cannot chat")
    allowed = selection.allowed_layers
    if allowed is not None and not any(entry.id in snapshot.chains.get(layer, ()) for layer in allowed):
        return Refusal("not_allowed", "it is in no layer that this caller may use")
    return refusal


def _why_not_local(entry: ModelEntry) -> str:
    if entry.runtime is None:
        return "this ChatModel does not set `local = True`"
    if entry.forwarded:
        return "its server forwards this model to a cloud"
    doubtful = " (if it is, say `local: true`)" if entry.runtime.free else ""
    return f"runtime '{entry.runtime.id}' is not local{doubtful}"
