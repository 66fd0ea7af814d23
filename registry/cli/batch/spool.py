"""The input, read once and kept aside, so that an edit during the run cannot mix two versions of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import msgspec

from registry.cli.batch.formats import read_rows
from registry.cli.batch.rows import Row, RowReader
from registry.core.errors import InvalidRequestError


class Spool:
    """A checked copy of the input on disk, so that memory does not grow with its size."""

    def __init__(self, source: Path, column: str | None, folder: Path) -> None:
        """Nameless, in `folder`: the system's temporary one may be memory, or less guarded."""
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115 - closed by __exit__
        self.count = 0
        reader, digest = RowReader(column), sha256()
        try:
            for row in read_rows(source, reader):
                encoded = msgspec.json.encode(row) + b"\n"
                self._file.write(encoded)
                digest.update(encoded)
                self.count += 1
            if not self.count:
                raise InvalidRequestError("it has no rows.")
        except InvalidRequestError as error:
            self._file.close()
            raise InvalidRequestError(f"{source}: {error}") from None
        self.digest = digest.hexdigest()
        self.ignored = list(reader.ignored)

    def rows(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Row]]:
        """Each with its number, from 1. One reading at a time."""
        self._file.seek(0)
        for number, encoded in enumerate(self._file, 1):
            if wanted(number):
                yield number, msgspec.json.decode(encoded, type=Row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
