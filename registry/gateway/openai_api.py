"""The routes under /v1."""

from __future__ import annotations

import asyncio
import struct
from contextlib import suppress
from typing import Any

from registry.container import RegistryContainer
from registry.core.context import ExecutionContext
from registry.core.errors import ConfigError
from registry.gateway import models, replies
from registry.gateway.access import Caller
from registry.gateway.asgi import Connection, WhileConnected
from registry.gateway.body import read_json
from registry.gateway.chat_request import ChatFields, unknown_field
from registry.gateway.errors import invalid
from registry.gateway.response_format import read_output
from registry.gateway.streaming import EventWriter
from registry.models.snapshot import Snapshot

MAX_INPUTS = 2048

_EMBEDDING_FIELDS = ("model", "input", "encoding_format", "dimensions", "user")


class OpenAiApi:
    """Serves OpenAI's chat, embeddings and models routes."""

    def __init__(self, container: RegistryContainer) -> None:
        self._client = container.async_client()
        self._registry = container.registry()
        self._directory = container.directory()
        self._clock = container.clock()

    async def chat(self, connection: Connection, caller: Caller) -> None:
        body = await read_json(connection)
        fields, output = ChatFields(body), None
        if (response_format := body.get("response_format")) is not None:
            output, ignored = await read_output(response_format)
            fields.ignored += ignored
        context = await self._context(connection, caller, body)
        created = int(self._clock.now())
        with WhileConnected(connection):
            if not fields.stream:
                reply = await self._client.chat(fields.messages, context, output=output, **fields.options)
                headers = replies.outcome_headers(reply, fields.ignored)
                await connection.respond_json(replies.completion(reply, created), headers)
                return
            writer = EventWriter(connection, fields, created)
            if output is None:
                await writer.relay(self._client.stream(fields.messages, context, **fields.options))
            else:  # JSON can be cleaned and checked only once it is whole.
                await writer.replay(
                    await self._client.chat(fields.messages, context, output=output, **fields.options)
                )

    async def embeddings(self, connection: Connection, caller: Caller) -> None:
        body = await read_json(connection)
        texts, as_base64 = _embedding_input(body)
        context = await self._context(connection, caller, body, embedding=True)
        with WhileConnected(connection):
            result = await self._client.embed(texts, context, dimensions=body.get("dimensions"))
            # msgspec writes bytes as base64.
            vectors = (
                [struct.pack(f"<{len(v)}f", *v) for v in result.vectors] if as_base64 else result.vectors
            )
            tokens = result.usage.input_tokens
            answer = {
                "object": "list",
                "model": result.model_id,
                "data": [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
            await connection.respond_json(answer, replies.outcome_headers(result))

    async def models(self, connection: Connection, caller: Caller) -> None:
        listing = models.listing(caller, await self.snapshot())
        if not (name := connection.path.removeprefix("/v1/models").removeprefix("/")):
            await connection.respond_json({"object": "list", "data": list(listing.values())})
        elif name in listing:
            await connection.respond_json(listing[name])
        else:
            raise models.not_found(name)

    async def snapshot(self) -> Snapshot:
        """With nothing configured, one that has a local Ollama's model if there is any."""
        snapshot = self._registry.snapshot()
        if not snapshot.entries:
            with suppress(ConfigError):
                return await asyncio.to_thread(self._directory.ensure_a_model)
        return snapshot

    async def _context(
        self, connection: Connection, caller: Caller, body: dict[str, Any], embedding: bool = False
    ) -> ExecutionContext:
        user = body.get("user") or body.get("safety_identifier")
        context = models.context_for(body.get("model"), user, caller, await self.snapshot(), embedding)
        context.request_id = connection.request_id
        return context


def _embedding_input(body: dict[str, Any]) -> tuple[list[str], bool]:
    for name, value in body.items():
        if value is not None and name not in _EMBEDDING_FIELDS:
            raise unknown_field(name, _EMBEDDING_FIELDS)
    given, encoding = body.get("input"), body.get("encoding_format")
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_INPUTS:
        raise invalid("input", f"input must be a string, or a list of 1 to {MAX_INPUTS:,} strings.")
    if isinstance(texts[0], int | list):
        raise invalid("input", "input must be text: tokens mean something else to each model.")
    if encoding not in (None, "float", "base64"):
        raise invalid("encoding_format", "encoding_format must be float or base64.")
    return texts, encoding == "base64"
