"""What every exchange with a server shares: opening the reply, and knowing whether it may be billed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from registry.core.errors import BadRequestError, ConnectionFailedError, ProviderError
from registry.core.ports import Deadline, Driver, HttpRequest, HttpResponse
from registry.health.routes import Route
from registry.providers.codec import WireRequest
from registry.transports import requests as wire
from registry.transports.requests import RuntimeLink

_STAYS_LOCAL_SECONDS = 10.0
_BUSY_OR_DOWN = (429, 502, 503, 504)
"""The list may well be there a moment later, so the attempt fails and no prompt is sent unchecked."""


class HttpExchange:
    """One attempt's request to a server."""

    adjustments: tuple[str, ...] = ()
    whole = False
    confirms_local = False
    """Before the prompt is sent, the server's list must not show the model as one that it forwards."""
    _billable = False
    _sending: HttpRequest | None = None
    _response: HttpResponse | None = None

    def __init__(self, route: Route, link: RuntimeLink, under_budget: bool) -> None:
        self._route = route
        self._link = link
        self._under_budget = under_budget

    @property
    def billable(self) -> bool:
        # Asked of the transport for as long as it sends, since an attempt can be stopped at any moment.
        return self._sending.sent if self._sending else self._billable

    @billable.setter
    def billable(self, billable: bool) -> None:
        self._billable, self._sending = billable, None

    def _open(
        self, driver: Driver, server: int, encode: Callable[[], WireRequest], deadline: Deadline
    ) -> Awaitable[HttpResponse]:
        """Afterwards `_link` has the codec that reads the reply: Ollama's, if the server proved to be one."""
        if self._knows_protocol(server) and not self.confirms_local:
            return self._send(driver, server, encode(), deadline)
        return self._check_and_send(driver, server, encode, deadline)

    def _knows_protocol(self, server: int) -> bool:
        return server in self._link.as_configured or bool(self._route.target.api)

    async def _check_and_send(
        self, driver: Driver, server: int, encode: Callable[[], WireRequest], deadline: Deadline
    ) -> HttpResponse:
        """Ollama may forward a model to a cloud, and cuts prompts that come by any API but its own."""
        if self.confirms_local:
            await self._confirm_local(driver, server, deadline)
        if self._knows_protocol(server):
            return await self._send(driver, server, encode(), deadline)
        from registry.transports.hidden_ollama import send_uncut

        configured, earlier = self._link, self.adjustments

        async def send(link: RuntimeLink) -> HttpResponse:
            if link is not configured:
                self._link, self.adjustments = link, (*earlier, "used Ollama's own API, which cuts no prompt")
            return await self._send(driver, server, encode(), deadline)

        return await send_uncut(driver, configured, server, deadline, send)

    async def _confirm_local(self, driver: Driver, server: int, deadline: Deadline) -> None:
        route, codec, now = self._route, self._link.codec, deadline.clock.monotonic()
        if now < route.local_until.get(server, now):
            return
        request = codec.list_request()
        try:
            body = await wire.read_body(await self._send(driver, server, request, deadline))
            listed = codec.decode_list(request, body).models
        except ProviderError as error:
            if error.error_kind in ("connection", "timeout") or error.status in _BUSY_OR_DOWN:
                raise
            return  # Such as a proxy that passes only chats. It says nothing of the model.
        finally:
            self.close()
            self.billable = False
        if codec.is_listed(route.entry.name, frozenset(model.name for model in listed if model.remote)):
            raise BadRequestError("its server forwards this model to a cloud, so the prompt was not sent")
        if codec.is_listed(route.entry.name, frozenset(model.name for model in listed)):
            route.local_until[server] = now + _STAYS_LOCAL_SECONDS

    async def _send(
        self, driver: Driver, server: int, request: WireRequest, deadline: Deadline
    ) -> HttpResponse:
        prepared = await wire.prepare(driver, self._link, server, request, deadline)
        # A kept-alive connection that the server had closed looks just like a request that it took and
        # dropped. Sending again could then cost twice, which one reservation does not cover.
        may_resend = self._route.pool.endpoints[server].server.kept_alive and not self._under_budget
        self._sending = prepared
        try:
            response = await driver.transport.send(prepared, deadline)
        except ConnectionFailedError as error:
            self.billable = error.sent
            if not (error.sent and may_resend):
                raise
            try:
                response = await driver.transport.send(prepared, deadline)
            except ConnectionFailedError:
                raise error from None  # The server may have died with the first request in hand.
        self._response, self.billable = response, True
        if response.status >= 300:
            # A gateway that gave up waiting says nothing of whether the model behind it did.
            self.billable = response.status in (504, 524)
            raise await wire.rejection(self._link, response, deadline)
        return response

    def close(self) -> None:
        if response := self._response:
            self._response = None
            response.close()
