"""Notices edits of the configuration's files. It looks when asked, so it needs no thread."""

from __future__ import annotations

from registry.core.ports import Clock
from registry.settings.source import ConfigSource

POLL_SECONDS = 0.5
SETTLE_SECONDS = 0.5


class Watcher:
    """Tells when the configuration's files have changed and come to rest."""

    def __init__(self, source: ConfigSource, clock: Clock) -> None:
        self._source = source
        self._clock = clock
        self.next_look = 0.0
        self._loaded = self._seen = source.stamp()

    def mark_loaded(self) -> None:
        """Call before reading, so that a write during the read counts as a new edit."""
        self._loaded = self._source.stamp()

    def forget_loaded(self) -> None:
        self._loaded = ()

    @property
    def bytes_watched(self) -> int:
        return sum(stamp.size for stamp in self._seen if stamp)

    def changed_since_loaded(self) -> bool:
        return self._source.stamp() != self._loaded

    def has_settled_edit(self) -> bool:
        """Half of a file can be valid YAML that lacks a guard, so a file still being written waits."""
        self.next_look = self._clock.monotonic() + POLL_SECONDS
        before, self._seen = self._seen, self._source.stamp()
        if self._seen == self._loaded:
            return False
        now = self._clock.now()
        quiet = all(abs(now - stamp.modified_at) >= SETTLE_SECONDS for stamp in self._seen if stamp)
        return quiet or self._seen == before
