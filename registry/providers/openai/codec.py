"""OpenAI's chat completions protocol, which most other servers speak too."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct, convert

from registry.core.errors import ServerError
from registry.core.messages import Image, Message
from registry.core.request import ChatRequest, OutputSpec
from registry.core.runtime import Runtime, Target
from registry.providers.codec import ListedModel, ModelPage, WireRequest
from registry.providers.common.base import JsonCodec, Vectors, checked_vectors, decode_body
from registry.providers.common.history import own_reasoning, parts, text_only, with_tool_ids
from registry.providers.common.reader import Reader
from registry.providers.common.schemas import (
    OPENAI_RULES,
    ask_for_json,
    declared,
    may_call_tools,
    schema_name,
)
from registry.providers.common.wire import encode_json
from registry.providers.openai.profiles import Profile, Quirks, profile_of, reasons_without_cap
from registry.providers.openai.reasoning_details import ReasoningDetails, returned_details
from registry.providers.openai.reply import OpenAIReader

_NOT_FOR_CHAT = "embed|whisper|tts|dall-e|moderation|transcribe|rerank|gpt-image|sora"
_WITH_USAGE = {"include_usage": True}


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model] | None


class _Vector(Struct):
    embedding: list[float] | bytes
    index: int | None = None

    def values(self) -> list[float]:
        if isinstance(self.embedding, list):
            return self.embedding
        if len(self.embedding) % 4:
            raise ServerError("An embedding in the reply is cut short.")
        return [value for (value,) in struct.iter_unpack("<f", self.embedding)]


class _Tokens(Struct):
    prompt_tokens: int | None = None


class _Embeddings(Struct):
    data: list[_Vector]
    usage: _Tokens | None = None


class OpenAICodec(JsonCodec):
    """Writes requests for chat completions and embeddings."""

    reader_class = OpenAIReader
    raw_models = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._quirks = quirks = self.quirks()
        self._profile = lru_cache(maxsize=256)(partial(profile_of, quirks, self._self_hosted))
        self._tool_id = r"[a-zA-Z0-9]{9}" if quirks.short_tool_ids else r"[\w.:-]{1,40}"
        self.lists_every_model = quirks.lists_every_model
        # No token is shorter than a byte.
        self.embedding_batch_bytes = quirks.embedding_tokens or self.embedding_batch_bytes

    def quirks(self) -> Quirks:
        return convert(dict(self.runtime.provider.quirks), Quirks)

    def path(self, operation: str, model: str | None) -> str:
        return operation

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        options = request.options
        profile = self._profile(
            target.name,
            target.capabilities.reasoning,
            options.reasoning_effort,
            "max_tokens" in target.rejected_options,
        )
        notes: list[str] = []
        body: dict[str, Any] = {"model": target.name, **profile.options.fit(options, target, notes)}
        messages = with_tool_ids(request.messages, self._tool_id)
        if output := request.output:
            if form := self._response_format(request, output, profile):
                body["response_format"] = form
            # A self-hosted model never reads the grammar, and so would miss the fields' descriptions.
            if not form or form["type"] == "json_object" or self.runtime.provider.self_hosted:
                messages = ask_for_json(messages, output, notes)
        body["messages"] = [self._message(message, target) for message in messages]
        if request.tools:
            body["tools"] = [
                {"type": "function", "function": declared(tool, "parameters", OPENAI_RULES, notes)}
                for tool in request.tools
            ]
            if choice := request.tool_choice:
                named = choice not in ("auto", "none", "required")
                body["tool_choice"] = {"type": "function", "function": {"name": choice}} if named else choice
        if stream:
            body["stream"] = True
            if self._quirks.stream_usage:
                body["stream_options"] = _WITH_USAGE
        path = self.path("/chat/completions", target.name)
        return self.chat_request(path, body, options.max_tokens is not None, notes)

    def reader(self, target: Target, request: ChatRequest, stream: bool) -> Reader:
        reader = super().reader(target, request, stream)
        assert isinstance(reader, OpenAIReader)
        reader.keeps_reasoning, reader.request = self._quirks.returns_reasoning, request
        if request.tools and self._quirks.returns_reasoning_details:
            reader.details = ReasoningDetails(self._maker_of_details(target))
        return reader

    def _maker_of_details(self, target: Target) -> str:
        """One runtime fronts many vendors, and each takes only its own signatures."""
        return f"{self.runtime.id} {target.name}"

    def _message(self, message: Message, target: Target) -> dict[str, Any]:
        role, content = message.role, message.content
        wire: dict[str, Any] = {"role": role, "content": content}
        if not isinstance(content, str):
            with_images = role == "user" and message.images
            wire["content"] = [_part(part) for part in parts(message)] if with_images else text_only(message)
        if role == "tool":
            wire["tool_call_id"] = message.tool_call_id
        elif message.name:
            wire["name"] = message.name
        if message.tool_calls:
            wire["content"] = wire["content"] or None
            wire["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": encode_json(call.arguments).decode()},
                }
                for call in message.tool_calls
            ]
            if self._quirks.returns_reasoning:
                wire["reasoning_content"] = own_reasoning(message, self.runtime.id)
            if self._quirks.returns_reasoning_details and (
                details := returned_details(message, self._maker_of_details(target))
            ):
                wire["reasoning_details"] = details
        return wire

    def _response_format(
        self, request: ChatRequest, output: OutputSpec, profile: Profile
    ) -> dict[str, Any] | None:
        if may_call_tools(request) and not profile.formats_with_tools:
            return None
        schema = output.schema
        if schema is not None and schema.get("type") != "object" and "$ref" not in schema:
            return None
        if schema is None or not profile.schemas:
            return {"type": "json_object"} if profile.json_mode else None
        # A self-hosted server compiles any schema to a grammar, with its optional fields left optional.
        fitted = schema if self.runtime.provider.self_hosted else OPENAI_RULES.fit(schema)
        return {
            "type": "json_schema",
            "json_schema": {
                "name": schema_name(output),
                "schema": fitted or schema,
                "strict": fitted is not None,
            },
        }

    def caps_reasoning(self, target: Target) -> bool:
        return self._self_hosted or not reasons_without_cap(target.name)

    def list_request(self) -> WireRequest:
        return WireRequest(self.path("/models", None), method="GET")

    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage:
        bare = body.lstrip().startswith(b"[")
        models = decode_body(body, list[_Model]) if bare else decode_body(body, _Models).data or []
        return ModelPage([ListedModel(m.id, not re.search(_NOT_FOR_CHAT, m.id.lower())) for m in models])

    def is_listed(self, name: str, listed: frozenset[str]) -> bool:
        return name in listed or f"{name}:latest" in listed or f"models/{name}" in listed

    def encode_embedding(self, target: Target, texts: Sequence[str], dimensions: int | None) -> WireRequest:
        if not self._quirks.embeddings:
            return super().encode_embedding(target, texts, dimensions)
        body: dict[str, Any] = {"model": target.name, "input": list(texts)}
        if dimensions:
            body[self._quirks.dimensions_name] = dimensions
        return WireRequest(self.path("/embeddings", target.name), encode_json(body))

    def decode_embedding(self, target: Target, body: bytes) -> Vectors:
        reply = decode_body(body, _Embeddings)
        by_place = {
            place if item.index is None else item.index: item.values()
            for place, item in enumerate(reply.data)
        }
        places = range(len(reply.data))
        if by_place.keys() != set(places):
            raise ServerError("The reply's embeddings are not numbered one for each text.")
        tokens = reply.usage.prompt_tokens if reply.usage else None
        return checked_vectors([by_place[place] for place in places], tokens)


def _part(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    image = {"url": part.url or f"data:{part.media_type};base64,{part.data}"}
    if part.detail:
        image["detail"] = part.detail
    return {"type": "image_url", "image_url": image}
