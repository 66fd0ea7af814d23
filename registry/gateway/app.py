"""The ASGI application: it admits the caller, hands the request to the API or a page, and logs it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

from registry.budget.guard import callers_wait
from registry.container import RegistryContainer
from registry.core.errors import MissingExtraError
from registry.gateway import access_log, status_page
from registry.gateway.api import Api, error_response, require_method
from registry.gateway.asgi import Connection, Message, Receive, Send
from registry.gateway.errors import ApiError, translate
from registry.gateway.exchange import Caller, Request, Response
from registry.models.model_registry import POLL_SECONDS
from registry.usage.tracing import callers_trace, flush_spans

_READINESS = ("/health/ready", "/health/readiness")
_PROBES = ("/health/live", "/health/liveliness", "/health/liveness", *_READINESS)
"""The longer names are LiteLLM's."""
_UNTRACED = nullcontext()
_CLIENT_LEFT = 499
"""As nginx logs it."""


def require_extra(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise MissingExtraError.of("gateway", "The gateway")


class Gateway:
    """The ASGI application that serves a container's models over HTTP."""

    calls_in_flight = 0
    """Requests to the API that have come whole, and are not yet answered."""

    def __init__(
        self, container: RegistryContainer, keys_required: bool, log: access_log.Sink = access_log.to_logger
    ) -> None:
        from registry.gateway.access import Gate
        from registry.gateway.metrics import Metrics

        self._container = container
        self._registry = container.registry()
        self._clock = container.clock()
        self._log = log
        self._gate = Gate(self._registry.snapshot().settings.gateway, keys_required, self._clock)
        self._api = Api(container)
        self._metrics = Metrics(container)
        container.events().recorders.append(self._metrics.count_call)
        self._pages: dict[str, Callable[[Caller, bytes], Awaitable[Response]]] = {
            "/metrics": self._scrape,
            **dict.fromkeys(status_page.REPORTS, self._report),
            **dict.fromkeys(status_page.PAGES, self._page),
            **dict.fromkeys(status_page.beside_page("spend.json"), partial(self._spend, as_csv=False)),
            **dict.fromkeys(status_page.beside_page("spend.csv"), partial(self._spend, as_csv=True)),
        }
        self._adding_up = ThreadPoolExecutor(1, "modelreg-spend")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        connection = Connection(scope, receive, send)
        request, clock = connection.request, self._clock
        started_at, start = clock.now(), clock.monotonic()
        latest = self._registry.latest()
        if isinstance(latest, Future):  # A large edit is being read, and it may revoke this caller's key.
            is_probe = request.path in _PROBES
            latest = (
                self._registry.snapshot() if is_probe else await asyncio.shield(asyncio.wrap_future(latest))
            )
        self._gate.follow(settings := latest.settings.gateway)
        status = _CLIENT_LEFT
        try:
            with connection:
                status = await self._serve(connection)
        finally:
            if request.answer and status == _CLIENT_LEFT:  # A client may close at a stream's last event.
                status = 200
            if request.error:
                self._metrics.count_error(request.error.status, request.error.code)
            if settings.access_log and request.path not in _PROBES:
                seconds = clock.monotonic() - start
                self._log(access_log.line_of(request, connection.peer, status, started_at, seconds))

    def open(self) -> None:
        """Called when the server starts, on its event loop."""

    async def close(self) -> None:
        await self._container.async_client().aclose()
        # A worker ends without running the SDK's own exit hook.
        await asyncio.to_thread(flush_spans)

    async def _serve(self, connection: Connection) -> int:
        request, origin = connection.request, None
        try:
            origin = self._gate.foreign_origin(request)
            response = await self._admit(connection, origin)
        except Exception as error:
            response = _refusal(request, translate(error, request.id))
            await connection.discard_body()
        if response:
            await connection.write(_shared_with(origin, response))
            return response.status
        self.calls_in_flight += 1
        # A key over its own rate limit gets a 429 at once, in place of a wait in the queue.
        waits = callers_wait.set(False)
        try:
            with callers_trace(request.headers) if b"traceparent" in request.headers else _UNTRACED:
                response = await self._api.respond(request)
                await connection.write(_shared_with(origin, response))
                return response.status
        finally:
            callers_wait.reset(waits)
            self.calls_in_flight -= 1

    async def _admit(self, connection: Connection, origin: bytes | None) -> Response | None:
        """The response of anything but the API. For the API, it reads the body."""
        request = connection.request
        if request.path in _PROBES:
            return await self._probe(request.path)
        if origin and request.method == "OPTIONS":
            return _preflight(request)
        caller = await self._gate.admit(connection)
        if page := self._pages.get(request.path):
            require_method(request, "GET")
            return await page(caller, connection.query)
        if caller.role == "monitor":
            raise ApiError(403, "role_not_allowed", "A key with `role: monitor` makes no calls.")
        await connection.read_body()
        return None

    async def _probe(self, path: str) -> Response:
        """Open to all, since an orchestrator has no key, and so it says only yes or no."""
        well = True
        if path in _READINESS:
            await self._api.snapshot()
            well = not self._gate.is_shut and await status_page.is_ready(self._container)
        return Response.of_json({"status": "ok" if well else "unavailable"}, (), 200 if well else 503)

    async def _page(self, _caller: Caller, _query: bytes) -> Response:
        return Response.of(b"text/html; charset=utf-8", *status_page.page())

    async def _report(self, caller: Caller, query: bytes) -> Response:
        await self._api.snapshot()
        report = await asyncio.to_thread(status_page.report, self._container, caller, query)
        return Response.of_json(report, status_page.PRIVATE)

    async def _spend(self, caller: Caller, query: bytes, as_csv: bool) -> Response:
        """One at a time, on a thread that no call needs, since each may read many records."""
        work = self._adding_up.submit(status_page.spend, self._container, caller, query, as_csv)
        return await asyncio.wrap_future(work)

    async def _scrape(self, caller: Caller, _query: bytes) -> Response:
        if caller.role == "caller":
            message = "Metrics cover all callers, so they need a key with `role: monitor` or `role: admin`."
            raise ApiError(403, "role_not_allowed", message)
        text = await asyncio.to_thread(self._metrics.render)
        return Response.of(b"text/plain; version=0.0.4; charset=utf-8", text, status_page.PRIVATE)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        self.open()
        follower = asyncio.create_task(self._follow_while_idle())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        follower.cancel()
        await self.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _follow_while_idle(self) -> None:
        """Without this, an idle worker would miss a good edit that a bad one follows."""
        while True:
            self._gate.follow(self._registry.snapshot().settings.gateway)
            self._gate.refresh_signing_keys()
            await asyncio.sleep(POLL_SECONDS / 2)


def _refusal(request: Request, error: ApiError) -> Response:
    response = error_response(request, error)
    if error.status != 401 or request.path not in status_page.PAGES:
        return response
    # A browser cannot send the key with its first request, so the page asks for it.
    html, headers = status_page.page()
    return Response.of(b"text/html; charset=utf-8", html, [*headers, *error.headers], 401)


def _preflight(request: Request) -> Response:
    """A browser asks permission without the key. Each SDK has headers of its own, so all are allowed."""
    headers = [
        (b"access-control-allow-methods", b"GET, POST"),
        (b"access-control-allow-headers", request.headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]
    return Response(204, headers, b"")


def _shared_with(origin: bytes | None, response: Response) -> Response:
    if origin:
        response.headers += (
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"*"),
            (b"vary", b"origin"),
        )
    return response
