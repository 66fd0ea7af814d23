"""The input, read once and kept aside, so that an edit during the run cannot mix two versions of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import IO

import msgspec

from registry.cli.batch.rows import Row
from registry.core.errors import InvalidRequestError


class Spool:
    """A checked copy of the input on disk, so that memory does not grow with its size."""

    def __init__(self, file: IO[bytes], rows: Iterable[Row]) -> None:
        self._file = file
        self.count, digest = 0, sha256()
        for row in rows:
            encoded = msgspec.json.encode(row) + b"\n"
            file.write(encoded)
            digest.update(encoded)
            self.count += 1
        if not self.count:
            raise InvalidRequestError("it has no rows.")
        self.digest = digest.hexdigest()

    def rows(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Row]]:
        """Each with its number, from 1. One reading at a time."""
        self._file.seek(0)
        for number, encoded in enumerate(self._file, 1):
            if wanted(number):
                yield number, msgspec.json.decode(encoded, type=Row)
