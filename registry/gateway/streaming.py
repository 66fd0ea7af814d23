"""A chat answer as server-sent events."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, cast

from msgspec import json

from registry.client.streams import AsyncStream
from registry.core.messages import ToolCall
from registry.core.reply import ReasoningDelta, Reply, Restart, StreamEvent, TextDelta
from registry.gateway import replies
from registry.gateway.asgi import Connection, Headers
from registry.gateway.chat_request import ChatFields
from registry.gateway.errors import ApiError

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def frame(value: object) -> bytes:
    return b"data: %b\n\n" % json.encode(value)


class EventWriter:
    """Writes one answer to a client as chat completion chunks."""

    def __init__(self, connection: Connection, fields: ChatFields, created: int) -> None:
        self._connection = connection
        self._fields = fields
        self._envelope: dict[str, Any] = {
            "id": f"chatcmpl-{connection.request_id}",
            "object": "chat.completion.chunk",
            "created": created,
        }
        self._tool_calls = 0
        self._has_text = False

    async def relay(self, stream: AsyncStream[Any]) -> None:
        """The 200 waits for the first event, so that a failure before it keeps its own status."""
        connection = self._connection
        async with aclosing(cast("AsyncGenerator[StreamEvent]", stream.events())) as events:
            async for event in events:
                if not connection.started:
                    metadata = stream.metadata
                    headers = replies.selection_headers(connection.request_id, metadata, self._fields.ignored)
                    opening = await self._open(metadata["selectedModelId"], headers)
                    await connection.write(opening + self._event(event))
                elif not isinstance(event, Restart):
                    await connection.write(self._event(event))
                elif self._has_text:
                    message = f"The stream broke off, so its text is incomplete ({event.reason})."
                    raise ApiError(502, "stream_interrupted", message)
                else:  # Only reasoning was sent, so no part of the answer needs taking back.
                    self._envelope["model"] = stream.metadata["selectedModelId"]
        if connection.started:
            await connection.write(self._ending(stream.reply), more=False)
        else:
            await self.replay(stream.reply)

    async def replay(self, reply: Reply[Any]) -> None:
        """Streams an answer that is whole already."""
        opening = await self._open(reply.model_id, replies.outcome_headers(reply, self._fields.ignored))
        deltas = ReasoningDelta(reply.reasoning), TextDelta(replies.content_of(reply))
        events = [*(self._event(each) for each in deltas if each.text), *map(self._event, reply.tool_calls)]
        await self._connection.write(b"".join([opening, *events, self._ending(reply)]), more=False)

    async def _open(self, model_id: str, headers: Headers) -> bytes:
        self._envelope["model"] = model_id
        await self._connection.start(200, [*_HEADERS, *headers])
        return self._chunk({"role": "assistant", "content": ""})

    def _event(self, event: StreamEvent) -> bytes:
        if isinstance(event, TextDelta):
            self._has_text = True
            return self._chunk({"content": event.text})
        if isinstance(event, ReasoningDelta):
            return self._chunk({"reasoning_content": event.text})
        assert isinstance(event, ToolCall)
        self._tool_calls += 1
        return self._chunk({"tool_calls": [{"index": self._tool_calls - 1, **replies.tool_call(event)}]})

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        self._envelope["choices"] = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return frame(self._envelope)

    def _ending(self, reply: Reply[Any]) -> bytes:
        # The headers left before this was known, and recovery may have changed the model since.
        self._envelope["model"] = reply.model_id
        self._envelope["modelreg"] = {
            "source": reply.metadata["modelSelectionSource"],
            "fallback": reply.metadata["modelSelectionFallbackUsed"],
            "adjustments": reply.attempts[-1].adjustments,
            "usage_estimated": reply.usage.estimated,
        }
        ending = self._chunk({}, reply.finish_reason)
        if self._fields.include_usage:
            ending += frame(self._envelope | {"choices": [], "usage": replies.usage(reply.usage)})
        return ending + b"data: [DONE]\n\n"
