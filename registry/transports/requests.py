"""One HTTP request to one server: signed, sent, and sorted into an error unless it is a 2xx."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from registry.core.errors import ProviderError
from registry.core.ports import Deadline, Driver, HttpRequest, HttpResponse, Signer
from registry.core.redaction import redact
from registry.core.runtime import Runtime
from registry.providers.codec import MAX_BODY_BYTES, Codec, WireRequest, too_large

_MAX_ERROR_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class RuntimeLink:
    """All that is needed to send requests to one runtime."""

    runtime: Runtime
    codec: Codec
    headers: tuple[Mapping[str, str], ...]
    """For each of its servers."""
    signer: Signer | None
    places: tuple[str, ...]
    """Names each server together with the key that it is sent, and gives neither away."""
    as_configured: set[int] = field(default_factory=set)
    """The servers that are known to be no Ollama in disguise: see `hidden_ollama`."""
    native: dict[int, RuntimeLink] = field(default_factory=dict)
    """For each server that is one, the link to its own API."""


async def prepare(
    driver: Driver, link: RuntimeLink, server: int, wire: WireRequest, deadline: Deadline
) -> HttpRequest:
    """The time that signing takes, or loading the transport's library, is not the server's."""
    began, address = deadline.clock.monotonic(), link.runtime.servers[server]
    _ = driver.transport
    url = address.url + wire.path if wire.path[:1] == "/" else wire.path
    request = HttpRequest(wire.method, url, link.headers[server], wire.body, link.runtime, address)
    if link.signer:
        proof = await driver.call(link.signer.sign, request, timeout=deadline.remaining())
        request.headers = {**request.headers, **{name.lower(): value for name, value in proof.items()}}
    deadline.postpone(deadline.clock.monotonic() - began)
    return request


async def rejection(link: RuntimeLink, response: HttpResponse, deadline: Deadline) -> ProviderError:
    """The error that a reply outside 2xx stands for. Its status counts even if its body never comes."""
    body = b""
    with suppress(ProviderError):
        while len(body) < _MAX_ERROR_BYTES and (piece := await response.read()):
            body += piece
    return link.codec.error(response.status, response.headers, body, deadline.clock.now())


async def read_body(response: HttpResponse) -> bytes:
    body = bytearray()
    while piece := await response.read():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large()
    return bytes(body)


async def fetch(
    driver: Driver, link: RuntimeLink, server: int, wire: WireRequest, deadline: Deadline
) -> bytes:
    response = await driver.transport.send(await prepare(driver, link, server, wire, deadline), deadline)
    try:
        if response.status >= 300:
            raise await rejection(link, response, deadline)
        return await read_body(response)
    finally:
        response.close()


def cleaned(error: ProviderError, runtime: Runtime) -> ProviderError:
    """A copy with no secret in its text, and no cause or traceback that could hold one."""
    return error.with_message(redact(str(error), runtime.secrets))
