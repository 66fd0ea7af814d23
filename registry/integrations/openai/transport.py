"""An httpx2 transport that hands each request to the gateway's API, and opens no socket."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple, TypeGuard

import httpx2
import openai

from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext, read_context, within_seconds
from registry.gateway.api import Api
from registry.gateway.errors import ApiError
from registry.gateway.exchange import Request, Response
from registry.gateway.protocols.openai_values import error_body

ORIGIN = "http://modelreg.invalid"
"""A reserved name, so a library that builds its own client from this address reaches nobody."""

_STATUS_ERRORS: dict[int, type[openai.APIStatusError]] = {
    400: openai.BadRequestError,
    403: openai.PermissionDeniedError,
    404: openai.NotFoundError,
    429: openai.RateLimitError,
    **dict.fromkeys(range(500, 600), openai.InternalServerError),
}


class SdkRequest(NamedTuple):
    """What the SDK would send. Its headers' names are in lower case."""

    method: str
    path: str
    headers: dict[bytes, bytes]
    body: bytes
    timeout: float | None


class InProcessTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Answers the SDK's requests under `context`."""

    def __init__(self, api: Api, context: ExecutionContext | None) -> None:
        read_context(context)  # A wrong one is named now, and not as a failed request.
        self._api = api
        self._context = context

    async def ask(self, given: SdkRequest) -> Exchange:
        """Raises a failure as the SDK's own error, which is what libraries catch."""
        context = self._context
        if given.timeout:
            context = within_seconds(read_context(context), given.timeout)
        request = Request(given.method, given.path, given.headers, given.body, context)
        exchange = Exchange(request, await self._api.respond(request))
        if request.error and not exchange.response.rest:
            raise _sdk_error(request.error, exchange.http_response())
        return exchange

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return run_blocking(self.ask(_read(request, request.read()))).http_response()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return (await self.ask(_read(request, await request.aread()))).http_response()


class Exchange(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """An answered request. Iterate over a streamed one for its body, in pieces that hold whole events."""

    def __init__(self, request: Request, response: Response) -> None:
        self.request = request
        self.response = response

    def http_response(self) -> httpx2.Response:
        response = self.response
        body: dict[str, Any] = {"stream": self} if response.rest else {"content": response.body}
        request = httpx2.Request(self.request.method, ORIGIN + self.request.path)
        return httpx2.Response(response.status, headers=response.headers, request=request, **body)

    def __iter__(self) -> Iterator[bytes]:
        events: bytes | None = self.response.body
        while self._goes_on(events) and self.response.rest:
            yield events
            events = run_blocking(anext(self.response.rest, None))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        events: bytes | None = self.response.body
        while self._goes_on(events) and self.response.rest:
            yield events
            events = await anext(self.response.rest, None)

    def close(self) -> None:
        if self.response.stop:
            self.response.stop()

    async def aclose(self) -> None:
        self.close()

    def _goes_on(self, events: bytes | None) -> TypeGuard[bytes]:
        if failure := self.request.error:
            # As an event, it would lose its kind, and a reader of Responses could take it for the end.
            raise _sdk_error(failure, self.http_response())
        return events is not None


def _read(request: httpx2.Request, body: bytes) -> SdkRequest:
    headers = {name.lower(): value for name, value in request.headers.raw}
    timeout = request.extensions.get("timeout", {}).get("read")
    return SdkRequest(request.method, request.url.path, headers, body, timeout)


def _sdk_error(failure: ApiError, response: httpx2.Response) -> openai.APIError:
    message, body = str(failure), error_body(failure)["error"]
    error: openai.APIError
    if failure.error_kind == "timeout":
        error = openai.APITimeoutError(response.request)
        openai.APIError.__init__(error, message, response.request, body=body)  # Its own takes neither.
    elif response.is_success:  # The stream had begun.
        error = openai.APIError(message, response.request, body=body)
    else:
        kind = _STATUS_ERRORS.get(failure.status, openai.APIStatusError)
        error = kind(message, response=response, body=body)
    error.error_kind = failure.error_kind  # type: ignore[attr-defined]
    return error
