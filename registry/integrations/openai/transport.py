"""An httpx2 transport that hands each request to the gateway's API, and opens no socket."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TypeGuard

import httpx2
import openai

from registry.container import RegistryContainer
from registry.core.blocking import run_blocking
from registry.core.blocks import read_context
from registry.core.context import ExecutionContext, within_seconds
from registry.gateway.api import Api
from registry.gateway.errors import ApiError
from registry.gateway.exchange import Request, Response
from registry.gateway.protocols.openai_values import error_body
from registry.integrations.openai.history import MarkedHistory, memory_of

ORIGIN = "http://modelreg.invalid"
"""A reserved name, so a library that builds its own client from this address reaches nobody."""

_STATUS_ERRORS: dict[int, type[openai.APIStatusError]] = {
    400: openai.BadRequestError,
    403: openai.PermissionDeniedError,
    404: openai.NotFoundError,
    429: openai.RateLimitError,
    **dict.fromkeys(range(500, 600), openai.InternalServerError),
}


class InProcessTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Answers the SDK's requests under `context`."""

    def __init__(
        self, container: RegistryContainer, context: ExecutionContext | None, blocking: bool = False
    ) -> None:
        read_context(context)  # A wrong one is named now, and not as a failed request.
        self._api = Api(container, blocking)
        self._memory = memory_of(container)
        self._context = context

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return run_blocking(self._answer(request, request.read()))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._answer(request, await request.aread())

    async def _answer(self, sent: httpx2.Request, body: bytes) -> httpx2.Response:
        """Raises a failure as the SDK's own error, which is what libraries catch."""
        context = self._context
        if timeout := sent.extensions.get("timeout", {}).get("read"):
            context = within_seconds(read_context(context), timeout)
        headers = {name.lower(): value for name, value in sent.headers.raw}
        request = Request(sent.method, sent.url.path, headers, body, context)
        request.history = history = MarkedHistory(self._memory)
        response = await self._api.respond(request)
        if response.rest:
            events = _Events(sent, request, response)
            return httpx2.Response(response.status, headers=response.headers, stream=events, request=sent)
        kept = [each for each in response.headers if each[0] != b"content-length"]
        whole = httpx2.Response(
            response.status, headers=kept, content=history.with_mark(response.body), request=sent
        )
        if request.error:
            raise _sdk_error(request.error, whole)
        return whole


class _Events(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """The body of a streamed answer, in pieces that hold whole events."""

    def __init__(self, sent: httpx2.Request, request: Request, response: Response) -> None:
        self._sent = sent
        self._request = request
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        events: bytes | None = self._response.body
        while self._goes_on(events) and self._response.rest:
            yield events
            events = run_blocking(anext(self._response.rest, None))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        events: bytes | None = self._response.body
        while self._goes_on(events) and self._response.rest:
            yield events
            events = await anext(self._response.rest, None)

    def close(self) -> None:
        if self._response.stop:
            self._response.stop()

    async def aclose(self) -> None:
        self.close()

    def _goes_on(self, events: bytes | None) -> TypeGuard[bytes]:
        if failure := self._request.error:
            # As an event, it would lose its kind, and a reader of Responses could take it for the end.
            raise _sdk_error(
                failure, httpx2.Response(200, headers=self._response.headers, request=self._sent)
            )
        return events is not None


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
