"""Sends async calls through an application's own httpx client or transport."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from registry.core.ports import Deadline, HttpRequest, HttpResponse, Transport
from registry.transports.httpx_support import as_client, may_use_environment_proxy, our_error, timeouts

T = TypeVar("T")


class OwnAsyncClientTransport:
    """Sends through the application's `async_http_client`, which the application also closes."""

    def __init__(self, given: object, direct: Transport) -> None:
        self._library, self._client = as_client(
            given, "async_http_client", "AsyncClient", "AsyncBaseTransport"
        )
        self._direct = direct
        self._proxied = may_use_environment_proxy(self._client)
        self._closing: set[asyncio.Task[None]] = set()

    async def send(self, request: HttpRequest, deadline: Deadline) -> HttpResponse:
        if self._proxied and request.runtime.local:
            return await self._direct.send(request, deadline)
        exchange = _Exchange(self._library, request, deadline, self._closing)
        await exchange.open(self._client)
        return exchange

    async def close(self) -> None:
        await asyncio.gather(*self._closing, self._direct.close())


class _Exchange:
    status: int
    headers: Mapping[str, str]

    def __init__(
        self, library: Any, request: HttpRequest, deadline: Deadline, closing: set[asyncio.Task[None]]
    ) -> None:
        self._library, self._request, self._deadline = library, request, deadline
        self._closing = closing
        self._loop = asyncio.get_running_loop()

    async def open(self, client: Any) -> None:
        request = self._request
        limits = {"timeout": timeouts(request, self._deadline) | {"read": None}}
        built = client.build_request(
            request.method, request.url, headers=request.headers, content=request.body, extensions=limits
        )
        self._response = response = await self._in_time(
            client.send(built, stream=True, follow_redirects=False)
        )
        self.status, self.headers, self._pieces = (
            response.status_code,
            response.headers,
            response.aiter_bytes(),
        )

    async def read(self) -> bytes:
        return await self._in_time(anext(self._pieces, b""))

    def close(self) -> None:
        if not self._response.is_closed and not self._loop.is_closed():
            self._closing.add(task := self._loop.create_task(self._response.aclose()))
            task.add_done_callback(self._closing.discard)

    async def _in_time(self, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._deadline.remaining()):
                return await step
        except (self._library.RequestError, TimeoutError) as failure:
            raise our_error(self._library, failure, self._request, self._deadline) from None
