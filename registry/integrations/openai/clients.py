"""The SDK's two clients, on the in-process transport."""

from __future__ import annotations

from typing import Any

import httpx2
from openai import AsyncOpenAI, OpenAI
from openai.resources.chat import AsyncChat, AsyncCompletions
from openai.resources.embeddings import AsyncEmbeddings
from openai.resources.responses import AsyncResponses

from registry.container import RegistryContainer
from registry.core.blocks import keeps_context
from registry.core.context import ExecutionContext
from registry.core.forking import lazy_property
from registry.integrations.openai.transport import ORIGIN, InProcessTransport

_SDK_SETTINGS: dict[str, Any] = {
    "base_url": f"{ORIGIN}/v1",
    # Tool call IDs carry signed reasoning under this key, so it must outlive the process.
    "api_key": "in-process",
    # The registry has retried and failed over already.
    "max_retries": 0,
    "timeout": None,
}


def sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> OpenAI:
    """Its calls run under `context`, or else under `use_context`'s. `model="auto"` lets that choose."""
    transport = InProcessTransport(container, context, blocking=True)
    return OpenAI(http_client=httpx2.Client(transport=transport), **_SDK_SETTINGS)


def async_sdk_client(container: RegistryContainer, context: ExecutionContext | None = None) -> AsyncOpenAI:
    """As `sdk_client`, for asyncio."""
    transport = InProcessTransport(container, context)
    return _AsyncClient(http_client=httpx2.AsyncClient(transport=transport), **_SDK_SETTINGS)


class _AsyncClient(AsyncOpenAI):
    """Its calls keep the context that they were made in until they are awaited."""

    @lazy_property
    def chat(self) -> Chat:
        return Chat(self)

    @lazy_property
    def responses(self) -> Responses:
        return Responses(self)

    @lazy_property
    def embeddings(self) -> Embeddings:
        return Embeddings(self)


class Completions(AsyncCompletions):
    """`client.chat.completions`."""

    @keeps_context
    async def create(self, **arguments: Any) -> Any:
        return await super().create(**arguments)

    @keeps_context
    async def parse(self, **arguments: Any) -> Any:
        return await super().parse(**arguments)


class Chat(AsyncChat):
    """`client.chat`."""

    def __init__(self, client: AsyncOpenAI) -> None:
        super().__init__(client)
        self._owner = client

    @lazy_property
    def completions(self) -> Completions:
        return Completions(self._owner)


class Responses(AsyncResponses):
    """`client.responses`."""

    @keeps_context
    async def create(self, **arguments: Any) -> Any:
        return await super().create(**arguments)

    @keeps_context
    async def parse(self, **arguments: Any) -> Any:
        return await super().parse(**arguments)


class Embeddings(AsyncEmbeddings):
    """`client.embeddings`."""

    @keeps_context
    async def create(self, **arguments: Any) -> Any:
        return await super().create(**arguments)
