"""The ASGI application: it finds the route, admits the caller, and turns failures into responses."""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from importlib.util import find_spec

from registry.container import RegistryContainer
from registry.core.errors import MissingExtraError, RegistryError
from registry.gateway import status_page
from registry.gateway.access import Caller, Gate
from registry.gateway.asgi import Connection, Message, Receive, Send
from registry.gateway.errors import ApiError, translate
from registry.gateway.openai_api import OpenAiApi
from registry.gateway.streaming import frame
from registry.usage.tracing import callers_trace, flush_spans

log = logging.getLogger("modelreg")

Route = Callable[[Connection, Caller], Awaitable[None]]

_PAGES = ("/", "/status")
_PROBES = ("/health/live", "/health/ready")


def create_app(container: RegistryContainer, *, keys_required: bool = False) -> Gateway:
    """An ASGI application to serve or to mount. `keys_required` shuts out even this machine without a key."""
    require_extra("prometheus_client")
    return Gateway(container, keys_required)


def require_extra(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise MissingExtraError.of("gateway", "The gateway")


class Gateway:
    """The ASGI application that serves a container's models over HTTP."""

    def __init__(self, container: RegistryContainer, keys_required: bool) -> None:
        from registry.gateway.metrics import Metrics

        self._container = container
        self._registry = container.registry()
        self._gate = Gate(self._registry.snapshot().settings.gateway, keys_required)
        self._api = api = OpenAiApi(container)
        self._metrics = Metrics(container)
        container.events().recorders.append(self._metrics.count_call)
        self._routes: dict[str, tuple[str, Route]] = {
            "/v1/chat/completions": ("POST", api.chat),
            "/v1/embeddings": ("POST", api.embeddings),
            "/v1/models": ("GET", api.models),
            "/metrics": ("GET", self._scrape),
            "/status.json": ("GET", self._report),
            **dict.fromkeys(_PAGES, ("GET", _page)),
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        connection, caller = Connection(scope, receive, send), None
        try:
            if connection.path in _PROBES:
                return await self._probe(connection)
            caller = self._gate.admit(connection, self._registry.snapshot().settings.gateway)
            route = self._route(connection)
            if b"traceparent" not in connection.headers:
                return await route(connection, caller)
            with callers_trace(connection.headers):
                return await route(connection, caller)
        except ApiError as error:
            return await self._fail(connection, error)
        except RegistryError as error:
            is_local = caller is not None and caller.allowance is None
            return await self._fail(connection, translate(error, in_full=is_local))
        except Exception as error:
            # Without its message, which may quote the request.
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s in request %s:\n%s", type(error).__name__, connection.request_id, place)
            return await self._fail(connection, ApiError(500, "internal_error", "The gateway failed."))

    def _route(self, connection: Connection) -> Route:
        path = "/v1/models" if connection.path.startswith("/v1/models/") else connection.path
        if path not in self._routes:
            raise ApiError(404, "unknown_url", f"No such path. There are: {', '.join(self._routes)}.")
        method, route = self._routes[path]
        if connection.scope["method"] != method:
            raise ApiError(405, "method_not_allowed", f"Use {method}.", headers=[(b"allow", method.encode())])
        return route

    async def _fail(self, connection: Connection, error: ApiError) -> None:
        self._metrics.count_error(error.status, error.code)
        if connection.started:
            await connection.write(frame(error.body), more=False)
        elif error.status == 401 and connection.path in _PAGES:
            # A browser cannot send the key with its first request, so the page asks for it.
            await _page(connection, None, error)
        else:
            headers = [(b"x-request-id", connection.request_id.encode()), *error.headers]
            await connection.respond_json(error.body, headers, error.status)

    async def _probe(self, connection: Connection) -> None:
        """Open to all, since an orchestrator has no key, and so it says only yes or no."""
        well = True
        if connection.path == "/health/ready":
            snapshot = await self._api.snapshot()
            well = not self._gate.is_shut(snapshot.settings.gateway) and await asyncio.to_thread(
                self._container.status().can_answer, snapshot
            )
        await connection.respond_json({"status": "ok" if well else "unavailable"}, (), 200 if well else 503)

    async def _report(self, connection: Connection, caller: Caller) -> None:
        await self._api.snapshot()
        report = await asyncio.to_thread(status_page.report, self._container, caller)
        await connection.respond_json(report, status_page.PRIVATE)

    async def _scrape(self, connection: Connection, caller: Caller) -> None:
        if caller.limited:
            raise ApiError(
                403, "key_limited", "Metrics cover all callers, so they need a key without limits."
            )
        text = await asyncio.to_thread(self._metrics.render)
        await connection.respond(200, b"text/plain; version=0.0.4; charset=utf-8", text, status_page.PRIVATE)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._container.async_client().aclose()
        # uvicorn ends a worker by its signal, so the SDK's own exit hook never runs.
        await asyncio.to_thread(flush_spans)
        await send({"type": "lifespan.shutdown.complete"})


async def _page(connection: Connection, _caller: Caller | None, refusal: ApiError | None = None) -> None:
    html, headers = status_page.page()
    status, challenge = (refusal.status, refusal.headers) if refusal else (200, ())
    await connection.respond(status, b"text/html; charset=utf-8", html, [*headers, *challenge])
