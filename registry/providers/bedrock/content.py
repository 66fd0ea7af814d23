"""Writes a fitted conversation and its tools as the blocks of Bedrock's Converse."""

from __future__ import annotations

import re
from collections.abc import Sequence

from registry.core.errors import BadRequestError
from registry.core.messages import CacheMarker, Document, Image, Message, Thought, ToolCall
from registry.providers.common.content import Block, inline_data, parts_to_send, turns
from registry.providers.common.portable_schema import Schema

_IMAGE_FORMATS = ("png", "jpeg", "gif", "webp")
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9()\[\]-]+")
_ROOT_KEYS = ("type", "properties", "required", "$defs")


class BlockWriter:
    """Writes the messages of one request, in which no two documents may have the same name."""

    def __init__(self) -> None:
        self._documents = 0

    def messages(self, messages: Sequence[Message]) -> list[Block]:
        return [{"role": role, "content": blocks} for role, blocks in turns(messages, self.blocks, {})]

    def blocks(self, message: Message) -> list[Block]:
        blocks = [self._part(part) for part in parts_to_send(message)]
        if message.role == "tool":
            content = [block for block in blocks if "cachePoint" not in block] or [{"text": "(empty)"}]
            markers = [block for block in blocks if "cachePoint" in block]
            return [{"toolResult": {"toolUseId": message.tool_call_id, "content": content}}, *markers[-1:]]
        # A document is refused without text beside it, and a cache point straight after it.
        fitted: list[Block] = []
        for block in blocks:
            if "cachePoint" in block and "document" in fitted[-1]:
                fitted.append({"text": "."})
            fitted.append(block)
        if message.documents and not any("text" in block for block in fitted):
            fitted.append({"text": "."})
        return fitted

    def _part(self, part: str | Image | Document | Thought | ToolCall | CacheMarker) -> Block:
        if isinstance(part, str):
            return {"text": part}
        if isinstance(part, ToolCall):
            return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments}}
        if isinstance(part, CacheMarker):
            return cache_point(part)
        if isinstance(part, Thought):
            signed = {"reasoningText": {"text": part.text, "signature": part.signature}}
            return {"reasoningContent": {"redactedContent": part.redacted} if part.redacted else signed}
        if isinstance(part, Document):
            self._documents += 1
            name = f"{_NOT_IN_A_NAME.sub(' ', part.name)[:100].strip() or 'document'} ({self._documents})"
            return {"document": {"format": "pdf", "name": name, "source": {"bytes": part.data}}}
        data, kind = inline_data(part, "Bedrock"), part.media_type.lower().removeprefix("image/")
        if kind not in _IMAGE_FORMATS:
            raise BadRequestError(f"Bedrock takes only these images: {', '.join(_IMAGE_FORMATS)}.")
        return {"image": {"format": kind, "source": {"bytes": data}}}


def cache_point(marker: CacheMarker) -> Block:
    return {"cachePoint": {"type": "default"} | ({"ttl": marker.ttl} if marker.ttl else {})}


def tool_config(tools: Sequence[tuple[Schema, CacheMarker | None]], choice: str | None, bare: bool) -> Block:
    """`bare`: the model takes nothing but the keys of its arguments at the top of a schema."""
    entries = []
    for tool, marker in tools:
        spec = dict(tool)
        schema = spec.pop("input_schema")
        if bare:
            if isinstance(said := schema.get("description"), str) and said:
                spec["description"] = "\n".join(dict.fromkeys([spec.get("description", said), said]))
            schema = {key: schema[key] for key in _ROOT_KEYS if key in schema}
        entries.append({"toolSpec": spec | {"inputSchema": {"json": schema}}})
        if marker:
            entries.append(cache_point(marker))
    config: Block = {"tools": entries}
    if choice not in (None, "auto"):
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    return config
