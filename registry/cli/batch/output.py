"""The results file. It is also the job's only record of progress, so the two cannot disagree."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from hashlib import sha256
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from registry.cli.output_files import USE_ANOTHER_FILE, open_for_writing, replacing
from registry.cli.records import MAX_ROW_CHARACTERS
from registry.core.errors import InvalidRequestError

FORMAT_VERSION = "1"
NEW, ANSWERED, FAILED = range(3)
_MAX_LINE_BYTES = 16 * MAX_ROW_CHARACTERS


class JobId(NamedTuple):
    """Ties a results file to the input and options that made it."""

    version: str
    input: str
    options: str

    @classmethod
    def of(cls, input_digest: str, options: object) -> JobId:
        options_digest = sha256(ascii(options).encode()).hexdigest()
        return cls(FORMAT_VERSION, input_digest[:16], options_digest[:8])

    def __str__(self) -> str:
        return "-".join(self)


class _Written(msgspec.Struct):
    """What resuming needs of a written row."""

    job: str
    row: int
    error: dict[str, Any] | None
    cost: Decimal | None
    fallback: bool
    finish_reason: str | None
    max_tokens: int | None = None


class Output:
    """A results file, which holds at most one line for each row at every moment."""

    def __init__(
        self,
        path: Path,
        job: JobId,
        rows: int,
        max_tokens: int | None = None,
        job_with: Callable[[int | None], JobId] | None = None,
    ) -> None:
        """`job_with` gives this job's ID under another token limit, whose rows may stand in the file too."""
        self._max_tokens = max_tokens
        self._job_with = job_with
        self.path = path
        self.rows = rows
        self.states = bytearray(rows + 1)
        self.answered = self.failed = self.fallbacks = self.cut_off = self.unpriced = 0
        self.cost = Decimal(0)
        self._job = str(job)
        self._offsets = array("q", [0]) * (rows + 1)
        self._size = 0
        if path.exists():
            self._read_back(job)
        self._file = open_for_writing(path, "ab")
        self._file.truncate(self._size)
        path.chmod(path.stat().st_mode & 0o700)

    def write(self, number: int, fields: dict[str, Any]) -> None:
        limit = {"max_tokens": self._max_tokens} if self._max_tokens else {}
        line = msgspec.json.encode({"job": self._job, "row": number, **fields, **limit}) + b"\n"
        self._file.write(line)
        self._file.flush()
        self._count(msgspec.json.decode(line, type=_Written), len(line))

    def forget(self, numbers: Iterable[int]) -> None:
        """Removes failed rows, before they are tried again."""
        for number in numbers:
            self.states[number] = NEW
            self.failed -= 1
        self._rewrite()

    def sort_rows(self) -> None:
        """Puts the rows, which were written as they ended, in the order of the input."""
        if any(a > b for a, b in pairwise(self._offsets[number] for number in self._written())):
            self._rewrite()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _written(self) -> Iterator[int]:
        return (number for number, state in enumerate(self.states) if state != NEW)

    def _read_back(self, job: JobId) -> None:
        opening = f'{{"job":"{job}"'.encode()
        with self.path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                torn = not line.endswith(b"\n") and not file.peek(1)
                if torn and opening.startswith(line[: len(opening)]):
                    return
                try:
                    written = msgspec.json.decode(line, type=_Written)
                except (ValueError, msgspec.DecodeError, RecursionError):
                    written = None
                if written and not self._is_ours(written):
                    raise InvalidRequestError(
                        f"{self.path} {_difference(written.job, job)}. {USE_ANOTHER_FILE}"
                    )
                if torn or not written or not 0 < written.row <= self.rows or self.states[written.row]:
                    what = f"was changed at line {number}" if number > 1 else "holds something else"
                    raise InvalidRequestError(f"{self.path} {what}. {USE_ANOTHER_FILE}")
                self._count(written, len(line))

    def _is_ours(self, written: _Written) -> bool:
        return written.job == self._job or bool(
            self._job_with and written.job == str(self._job_with(written.max_tokens))
        )

    def _count(self, written: _Written, size: int) -> None:
        limit = written.max_tokens if written.finish_reason == "length" else None
        failed = written.error is not None or (limit is not None and limit < (self._max_tokens or inf))
        self.states[written.row] = FAILED if failed else ANSWERED
        self._offsets[written.row] = self._size
        self._size += size
        self.failed += failed
        self.answered += not failed
        self.fallbacks += written.fallback
        self.cut_off += written.finish_reason == "length" and not failed
        self.unpriced += written.cost is None and not failed
        self.cost += written.cost or 0

    def _rewrite(self) -> None:
        # Windows replaces no file that is open.
        self._file.close()
        try:
            with replacing(self.path) as new, self.path.open("rb") as old:
                self._size = 0
                for number in self._written():
                    old.seek(self._offsets[number])
                    self._offsets[number] = self._size
                    self._size += new.write(old.readline())
        finally:
            self._file = open_for_writing(self.path, "ab")


def _difference(written: str, job: JobId) -> str:
    if not written.startswith(f"{job.version}-"):
        return "was written by another version of modelreg"
    if not written.startswith(f"{job.version}-{job.input}-"):
        return "holds the results of another input, or the input has changed"
    return "was started with other options or profiles: repeat those to resume"
