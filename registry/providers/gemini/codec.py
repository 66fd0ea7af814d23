"""Google's generateContent protocol."""

from __future__ import annotations

import mimetypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from registry.core.errors import BadRequestError
from registry.core.messages import Document, Image, Message, ToolCall
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.models.families import ModelQuirks, quirks_of
from registry.providers.codec import CountedVectors, ListedModel, ModelPage, WireRequest
from registry.providers.common.base import JsonCodec, checked_vectors, decode_body, page_of
from registry.providers.common.content import Block, ContentRules, parts_to_send, turns
from registry.providers.common.history import HistoryRules
from registry.providers.common.options import OptionProfile
from registry.providers.common.reader import Reader
from registry.providers.common.schemas import (
    ask_for_json,
    may_call_tools,
    note_tool_markers,
    tool_declaration,
)
from registry.providers.common.strict_schemas import GEMINI_RULES, StrictSchemas
from registry.providers.common.wire import FOREIGN_SIGNATURE, CamelCase, encode_json, url_segment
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
    "logprobs": "responseLogprobs",
    "top_logprobs": "logprobs",
    "reasoning_effort": "reasoning_effort",
    "reasoning_budget": "reasoning_budget",
    "store": "store",
}
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192, "high": 24576}
_SMALLEST_BUDGET = 128
"""Of a model that cannot stop thinking."""
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_LIST = "/v1beta/models?pageSize=1000"


class _Model(CamelCase):
    name: str
    supported_generation_methods: tuple[str, ...] = ("generateContent",)


class _Page(CamelCase):
    models: list[_Model]
    next_page_token: str | None = None


class Vector(Struct):
    """One embedding in Google's replies."""

    values: list[float]


class TokenCount(CamelCase):
    """The token count in Google's embedding replies."""

    prompt_token_count: int | None = None


class _Embeddings(CamelCase):
    embeddings: list[Vector]
    usage_metadata: TokenCount | None = None


@lru_cache(maxsize=256)
def _model(name: str) -> ModelQuirks:
    """A name of no known family, such as a tuned model's, is taken for the newest Gemini."""
    return quirks_of(name if "gemini" in name or "gemma" in name else "gemini-latest")


@lru_cache(maxsize=256)
def _profile(name: str, takes_store: bool) -> OptionProfile:
    model = _model(name)
    dropped = model.unsupported if takes_store else (*model.unsupported, "store")
    return OptionProfile(_NAMES, max_stops=5, efforts=model.efforts).without(dropped)


@lru_cache(maxsize=256)
def _rules(maker: str, pdfs: bool) -> HistoryRules:
    content = ContentRules(maker=maker, pdfs=pdfs)
    # Gemini takes a turn that mixes tool results with anything else for its own.
    return HistoryRules(content=content, one_system_message=True, strict_turns=True, user_after_result=False)


class GeminiCodec(JsonCodec):
    """Writes requests for Google's generateContent API."""

    reader_class = GeminiReader
    key_header = "x-goog-api-key"
    sends_call_ids = True
    takes_store = True
    storing_domains = r"generativelanguage\.googleapis\.com"
    passes_pdfs = True

    def model_path(self, target: Target) -> str:
        return f"/v1beta/models/{url_segment(target.name.removeprefix('models/'))}"

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        notes: list[str] = []
        model = _model(target.name)
        config = _profile(target.name, self.takes_store).fit(request, target, notes)
        config.pop("store", None)
        effort, budget = config.pop("reasoning_effort", None), config.pop("reasoning_budget", None)
        if effort or budget is not None:
            config["thinkingConfig"] = _thinking(effort, budget, model, request.options.max_tokens, notes)
        messages = _rules(self.runtime.id, self.takes_documents(target)).fit(request.messages, target, notes)
        if output := request.output:
            schema = None
            if model.system_instruction and (model.formats_with_tools or not may_call_tools(request)):
                config["responseMimeType"] = "application/json"
                schema = StrictSchemas(GEMINI_RULES).fit(output.schema)
            if schema:
                config["responseJsonSchema"] = schema
            else:
                messages = ask_for_json(messages, output, notes)
        body: dict[str, Any] = {"generationConfig": config} if config else {}
        if (first := messages[0]).role == "system":
            if model.system_instruction:
                body["systemInstruction"] = {"parts": [{"text": first.text}]}
            else:
                notes.append("sent the system prompt as user text")
                messages = (Message("user", first.text), *messages)
        body["contents"] = [
            {"role": "user" if role == "user" else "model", "parts": parts}
            for role, parts in turns(messages, lambda message: self._parts(message, model), {})
        ]
        if request.tools:
            body |= _tool_fields(request, notes)
        action = "streamGenerateContent?alt=sse" if stream else "generateContent"
        path = f"{self.model_path(target)}:{action}"
        fixed = self.store_field(target, request) if self.takes_store else None
        return self.chat_request(path, body, "maxOutputTokens" in config, notes, target, fixed=fixed)

    def reader(self, target: Target, request: ChatRequest, stream: bool) -> Reader:
        reader = self.new_reader(GeminiReader, self.runtime.id, target, request, stream)
        reader.tool_names = {_tool_name(tool.name): tool.name for tool in request.tools}
        return reader

    def _parts(self, message: Message, model: ModelQuirks) -> list[Block]:
        if message.role == "tool":
            result = self._named(message.tool_call_id, message.name) | {"response": {"output": message.text}}
            return [{"functionResponse": result}]
        signatures = {thought.tool_call_id: thought.signature for thought in message.thoughts}
        # Of parallel calls, only the first is signed.
        if model.signs_calls and message.tool_calls:
            signatures.setdefault(message.tool_calls[0].id, FOREIGN_SIGNATURE)
        parts: list[Block] = []
        for part in parts_to_send(message):
            if isinstance(part, ToolCall):
                parts.append({"functionCall": self._named(part.id, part.name) | {"args": part.arguments}})
                if signature := signatures.get(part.id):
                    parts[-1]["thoughtSignature"] = signature
            elif isinstance(part, str | Image | Document):
                parts.append(_part(part))
        return parts

    def _named(self, call_id: str, name: str) -> Block:
        return ({"id": call_id} if self.sends_call_ids else {}) | {"name": _tool_name(name)}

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

    def decode_embedding(self, target: Target, body: bytes) -> CountedVectors:
        reply = decode_body(body, _Embeddings)
        tokens = reply.usage_metadata and reply.usage_metadata.prompt_token_count
        return checked_vectors([vector.values for vector in reply.embeddings], tokens or None)


def _thinking(
    effort: str | None, budget: int | None, model: ModelQuirks, cap: int | None, notes: list[str]
) -> Block:
    if budget is not None:
        if effort:
            notes.append("dropped reasoning_effort")
        if not budget and model.efforts and "none" not in model.efforts:
            notes.append(f"changed reasoning_budget from 0 to {_SMALLEST_BUDGET}")
            budget = _SMALLEST_BUDGET
        return {"thinkingBudget": budget, "includeThoughts": budget > 0}
    assert effort
    if model.reasoning_levels:
        return {"thinkingLevel": effort.upper(), "includeThoughts": True}
    budget = _BUDGETS.get(effort, _BUDGETS["high"])
    if cap:
        # Thinking comes out of the cap, and must leave room for an answer.
        budget = min(budget, max(cap // 2, _BUDGETS["minimal"]))
    return {"thinkingBudget": budget, "includeThoughts": budget > 0}


def _tool_name(name: str) -> str:
    """The name as it is offered. Google refuses one that starts with a digit or a dash."""
    return name if name[:1].isalpha() or name[:1] == "_" else f"_{name}"[:64]


def _tool_fields(request: ChatRequest, notes: list[str]) -> Block:
    note_tool_markers(request.tools, notes)
    tools = [tool_declaration(tool, "parametersJsonSchema", None, True, notes) for tool in request.tools]
    for tool in tools:
        if (name := _tool_name(tool["name"])) != tool["name"]:
            notes.append(f"offered the tool {tool['name']} as {name}")
            tool["name"] = name
    fields: Block = {"tools": [{"functionDeclarations": tools}]}
    if choice := request.tool_choice:
        mode = (
            {"mode": _MODES[choice]}
            if choice in _MODES
            else {"mode": "ANY", "allowedFunctionNames": [_tool_name(choice)]}
        )
        fields["toolConfig"] = {"functionCallingConfig": mode}
    return fields


def _part(part: str | Image | Document) -> Block:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, Document) or part.data:
        return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
    media_type = part.media_type or mimetypes.guess_type(part.url.partition("?")[0])[0]
    if not media_type:
        raise BadRequestError(
            "Gemini needs an image's media type, and this URL does not show it. "
            "Give the type, or send the image's bytes."
        )
    return {"fileData": {"mimeType": media_type, "fileUri": part.url}}
