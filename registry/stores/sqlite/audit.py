"""The audit chain in SQLite. audit.lua is its twin."""

from __future__ import annotations

from collections.abc import Sequence
from sqlite3 import Connection

from registry.stores.audit import ORIGIN, AuditPage, Link, digest, next_hash
from registry.stores.sqlite.database import Database, read_page

_SET_END = "REPLACE INTO audit_ends VALUES (?, ?, ?)"


class SqliteAudit:
    """The `AuditStore` on SQLite, whose write lock puts the processes' records in one order."""

    def __init__(self, database: Database, reports: Database) -> None:
        self._database = database
        self._reports = reports

    def append(self, records: Sequence[bytes]) -> None:
        self._database.write_durably(_append, [(each.decode(), digest(each)) for each in records])

    def read(self, after: int | None) -> AuditPage:
        return self._reports.read(_read, after)

    def drop_through(self, link: Link) -> None:
        self._database.write(_drop_through, link)
        self._database.empty_log()


def _append(db: Connection, records: Sequence[tuple[str, str]]) -> None:
    (number, last_hash), rows = _end(db, "head"), []
    for record, record_digest in records:
        number, last_hash = number + 1, next_hash(last_hash, record_digest)
        rows.append((number, record, last_hash))
    db.executemany("INSERT INTO audit VALUES (?, ?, ?)", rows)
    db.execute(_SET_END, ("head", number, last_hash))


def _read(db: Connection, after: int | None) -> AuditPage:
    # A column holds whatever somebody has put there, of any type.
    query = "SELECT number, CAST(hash AS TEXT), CAST(record AS BLOB) FROM audit WHERE number >= ? ORDER BY 1"
    rows, is_last = read_page(db, query, -(2**63) if after is None else after + 1)
    return AuditPage(_end(db, "start"), _end(db, "head"), rows, is_last)


def _drop_through(db: Connection, link: Link) -> None:
    if link.number > _end(db, "start").number:
        db.execute("DELETE FROM audit WHERE number <= ?", (link.number,))
        db.execute(_SET_END, ("start", *link))


def _end(db: Connection, name: str) -> Link:
    query = "SELECT CAST(number AS INTEGER), CAST(hash AS TEXT) FROM audit_ends WHERE name = ?"
    return Link(*db.execute(query, (name,)).fetchone() or ORIGIN)
