"""What the sync and async httpx transports share. An application's client may also be httpx2's."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any
from urllib.request import getproxies

from registry.core.errors import ConfigError, ProviderError
from registry.core.ports import Deadline, HttpRequest
from registry.transports import http_support as http


def as_client(given: object, setting: str, client: str, transport: str) -> tuple[ModuleType, Any]:
    """The library of an application's client or transport, and a client that sends through it."""
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        if isinstance(given, getattr(library, client)):
            return library, given
        if isinstance(given, getattr(library, transport)):
            return library, getattr(library, client)(transport=given, trust_env=False)
    raise ConfigError(f"{setting} must be an httpx.{client} or an httpx.{transport}, or httpx2's.")


def may_use_environment_proxy(client: Any) -> bool:
    """Such a client never gets a local runtime's prompts: they go by the default transport."""
    return bool(client.trust_env and getproxies().keys() & {"http", "https", "all"})


def timeouts(request: HttpRequest, deadline: Deadline) -> dict[str, float | None]:
    """httpx's `timeout` extension. It bounds each wait apart, so it cannot keep a deadline alone."""
    left = http.time_left(deadline)
    return {"connect": min(left, request.runtime.connect_timeout), "read": left, "write": left, "pool": left}


def our_error(
    library: ModuleType, failure: Exception, request: HttpRequest, deadline: Deadline
) -> ProviderError:
    if deadline.remaining() <= 0:
        return http.timed_out()
    if isinstance(failure, library.ConnectTimeout):
        return http.connect_timed_out(request)
    if isinstance(failure, library.TimeoutException | TimeoutError):
        return http.timed_out()
    if isinstance(failure, library.ConnectError | library.ProxyError | library.InvalidURL):
        return http.connect_failed(request, failure)
    return http.connection_lost()
