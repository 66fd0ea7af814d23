"""An OpenID Connect provider's signing keys: found by discovery, kept fresh, and kept through an outage."""

from __future__ import annotations

import asyncio
import logging
import ssl
from functools import cache
from math import inf
from typing import Any

import certifi
import httpx
from msgspec import DecodeError, Struct, json

from registry.concurrency.drivers import start_thread
from registry.core.clock import Clock
from registry.settings.schema.gateway import is_secure_url

log = logging.getLogger("modelreg")

FRESH_SECONDS = 60
"""After this long the keys are fetched again, so that one which the issuer withdrew stops working."""
PAUSE_SECONDS = 3
"""The least time between two fetches, however many tokens name an unknown key."""

_TIMEOUT_SECONDS = 5


class _Discovery(Struct):
    issuer: str
    jwks_uri: str


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class Issuer:
    """Holds the public keys of one issuer."""

    def __init__(self, url: str, clock: Clock) -> None:
        self.url = url
        self.keys: list[dict[str, Any]] = []
        """As JSON Web Keys. The list is replaced only when they change."""
        self._clock = clock
        self._tried_at = self._fetched_at = -inf
        self._fetching: asyncio.Task[None] | None = None
        self._problem: str | None = None

    def refresh_if_due(self) -> None:
        """Waits for nothing, so a slow issuer delays no token that the known keys can check."""
        if self._clock.monotonic() - self._fetched_at >= FRESH_SECONDS:
            self._start()

    async def refresh(self) -> None:
        self._start()
        if self._fetching:
            await asyncio.shield(self._fetching)

    def _start(self) -> None:
        now = self._clock.monotonic()
        if now - self._tried_at >= PAUSE_SECONDS and (self._fetching is None or self._fetching.done()):
            self._tried_at = now
            self._fetching = asyncio.create_task(self._update())

    async def _update(self) -> None:
        try:
            # On a thread of its own, since slow reports may have taken all of the loop's.
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                keys = await asyncio.wrap_future(start_thread(self._fetch))
        except (httpx.HTTPError, httpx.InvalidURL, OSError, DecodeError, ValueError) as error:
            problem = str(error).partition("\n")[0] or type(error).__name__
            if problem != self._problem:
                log.error("Cannot get the signing keys of %s: %s", self.url, problem)
            self._problem = problem
        else:
            self._fetched_at, self._problem = self._clock.monotonic(), None
            if keys != self.keys:
                self.keys = keys

    def _fetch(self) -> list[dict[str, Any]]:
        url = self.url.rstrip("/")
        # Plain HTTP is safe only on this machine, so it goes through no proxy.
        with httpx.Client(verify=_tls_context(), mounts={"http://": None}) as client:
            found = client.get(f"{url}/.well-known/openid-configuration")
            discovery = json.decode(found.raise_for_status().content, type=_Discovery)
            if discovery.issuer.rstrip("/") != url:
                raise ValueError(f"it calls itself {discovery.issuer!r}. Set gateway.oidc.issuer to that.")
            if not is_secure_url(discovery.jwks_uri):
                raise ValueError("its jwks_uri is not HTTPS.")
            found = client.get(discovery.jwks_uri)
        keys = json.decode(found.raise_for_status().content, type=_KeySet).keys
        return [key for key in keys if key.get("use", "sig") == "sig"]


@cache
def _tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities too, which is where an organisation puts its own."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context
