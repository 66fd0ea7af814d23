"""Clients of the openai SDK that are answered in this process, by the gateway's protocol code."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext, read_context, within_seconds
from registry.core.errors import MissingExtraError
from registry.gateway.api import Api, Request, Response
from registry.gateway.errors import ApiError
from registry.gateway.protocols.openai_values import error_body

try:
    import httpx2
    from openai import APIError, APIStatusError, AsyncOpenAI, OpenAI
except ModuleNotFoundError as error:
    raise MissingExtraError.of("openai", "sdk_client") from error

if TYPE_CHECKING:
    from registry.container import RegistryContainer

_SDK_SETTINGS: dict[str, Any] = {
    # A reserved name, so a library that builds its own client from this address reaches nobody.
    "base_url": "http://modelreg.invalid/v1",
    # Tool call IDs carry signed reasoning under this key, so it must outlive the process.
    "api_key": "in-process",
    # The registry has retried and failed over already.
    "max_retries": 0,
    "timeout": None,
}
_FAILURE = "modelreg_failure"
_KINDS = {
    "bad_request": "bad_request",
    "content_filter": "content_filter",
    "context_length_exceeded": "context_length",
    "insufficient_quota": "budget",
    "rate_limit_exceeded": "rate_limit",
    "store_unavailable": "store",
    "not_configured": "configuration",
    "no_model_available": "no_candidate",
    "unsupported_by_model": "no_candidate",
    "local_only": "no_candidate",
    "model_not_allowed": "no_candidate",
}
"""The `error_kind` behind each of the gateway's codes that does not spell it."""


def sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> OpenAI:
    """Its calls run under `context`, or else under `use_context`'s. `model="auto"` lets that choose."""
    transport = _Transport(Api(container, blocking=True), context)
    return _Client(http_client=httpx2.Client(transport=transport), **_SDK_SETTINGS)


def async_sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> AsyncOpenAI:
    """As `sdk_client`, for asyncio."""
    transport = _Transport(Api(container), context)
    return _AsyncClient(http_client=httpx2.AsyncClient(transport=transport), **_SDK_SETTINGS)


class _Client(OpenAI):
    def request(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().request(*args, **kwargs)
        except APIStatusError as error:
            _add_kind(error, error.response.extensions.get(_FAILURE))
            raise


class _AsyncClient(AsyncOpenAI):
    async def request(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().request(*args, **kwargs)
        except APIStatusError as error:
            _add_kind(error, error.response.extensions.get(_FAILURE))
            raise


def _add_kind(error: Any, failure: ApiError | None) -> None:
    """The error stays the SDK's own class, which is what libraries catch."""
    if failure:
        error.error_kind = _KINDS.get(failure.code) or (
            "invalid_request" if failure.status < 500 else failure.code.removeprefix("upstream_")
        )


class _Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, api: Api, context: ExecutionContext | None) -> None:
        read_context(context)  # A wrong one is named now, and not as a failed request.
        self._api = api
        self._context = context

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return run_blocking(self._respond(request, request.read()))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._respond(request, await request.aread())

    async def _respond(self, request: httpx2.Request, body: bytes) -> httpx2.Response:
        headers = {name.lower(): value for name, value in request.headers.raw}
        asked = Request(request.method, request.url.path, headers, body, self._within_timeout(request))
        response = await self._api.respond(asked)
        return httpx2.Response(
            response.status,
            headers=response.headers,
            stream=_Body(request, asked, response),
            extensions={_FAILURE: asked.error},
        )

    def _within_timeout(self, request: httpx2.Request) -> ExecutionContext | None:
        if not (seconds := request.extensions.get("timeout", {}).get("read")):
            return self._context
        return within_seconds(read_context(self._context), seconds)


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, request: httpx2.Request, asked: Request, response: Response) -> None:
        self._request = request
        self._asked = asked
        self._first = b"" if response.rest and asked.error else response.body
        self._rest = response.rest

    def __iter__(self) -> Iterator[bytes]:
        frames: bytes | None = self._first
        while frames is not None:
            yield frames
            frames = run_blocking(self._next())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        frames: bytes | None = self._first
        while frames is not None:
            yield frames
            frames = await self._next()

    async def _next(self) -> bytes | None:
        if not self._rest:
            return None
        frames = await anext(self._rest, None)
        if failure := self._asked.error:
            # As an event, it would lose its kind, and a reader of Responses could take it for the end.
            error = APIError(str(failure), self._request, body=error_body(failure)["error"])
            _add_kind(error, failure)
            raise error
        return frames

    def close(self) -> None:
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        if self._rest:
            await self._rest.aclose()
