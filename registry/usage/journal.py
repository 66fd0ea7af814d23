"""Keeps each call's record in a local file until the store has it, so that a killed process loses none.

A batch has one file, `STATE-unsaved-N`, which its process locks and empties once the batch is stored. So a
file that has content and no lock was left by a process that died. Files are reused, and never deleted.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from glob import escape
from itertools import count
from pathlib import Path

from msgspec import DecodeError, Struct, field, json

from registry.budget.caps import Charge
from registry.core.forking import reset_after_fork
from registry.core.ledger import CallRecord
from registry.stores.chunks import storable
from registry.stores.contract import Settlement

log = logging.getLogger("modelreg")

_FORMAT = 1


class Entry(Struct, gc=False):
    """A call's record, and the money of the attempts that have ended since the last entry."""

    record: CallRecord | None
    charges: tuple[tuple[Charge, int], ...]
    settlements: tuple[Settlement, ...]


class _Heading(Struct):
    """A file's first line. By `writer` and `number`, the store knows a batch that it already has."""

    format: int
    writer: str
    number: int


_encode = json.Encoder().encode_lines


class _File:
    """An open file of the journal."""

    descriptor = -1

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        reset_after_fork(self)

    def read(self) -> bytes:
        with os.fdopen(self.descriptor, "rb", closefd=False) as file:
            return file.read()

    def is_empty(self) -> bool:
        return not os.fstat(self.descriptor).st_size

    def empty(self) -> None:
        os.ftruncate(self.descriptor, 0)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    # A child would hold the lock on after its parent's death.
    after_fork = __del__ = close


class Batch(Struct, eq=False):
    """Entries that go to the store together. One `writer` has one batch at a time."""

    writer: str
    number: int
    file: _File | None
    entries: list[Entry] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        lines = (entry,) if self.entries else (_Heading(_FORMAT, self.writer, self.number), entry)
        self.entries.append(entry)
        if not self.file or self.file.descriptor < 0:  # At exit, it may be closed before a stream is.
            return
        try:
            data = _encode(lines)
        except UnicodeEncodeError:
            data = _encode(storable(lines))
        try:
            os.write(self.file.descriptor, data)
        except OSError as error:
            _warn_once(error.strerror)

    def let_go(self) -> None:
        """Leaves its file for `Journal.left_behind` to find."""
        if file := self.file:
            self.file = None
            file.close()


class Journal:
    """The files beside one store's `path`. Without a path, batches are kept in memory alone."""

    def __init__(self, path: Path | None) -> None:
        from filelock import lock_descriptor  # Here, since it is slow to import.

        self._lock: Callable[[_File], bool] = lambda file: lock_descriptor(file.descriptor, blocking=False)
        self._prefix = path and Path(f"{os.path.realpath(path)}-unsaved-")
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._spare: list[Batch] = []

    def new_batch(self) -> Batch:
        try:
            return self._spare.pop()
        except IndexError:
            return Batch(os.urandom(12).hex(), 0, self._unused_file())

    def stored(self, batch: Batch) -> None:
        """Empties the file of a batch that the store now has, and keeps it for another."""
        with suppress(OSError):
            if batch.file:
                batch.file.empty()
            if len(self._spare) < 2 and (batch.file or not self._prefix):
                self._spare.append(Batch(batch.writer, batch.number + 1, batch.file))
                return
        batch.let_go()

    def left_behind(self) -> Iterator[Batch]:
        """The batches of processes that died. Each one's file is emptied when the next is asked for."""
        for path in self._prefix.parent.glob(f"{escape(self._prefix.name)}*") if self._prefix else ():
            with suppress(OSError):
                if not path.stat().st_size:
                    continue
                file = _File(path)
                try:
                    if self._lock(file) and (batch := _read(file.read())):
                        yield batch
                        file.empty()
                finally:
                    file.close()

    def _unused_file(self) -> _File | None:
        if not self._prefix:
            return None
        try:
            self._prefix.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            files = (_File(Path(f"{self._prefix}{number}")) for number in count())
            return next(file for file in files if self._lock(file) and file.is_empty())
        except OSError as error:
            _warn_once(error.strerror)
            return None


def _read(content: bytes) -> Batch | None:
    """`None` for a later format. A line that a power cut or a full disk has damaged is skipped."""
    first, *lines = content.split(b"\n")
    try:
        heading = json.decode(first, type=_Heading)
    except (DecodeError, UnicodeDecodeError):
        return Batch("", 0, None)
    if heading.format > _FORMAT:
        return None
    batch = Batch(heading.writer, heading.number, None)
    for line in lines:
        with suppress(DecodeError, UnicodeDecodeError):
            batch.entries.append(json.decode(line, type=Entry))
    return batch


@lru_cache(8)
def _warn_once(problem: str) -> None:
    log.warning("The state folder can't be written, so a kill can lose the last calls' usage: %s", problem)
