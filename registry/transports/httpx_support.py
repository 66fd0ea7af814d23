"""What the sync and async httpx transports share. An application's client may also be httpx2's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar
from urllib.request import getproxies

import httpx

from registry.core.clock import Deadline
from registry.core.errors import ConfigError, ConnectionFailedError, RegistryError
from registry.core.forking import building
from registry.core.http import HttpRequest
from registry.transports import http_support as http

T = TypeVar("T")


def as_client(given: object, setting: str, client: str, transport: str) -> tuple[ModuleType, Any]:
    """The library of an application's client or transport, and a client that sends through it."""
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        if isinstance(given, getattr(library, client)):
            return library, given
        if isinstance(given, getattr(library, transport)):
            return library, getattr(library, client)(transport=given, trust_env=False)
    raise ConfigError(f"{setting} must be an httpx.{client} or an httpx.{transport}, or httpx2's.")


def may_use_environment_proxy(client: Any) -> bool:
    """True if the client may use a proxy variable. Local prompts then go by the default transport."""
    return bool(client.trust_env and getproxies().keys() & {"http", "https", "all"})


def send_by_client(client: Any, request: HttpRequest, extensions: dict[str, Any]) -> Any:
    """The response with its body unread. An async client gives an awaitable of it."""
    built = client.build_request(
        request.method, request.url, headers=request.headers, content=request.body, extensions=extensions
    )
    return client.send(built, stream=True, follow_redirects=False)


def transport_for(request: HttpRequest, kind: Callable[..., T], limits: httpx.Limits) -> T:
    """A sync or async httpx transport with the request's proxy and certificates."""
    proxy, context = request.server.proxy, http.tls_context_for(request)
    try:
        route = proxy and httpx.Proxy(proxy, ssl_context=context if proxy.startswith("https:") else None)
        with building:  # httpx imports its core here.
            return kind(context, limits=limits, proxy=route or None)
    except ImportError:
        raise ConnectionFailedError("a SOCKS proxy needs modelreg's 'socks' extra") from None
    except (ValueError, httpx.InvalidURL):
        raise ConnectionFailedError("the proxy needs an http, https, socks5 or socks5h address") from None


def keep_alive(stream: Any) -> None:
    if connection := stream.get_extra_info("socket"):
        http.keep_alive(connection)


def is_sending(event: str, details: dict[str, Any]) -> bool:
    """Whether this trace event is the start of the request itself, and not of a proxy's tunnel."""
    return event.endswith(".send_request_headers.started") and details["request"].method != b"CONNECT"


def our_error(
    library: ModuleType, failure: Exception, request: HttpRequest, deadline: Deadline
) -> RegistryError:
    """Maps any exception, since httpx lets those of socksio, h2 and an application's transport through."""
    if isinstance(failure, RegistryError):
        return failure
    if deadline.remaining() <= 0:
        return http.timed_out()
    if isinstance(failure, library.ConnectTimeout):
        return http.connect_timed_out(request)
    if isinstance(failure, library.TimeoutException | TimeoutError):
        return http.timed_out()
    if (
        isinstance(failure, library.ConnectError | library.ProxyError | library.InvalidURL)
        or not request.sent
    ):
        return http.connect_failed(request, failure)
    return http.connection_lost(failure)
