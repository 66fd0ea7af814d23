"""The files that commands write: where they may go, one writer at a time, and never half of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from filelock import FileLock, Timeout

from registry.cli.records import TABLE_SUFFIXES
from registry.core.errors import InvalidRequestError

USE_ANOTHER_FILE = "It is left as it is. Give another file with -o."
OWNER_ONLY, AS_USUAL = 0o600, 0o666


def _beside(path: Path, purpose: str) -> Path:
    """A hidden file of ours in the same folder, such as a lock or a draft."""
    return path.with_name(f".{path.name}.modelreg-{purpose}")


def require_folder_of(path: Path) -> None:
    if not path.parent.is_dir():
        raise InvalidRequestError(f"The folder {path.parent} does not exist.")


def open_for_writing(path: Path, mode: Literal["ab", "xb"], permissions: int = OWNER_ONLY) -> BinaryIO:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))


@contextmanager
def replacing(path: Path, permissions: int = OWNER_ONLY) -> Iterator[BinaryIO]:
    """Writes beside the file and then over it, so that a reader or a crash finds the old one or the new."""
    draft = _beside(path := path.resolve(), "tmp")
    draft.unlink(missing_ok=True)
    with open_for_writing(draft, "xb", permissions) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def lock_output(target: Path, source: Path) -> Iterator[Path]:
    """Locks `target` against other runs, and gives its real path. A crash releases the lock too."""
    if str(target) == "-" or (target.exists() and not target.is_file()):
        raise InvalidRequestError(f"{target} is not a regular file, so a job could not be resumed from it.")
    if target.exists() and target.samefile(source):
        raise InvalidRequestError(f"{target} is the input. {USE_ANOTHER_FILE}")
    if target.suffix.lower() in TABLE_SUFFIXES:
        raise InvalidRequestError(f"Results are JSONL. Name the file {target.with_suffix('.jsonl')}.")
    path = Path(os.path.realpath(target))
    require_folder_of(path)
    lock_path = _beside(path, "lock")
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
