"""One SQLite connection that threads share and that is never carried across a fork."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakSet

from registry.core.errors import StoreError
from registry.stores import ledger
from registry.stores.contract import StoreBusyError, lock_wait
from registry.stores.sqlite.files import inode_of, leave_changed, opening
from registry.stores.sqlite.migrations import migrate

T = TypeVar("T")

_TURN_SECONDS = 0.05
"""Threads wait for a lock in short turns, so that one with time to spare holds up none in a hurry."""


class Database:
    """Runs functions in transactions on one connection. `path` is `None` for a database in memory."""

    def __init__(self, path: Path | None, application_name: str | None) -> None:
        self._path = str(path) if path else None
        self._application_name = application_name
        self._lock = Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        with _registry_lock:
            _databases.add(self)

    def __str__(self) -> str:
        return self._path or "memory"

    def __del__(self) -> None:
        # A stream that is collected with this one may yet record its end, and must be able to reconnect.
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def read(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work(connection, *args)` on one snapshot."""
        return self._run("BEGIN", work, args)

    def read_at_once(self, work: Callable[..., T], *args: Any) -> T | None:
        """For one short statement. `None` where it fails, or would first have to wait or to connect."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            is_open = self._connection and (not self._path or inode_of(self._path) == self._inode)
            return work(self._connection, *args) if is_open else None
        except (sqlite3.Error, OSError):
            return None
        finally:
            self._lock.release()

    def write(self, work: Callable[..., T], *args: Any) -> T:
        """What it commits outlives this process, though not a power cut."""
        return self._run("BEGIN IMMEDIATE", work, args)

    def write_durably(self, work: Callable[..., T], *args: Any) -> T:
        return self._run("BEGIN IMMEDIATE", work, args, durably=True)

    def empty_log(self) -> None:
        """Deleted text lingers in the write-ahead log. A reader that holds it up only delays this."""
        with self._lock, suppress(sqlite3.Error):
            self._connected().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _run(self, begin: str, work: Callable[..., T], args: tuple[Any, ...], durably: bool = False) -> T:
        transact = _transact_durably if durably else _transact
        deadline = time.monotonic() + lock_wait.get()
        while True:
            if self._lock.acquire(timeout=_TURN_SECONDS):
                try:
                    return transact(self._connected(), begin, work, args)
                except (sqlite3.Error, OSError, ValueError, OverflowError, StoreError) as error:
                    if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                        raise StoreError(f"The state in {self} can't be used: {error}") from error
                finally:
                    self._lock.release()
            if time.monotonic() >= deadline:
                raise StoreBusyError(f"The state in {self} can't be used: the database is locked")
            time.sleep(0.002)  # Some statements fail at once, without waiting for the lock.

    def _connected(self) -> sqlite3.Connection:
        # SQLite would go on writing to a file that was deleted or replaced, unseen by other processes.
        if self._path and self._inode is not None and (inode := inode_of(self._path)) != self._inode:
            self._disconnect()
            if inode is None:
                raise StoreError("the file was deleted. Restore it, or restart to count from zero.")
        if self._connection is None:
            with opening(Path(self._path).resolve()) if self._path else nullcontext():
                self._connection = self._connect()
                self._inode = inode_of(self._path) if self._path else None
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path or ":memory:", timeout=_TURN_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            _transact(connection, "BEGIN IMMEDIATE", migrate, (self._application_name,))
            # A new file gets its log with the first read, which the last of these is.
            for pragma in "journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON", "user_version":
                connection.execute(f"PRAGMA {pragma}").fetchall()
        except BaseException:
            connection.close()
            raise
        return connection

    def _disconnect(self) -> None:
        if self._connection and self._path:  # In memory, the connection is the data.
            connection, self._connection = self._connection, None
            with suppress(OSError):
                if self._inode and inode_of(self._path) != self._inode:
                    leave_changed(Path(self._path).resolve(), self._inode)
            connection.close()


def read_page(db: sqlite3.Connection, query: str, *parameters: object) -> tuple[list[Any], bool]:
    """The first rows, until their last column adds up to a page; and whether those are all."""
    rows, size = [], 0
    with closing(db.execute(query, parameters)) as found:
        for row in found:
            rows.append(row)
            if (size := size + len(row[-1])) >= ledger.PAGE_BYTES:
                return rows, False
    return rows, True


def _transact(db: sqlite3.Connection, begin: str, work: Callable[..., T], args: tuple[Any, ...]) -> T:
    try:
        db.execute(begin)
        result = work(db, *args)
        db.execute("COMMIT")
    except BaseException:
        db.rollback()
        raise
    return result


def _transact_durably(db: sqlite3.Connection, begin: str, work: Callable[..., T], args: tuple[Any, ...]) -> T:
    db.execute("PRAGMA synchronous = FULL")
    try:
        return _transact(db, begin, work, args)
    finally:
        db.execute("PRAGMA synchronous = NORMAL")


# SQLite keeps its record of file locks per process, and a child would inherit the record without the
# locks. So a fork waits for running transactions and closes every file; both sides then open their own.
_databases: WeakSet[Database] = WeakSet()
_paused: list[Database] = []
_registry_lock = Lock()


def _before_fork() -> None:
    _registry_lock.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _paused.append(database)
        database._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
