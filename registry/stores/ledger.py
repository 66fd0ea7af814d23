"""The usage ledger, over any backend that can keep chunks of calls and add to totals."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, tzinfo
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import json, msgpack

from registry.core.errors import StoreError
from registry.core.ledger import CallRecord, Mark, MonthTotals, Tally
from registry.core.limits import day_scope
from registry.core.money import day_of
from registry.stores import chunks, totals
from registry.stores.rules import MAX_AMOUNT
from registry.stores.totals import CELL_ID_LENGTH, Cell, Counters, TotalRow

CHUNK_SIZE = 1000
"""The most calls that are written in one atomic step."""
PRUNE_SIZE = 8
"""How many chunks past their retention are removed for each one written."""
PAGE_BYTES = 2**20
"""A long read goes in pages of about this size, so that it holds up no writer and fills no memory."""
_DAY = 86_400
_DAILY_SPEND_DAYS = 9
"""Longer than a reservation can be corrected for, in any time zone."""
_DAILY_SCOPES_A_CALL = 8
_start_of = attrgetter("started_at")
_read_cell = json.Decoder(Cell).decode


class Pruning(NamedTuple):
    """What one write removes: chunks and days' totals before `chunks_before`; scopes below `days_before`."""

    chunks_before: float
    days_before: str
    most_days: int


class ChunkedLedger(ABC):
    """The part of the ledger that is the same on every backend."""

    def __init__(self, retention_days: int) -> None:
        self._retention_seconds = retention_days * _DAY

    def append_calls(
        self, records: Sequence[CallRecord], mark: Mark | None = None, zone: tzinfo = UTC
    ) -> None:
        for start in range(0, len(records), CHUNK_SIZE):
            chunk, rows = _prepare(records[start : start + CHUNK_SIZE], zone)
            self._append(chunk, rows, self._pruning(chunk), mark and (f"{mark[0]}:{start}", mark[1]))

    def find_calls(self, request_id: str, limit: int) -> list[CallRecord]:
        request_id = chunks.storable(request_id)
        return self._last(limit, chunks.fingerprint(request_id), lambda call: call.request_id == request_id)

    def recent_calls(self, limit: int, caller: str | None = None) -> list[CallRecord]:
        if (caller := chunks.storable(caller)) is None:
            return self._last(limit, b"", None)
        return self._last(limit, chunks.fingerprint(caller), lambda call: call.allowance == caller)

    def calls_between(
        self, start: float, end: float, wanted: Callable[[CallRecord], bool] = bool, text: str = ""
    ) -> Iterator[CallRecord]:
        # A chunk may hold calls that began long before its latest, so none after `end` can be skipped.
        moment, skip, needle = start, 0, msgpack.encode(chunks.storable(text)) if text else b""
        while page := self._chunks_from(moment, skip):
            for latest, calls in page:
                moment, skip = latest, skip + 1 if latest == moment else 1
                if needle in calls:
                    records = chunks.decode(calls, lambda c: start <= c.started_at < end and wanted(c))
                    yield from sorted(records, key=_start_of)

    def timeline(self, start: int, end: int) -> Mapping[int, Tally]:
        slots = self._gather([totals.SLOT], start, end).timeline
        return {slot: tally for slot, tally in slots.items() if start <= slot < end}

    def cancellations(self, start: int, end: int) -> Mapping[int, int]:
        slots = self._gather([totals.CANCELLED], start, end).cancelled
        return {slot: calls for slot, calls in slots.items() if start <= slot < end}

    def unaudited(self, start: int, end: int) -> int:
        slots = self._gather([totals.UNAUDITED], start, end).unaudited
        return sum(attempts for slot, attempts in slots.items() if start <= slot < end)

    def month_totals(self, start: int, end: int, without: Collection[str] = ()) -> MonthTotals:
        self._sum_old_chunks()
        return self._gather([each for each in totals.DIMENSIONS if each not in without], start, end)

    def day_cells(self, day: int) -> Mapping[Cell, Counters]:
        return {_read_cell(row[1]): row[2:] for row in self._read_totals([totals.DAY_CELLS], [day])}

    def day_users(
        self, day: int, cells: Collection[Cell], user: str | None
    ) -> Iterator[tuple[Cell, str, Counters]]:
        by_id = {totals.stored_cell(cell)[1]: cell for cell in cells}
        for row in self._read_day_users(day, list(by_id), chunks.storable(user)) if cells else ():
            yield by_id[row[1][:CELL_ID_LENGTH]], row[1][CELL_ID_LENGTH:], row[2:]

    def _last(
        self, limit: int, fingerprint: bytes, wanted: Callable[[CallRecord], bool] | None
    ) -> list[CallRecord]:
        stored = self._chunks_with(fingerprint)
        records = (record for calls in stored for record in reversed(chunks.decode(calls, wanted)))
        return sorted(islice(records, limit), key=_start_of, reverse=True)

    def _pruning(self, chunk: chunks.Chunk) -> Pruning:
        """Ages count from a call of at least a day ago, so that a clock which jumps ahead removes nothing."""
        then = self._latest_call_until(chunk.latest - _DAY) or 0
        day = day_of(max(then - _DAILY_SPEND_DAYS * _DAY, 0), UTC)
        return Pruning(then - self._retention_seconds, day_scope(day, ""), chunk.size * _DAILY_SCOPES_A_CALL)

    def _sum_old_chunks(self) -> None:
        """Format 1 kept no totals by caller or tier. Chunk by chunk, no call waits and a kill is safe."""
        while old := self._next_old_chunk():
            rows: list[TotalRow] = []
            with suppress(StoreError):  # One damaged chunk must not keep every report from being made.
                rows = totals.roll_up(chunks.decode(old[1]), UTC)
            self._add_old_totals(old[0], [row for row in rows if row[0] in totals.SINCE_FORMAT_2])

    def _gather(self, dimensions: Sequence[str], start: int, end: int) -> MonthTotals:
        periods = totals.periods_between(start, end)
        return totals.gather(self._read_totals(dimensions, periods) if periods else ())

    @abstractmethod
    def _append(
        self, chunk: chunks.Chunk, totals: Sequence[TotalRow], pruning: Pruning, mark: Mark | None
    ) -> None:
        """In one atomic step, which removes at most `PRUNE_SIZE` chunks."""

    @abstractmethod
    def _latest_call_until(self, moment: float) -> float | None:
        """The time of the newest chunk that is no later than this."""

    @abstractmethod
    def _next_old_chunk(self) -> tuple[int, bytes] | None:
        """The ID and calls of the newest chunk of format 1 that is not summed yet."""

    @abstractmethod
    def _add_old_totals(self, chunk_id: int, totals: Sequence[TotalRow]) -> None:
        """In one atomic step, which marks the chunk as summed. It does nothing if another process has."""

    @abstractmethod
    def _chunks_with(self, fingerprint: bytes) -> Iterator[bytes]:
        """The calls of each chunk whose fingerprints contain these bytes, newest first."""

    @abstractmethod
    def _chunks_from(self, moment: float, skip: int) -> Sequence[tuple[float, bytes]]:
        """A page of chunks, by their latest call and then ID, from `moment` on, less the first `skip`."""

    @abstractmethod
    def _read_totals(self, dimensions: Sequence[str], periods: Sequence[int]) -> Iterable[TotalRow]:
        """Rows of a dimension, a name and counters. `periods` is sorted and has no gap."""

    @abstractmethod
    def _read_day_users(self, day: int, cell_ids: list[str], user: str | None) -> Iterable[TotalRow]:
        """Such rows of `DAY_USERS`, whose names are one of these IDs and then this user, or any."""


def _prepare(records: Sequence[CallRecord], zone: tzinfo) -> tuple[chunks.Chunk, list[TotalRow]]:
    try:
        chunk, rows = chunks.encode(records), totals.roll_up(records, zone)
        if all(max(row[3:]) <= MAX_AMOUNT for row in rows if row[0] == totals.SLOT):
            return chunk, rows
    except (UnicodeEncodeError, OverflowError):
        pass
    records = [chunks.storable(record) for record in records]
    return chunks.encode(records), totals.roll_up(records, zone)
