"""The little of ASGI that the gateway needs. A framework's request and response cost more than a call."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import aclosing
from typing import Any, Self

from registry.gateway.body import MAX_BODY_BYTES, too_large
from registry.gateway.errors import ApiError, Headers, invalid
from registry.gateway.exchange import Request, Response

__all__ = ["Connection", "Headers", "Message", "Receive", "Send"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

BODY_SECONDS = 30.0
"""How long a body may take, besides a second for each `_SLOWEST_UPLOAD` bytes that have come."""
STALL_SECONDS = 300.0
"""A stream is ended when its client has read nothing for this long, or at most twice as long."""

_SLOWEST_UPLOAD = 16 << 10
_WATCH_AFTER_SECONDS = 0.05


class Connection:
    """One request's way in and out. As a context, it cancels its block when the client leaves or stalls."""

    left = False
    """The client went, or stopped reading, before the response's end."""

    _watcher: asyncio.TimerHandle | asyncio.Task[None]
    _writes = 0
    """Odd while a write waits."""

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        path, mount = scope["path"], scope.get("root_path", "")
        path = path[len(mount) :] if mount and path.startswith(f"{mount}/") else path
        self.query: bytes = scope.get("query_string", b"")
        self.request = Request(scope["method"], path, dict(scope["headers"]))
        self.peer: str | None = client[0] if (client := scope.get("client")) else None

    async def read_body(self) -> None:
        length = self.request.headers.get(b"content-length", b"")
        if length.isdigit() and float(length) > MAX_BODY_BYTES:
            raise too_large()
        pieces, size = [], 0
        try:
            async with asyncio.timeout(BODY_SECONDS) as limit:
                while True:
                    message = await self._receive()
                    pieces.append(piece := message.get("body", b""))
                    if (size := size + len(piece)) > MAX_BODY_BYTES:
                        raise too_large()
                    if not message.get("more_body"):
                        break
                    limit.reschedule((limit.when() or 0) + len(piece) / _SLOWEST_UPLOAD)
        except TimeoutError:
            closing = [(b"connection", b"close")]
            raise ApiError(408, "request_timeout", "The body came too slowly.", headers=closing) from None
        if message["type"] == "http.disconnect":
            raise invalid(None, "The body ended early.")
        self.request.body = b"".join(pieces)

    async def write(self, response: Response) -> None:
        start = {"type": "http.response.start", "status": response.status, "headers": response.headers}
        if response.rest is None:
            await self._send(start)
            await self._send({"type": "http.response.body", "body": response.body})
            return
        async with aclosing(response.rest) as rest:
            await self._send(start)
            frames: bytes | None = response.body
            while frames is not None:
                # This waits while the client is slow, so that nothing more is read from the model meanwhile.
                self._writes += 1
                await self._send({"type": "http.response.body", "body": frames, "more_body": True})
                self._writes += 1
                frames = await anext(rest, None)
        self._watcher.cancel()  # Servers report the response's end as a disconnect.
        await self._send({"type": "http.response.body", "body": b""})

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        # A timer is far cheaper than the task that listens, which a quick call never needs.
        self._watcher = task.get_loop().call_later(_WATCH_AFTER_SECONDS, self._start_watching)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._watcher.cancel()
        return self.left and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while not self.left:
            writes = self._writes
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    self.left = (await self._receive())["type"] == "http.disconnect"
            except TimeoutError:
                self.left = writes == self._writes and writes % 2 == 1
        self._task.cancel()
