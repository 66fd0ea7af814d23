"""The async client's resources. A call keeps the context that it was made in until it is awaited."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from openai import AsyncOpenAI
from openai.resources.chat import AsyncChat, AsyncCompletions
from openai.resources.embeddings import AsyncEmbeddings
from openai.resources.responses import AsyncResponses

from registry.core.awaiting import keeps_context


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

    @cached_property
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
