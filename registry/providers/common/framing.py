"""Cuts a body into events. All of it works on bytes, so that no character can be split or misread."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Protocol

from registry.core.errors import ServerError
from registry.providers.common.wire import MAX_EVENT_BYTES

_LF, _CR, _COLON = b"\n\r:"
_IGNORED_FIELD = re.compile(rb"[\w-]+(:[^{]*)?|id:.*")
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")


class Framing(Protocol):
    """Cuts a streamed body into events."""

    def frames(self, head: bytes) -> bool | None:
        """Whether a body that starts so is a stream. `None` until enough of it has come to tell."""

    def feed(self, data: bytes) -> Iterable[bytes]:
        """The events that `data` completes."""

    def close(self) -> Iterable[bytes]:
        """A last event that the server did not terminate."""


def check_event_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise ServerError(f"One event of the stream is over the limit of {MAX_EVENT_BYTES >> 20} MiB.")


class Lines:
    """Cuts a body into lines, whatever the size of its packets."""

    def __init__(self) -> None:
        self._open = bytearray()
        self._after_cr = False

    def split(self, data: bytes) -> list[bytes]:
        lines = data.splitlines()
        if self._after_cr and data[0] == _LF:
            del lines[0]
        last = data[-1]
        self._after_cr = last == _CR
        rest = None if last in (_LF, _CR) else lines.pop()
        if self._open and lines:
            lines[0] = bytes(self._open) + lines[0]
            self._open.clear()
        if rest:
            self._open += rest
            check_event_size(len(self._open))
        return lines


class JsonLines(Lines):
    """Events that are one JSON value a line."""

    def frames(self, head: bytes) -> bool | None:
        # A document spread over several lines breaks right after its first brace.
        return head[:2] == b'{"' if len(head) > 1 else None

    def feed(self, data: bytes) -> list[bytes]:
        return [line for line in self.split(data) if line and not line.isspace()]

    def close(self) -> list[bytes]:
        return self.feed(b"\n")


class ServerSentEvents(Lines):
    """Events in the server-sent events format."""

    _name = b""

    def __init__(self) -> None:
        super().__init__()
        self._data = bytearray()

    def frames(self, head: bytes) -> bool | None:
        if head.startswith((b"data", b"event", b":", b"id:", b"retry")):
            return True
        return None if len(head) < len(b"event") else False

    def feed(self, data: bytes) -> list[bytes]:
        events = []
        held = self._data
        for line in self.split(data):
            if not line:
                event = bytes(held).strip()
                held.clear()
                if self._name:
                    event = self._named(event)
                if event:
                    events.append(event)
            elif line.startswith(b"data:"):
                if held:
                    held += b"\n"
                held += line[5:]
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()
            elif line[0] != _COLON and not _IGNORED_FIELD.fullmatch(line):
                # Not skipped: it may be damaged content, or an error that was written as bare JSON.
                held += line
        if held:
            check_event_size(len(held))
        return events

    def close(self) -> list[bytes]:
        return self.feed(b"\n\n\n")

    def _named(self, event: bytes) -> bytes:
        name, self._name = self._name, b""
        if name == b"error":
            return b'{"error":%b}' % (event or b'"no reason given"')
        return b"" if name in _KEEP_ALIVES else event
