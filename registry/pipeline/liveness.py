"""How a process shows that it still holds its runs.

To other machines, by renewing its leases. To its own, also by a file lock, which the system frees the
moment that the process dies. A process ID would not do: IDs are reused, and containers share host names.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock, Thread

from filelock import BaseFileLock, FileLock

from registry.core.forking import reset_after_fork

_TICK_SECONDS = 0.1


class RunLiveness:
    """Keeps this process's runs marked as alive, and tells when another process is gone."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self.id = os.urandom(16).hex()
        self._lock = Lock()
        self._renewals: dict[str, Callable[[], None]] = {}
        self._file: BaseFileLock | None = None
        self._idle = Event()

    def enter(self, token: str, renew_if_due: Callable[[], None]) -> None:
        """Marks a run as held. One thread and one file serve all runs, and both go with the last."""
        with self._lock:
            if not self._renewals:
                self._lock_file()
                self._idle = Event()
                Thread(target=self._renew, args=(self._idle,), name="modelreg-leases", daemon=True).start()
            self._renewals[token] = renew_if_due

    def leave(self, token: str) -> None:
        with self._lock:
            if self._renewals.pop(token, None) and not self._renewals:
                self._idle.set()
                self._unlock_file()

    def knows_gone(self, process: str, token: str) -> bool:
        """True if that holder has ended. False where this machine cannot tell."""
        if process == self.id:
            return token not in self._renewals
        path = _path(process)
        try:
            path.stat()
            with _file_lock(path):
                return True
        except OSError:
            return False

    def _lock_file(self) -> None:
        """Takes this process's file lock, if it can. Without it, leases still expire."""
        try:
            self._file = _file_lock(_path(self.id))
            self._file.acquire()
        except OSError:
            # Left unlocked, the file would say that this process is dead.
            self._unlock_file()

    def _unlock_file(self) -> None:
        if file := self._file:
            self._file = None
            with suppress(OSError):
                _path(self.id).unlink()
            file.release()

    def _renew(self, idle: Event) -> None:
        while not idle.wait(_TICK_SECONDS):
            for renew_if_due in self._renewals.copy().values():
                renew_if_due()


def _path(process: str) -> Path:
    return Path(tempfile.gettempdir(), f"modelreg-{process}.alive")


def _file_lock(path: Path) -> BaseFileLock:
    return FileLock(path, mode=0o600, blocking=False, thread_local=False, fallback_to_soft=False)


liveness = RunLiveness()
