"""How the latest calls to each failing model ended, shared between processes through the store."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

from msgspec import DecodeError, Struct, json

from registry.core.forking import reset_after_fork
from registry.core.ledger import CallRecord
from registry.core.runtime import Runtime
from registry.stores.contract import Store, StoredDocument

KEPT_OUTCOMES = 20
KEPT_SECONDS = 24 * 3600
_KEY = "status/outcomes"
_FORMAT = 1

Outcome = tuple[float, str | None]
"""When an attempt ended (Unix time), and its `error_kind` if the model gave no answer."""
Outcomes = dict[str, dict[str, list[Outcome]]]
"""By model, and then by place, so that a new key or address starts clean. Oldest first."""


class _Stored(Struct):
    format: int
    outcomes: Outcomes


class OutcomeLog:
    """Starts a model's list at its first failure, and drops it once none is left in it.

    So while all is well nothing is written, and no amount of other traffic hides a failure.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], str] = {}
        self.after_fork()
        reset_after_fork(self)

    def name_places(self, runtime: Runtime, places: Sequence[str]) -> None:
        for server, place in zip(runtime.servers, places, strict=True):
            self._places[runtime.id, server.url] = place

    def note(self, records: Sequence[CallRecord]) -> None:
        for record in records:
            for attempt in record.attempts:
                if attempt.ending == "hedged":
                    continue
                kind = attempt.error_kind
                if kind == "escalated" or (kind == "cancelled" and attempt.ending == "cut"):
                    kind = None  # The model answered, and it was we or the caller who moved on.
                elif kind == "connection":
                    kind = attempt.ending or kind
                place = self._places.get((attempt.runtime, attempt.server), attempt.server)
                ended_at = attempt.started_at + attempt.latency_ms / 1000
                self._unshared[attempt.model_id, place].append((ended_at, kind))

    def share(self, store: Store) -> None:
        """Merges new outcomes into the store. It blocks, and keeps for next time what the store refuses."""
        while self._unshared:
            document = store.read_document(_KEY)
            known = _decoded(document)
            merged = self._merged_with(known)
            revision = document.revision if document else 0
            if merged == known or store.write_document(_KEY, json.encode(_Stored(_FORMAT, merged)), revision):
                self._unshared.clear()

    def after_fork(self) -> None:
        self._unshared: defaultdict[tuple[str, str], deque[Outcome]] = defaultdict(
            lambda: deque(maxlen=KEPT_OUTCOMES)
        )

    def _merged_with(self, known: Outcomes) -> Outcomes:
        lists = {(model, place): each for model in known for place, each in known[model].items()}
        for key, fresh in self._unshared.items():
            both = dict.fromkeys([*lists.get(key, ()), *fresh])  # A write whose reply was lost has them too.
            lists[key] = sorted(both, key=lambda outcome: outcome[0])[-KEPT_OUTCOMES:]
        too_old = max(fresh[-1][0] for fresh in self._unshared.values()) - KEPT_SECONDS
        merged: Outcomes = {}
        for (model, place), outcomes in lists.items():
            if any(kind and at > too_old for at, kind in outcomes):
                merged.setdefault(model, {})[place] = outcomes
        return merged


def read_outcomes(store: Store) -> Outcomes:
    return _decoded(store.read_document(_KEY))


def _decoded(document: StoredDocument | None) -> Outcomes:
    """Reads the stored outcomes. Another format counts as none, since the next calls tell the same."""
    with suppress(DecodeError):
        if document and (stored := json.decode(document.content, type=_Stored)).format == _FORMAT:
            return stored.outcomes
    return {}
