"""Tells whether this process is a worker of the kind that is ended with no chance to clean up."""

from __future__ import annotations

import os
import sys
from functools import cache
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
"""PF_FORKNOEXEC, among the flags in the ninth field of Linux's /proc/self/stat."""
_IMPORTED_IN = os.getpid()


def may_end_abruptly() -> bool:
    """A `multiprocessing.Pool` terminates its workers, and Celery's and RQ's leave by `os._exit`."""
    in_pool, forked = _origin(os.getpid())
    # A forked process with an event loop is a web server's worker, which exits in good order.
    return in_pool or (forked and not _in_event_loop())


@cache
def _origin(pid: int) -> tuple[bool, bool]:
    pools = [sys.modules.get(f"{name}.process") for name in ("multiprocessing", "billiard")]
    return any(pool and pool.current_process().daemon for pool in pools), pid != _IMPORTED_IN or _forked()


def _forked() -> bool:
    """Also where modelreg was imported only after the fork."""
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields_after_name[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, LookupError, ValueError):
        return False


def _in_event_loop() -> bool:
    try:
        return "asyncio" in sys.modules and bool(sys.modules["asyncio"].get_running_loop())
    except RuntimeError:
        return False
