"""Checks that a path can hold results, and that only one process writes there."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from registry.cli.batch.formats import TABLE_SUFFIXES
from registry.core.errors import InvalidRequestError

USE_ANOTHER_FILE = "It is left as it is. Give another file with -o."


def beside(path: Path, purpose: str) -> Path:
    """A hidden file of ours in the same folder, such as a lock or a draft."""
    return path.with_name(f".{path.name}.modelreg-{purpose}")


@contextmanager
def lock_output(target: Path, source: Path) -> Iterator[Path]:
    """Gives the real path of `target`. A crash releases it too."""
    if str(target) == "-" or (target.exists() and not target.is_file()):
        raise InvalidRequestError(f"{target} is not a regular file, so a job could not be resumed from it.")
    if target.exists() and target.samefile(source):
        raise InvalidRequestError(f"{target} is the input. {USE_ANOTHER_FILE}")
    if target.suffix.lower() in TABLE_SUFFIXES:
        raise InvalidRequestError(f"Results are JSONL. Name the file {target.with_suffix('.jsonl')}.")
    path = Path(os.path.realpath(target))
    if not path.parent.is_dir():
        raise InvalidRequestError(f"The folder {path.parent} does not exist.")
    lock_path = beside(path, "lock")
    lock = FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InvalidRequestError(f"Another run is writing {target}. Wait for it, or stop it.") from None
    try:
        yield path
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
