"""Notices an Ollama that was configured as OpenAI's or Anthropic's protocol, and speaks its own to it.

Over those protocols Ollama drops the oldest turns of a long prompt, and the end of a long text to embed,
and says nothing. Only its own API can be told to refuse. No server is asked what it is without a reason.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from registry.core.clock import Deadline
from registry.core.errors import ProviderError
from registry.core.http import HttpResponse
from registry.core.ports import Driver
from registry.providers.codec import WireRequest
from registry.providers.presets import OLLAMA, load_codec
from registry.upstream.locality import LocalityCheck
from registry.upstream.requests import fetch
from registry.upstream.routes import RuntimeLink

_OLLAMA_ADDRESS = re.compile(r"ollama|:11434\b")
_OLLAMA_REPLY = re.compile(
    rb'"system_fingerprint": ?"fp_ollama"'  # A chat completion.
    rb'|"id":"msg_[0-9a-f]{24}"'  # A message, whose ID is not hexadecimal at Anthropic.
    rb'|\A\{"object":"list","data":\[\{"object":"embedding","embedding":'
)
_VERSION = re.compile(rb'\{\s*"version":\s*"\d')
_OUTAGES = (None, 429, 502, 503, 504)
"""No reply at all, or a proxy's reply that the server behind it is busy or down."""


async def send_uncut(
    driver: Driver,
    link: RuntimeLink,
    server: int,
    deadline: Deadline,
    send: Callable[[RuntimeLink], Awaitable[HttpResponse]],
) -> HttpResponse:
    """Calls `send` with the link that suits the server, and once more if its reply shows an Ollama."""
    if server in link.native:
        return await send(link.native[server])
    if not _may_be_ollama(link, server):
        link.as_configured.add(server)
        return await send(link)
    if _OLLAMA_ADDRESS.search(link.runtime.servers[server].url) and await _is_ollama(
        driver, link, server, deadline
    ):
        return await send(link.native[server])
    began = deadline.clock.monotonic()
    response = await send(link)
    first_piece = await response.read()
    if not _OLLAMA_REPLY.search(first_piece):
        link.as_configured.add(server)
    elif await _is_ollama(driver, link, server, deadline):
        await _discard(response, deadline)
        deadline.postpone(deadline.clock.monotonic() - began)
        return await send(link.native[server])
    return _Unread(first_piece, response)


async def refuse_cloud_copy(
    driver: Driver, link: RuntimeLink, server: int, deadline: Deadline, check: LocalityCheck
) -> None:
    """Raises if the server has an Ollama's list that marks the model as forwarded to a cloud.

    A private prompt can't wait for a reply to show what the server is.
    """
    if (now := deadline.clock.monotonic()) >= check.unknown_due and _may_be_ollama(link, server):
        native = _native_link(link)
        await check.confirm_unknown(
            native.codec, lambda wire: fetch(driver, native, server, wire, deadline), now
        )


def _may_be_ollama(link: RuntimeLink, server: int) -> bool:
    return (
        link.codec.imitated_by_ollama and link.runtime.servers[server].url != link.runtime.provider.base_url
    )


async def _is_ollama(driver: Driver, link: RuntimeLink, server: int, deadline: Deadline) -> bool:
    """Asks for its version, since a proxy may pass on Ollama's replies without offering Ollama's API."""
    native = _native_link(link)
    try:
        body = await fetch(driver, native, server, WireRequest("/api/version", method="GET"), deadline)
    except ProviderError as error:
        if error.status in _OUTAGES:
            raise  # It settles nothing, so the attempt fails and the next one asks again.
        body = b""
    if _VERSION.match(body):
        link.native[server] = native
        return True
    link.as_configured.add(server)
    return False


async def _discard(response: HttpResponse, deadline: Deadline) -> None:
    """Reads to the end while there is time: Ollama 0.24 can stop serving for good when a client hangs up."""
    with suppress(ProviderError):
        while deadline.remaining() > 0 and await response.read():
            pass
    response.close()


def _native_link(link: RuntimeLink) -> RuntimeLink:
    servers = tuple([replace(each, url=each.url.removesuffix("/v1")) for each in link.runtime.servers])
    runtime = replace(link.runtime, provider=OLLAMA, servers=servers)
    return RuntimeLink(runtime, load_codec(runtime), link.headers, link.signer, link.places)


class _Unread:
    """A reply that gives its first piece again."""

    def __init__(self, first_piece: bytes, response: HttpResponse) -> None:
        self.status, self.headers, self.close = response.status, response.headers, response.close
        self._first_piece, self._response = first_piece, response

    async def read(self) -> bytes:
        piece, self._first_piece = self._first_piece, b""
        return piece or await self._response.read()
