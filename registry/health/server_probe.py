"""Asks a server things that cost nothing and hold no prompt."""

from __future__ import annotations

from registry.core.blocking import run_blocking
from registry.core.errors import ProviderError, ServerError
from registry.core.ports import Clock, Deadline, Driver
from registry.providers.codec import ListedModel, WireRequest
from registry.transports import requests as wire
from registry.transports.requests import RuntimeLink

LIST_SECONDS = 15.0
MAX_PAGES = 200


class ServerProbe:
    """Its methods block, and return a failure in place of raising it."""

    def __init__(self, driver: Driver, clock: Clock) -> None:
        self._driver = driver
        self._clock = clock

    def list_models(self, link: RuntimeLink, server: int) -> list[ListedModel] | ProviderError:
        models: list[ListedModel] = []
        request = link.codec.list_request()
        try:
            for _ in range(MAX_PAGES):
                page = link.codec.decode_list(request, self._fetch(link, server, request, LIST_SECONDS))
                models += page.models
                if page.next_request is None:
                    return models
                request = page.next_request
        except ProviderError as error:
            return wire.cleaned(error, link.runtime)
        return ServerError(f"its list of models has more than {MAX_PAGES} pages")

    def send(
        self, link: RuntimeLink, server: int, request: WireRequest, seconds: float
    ) -> ProviderError | None:
        try:
            self._fetch(link, server, request, seconds)
        except ProviderError as error:
            return wire.cleaned(error, link.runtime)
        return None

    def _fetch(self, link: RuntimeLink, server: int, request: WireRequest, seconds: float) -> bytes:
        deadline = Deadline(self._clock, self._clock.monotonic() + seconds)
        return run_blocking(wire.fetch(self._driver, link, server, request, deadline))
