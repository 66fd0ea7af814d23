"""What the HTTP transports share: TLS set-up, and the words for a failed exchange."""

from __future__ import annotations

import socket
import ssl
from functools import cache, lru_cache

from registry.core.errors import ConnectionFailedError, RequestTimeoutError
from registry.core.ports import Deadline, HttpRequest

KEEP_ALIVE_SECONDS = 30.0


def tls_context_for(request: HttpRequest) -> ssl.SSLContext:
    """Plain HTTP gets one that trusts nobody, since loading certificates takes tens of milliseconds."""
    secure = request.url.startswith("https:") or (request.server.proxy or "").startswith("https:")
    return _tls_context(request.runtime.ca_file) if secure else _trusting_nobody()


@cache
def _trusting_nobody() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@lru_cache(64)
def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Trusts the runtime's own CA alone, or else the system's and certifi's."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise ConnectionFailedError(f"`ca-file` {ca_file} holds no PEM certificate") from None
    if ca_file is None:
        import certifi

        context.load_verify_locations(certifi.where())
    return context


def timed_out() -> RequestTimeoutError:
    return RequestTimeoutError("timed out")


def time_left(deadline: Deadline) -> float:
    if (left := deadline.remaining()) <= 0:
        raise timed_out()
    return left


def connect_timed_out(request: HttpRequest) -> ConnectionFailedError:
    error = ConnectionFailedError(f"no connection within {request.runtime.connect_timeout:g} s")
    error.unreachable = True
    return error


def connect_failed(request: HttpRequest, failure: BaseException) -> ConnectionFailedError:
    """Says why in words of our own, since a library's may quote a proxy's password."""
    through = " through the proxy" if request.server.proxy else ""
    return ConnectionFailedError(f"cannot connect{through} ({_root_reason(failure)})")


def connection_lost() -> ConnectionFailedError:
    error = ConnectionFailedError("the connection broke before the reply was complete")
    error.sent = True
    return error


def _root_reason(failure: BaseException) -> str:
    cause: BaseException | None = failure
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            return f"certificate refused: {cause.verify_message}; a private CA needs `ca-file`"
        if isinstance(cause, ssl.SSLError) and hasattr(cause, "reason"):
            return f"TLS failed: {cause.reason}; is the server's scheme http?"
        if isinstance(cause, socket.gaierror):
            return "the host name does not resolve"
        if isinstance(cause, ConnectionRefusedError):
            return "connection refused"
        cause = cause.__cause__ or cause.__context__
    return type(failure).__name__
