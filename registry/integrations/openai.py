"""Clients of the openai SDK that are answered in this process, by the gateway's protocol code."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

import msgspec

from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext, read_context
from registry.core.errors import MissingExtraError
from registry.gateway.api import Api, Request, Response

try:
    import httpx2
    from openai import AsyncOpenAI, OpenAI
except ModuleNotFoundError as error:
    raise MissingExtraError.of("openai", "sdk_client") from error

if TYPE_CHECKING:
    from registry.container import RegistryContainer

_SDK_SETTINGS: dict[str, Any] = {
    # A reserved name, so a library that builds its own client from this address reaches nobody.
    "base_url": "http://modelreg.invalid/v1",
    # Tool call IDs carry signed reasoning under this key, so it must outlive the process.
    "api_key": "in-process",
    # The registry has retried and failed over already.
    "max_retries": 0,
    "timeout": None,
}


def sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> OpenAI:
    """Its calls run under `context`, or else under `use_context`'s. `model="auto"` lets that choose."""
    transport = _Transport(Api(container, blocking=True), context)
    return OpenAI(http_client=httpx2.Client(transport=transport), **_SDK_SETTINGS)


def async_sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> AsyncOpenAI:
    """As `sdk_client`, for asyncio."""
    transport = _Transport(Api(container), context)
    return AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport), **_SDK_SETTINGS)


class _Streaming(msgspec.Struct):
    stream: Any = False


class _Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, api: Api, context: ExecutionContext | None) -> None:
        read_context(context)  # A wrong one is named now, and not as a failed request.
        self._api = api
        self._context = context

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return run_blocking(self._respond(request, request.read()))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._respond(request, await request.aread())

    async def _respond(self, request: httpx2.Request, body: bytes) -> httpx2.Response:
        headers = {name.lower(): value for name, value in request.headers.raw}
        context = self._within_timeout(request, body)
        response = await self._api.respond(
            Request(request.method, request.url.path, headers, body, context=context)
        )
        return httpx2.Response(response.status, headers=response.headers, stream=_Body(response))

    def _within_timeout(self, request: httpx2.Request, body: bytes) -> ExecutionContext | None:
        """The SDK's `timeout` bounds each wait: all of a whole call, but no stream's whole length."""
        seconds = request.extensions.get("timeout", {}).get("read")
        if not seconds or body[:1] != b"{" or msgspec.json.decode(body, type=_Streaming).stream:
            return self._context
        context = read_context(self._context)
        return replace(context, timeout_ms=min(seconds * 1000, context.timeout_ms or inf))


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, response: Response) -> None:
        self._first = response.body
        self._rest = response.rest

    def __iter__(self) -> Iterator[bytes]:
        frames: bytes | None = self._first
        while frames is not None:
            yield frames
            frames = run_blocking(self._next())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        frames: bytes | None = self._first
        while frames is not None:
            yield frames
            frames = await self._next()

    async def _next(self) -> bytes | None:
        return await anext(self._rest, None) if self._rest else None

    def close(self) -> None:
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        if self._rest:
            await self._rest.aclose()
