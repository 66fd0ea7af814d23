"""The usage ledger, over any backend that can keep chunks of calls and add to totals."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from registry.core.errors import StoreError
from registry.core.ledger import CallRecord, MonthTotals, Tally
from registry.stores import chunks, totals
from registry.stores.rules import MAX_AMOUNT

CHUNK_SIZE = 1000
PRUNE_SIZE = 8
"""How many chunks past their retention are removed for each one written."""


class ChunkedLedger(ABC):
    """The part of the ledger that is the same on every backend."""

    def __init__(self, retention_days: int) -> None:
        self._retention_seconds = retention_days * 86_400

    def append_calls(self, records: Sequence[CallRecord]) -> None:
        for start in range(0, len(records), CHUNK_SIZE):
            chunk, rows = _prepare(records[start : start + CHUNK_SIZE])
            self._append(chunk, rows, chunk.latest - self._retention_seconds)

    def find_calls(self, request_id: str, limit: int) -> list[CallRecord]:
        return self._last_calls(chunks.storable(request_id), limit)

    def recent_calls(self, limit: int) -> list[CallRecord]:
        return self._last_calls(None, limit)

    def timeline(self, start: int, end: int) -> Mapping[int, Tally]:
        slots = self._gather([totals.SLOT], start, end).timeline
        return {slot: tally for slot, tally in slots.items() if start <= slot < end}

    def month_totals(self, start: int, end: int) -> MonthTotals:
        self._sum_old_chunks()
        return self._gather(totals.DIMENSIONS, start, end)

    def _sum_old_chunks(self) -> None:
        """Format 1 kept no totals by caller or tier. Chunk by chunk, no call waits and a kill is safe."""
        while old := self._next_old_chunk():
            rows: list[totals.TotalRow] = []
            with suppress(StoreError):  # One damaged chunk must not keep every report from being made.
                rows = totals.roll_up(list(chunks.decode(old[1], None)))
            self._add_old_totals(old[0], [row for row in rows if row[0] in totals.SINCE_FORMAT_2])

    def _gather(self, dimensions: Sequence[str], start: int, end: int) -> MonthTotals:
        periods = totals.periods_between(start, end)
        return totals.gather(self._read_totals(dimensions, periods) if periods else ())

    def _last_calls(self, request_id: str | None, limit: int) -> list[CallRecord]:
        stored = self._chunks_with(b"" if request_id is None else chunks.fingerprint(request_id))
        records = (record for calls in stored for record in chunks.decode(calls, request_id))
        return sorted(islice(records, limit), key=lambda record: record.started_at, reverse=True)

    @abstractmethod
    def _append(self, chunk: chunks.Chunk, totals: Sequence[totals.TotalRow], prune_before: float) -> None:
        """In one atomic step, which also removes up to `PRUNE_SIZE` chunks older than `prune_before`."""

    @abstractmethod
    def _next_old_chunk(self) -> tuple[int, bytes] | None:
        """The ID and calls of the newest chunk of format 1 that is not summed yet."""

    @abstractmethod
    def _add_old_totals(self, chunk_id: int, totals: Sequence[totals.TotalRow]) -> None:
        """In one atomic step, which marks the chunk as summed. It does nothing if another process has."""

    @abstractmethod
    def _chunks_with(self, fingerprint: bytes) -> Iterator[bytes]:
        """The calls of each chunk whose fingerprints contain these bytes, newest first."""

    @abstractmethod
    def _read_totals(self, dimensions: Sequence[str], periods: Sequence[int]) -> Iterable[Sequence[Any]]:
        """Rows of a dimension, a name and counters. `periods` is sorted and has no gap."""


def _prepare(records: Sequence[CallRecord]) -> tuple[chunks.Chunk, list[totals.TotalRow]]:
    try:
        chunk, rows = chunks.encode(records), totals.roll_up(records)
        if all(max(row[3:]) <= MAX_AMOUNT for row in rows if row[0] == totals.SLOT):
            return chunk, rows
    except (UnicodeEncodeError, OverflowError):
        pass
    records = [chunks.storable(record) for record in records]
    return chunks.encode(records), totals.roll_up(records)
