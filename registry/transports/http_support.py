"""What the HTTP transports share: the set-up of sockets and TLS, and the words for a failed exchange."""

from __future__ import annotations

# The first connection would else import this, under a lock that a fork can inherit.
import encodings.idna  # noqa: F401
import errno
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache

from registry.core.clock import Deadline
from registry.core.errors import ConfigError, ConnectionFailedError, RequestTimeoutError
from registry.core.forking import building
from registry.core.http import HttpRequest

KEEP_ALIVE_SECONDS = 30.0
"""How long an idle connection is kept for the next call."""

PIECE_BYTES = 256 << 10
"""A larger request body is sent in pieces of this size."""

# A NAT gateway or load balancer forgets a silent connection after a few minutes, and tells neither end.
_PROBE_TIMES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
"""Each system has some of these names."""

# OpenSSL's codes for why it refused a certificate.
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)
_CERTIFICATE_FIXES = {
    **dict.fromkeys((9, 10), "; check its dates and this machine's clock"),
    **dict.fromkeys((62, 64), "; base-url must have a host name that the certificate lists"),
}


class OutOfFilesError(ConfigError):
    """This process may open no more sockets, which is no server's fault and which no backup would help."""


def keep_alive(connection: socket.socket) -> None:
    """Switches TCP's probes on, unless the application's own client has."""
    with suppress(OSError):
        if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _PROBE_TIMES.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def tls_context_for(request: HttpRequest) -> ssl.SSLContext:
    """The TLS settings. Plain HTTP gets no certificates, since loading them takes tens of milliseconds."""
    secure = request.url.startswith("https:") or (request.server.proxy or "").startswith("https:")
    return _tls_context(request.runtime.ca_file) if secure else _trusting_nobody()


@cache
def _trusting_nobody() -> ssl.SSLContext:
    with building:  # OpenSSL holds locks of its own while it sets itself up.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@lru_cache(64)
def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Trusts the runtime's own CA alone, or else the system's and certifi's."""
    with building:
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError:
            raise ConnectionFailedError(f"`ca-file` {ca_file} holds no PEM certificate") from None
        if ca_file is None:
            import certifi

            context.load_verify_locations(certifi.where())
    return context


def pieces_of(body: bytes) -> Iterator[bytes]:
    for start in range(0, len(body), PIECE_BYTES):
        yield body[start : start + PIECE_BYTES]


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


def connect_failed(request: HttpRequest, failure: BaseException) -> ConnectionFailedError | OutOfFilesError:
    """Says why in words of our own, since a library's may quote a proxy's password."""
    request.sent = False
    if any(getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE) for cause in _causes(failure)):
        return OutOfFilesError("This process has reached its limit of open files. Raise it with `ulimit -n`.")
    through = " through the proxy" if request.server.proxy else ""
    return ConnectionFailedError(
        f"cannot connect{through} ({_root_reason(failure, request.runtime.ca_file)})"
    )


def connection_lost(failure: BaseException) -> ConnectionFailedError:
    error = ConnectionFailedError(
        f"the connection broke before the reply was complete ({type(failure).__name__})"
    )
    error.sent = True
    return error


def _causes(failure: BaseException | None) -> Iterator[BaseException]:
    while failure:
        yield failure
        failure = failure.__cause__ or failure.__context__


def _root_reason(failure: BaseException, ca_file: str | None) -> str:
    for cause in _causes(failure):
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            fix = _CERTIFICATE_FIXES.get(cause.verify_code, "")
            if cause.verify_code in _UNKNOWN_ISSUER:
                fix = "; `ca-file` does not hold its CA" if ca_file else "; a private CA needs `ca-file`"
            return f"certificate refused: {cause.verify_message.rstrip('.')}{fix}"
        if isinstance(cause, ssl.SSLError) and hasattr(cause, "reason"):
            return f"TLS failed: {cause.reason}; is the server's scheme http?"
        if isinstance(cause, socket.gaierror):
            return "the host name does not resolve"
        if isinstance(cause, ConnectionRefusedError):
            return "connection refused"
    return type(failure).__name__
