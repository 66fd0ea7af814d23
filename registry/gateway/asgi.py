"""The little of ASGI that the routes need. A framework's request and response cost more than a call."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from functools import lru_cache
from string import punctuation
from typing import Any, Self
from urllib.parse import quote

from msgspec import json

from registry.core.ids import new_id

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]

_MAX_HEADER_CHARACTERS = 300
_HEADER_SAFE = punctuation.replace("%", " ")
_WATCH_AFTER_SECONDS = 0.05
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


class Connection:
    """One request and its response."""

    __slots__ = ("_send", "headers", "path", "receive", "request_id", "scope", "started")

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.receive = receive
        self._send = send
        self.started = False
        path, mount = scope["path"], scope.get("root_path", "")
        self.path: str = path[len(mount) :] if mount and path.startswith(f"{mount}/") else path
        given = self.headers.get(b"x-request-id")
        self.request_id = given.decode() if given and _REQUEST_ID.fullmatch(given) else new_id()

    def start(self, status: int, headers: Headers) -> Awaitable[None]:
        self.started = True
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes, more: bool = True) -> Awaitable[None]:
        """Waits while the client is slow, so that nothing more is read from the model meanwhile."""
        return self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def respond(self, status: int, content_type: bytes, body: bytes, headers: Headers = ()) -> None:
        await self.start(
            status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers]
        )
        await self.write(body, more=False)

    def respond_json(self, value: object, headers: Headers = (), status: int = 200) -> Awaitable[None]:
        return self.respond(status, b"application/json", json.encode(value), headers)


class WhileConnected:
    """Cancels its block when the client leaves. Enter it once the body has been read."""

    __slots__ = ("_left", "_receive", "_task", "_watcher")
    _watcher: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, connection: Connection) -> None:
        self._receive = connection.receive
        self._left = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        # A timer is far cheaper than the task that listens, which a quick call never needs.
        self._watcher = task.get_loop().call_later(_WATCH_AFTER_SECONDS, self._start_watching)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._watcher.cancel()
        return self._left and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._task.cancel()


def header_text(text: str) -> bytes:
    """Percent-encodes all but printable ASCII."""
    return _quoted(text[:_MAX_HEADER_CHARACTERS])


@lru_cache(1024)
def _quoted(text: str) -> bytes:
    return quote(text.strip(), _HEADER_SAFE).encode()
