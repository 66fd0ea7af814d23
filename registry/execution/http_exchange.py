"""What every exchange with a server shares: opening the reply, and knowing whether it may be billed."""

from __future__ import annotations

from registry.core.errors import ConnectionFailedError
from registry.core.ports import Deadline, Driver, HttpResponse
from registry.health.routes import Route
from registry.providers.codec import WireRequest
from registry.transports import requests as wire
from registry.transports.requests import RuntimeLink


class HttpExchange:
    """One attempt's request to a server."""

    adjustments: tuple[str, ...] = ()
    billable = False
    whole = False
    _response: HttpResponse | None = None

    def __init__(self, route: Route, link: RuntimeLink, under_budget: bool) -> None:
        self._route = route
        self._link = link
        self._under_budget = under_budget

    async def _open(
        self, driver: Driver, server: int, request: WireRequest, deadline: Deadline
    ) -> HttpResponse:
        prepared = await wire.prepare(driver, self._link, server, request, deadline)
        # A kept-alive connection that the server had closed looks just like a request that it took and
        # dropped. Sending again could then cost twice, which one reservation does not cover.
        may_resend = self._route.pool.endpoints[server].server.kept_alive and not self._under_budget
        self.billable = True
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
        self._response = response
        if response.status >= 300:
            # A gateway that gave up waiting says nothing of whether the model behind it did.
            self.billable = response.status in (504, 524)
            raise await wire.rejection(self._link, response, deadline)
        return response

    def close(self) -> None:
        if response := self._response:
            self._response = None
            response.close()
