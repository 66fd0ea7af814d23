"""The default async transport: httpx's async pool slows with the square of the calls in flight."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping
from functools import lru_cache
from math import inf

import aiohttp
from yarl import URL

from registry.core.ports import Deadline, HttpRequest
from registry.transports import http_support as http


class _Response:
    _alarm: asyncio.TimerHandle | None = None
    _alarm_at = inf
    _waiting = False

    def __init__(self, response: aiohttp.ClientResponse, deadline: Deadline) -> None:
        self.status = response.status
        self._response = response
        self._deadline = deadline

    @property
    def headers(self) -> Mapping[str, str]:
        return self._response.headers

    async def read(self) -> bytes:
        content = self._response.content
        try:
            if content.is_eof():
                return content.read_nowait()
            # A timer costs more than a read, so one serves for as long as the deadline only moves away.
            if self._deadline.at < self._alarm_at:
                self._set_alarm()
            self._waiting = True
            return await content.readany()
        except TimeoutError:
            raise http.timed_out() from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise http.connection_lost() from None
        finally:
            self._waiting = False

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        # A body that was read to its end has returned its connection to the pool already.
        self._response.close()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = self._deadline.at
        self._alarm = asyncio.get_running_loop().call_later(self._deadline.remaining(), self._ring)

    def _ring(self) -> None:
        if not self._waiting:
            self._alarm_at = inf
        elif self._deadline.remaining() > 0:
            self._set_alarm()
        else:
            self._response.content.set_exception(TimeoutError())


class AiohttpTransport:
    """Keeps a session for each event loop, and closes it when that loop ends."""

    def __init__(self) -> None:
        self._sessions: dict[
            asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None]]
        ] = {}

    async def send(self, request: HttpRequest, deadline: Deadline) -> _Response:
        session, _ = self._sessions.get(asyncio.get_running_loop()) or await self._open_session()
        try:
            async with asyncio.timeout(deadline.remaining()):
                response = await session.request(
                    request.method,
                    _parse(request.url),
                    data=request.body or None,
                    headers=request.headers,
                    allow_redirects=False,
                    proxy=request.server.proxy,
                    ssl=http.tls_context_for(request),
                    timeout=_connect_timeout(request.runtime.connect_timeout),
                )
        except aiohttp.ConnectionTimeoutError:
            raise http.connect_timed_out(request) from None
        except TimeoutError:
            raise http.timed_out() from None
        except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, ValueError) as failure:
            raise http.connect_failed(request, failure) from None
        except (aiohttp.ClientError, OSError):
            raise http.connection_lost() from None
        return _Response(response, deadline)

    async def close(self) -> None:
        if opened := self._sessions.get(asyncio.get_running_loop()):
            await opened[1].aclose()

    async def _open_session(self) -> tuple[aiohttp.ClientSession, AsyncGenerator[None]]:
        for ended in [loop for loop in list(self._sessions) if loop.is_closed()]:
            self._sessions.pop(ended, None)
        loop = asyncio.get_running_loop()
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=http.KEEP_ALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._sessions[loop] = opened = session, self._close_with_loop(loop, session)
        await anext(opened[1])
        return opened

    async def _close_with_loop(
        self, loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
    ) -> AsyncGenerator[None]:
        """A loop closes its unfinished async generators as it ends: the one shutdown hook that it has."""
        try:
            yield
        finally:
            self._sessions.pop(loop, None)
            await session.close()


@lru_cache(256)
def _parse(url: str) -> URL:
    return URL(url, encoded=True)


@lru_cache(64)
def _connect_timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, sock_connect=seconds)
