"""Google's generateContent protocol."""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from registry.core.errors import BadRequestError
from registry.core.messages import Image, Message
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.providers.codec import ListedModel, ModelPage, WireRequest
from registry.providers.common import history
from registry.providers.common.base import JsonCodec, Vectors, checked_vectors, decode_body, page_of
from registry.providers.common.history import Block
from registry.providers.common.options import PENALTIES, OptionProfile
from registry.providers.common.schemas import GEMINI_RULES, ask_for_json, declared, may_call_tools
from registry.providers.common.wire import encode_json, segment
from registry.providers.gemini.reply import GeminiReader

_NAMES = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "max_tokens": "maxOutputTokens",
    "stop": "stopSequences",
    "seed": "seed",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
    "reasoning_effort": "thinkingConfig",
}
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192, "high": 24576}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_FOREIGN_CALL = "skip_thought_signature_validator"
"""Google's own stand-in for the signature of a call that it did not make."""
_LIST = "/v1beta/models?pageSize=1000"


class _Profile(Struct, frozen=True):
    options: OptionProfile
    modern: bool
    """From Gemini 3 on: thinking has levels, calls are signed, and a schema may stand beside tools."""
    bare: bool
    """Gemma up to 3 takes neither a system instruction nor a response format."""


class _Model(Struct, rename="camel"):
    name: str
    supported_generation_methods: tuple[str, ...] = ("generateContent",)


class _Page(Struct, rename="camel"):
    models: list[_Model]
    next_page_token: str | None = None


class Vector(Struct):
    """One embedding in Google's replies."""

    values: list[float]


class TokenCount(Struct, rename="camel"):
    """The token count in Google's embedding replies."""

    prompt_token_count: int | None = None


class _Embeddings(Struct, rename="camel"):
    embeddings: list[Vector]
    usage_metadata: TokenCount | None = None


@lru_cache(maxsize=256)
def _profile(name: str) -> _Profile:
    found = re.search(r"gemini-(\d(?:\.\d)?)", name)
    bare = re.search(r"gemma-?[1-3]", name) is not None
    version = float(found[1]) if found else 0 if bare else 3
    lowest = "low" if "pro" in name or version >= 3.7 else "minimal"
    efforts = {"none": lowest, "minimal": lowest} if version >= 3 or "pro" in name else {}
    options = OptionProfile(_NAMES, max_stops=5, efforts=efforts)
    return _Profile(
        options.without(PENALTIES if version >= 2.5 else ["reasoning_effort"]), version >= 3, bare
    )


class GeminiCodec(JsonCodec):
    """Writes requests for Google's generateContent API."""

    reader_class = GeminiReader
    key_header = "x-goog-api-key"
    sends_call_ids = True

    def model_path(self, target: Target) -> str:
        return f"/v1beta/models/{segment(target.name.removeprefix('models/'))}"

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        notes: list[str] = []
        profile = _profile(target.name)
        config = profile.options.fit(request.options, target, notes)
        if effort := config.get("thinkingConfig"):
            config["thinkingConfig"] = _thinking(effort, profile, request.options.max_tokens)
        messages = history.with_tool_ids(request.messages, r"[\w-]{1,64}")
        if output := request.output:
            schema = None
            if not profile.bare and (profile.modern or not may_call_tools(request)):
                config["responseMimeType"] = "application/json"
                schema = GEMINI_RULES.fit(output.schema)
            if schema:
                config["responseJsonSchema"] = schema
            else:
                messages = ask_for_json(messages, output, notes)
        body: dict[str, Any] = {"generationConfig": config} if config else {}
        if system := history.system_text(messages):
            if profile.bare:
                notes.append("sent the system prompt as user text")
                messages = (Message("user", system), *messages)
            else:
                body["systemInstruction"] = {"parts": [{"text": system}]}
        body["contents"] = [
            {"role": "user" if role == "user" else "model", "parts": parts}
            for role, parts in history.turns(messages, lambda message: self._parts(message, profile))
        ]
        if request.tools:
            body |= _tool_fields(request, notes)
        action = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return self.chat_request(
            f"{self.model_path(target)}:{action}", body, "maxOutputTokens" in config, notes
        )

    def _parts(self, message: Message, profile: _Profile) -> list[Block]:
        if message.role == "tool":
            result = self._named(message.tool_call_id, message.name) | {"response": {"output": message.text}}
            return [
                {"functionResponse": result},
                *(_part(part) for part in history.parts(message) if not isinstance(part, str)),
            ]
        parts = [_part(part) for part in history.parts(message)]
        signatures = {t.tool_call_id: t.signature for t in history.own_thoughts(message, self.runtime.id)}
        for place, call in enumerate(message.tool_calls):
            parts.append({"functionCall": self._named(call.id, call.name) | {"args": call.arguments}})
            # Of parallel calls, only the first is signed.
            if signature := signatures.get(call.id, _FOREIGN_CALL if profile.modern and not place else ""):
                parts[-1]["thoughtSignature"] = signature
        return parts

    def _named(self, call_id: str, name: str) -> Block:
        return {"id": call_id, "name": name} if self.sends_call_ids else {"name": name}

    def list_request(self) -> WireRequest:
        return WireRequest(_LIST, method="GET")

    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage:
        page = decode_body(body, _Page)
        models = [
            ListedModel(
                model.name.removeprefix("models/"), "generateContent" in model.supported_generation_methods
            )
            for model in page.models
        ]
        return page_of(models, f"{_LIST}&pageToken=", page.next_page_token)

    def is_listed(self, name: str, listed: frozenset[str]) -> bool:
        return name.removeprefix("models/") in listed

    def encode_embedding(self, target: Target, texts: Sequence[str], dimensions: int | None) -> WireRequest:
        common: Block = {"model": f"models/{target.name.removeprefix('models/')}"}
        if dimensions:
            common["outputDimensionality"] = dimensions
        requests = [{**common, "content": {"parts": [{"text": text}]}} for text in texts]
        return WireRequest(
            f"{self.model_path(target)}:batchEmbedContents", encode_json({"requests": requests})
        )

    def decode_embedding(self, target: Target, body: bytes) -> Vectors:
        reply = decode_body(body, _Embeddings)
        tokens = reply.usage_metadata and reply.usage_metadata.prompt_token_count
        return checked_vectors([vector.values for vector in reply.embeddings], tokens or None)


def _thinking(effort: str, profile: _Profile, cap: int | None) -> Block:
    if profile.modern:
        return {"thinkingLevel": effort.upper(), "includeThoughts": True}
    budget = _BUDGETS.get(effort, _BUDGETS["high"])
    if cap:
        # Thinking comes out of the cap, and must leave room for an answer.
        budget = min(budget, max(cap // 2, _BUDGETS["minimal"]))
    return {"thinkingBudget": budget, "includeThoughts": budget > 0}


def _tool_fields(request: ChatRequest, notes: list[str]) -> Block:
    tools = [declared(tool, "parametersJsonSchema", None, notes) for tool in request.tools]
    fields: Block = {"tools": [{"functionDeclarations": tools}]}
    if choice := request.tool_choice:
        mode = (
            {"mode": _MODES[choice]}
            if choice in _MODES
            else {"mode": "ANY", "allowedFunctionNames": [choice]}
        )
        fields["toolConfig"] = {"functionCallingConfig": mode}
    return fields


def _part(part: str | Image) -> Block:
    if isinstance(part, str):
        return {"text": part}
    if part.data:
        return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
    media_type = part.media_type or mimetypes.guess_type(part.url.partition("?")[0])[0]
    if not media_type:
        raise BadRequestError("Gemini needs the media type of an image URL. Give Image(url=, media_type=).")
    return {"fileData": {"mimeType": media_type, "fileUri": part.url}}
