"""Who is calling, and whether they may."""

from __future__ import annotations

import logging
import re

from registry.core.clock import Clock
from registry.core.hosts import is_loopback
from registry.gateway.asgi import Connection
from registry.gateway.callers import digest_of, key_caller, names_by_digest
from registry.gateway.errors import ApiError
from registry.gateway.exchange import Caller, Request
from registry.gateway.sign_in import SignIn, unauthorized
from registry.settings.schema import GatewaySettings

log = logging.getLogger("modelreg")

_PROXY_HEADER = re.compile(rb" via |forward|(?:real|client|connecting)-?ip|x-envoy-|x-original-|cdn-loop")
"""Searched for in the headers' names, each with a space on both sides."""
_LOCAL_CALLER = Caller(role="admin")


class Gate:
    """Admits or refuses each request by its key or token, host and origin."""

    def __init__(self, settings: GatewaySettings, keys_required: bool, clock: Clock) -> None:
        self._keys_required = keys_required
        self._clock = clock
        self._settings = GatewaySettings()
        self._sign_in = SignIn(clock)
        self.follow(settings)

    def follow(self, settings: GatewaySettings) -> None:
        """Applies the latest settings."""
        if settings is self._settings:
            return
        self._settings = settings
        self._hosts = {_host_name(host.strip().encode()) for host in settings.allowed_hosts}
        self._origins = {each.strip().rstrip("/").lower().encode() for each in settings.allowed_origins}
        self._names = names_by_digest(settings)
        self._callers: dict[bytes, Caller] = {}
        self._sign_in.follow(settings)
        # For good: an edit that loses the keys must shut the gateway, not open it.
        self._keys_required |= bool(settings.keys or settings.oidc)
        if self._keys_required and not (self._names or settings.oidc):
            log.error("The gateway has no usable key, so it refuses everyone. Set one under gateway.keys.")
        elif unusable := sorted(settings.keys.keys() - self._names.values()):
            log.error("These gateway keys are empty or shared, and so refused: %s", ", ".join(unusable))

    def refresh_signing_keys(self) -> None:
        self._sign_in.refresh_if_due()

    @property
    def is_shut(self) -> bool:
        """True if it needs a key, and has none that can make a call."""
        now, callers = self._clock.now(), map(self._caller_of_key, self._names)
        works = any(caller and caller.expires_at > now and caller.role != "monitor" for caller in callers)
        return self._keys_required and not (works or self._settings.oidc)

    def foreign_origin(self, request: Request) -> bytes | None:
        """The origin of a page elsewhere that may call. Refuses any other page."""
        origin = request.headers.get(b"origin")
        if origin is None or origin.partition(b"://")[2] == request.headers.get(b"host", b""):
            return None
        if origin.lower() not in self._origins:
            raise ApiError(403, "origin_not_allowed", "This page is not under gateway.allowed-origins.")
        return origin

    async def admit(self, connection: Connection) -> Caller:
        """Sets the request's caller. An expired one is set too, so that the log can name it."""
        request = connection.request
        name = _host_name(request.headers.get(b"host", b""))
        # A key stops a page that has pointed its own name at us, so with keys a list is optional.
        if not (name in self._hosts or is_loopback(name) or (self._keys_required and not self._hosts)):
            raise ApiError(403, "host_not_allowed", "This Host is not under gateway.allowed-hosts.")
        if not self._keys_required:
            if not _comes_straight_from_this_machine(connection):
                message = "Without gateway.keys, only this machine is served, and not through a proxy."
                raise ApiError(403, "loopback_only", message)
            request.caller = _LOCAL_CALLER
            return _LOCAL_CALLER
        digest = digest_of(secret := request.secret)
        caller = self._caller_of_key(digest) or await self._sign_in.caller_of(secret, digest)
        if caller is None:
            missing = "Send a key of this gateway, as the header Authorization: Bearer KEY or x-api-key: KEY."
            unknown = "This key is not one of this gateway's. It may be mistyped, or revoked."
            raise unauthorized("invalid_api_key", unknown if secret else missing)
        request.caller, request.user = caller, caller.user
        if caller.expires_at <= self._clock.now():
            raise unauthorized("expired_api_key", "This key has expired.")
        return caller

    def _caller_of_key(self, digest: bytes) -> Caller | None:
        """Made at its first use, so that an edit among thousands of keys holds up no request."""
        if (caller := self._callers.get(digest)) is None and (name := self._names.get(digest)) is not None:
            caller = self._callers[digest] = key_caller(name, self._settings)
        return caller


def _comes_straight_from_this_machine(connection: Connection) -> bool:
    """Many an nginx adds no header of its own, and shows only by speaking HTTP/1.0."""
    return (
        is_loopback(connection.peer or "")
        and connection.http_version not in ("1", "1.0")
        and not _PROXY_HEADER.search(b" %b " % b" ".join(connection.request.headers))
    )


def _host_name(header: bytes) -> str:
    host = header.decode("latin-1").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
