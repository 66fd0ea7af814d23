"""Keeps Python's garbage collector out of a library call that builds many objects."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from registry.core.forking import reset_after_fork


class _Collector:
    _is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops collections, with which Python 3.11 holds other threads three times as long."""
        if not gc.isenabled():
            yield
            return
        try:
            self._is_paused = True
            gc.disable()
            yield
        finally:
            self._is_paused = False
            gc.enable()

    def after_fork(self) -> None:
        if self._is_paused:
            gc.enable()


reset_after_fork(_collector := _Collector())
collector_paused = _collector.paused
