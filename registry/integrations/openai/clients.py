"""The SDK's two clients, on the in-process transport.

Most of the SDK's CPU goes on retries, redirects, cookies and parsing, which a call in one process does not
need. So a plain call goes straight to the transport. Any other, such as one for a raw response, reaches the
same transport by the SDK's own way.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import httpx2
from openai import AsyncOpenAI, OpenAI
from pydantic_core import PydanticSerializationError, to_json

from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext
from registry.gateway.api import Api
from registry.integrations.openai.resources import Chat, Embeddings, Responses
from registry.integrations.openai.results import AsyncStream, Stream, read_object
from registry.integrations.openai.transport import ORIGIN, Exchange, InProcessTransport, SdkRequest

if TYPE_CHECKING:
    from registry.container import RegistryContainer

_SDK_SETTINGS: dict[str, Any] = {
    "base_url": f"{ORIGIN}/v1",
    # Tool call IDs carry signed reasoning under this key, so it must outlive the process.
    "api_key": "in-process",
    # The registry has retried and failed over already.
    "max_retries": 0,
    "timeout": None,
}
_PLAIN_PATHS = ("/chat/completions", "/responses", "/embeddings")
_PLAIN_ARGUMENTS = frozenset(("cast_to", "body", "options", "stream", "stream_cls"))
_PLAIN_OPTIONS = frozenset(("headers", "extra_json", "timeout", "post_parser", "security"))
_RAW_RESPONSE = "X-Stainless-Raw-Response"


def sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> OpenAI:
    """Its calls run under `context`, or else under `use_context`'s. `model="auto"` lets that choose."""
    transport = InProcessTransport(Api(container, blocking=True), context)
    return _Client(http_client=_HttpClient(transport), **_SDK_SETTINGS)


def async_sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> AsyncOpenAI:
    """As `sdk_client`, for asyncio."""
    transport = InProcessTransport(Api(container), context)
    return _AsyncClient(http_client=_AsyncHttpClient(transport), **_SDK_SETTINGS)


class _HttpClient(httpx2.Client):
    def __init__(self, transport: InProcessTransport) -> None:
        super().__init__(transport=transport)
        self.in_process = transport


class _AsyncHttpClient(httpx2.AsyncClient):
    def __init__(self, transport: InProcessTransport) -> None:
        super().__init__(transport=transport)
        self.in_process = transport


class _Client(OpenAI):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._in_process = _direct_transport(settings)

    def post(self, path: str, **call: Any) -> Any:
        if not (self._in_process and (request := _plain_request(self, path, call))):
            return super().post(path, **call)
        exchange = run_blocking(self._in_process.ask(request))
        return Stream(self, exchange, call["stream_cls"]) if call.get("stream") else _result(exchange, call)


class _AsyncClient(AsyncOpenAI):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._in_process = _direct_transport(settings)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self)

    @cached_property
    def responses(self) -> Responses:
        return Responses(self)

    @cached_property
    def embeddings(self) -> Embeddings:
        return Embeddings(self)

    async def post(self, path: str, **call: Any) -> Any:
        if not (self._in_process and (request := _plain_request(self, path, call))):
            return await super().post(path, **call)
        exchange = await self._in_process.ask(request)
        return (
            AsyncStream(self, exchange, call["stream_cls"]) if call.get("stream") else _result(exchange, call)
        )


def _direct_transport(settings: dict[str, Any]) -> InProcessTransport | None:
    """`with_options` can bring another HTTP client, or a callback that only the SDK's own way calls."""
    if settings.get("on_call_finished"):
        return None
    return getattr(settings["http_client"], "in_process", None)


def _plain_request(client: OpenAI | AsyncOpenAI, path: str, call: dict[str, Any]) -> SdkRequest | None:
    """`None` for a call that asks for anything that is not known here."""
    options = call.get("options", {})
    headers = client.default_headers | dict(options.get("headers", {}))
    is_known = (
        path in _PLAIN_PATHS and _PLAIN_ARGUMENTS.issuperset(call) and _PLAIN_OPTIONS.issuperset(options)
    )
    # The SDK's own methods all set `security`. A call of `post` by hand may want any type back.
    if not is_known or "security" not in options or _RAW_RESPONSE in headers or client.is_closed():
        return None
    try:
        body = to_json({**call["body"], **options.get("extra_json", {})})
    except PydanticSerializationError:  # `extra_body` holds a value that only the SDK can write.
        return None
    sent = {
        name.lower().encode(): value.encode()
        for name, value in {"authorization": f"Bearer {client.api_key}", **headers}.items()
        if isinstance(value, str)
    }
    return SdkRequest(
        "POST", f"/v1{path}", sent, body, httpx2.Timeout(options.get("timeout", client.timeout)).read
    )


def _result(exchange: Exchange, call: dict[str, Any]) -> Any:
    result = read_object(call["cast_to"], exchange.response.body)
    if finish := call["options"].get("post_parser"):
        result = finish(result)
    result._request_id = exchange.request.id  # Public, despite its name.
    return result
