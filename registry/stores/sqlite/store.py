"""The store in a SQLite file, or in SQLite's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

from registry.core.ledger import Mark, Tally
from registry.stores.chunks import Chunk
from registry.stores.contract import (
    BudgetNote,
    Denial,
    QueueHead,
    QueueState,
    Reservation,
    Spend,
    Step,
    StepResult,
    StoredDocument,
)
from registry.stores.ledger import PRUNE_SIZE, ChunkedLedger, Pruning
from registry.stores.rules import CLOCK_SLACK_SECONDS, summed_queues
from registry.stores.sqlite import reservations, waiters
from registry.stores.sqlite.audit import SqliteAudit
from registry.stores.sqlite.cache import SqliteCache
from registry.stores.sqlite.database import Database, read_page
from registry.stores.totals import DAY_CELLS, DAY_USERS, TotalRow

MEMORY_CALLS = 10_000
"""How many call records the store in memory keeps."""

_ADD_TOTAL = f"""INSERT INTO totals VALUES (?, ?, ?{", ?" * len(Tally._fields)})
    ON CONFLICT (dimension, period, name)
    DO UPDATE SET {", ".join(f"{column} = {column} + excluded.{column}" for column in Tally._fields)}"""
_SUM_TOTALS = f"""SELECT dimension, name, {", ".join(f"sum({column})" for column in Tally._fields)}
    FROM totals WHERE dimension = ? AND period BETWEEN ? AND ? GROUP BY name"""
_DAY_USERS = f"""SELECT dimension, name, {", ".join(Tally._fields)}
    FROM totals WHERE dimension = '{DAY_USERS}' AND period = ? AND name BETWEEN ? AND ? || ?"""
_PRUNE_USERS = f"""DELETE FROM totals WHERE dimension = '{DAY_USERS}' AND (period, name) IN
    (SELECT period, name FROM totals WHERE dimension = '{DAY_USERS}' AND period < ? LIMIT ?)"""
_NOTE_BUDGET = """INSERT INTO budgets VALUES (?, ?, ?, ?) ON CONFLICT (month, name) DO UPDATE SET
    cap = excluded.cap,
    refused_at = coalesce(excluded.refused_at, CASE WHEN cap = excluded.cap THEN refused_at END)"""
_PRUNE_DAYS = """DELETE FROM spend WHERE (month, scope) IN
    (SELECT month, scope FROM spend WHERE scope GLOB 'day:*' AND scope < ? LIMIT ?)"""

T = TypeVar("T")


class SqliteStore(ChunkedLedger):
    """The `Store` on SQLite."""

    def __init__(self, path: Path | None, application_name: str | None, retention_days: int) -> None:
        super().__init__(retention_days)
        self.path = path
        self._database = Database(path, application_name)
        self._reports = Database(path, application_name) if path else self._database
        self.cache = SqliteCache(self._database)
        self.audit = SqliteAudit(self._database, self._reports)

    def __str__(self) -> str:
        return str(self._database)

    def check(self, reservation: Reservation) -> Denial | None:
        return self._database.write(reservations.check, reservation)

    def apply(self, steps: Sequence[Step]) -> Sequence[StepResult]:
        return self._database.write(reservations.apply, steps)

    def renew(self, holder: str, slots: Sequence[Reservation], now: float) -> None:
        self._database.write(reservations.renew, holder, slots, now)

    def share_queues(self, holder: str, heads: Mapping[str, QueueHead | None], now: float) -> None:
        self._database.write(waiters.share, holder, heads, now)

    def queues(self, now: float) -> Sequence[QueueState]:
        return summed_queues(self._read_report(waiters.waiting, now), now)

    def require_durable(self) -> None:
        """A file outlives a crash, and `memory` is the application's own choice."""

    def add_spend(self, month: str, nanos_by_scope: Mapping[str, int], mark: Mark | None = None) -> None:
        self._database.write(reservations.add_spend, month, nanos_by_scope, mark)

    def spend(self, month: str, now: float, scopes: Sequence[str]) -> Mapping[str, Spend]:
        return self._read_report(reservations.spend, month, now, scopes)

    def note_budgets(self, month: str, notes: Mapping[str, BudgetNote]) -> None:
        rows = [(month, name, str(note.cap_nanos), note.refused_at) for name, note in notes.items()]
        self._database.write(Connection.executemany, _NOTE_BUDGET, rows)

    def budget_notes(self, month: str, names: Sequence[str] | None) -> Mapping[str, BudgetNote]:
        query = "SELECT name, cap, refused_at FROM budgets WHERE month = ?"
        if names is None:
            rows = self._read_report(_rows, query, month)
        else:
            query += " AND name = ?"
            rows = self._read_report(
                lambda db: [row for name in names for row in _rows(db, query, month, name)]
            )
        return {name: BudgetNote(int(cap), refused_at) for name, cap, refused_at in rows}

    def share_cooldowns(self, cooldowns: Mapping[str, float], now: float) -> Mapping[str, float]:
        run = self._database.write if cooldowns else self._database.read
        return run(_share_cooldowns, cooldowns, now)

    def read_document(self, key: str) -> StoredDocument | None:
        rows = self._database.read(_rows, "SELECT revision, content FROM documents WHERE key = ?", key)
        return StoredDocument(*rows[0]) if rows else None

    def write_document(self, key: str, content: bytes, revision: int) -> bool:
        return self._database.write_durably(_write_document, key, content, revision)

    def document_keys(self, prefix: str) -> Sequence[str]:
        # No UTF-8 text holds the byte FF, so it sorts after every key with this prefix.
        query = "SELECT key FROM documents WHERE key >= ? AND key < ? || x'FF' ORDER BY key"
        return [key for (key,) in self._database.read(_rows, query, prefix, prefix)]

    def delete_documents(self, keys: Sequence[str]) -> None:
        rows = [(key,) for key in keys]
        self._database.write_durably(Connection.executemany, "DELETE FROM documents WHERE key = ?", rows)
        self._database.empty_log()

    def close(self) -> None:
        self._reports.close()
        self._database.close()

    def _read_report(self, work: Callable[..., T], *args: Any) -> T:
        """On a connection of its own, a long read keeps no call waiting."""
        self._database.read(lambda _: None)  # The first connection knows whether the file was deleted.
        return self._reports.read(work, *args)

    def _append(self, chunk: Chunk, totals: Sequence[TotalRow], pruning: Pruning, mark: Mark | None) -> None:
        def append(db: Connection) -> None:
            if reservations.is_repeat(db, mark):
                return
            # A chunk's ID counts the records up to its end.
            (last,) = db.execute("SELECT coalesce(max(id), 0) + ? FROM chunks", (chunk.size,)).fetchone()
            row = (last, chunk.latest, chunk.fingerprints, chunk.calls)
            db.execute("INSERT INTO chunks VALUES (?, ?, ?, ?)", row)
            db.executemany(_ADD_TOTAL, totals)
            db.execute(
                "DELETE FROM chunks WHERE id IN (SELECT id FROM chunks WHERE latest < ? LIMIT ?)",
                (pruning.chunks_before, PRUNE_SIZE),
            )
            db.execute(
                "DELETE FROM totals WHERE dimension = ? AND period < ?", (DAY_CELLS, pruning.chunks_before)
            )
            db.execute(_PRUNE_USERS, (pruning.chunks_before, pruning.most_days))
            db.execute(_PRUNE_DAYS, (pruning.days_before, pruning.most_days))
            if self.path is None:
                db.execute("DELETE FROM chunks WHERE id <= ?", (last - MEMORY_CALLS,))

        self._database.write(append)
        self.cache.drop_expired(chunk.latest)

    def _latest_call_until(self, moment: float) -> float | None:
        rows = self._database.read(_rows, "SELECT max(latest) FROM chunks WHERE latest <= ?", moment)
        latest: float | None = rows[0][0]
        return latest

    def _next_old_chunk(self) -> tuple[int, bytes] | None:
        query = (
            "SELECT id, calls FROM chunks WHERE id <= (SELECT up_to FROM unsummed) ORDER BY id DESC LIMIT 1"
        )
        return next(iter(self._read_report(_rows, query)), None)

    def _add_old_totals(self, chunk_id: int, totals: Sequence[TotalRow]) -> None:
        def add(db: Connection) -> None:
            if db.execute(
                "UPDATE unsummed SET up_to = ? - 1 WHERE up_to >= ?", (chunk_id, chunk_id)
            ).rowcount:
                db.executemany(_ADD_TOTAL, totals)

        self._database.write(add)

    def _chunks_with(self, fingerprint: bytes) -> Iterator[bytes]:
        query = """SELECT id, calls FROM chunks WHERE id < ? AND (? = x'' OR instr(fingerprints, ?))
            ORDER BY id DESC LIMIT 16"""
        before = 2**63 - 1
        while rows := self._read_report(_rows, query, before, fingerprint, fingerprint):
            before = rows[-1][0]
            yield from (calls for _, calls in rows)

    def _chunks_from(self, moment: float, skip: int) -> Sequence[tuple[float, bytes]]:
        query = "SELECT latest, calls FROM chunks WHERE latest >= ? ORDER BY latest, id LIMIT -1 OFFSET ?"
        return self._read_report(read_page, query, moment, skip)[0]

    def _read_totals(self, dimensions: Sequence[str], periods: Sequence[int]) -> Sequence[TotalRow]:
        span = periods[0], periods[-1]
        return self._read_report(
            lambda db: [row for dimension in dimensions for row in _rows(db, _SUM_TOTALS, dimension, *span)]
        )

    def _read_day_users(self, day: int, cell_ids: list[str], user: str | None) -> Iterable[TotalRow]:
        def read(db: Connection, names: list[str], end: bytes) -> list[Any]:
            return [row for name in names for row in _rows(db, _DAY_USERS, day, name, name, end)]

        if user is not None:
            return self._read_report(read, [each + user for each in cell_ids], b"")
        # A cell at a time, so that other reports get their turns. The byte FF sorts after any UTF-8 text.
        return (row for each in cell_ids for row in self._read_report(read, [each], b"\xff"))


def _rows(db: Connection, query: str, *parameters: object) -> list[Any]:
    return db.execute(query, parameters).fetchall()


def _share_cooldowns(db: Connection, cooldowns: Mapping[str, float], now: float) -> dict[str, float]:
    ahead = now + CLOCK_SLACK_SECONDS
    if cooldowns:
        db.execute("DELETE FROM rests WHERE until <= ? OR since > ?", (now, ahead))
        db.executemany(
            """INSERT INTO rests VALUES (?, ?, ?) ON CONFLICT (server)
            DO UPDATE SET until = max(until, excluded.until), since = excluded.since""",
            [(server, until, now) for server, until in cooldowns.items()],
        )
    return dict(_rows(db, "SELECT server, until FROM rests WHERE until > ? AND since <= ?", now, ahead))


def _write_document(db: Connection, key: str, content: bytes, revision: int) -> bool:
    stored = db.execute("SELECT revision FROM documents WHERE key = ?", (key,)).fetchone()
    if (stored[0] if stored else 0) != revision:
        return False
    db.execute("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", (key, revision + 1, content))
    return True
