"""Sends blocking calls with httpx: by default, or through an application's own client."""

from __future__ import annotations

import logging
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, cast

import httpx

from registry.core.clock import Deadline
from registry.core.forking import reset_after_fork
from registry.core.http import HttpRequest, HttpResponse, Transport
from registry.transports import http_support as http
from registry.transports.httpx_support import (
    as_client,
    is_sending,
    keep_alive,
    may_use_environment_proxy,
    our_error,
    send_by_client,
    transport_for,
)
from registry.transports.watchdog import Wait, is_waiting

_MAX_IDLE_CONNECTIONS = 256
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=http.KEEP_ALIVE_SECONDS)
_TRACED = frozenset(
    f"{layer}.{step}"
    for layer in ("connection", "proxy", "socks", "http11", "http2")
    for step in (
        "connect_tcp.started",
        "connect_tcp.complete",
        "start_tls.complete",
        "send_request_headers.started",
    )
)

# httpcore's debug lines quote a proxy's login and a server's raw headers, which may echo a key.
# They are left out for our requests, and kept for the application's own.
for _name in ("http11", "http2", "proxy", "socks"):
    for _library in ("httpcore", "httpcore2"):
        logging.getLogger(f"{_library}.{_name}").addFilter(lambda _: not is_waiting())


class _HttpxResponse:
    """Sends one request and reads its reply, both within the deadline."""

    status: int
    headers: Mapping[str, str]
    _written = False
    """Part of the request has left. An application's client may send it more than once."""

    def __init__(
        self, library: Any, request: HttpRequest, deadline: Deadline, connection: socket.socket | None = None
    ) -> None:
        self._library, self._request = library, request
        self._wait = Wait(deadline, connection)

    def open(self, send: Callable[[HttpRequest, dict[str, Any]], httpx.Response]) -> None:
        wait = self._wait
        left = http.time_left(wait.deadline)
        connect = min(left, self._request.runtime.connect_timeout)
        limits: dict[str, float | None] = {"connect": connect, "read": left, "write": left, "pool": left}
        try:
            with wait:
                self._response = response = send(self._request, {"timeout": limits, "trace": self._trace})
        except Exception as failure:
            raise our_error(self._library, failure, self._request, wait.deadline) from None
        self.status, self.headers, self._pieces = response.status_code, response.headers, self._body(response)
        stream = response.extensions.get("network_stream")
        # HTTP/2 calls share a socket, so there httpx's own limit for each read must do.
        wait.socket = (
            stream.get_extra_info("socket") if stream and response.http_version != "HTTP/2" else None
        )
        if wait.socket:
            limits["read"] = None  # A stream moves its deadline on, which this limit cannot follow.

    async def read(self) -> bytes:
        wait = self._wait
        try:
            with wait:
                piece = next(self._pieces, b"")
        except Exception as failure:
            raise our_error(self._library, failure, self._request, wait.deadline) from None
        if wait.expired:  # A body that ends with its connection would look whole.
            raise http.timed_out()
        return piece

    def close(self) -> None:
        self._response.close()

    def _body(self, response: httpx.Response) -> Iterator[bytes]:
        return response.iter_bytes()

    def _sending(self, sent: Any) -> None:
        # Marked before the check, since another thread may end the deadline and then read the mark.
        self._request.sent = True
        if self._wait.deadline.remaining() <= 0:
            self._request.sent = self._written
            raise http.timed_out()
        self._written = True

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event not in _TRACED:
            return
        if event.endswith(".connect_tcp.started"):
            self._request.sent = self._written
        elif event.endswith(".complete"):
            self._wait.socket = details["return_value"].get_extra_info("socket")
            keep_alive(details["return_value"])
        elif is_sending(event, details):
            self._sending(details["request"])
            if event.startswith("http2."):
                self._wait.socket = None


class _Pieces(httpx.SyncByteStream):
    """A large body. httpcore copies all that is left of a piece each time that the socket takes a part."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        return http.pieces_of(self._body)


class _Connection:
    """An httpx transport that one call holds at a time. A shared pool costs more with every thread."""

    socket: socket.socket | None = None

    def __init__(self, request: HttpRequest) -> None:
        self.transport = transport_for(request, httpx.HTTPTransport, _ONE_CONNECTION)

    def send(self, request: HttpRequest, extensions: dict[str, Any]) -> httpx.Response:
        url, host = _parse(request.url)
        # Given a stream, httpx adds no headers of its own and skips the work of finding them.
        headers = {"host": host, **request.headers, "content-length": str(len(request.body))}
        is_large = len(request.body) > http.PIECE_BYTES
        body = _Pieces(request.body) if is_large else httpx.ByteStream(request.body)
        return self.transport.handle_request(
            httpx.Request(request.method, url, headers=headers, stream=body, extensions=extensions)
        )


class _PooledResponse(_HttpxResponse):
    """A response that borrows an idle connection, or makes one, and gives it back as it closes."""

    def __init__(self, request: HttpRequest, deadline: Deadline, idle: deque[_Connection]) -> None:
        request.sent = False
        try:
            self._connection: _Connection | None = idle.pop()
        except IndexError:
            self._connection = _Connection(request)
        super().__init__(httpx, request, deadline, self._connection.socket)
        self._idle = idle
        try:
            self.open(self._connection.send)
        except BaseException:
            self._connection.transport.close()
            raise

    def close(self) -> None:
        super().close()
        if connection := self._connection:
            self._connection, connection.socket = None, self._wait.socket
            if len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.transport.close()

    def _body(self, response: httpx.Response) -> Iterator[bytes]:
        """A body that needs no decoding skips two layers, which each piece of a stream would pass."""
        if "content-encoding" in response.headers:
            return response.iter_bytes()
        return filter(None, cast("httpx.SyncByteStream", response.stream))

    def _sending(self, sent: Any) -> None:
        super()._sending(sent)
        del sent.extensions["trace"]  # Our own transport sends once, so no later event matters.


class HttpxTransport:
    """The default transport of blocking calls."""

    def __init__(self) -> None:
        self._idle: defaultdict[tuple[str | None, ...], deque[_Connection]] = defaultdict(deque)
        reset_after_fork(self)

    async def send(self, request: HttpRequest, deadline: Deadline) -> HttpResponse:
        server = request.server
        return _PooledResponse(
            request, deadline, self._idle[server.url, server.proxy, request.runtime.ca_file]
        )

    async def close(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        """Closes the idle connections, which a child must not share with its parent."""
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().transport.close()


class OwnClientTransport:
    """Sends through the application's `http_client`, which the application also closes."""

    def __init__(self, given: object, direct: Transport) -> None:
        self._library, self._client = as_client(given, "http_client", "Client", "BaseTransport")
        self._direct = direct
        self._proxied = may_use_environment_proxy(self._client)

    async def send(self, request: HttpRequest, deadline: Deadline) -> HttpResponse:
        if self._proxied and request.runtime.local:
            return await self._direct.send(request, deadline)
        response = _HttpxResponse(self._library, request, deadline)
        response.open(partial(send_by_client, self._client))
        return response

    async def close(self) -> None:
        await self._direct.close()


@lru_cache(256)
def _parse(address: str) -> tuple[httpx.URL, str]:
    url = httpx.URL(address)
    return url, url.netloc.decode()
