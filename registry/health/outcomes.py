"""How the latest calls to each failing model ended, shared between processes through the store."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import DecodeError, Struct, json

from registry.core.forking import reset_after_fork
from registry.core.ledger import CallRecord
from registry.stores.contract import Store, StoredDocument

KEPT_OUTCOMES = 20
KEPT_SECONDS = 24 * 3600
_KEY = "status/outcomes"
_FORMAT = 1

Outcome = tuple[float, str | None]
"""When an attempt ended, in seconds since the epoch, and its `error_kind`."""
Outcomes = dict[str, dict[str, list[Outcome]]]
"""By model, and then by server. Oldest first."""


class _Stored(Struct):
    format: int
    outcomes: Outcomes


class OutcomeLog:
    """Starts a model's list at its first failure, and drops it once none is left in it.

    So while all is well nothing is written, and no amount of other traffic hides a failure.
    """

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def note(self, records: Sequence[CallRecord]) -> None:
        for model_id, server, outcome in _outcomes_in(records):
            self._unshared[model_id, server].append(outcome)

    def share(self, store: Store) -> None:
        """Blocks. What a `StoreError` holds back is shared the next time."""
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
        lists = {(model, server): each for model in known for server, each in known[model].items()}
        for place, fresh in self._unshared.items():
            both = dict.fromkeys([*lists.get(place, ()), *fresh])
            lists[place] = sorted(both, key=lambda outcome: outcome[0])[-KEPT_OUTCOMES:]
        too_old = max(fresh[-1][0] for fresh in self._unshared.values()) - KEPT_SECONDS
        merged: Outcomes = {}
        for (model, server), outcomes in lists.items():
            if any(kind and at > too_old for at, kind in outcomes):
                merged.setdefault(model, {})[server] = outcomes
        return merged


def read_outcomes(store: Store) -> Outcomes:
    return _decoded(store.read_document(_KEY))


def _decoded(document: StoredDocument | None) -> Outcomes:
    """One in another format is started afresh, since the next calls tell the same."""
    with suppress(DecodeError):
        if document and (stored := json.decode(document.content, type=_Stored)).format == _FORMAT:
            return stored.outcomes
    return {}


def _outcomes_in(records: Sequence[CallRecord]) -> Iterator[tuple[str, str, Outcome]]:
    for record in records:
        for attempt in record.attempts:
            kind = attempt.error_kind
            if kind == "cancelled":
                if record.model_id:
                    continue  # It lost a race to another attempt.
                if "cut_streams" in dict(record.counts):
                    kind = None  # Its caller stopped an answer that was coming.
            yield attempt.model_id, attempt.server, (attempt.started_at + attempt.latency_ms / 1000, kind)
