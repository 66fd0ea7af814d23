"""One line of JSON for each request. It has no prompt, no answer and no error's message."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from threading import Event, Thread

from msgspec import Struct, json

from registry.gateway.exchange import Request

Sink = Callable[[bytes], object]

_log = logging.getLogger("modelreg.access")
_MAX_CHARACTERS = 256
_MAX_WAITING_LINES = 100_000
_FLUSH_SECONDS = 0.1
_ATOMIC_WRITE_BYTES = 4096


class _Line(Struct, omit_defaults=True, gc=False):
    time: datetime
    request_id: str
    client: str | None
    method: str
    path: str
    status: int
    duration_ms: float
    key: str | None = None
    team: str | None = None
    user: str | None = None
    asked_for: str | None = None
    error: str | None = None
    model: str | None = None
    ending: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None


def line_of(request: Request, peer: str | None, status: int, started_at: float, seconds: float) -> bytes:
    line = _Line(
        datetime.fromtimestamp(started_at, UTC),
        request.id,
        peer,
        request.method[:_MAX_CHARACTERS],
        request.path[:_MAX_CHARACTERS],
        status,
        int(seconds * 10_000) / 10,
        request.caller.key if request.caller else None,
        request.caller.team if request.caller else None,
        request.user,
        request.model and request.model[:_MAX_CHARACTERS],
        request.error.code if request.error else None,
    )
    if answer := request.answer:
        line.model, line.ending, line.cost_usd = answer.model, answer.ending, answer.cost
        line.input_tokens, line.output_tokens = answer.usage.input_tokens, answer.usage.output_tokens
    return json.encode(line)


def to_logger(line: bytes) -> None:
    _log.info("%s", line.decode())


class LineWriter:
    """Writes lines to a file descriptor from a thread, so that a reader who stalls holds up no request."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: deque[bytes] = deque(maxlen=_MAX_WAITING_LINES)
        self.add: Sink = self._waiting.append
        self._closing = Event()
        self._thread = Thread(target=self._run, name="modelreg-access-log", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        waiting = self._waiting
        while waiting:
            # Workers share the descriptor, and a pipe keeps only small writes whole.
            batch = waiting.popleft() + b"\n"
            while waiting and len(batch) + len(waiting[0]) < _ATOMIC_WRITE_BYTES:
                batch += waiting.popleft() + b"\n"
            with suppress(OSError):
                os.write(self._descriptor, batch)
