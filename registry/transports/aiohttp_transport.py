"""The default async transport: httpx's async pool slows with the square of the calls in flight."""

from __future__ import annotations

import asyncio
import atexit
import os
import socket
from collections.abc import AsyncGenerator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from time import monotonic
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from msgspec import Struct
from yarl import URL

from registry.core.clock import Deadline
from registry.core.errors import RegistryError
from registry.core.http import HttpRequest, HttpResponse
from registry.transports import http_support as http
from registry.transports.async_wait import AsyncWait, LoopLag, ServerQueue, files_for_one_runtime

_opening: ContextVar[list[AsyncWait]] = ContextVar("modelreg_opening")
"""For the connector's hooks, to which aiohttp passes nothing of ours. The list is emptied afterwards,
since a new connection keeps a copy of the context, and would keep its first prompt with it."""


_unclosed: dict[AsyncGenerator[None], tuple[asyncio.AbstractEventLoop, int]] = {}
"""What closes each session, with its loop and process."""


@atexit.register
def _close_at_exit() -> None:
    """Closes the sessions of loops that were run with `run_until_complete`, and never shut down."""
    for closer, (loop, process) in list(_unclosed.items()):
        if process == os.getpid() and not (loop.is_closed() or loop.is_running()):
            loop.run_until_complete(closer.aclose())


class _Connector(aiohttp.TCPConnector):
    """Tells the moment at which a request has its connection. aiohttp's tracing would too, at more cost."""

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        (wait,) = _opening.get()
        if not wait.request.sent:  # aiohttp itself may send a GET twice.
            wait.sending()
            wait.queue.connected()
        return connection


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    http.keep_alive(connection)
    for wait in _opening.get():
        wait.connecting()
    return connection


class _AiohttpResponse(Struct, eq=False):
    """One request and its reply. It holds a place in its server's queue until it is closed."""

    _session: aiohttp.ClientSession
    _wait: AsyncWait
    status: int = 0
    _response: aiohttp.ClientResponse | None = None
    _content: aiohttp.StreamReader = aiohttp.EMPTY_PAYLOAD

    @property
    def headers(self) -> Mapping[str, str]:
        return self._response.headers if self._response else {}

    async def send(self) -> None:
        request, queue = self._wait.request, self._wait.queue
        request.sent = False
        _opening.set(opening := [self._wait])
        turn = queue.enter()
        try:
            if turn:
                queued_at = monotonic()
                await turn
                if queue.unreachable_at > queued_at:
                    raise http.connect_timed_out(request)
            url, is_secure = _parse(request.url)
            body: Any = request.body or None
            headers = request.headers
            if len(request.body) > http.PIECE_BYTES:
                body, headers = _pieces(request.body), {**headers, "content-length": str(len(request.body))}
            self._response = response = await self._session.request(
                request.method,
                url,
                data=body,
                headers=headers,
                allow_redirects=False,
                proxy=request.server.proxy,
                ssl=http.tls_context_for(request) if is_secure or request.server.proxy else True,
            )
        except RegistryError:
            raise
        except Exception as failure:
            if request.sent:
                raise http.connection_lost(failure) from None
            raise http.connect_failed(request, failure) from None
        finally:
            opening.clear()
            if not self._response and not (turn and turn.cancelled()):
                queue.leave(connected=request.sent)
        self.status, self._content = response.status, response.content

    async def read(self) -> bytes:
        content = self._content
        try:
            if content.is_eof():
                return content.read_nowait()
            with self._wait:
                return await content.readany()
        except RegistryError:
            raise
        except Exception as failure:
            if piece := self._unread():
                return piece
            raise http.connection_lost(failure) from None

    def _unread(self) -> bytes:
        """What arrived before the connection broke. aiohttp gives none of it while the error is set."""
        content = self._content
        if (failure := content.exception()) is None:
            return b""
        content.set_exception(None)  # type: ignore[arg-type]
        try:
            return content.read_nowait()
        finally:
            content.set_exception(failure)

    def close(self) -> None:
        self._wait.close()
        if response := self._response:
            self._response = None
            # A body that was read to its end has returned its connection to the pool already.
            response.close()
            self._wait.queue.leave(connected=True)


class LoopState:
    """What the requests of one event loop share."""

    def __init__(self) -> None:
        self.session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0, keepalive_timeout=http.KEEP_ALIVE_SECONDS, socket_factory=_new_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        self._lag = LoopLag()
        self._queues: dict[str, ServerQueue] = {}
        self._socks_clients: dict[tuple[str | None, str | None], Any] = {}
        self.closing: set[asyncio.Task[None]] = set()
        """Replies that httpx is still closing."""

    def wait_for(self, request: HttpRequest, deadline: Deadline) -> AsyncWait:
        if (queue := self._queues.get(request.server.url)) is None:
            queue = ServerQueue(files_for_one_runtime() / len(request.runtime.servers))
            self._queues[request.server.url] = queue
        return AsyncWait(request, deadline, self._lag, queue)

    async def send_by_httpx(self, request: HttpRequest, deadline: Deadline, client: Any) -> HttpResponse:
        """Sends through the application's `client`, or with none through the request's SOCKS proxy."""
        from registry.transports.async_httpx_transport import send_with, socks_client

        if client is None:
            route, request.sent = (request.server.proxy, request.runtime.ca_file), False
            if route not in self._socks_clients:
                self._socks_clients[route] = socks_client(request)
            client = self._socks_clients[route]
        return await send_with(client, self.wait_for(request, deadline), self.closing)

    async def close(self) -> None:
        await asyncio.gather(*self.closing, *[client.aclose() for _, client in self._socks_clients.values()])
        await self.session.close()


class AiohttpTransport:
    """Keeps a session for each event loop, and closes it when that loop ends."""

    _client: Any = None

    def __init__(self, http_client: object = None) -> None:
        """`http_client` is the application's `async_http_client`, which the application also closes."""
        self._loops: dict[asyncio.AbstractEventLoop, tuple[LoopState, AsyncGenerator[None]]] = {}
        if http_client is not None:
            from registry.transports.httpx_support import as_client, may_use_environment_proxy

            self._client = as_client(http_client, "async_http_client", "AsyncClient", "AsyncBaseTransport")
            self._proxied = may_use_environment_proxy(self._client[1])

    async def send(self, request: HttpRequest, deadline: Deadline) -> HttpResponse:
        opened = self._loops.get(asyncio.get_running_loop())
        state = opened[0] if opened else await self.loop_state()
        if self._client and not (self._proxied and request.runtime.local):
            return await state.send_by_httpx(request, deadline, self._client)
        # aiohttp knows no SOCKS, and would write the request to that port as it is.
        if (proxy := request.server.proxy) and not proxy.startswith(("http:", "https:")):
            return await state.send_by_httpx(request, deadline, None)
        wait = state.wait_for(request, deadline)
        response = _AiohttpResponse(state.session, wait)
        await wait.open(response.send)
        return response

    async def close(self) -> None:
        if opened := self._loops.get(asyncio.get_running_loop()):
            await opened[1].aclose()

    async def loop_state(self) -> LoopState:
        loop = asyncio.get_running_loop()
        if (opened := self._loops.get(loop)) is None:
            for ended in [each for each in list(self._loops) if each.is_closed()]:
                if left := self._loops.pop(ended, None):
                    _unclosed.pop(left[1], None)
            state = LoopState()
            self._loops[loop] = opened = state, self._close_with_loop(loop, state)
            _unclosed[opened[1]] = loop, os.getpid()
            await anext(opened[1])
        return opened[0]

    async def _close_with_loop(
        self, loop: asyncio.AbstractEventLoop, state: LoopState
    ) -> AsyncGenerator[None]:
        """Closes `state` as its loop ends. A loop's only shutdown hook is that it closes async generators."""
        try:
            yield
        finally:
            if opened := self._loops.pop(loop, None):
                _unclosed.pop(opened[1], None)
            await state.close()


async def _pieces(body: bytes) -> AsyncGenerator[bytes]:
    """A large body in pieces. Whole, it would be copied to join the headers, and again to be queued."""
    for piece in http.pieces_of(body):
        yield piece


@lru_cache(256)
def _parse(url: str) -> tuple[URL, bool]:
    return URL(url, encoded=True), url.startswith("https:")
