"""Sends async calls with httpx: through an application's own client, or through a SOCKS proxy."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import httpx

from registry.core.http import HttpRequest, HttpResponse
from registry.transports import http_support as http
from registry.transports.async_wait import AsyncWait
from registry.transports.httpx_support import (
    is_sending,
    keep_alive,
    our_error,
    send_by_client,
    transport_for,
)

LibraryClient = tuple[ModuleType, Any]
"""httpx or httpx2, and an async client of that library."""

_NO_TIMEOUTS = dict.fromkeys(("connect", "read", "write", "pool"))
"""httpx's own would count a stalled event loop against the server."""


def socks_client(request: HttpRequest) -> LibraryClient:
    limits = httpx.Limits(max_connections=256, keepalive_expiry=http.KEEP_ALIVE_SECONDS)
    transport = transport_for(request, httpx.AsyncHTTPTransport, limits)
    return httpx, httpx.AsyncClient(transport=transport, trust_env=False)


async def send_with(client: LibraryClient, wait: AsyncWait, closing: set[asyncio.Task[None]]) -> HttpResponse:
    response = _AsyncHttpxResponse(*client, wait, closing)
    await wait.open(response.send)
    return response


class _AsyncHttpxResponse:
    """One request and its reply."""

    status: int
    headers: Mapping[str, str]

    def __init__(self, library: Any, client: Any, wait: AsyncWait, closing: set[asyncio.Task[None]]) -> None:
        self._library, self._client, self._wait = library, client, wait
        self._closing = closing
        self._loop = asyncio.get_running_loop()

    async def send(self) -> None:
        request = self._wait.request
        extensions = {"timeout": _NO_TIMEOUTS, "trace": self._trace}
        try:
            self._response = response = await send_by_client(self._client, request, extensions)
        except Exception as failure:
            raise our_error(self._library, failure, request, self._wait.deadline) from None
        request.sent = True
        self.status, self.headers = response.status_code, response.headers
        self._pieces = response.aiter_bytes()

    async def read(self) -> bytes:
        wait = self._wait
        try:
            with wait:
                return await anext(self._pieces, b"")
        except Exception as failure:
            raise our_error(self._library, failure, wait.request, wait.deadline) from None

    def close(self) -> None:
        self._wait.close()
        if not self._response.is_closed and not self._loop.is_closed():
            self._closing.add(task := self._loop.create_task(self._response.aclose()))
            task.add_done_callback(self._closing.discard)

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        """A transport that reports no events leaves `sent` true, which is the safe side."""
        if event.endswith(".connect_tcp.started"):
            self._wait.connecting()
        elif event.endswith(".connect_tcp.complete"):
            keep_alive(details["return_value"])
        elif is_sending(event, details):
            self._wait.sending()
