"""Writes a fitted conversation as the messages of chat completions."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from registry.core.errors import BadRequestError
from registry.core.messages import CacheMarker, Document, Image, Message, Thought, ToolCall
from registry.providers.common.content import Block, cache_control, data_url, parts_to_send, reasoning_of
from registry.providers.common.wire import FOREIGN_SIGNATURE, encode_json, parse_arguments
from registry.providers.openai.served_model import ServedModel

_FOREIGN_CALL = {"google": {"thought_signature": FOREIGN_SIGNATURE}}


class MessageWriter(Struct, frozen=True):
    """Writes the messages of one request."""

    served: ServedModel
    reasoning_field: str
    """If set, each turn of the assistant has its reasoning under this name."""

    def write(self, message: Message) -> Block:
        role, content = message.role, message.content
        wire: Block = {
            "role": role,
            "content": content if isinstance(content, str) else self._content(message),
        }
        if role == "tool":
            wire["tool_call_id"] = message.tool_call_id
        elif message.name:
            wire["name"] = message.name
        if role != "assistant":
            return wire
        if calls := message.tool_calls:
            wire["content"] = wire["content"] or None
            wire["tool_calls"] = [self._call(call, message) for call in calls]
        if self.reasoning_field:
            wire[self.reasoning_field] = reasoning_of(message)
        if self.served.quirks.returns_reasoning_details and message.thoughts:
            wire["reasoning_details"] = [kept_json(each) for each in message.thoughts]
        return wire

    def _content(self, message: Message) -> str | list[Block]:
        if all(isinstance(part, str | Thought | ToolCall) for part in message.content):
            return message.text
        blocks: list[Block] = []
        for part in parts_to_send(message):
            if isinstance(part, str):
                blocks.append({"type": "text", "text": part})
            elif isinstance(part, Image):
                image = {"url": part.url or data_url(part)} | ({"detail": part.detail} if part.detail else {})
                blocks.append({"type": "image_url", "image_url": image})
            elif isinstance(part, Document):
                blocks.append(self._pdf(part))
            elif isinstance(part, CacheMarker) and blocks:
                blocks[-1] |= cache_control(part) if self.served.cache_control else cache_breakpoint(part)
        return blocks or ""

    def _pdf(self, document: Document) -> Block:
        if self.served.quirks.pdf_part == "document_url":
            return {"type": "document_url", "document_url": data_url(document)}
        return {"type": "file", "file": file_fields(document)}

    def _call(self, call: ToolCall, message: Message) -> Block:
        function = {"name": call.name, "arguments": encode_json(call.arguments).decode()}
        wire: Block = {"id": call.id, "type": "function", "function": function}
        if signed := [each for each in message.thoughts if each.tool_call_id == call.id]:
            wire["extra_content"] = _object(signed[0].signature)
        # Of parallel calls, only the first is signed.
        elif self._signs_calls() and call is message.tool_calls[0]:
            wire["extra_content"] = _FOREIGN_CALL
        return wire

    def _signs_calls(self) -> bool:
        return self.served.model.signs_calls and not self.served.quirks.returns_reasoning_details


def file_fields(document: Document) -> Block:
    """A PDF's data, and a name that ends in `.pdf`, since OpenAI tells the type by that."""
    name = document.name or "document"
    return {
        "filename": name if name.lower().endswith(".pdf") else f"{name}.pdf",
        "file_data": data_url(document),
    }


def cache_breakpoint(marker: CacheMarker) -> Block:
    return {"prompt_cache_breakpoint": {"mode": "explicit"} | ({"ttl": marker.ttl} if marker.ttl else {})}


def kept_json(thought: Thought) -> dict[str, Any]:
    """The block that a reader kept whole in a thought."""
    return _object(thought.redacted)


def _object(text: str) -> dict[str, Any]:
    if not (value := parse_arguments(text)):
        raise BadRequestError("The signed reasoning of an earlier turn is damaged. Leave it out.")
    return value
