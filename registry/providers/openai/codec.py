"""OpenAI's protocols: chat completions, which most other servers speak too, and the Responses API."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

from msgspec import Struct, convert

from registry.core.descriptors import NO_OPTIONS
from registry.core.errors import ServerError
from registry.core.messages import Message
from registry.core.request import ChatRequest, OutputSpec
from registry.core.runtime import Runtime, Target
from registry.core.tokens import has_pdf
from registry.models.families import find_quirk, quirks_of
from registry.providers.codec import CountedVectors, ListedModel, ModelPage, WireRequest
from registry.providers.common.base import JsonCodec, checked_vectors, decode_body
from registry.providers.common.cache_markers import with_allowed_markers
from registry.providers.common.content import Block
from registry.providers.common.grammar_schema import for_grammar
from registry.providers.common.history import is_plain
from registry.providers.common.portable_schema import portable
from registry.providers.common.reader import Reader
from registry.providers.common.schemas import (
    ask_for_json,
    chosen_tools,
    forces_tool,
    may_call_tools,
    note_tool_markers,
    schema_name,
    tool_declaration,
)
from registry.providers.common.strict_schemas import CLAUDE_RULES, OPENAI_RULES, StrictSchemas
from registry.providers.common.wire import encode_json
from registry.providers.openai.chat_messages import MessageWriter
from registry.providers.openai.openrouter import ReasoningDetails, StatedCost, plugins_field, provider_field
from registry.providers.openai.quirks import Quirks
from registry.providers.openai.reply import OpenAIReader
from registry.providers.openai.served_model import MODES, SMALLEST_RESPONSES_LIMIT, ServedModel

_WITH_USAGE = {"include_usage": True}
_CHOICES = frozenset({"anyOf", "oneOf", "allOf", "not", "enum"})
"""No answer's schema may have one of these at its top."""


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


class _Tokens(StatedCost):
    prompt_tokens: int | None = None


class _Embeddings(Struct):
    data: list[_Vector]
    usage: _Tokens | None = None


class OpenAICodec(JsonCodec):
    """Writes requests for chat completions, the Responses API and embeddings."""

    reader_class: ClassVar[type[OpenAIReader]] = OpenAIReader
    raw_models = True
    imitated_by_ollama = True
    storing_domains = r"api\.openai\.com|(openai|cognitiveservices|services\.ai)\.azure\.(com|us)"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._quirks = quirks = self.quirks()
        self._served_model = lru_cache(maxsize=256)(partial(ServedModel, runtime, quirks))
        self.lists_every_model = quirks.lists_every_model
        self._is_openrouter = runtime.provider.name == "openrouter" or self.is_at(r"openrouter\.ai")
        self.takes_max_price = self._is_openrouter
        # No token is shorter than a byte.
        self.embedding_batch_bytes = quirks.embedding_tokens or self.embedding_batch_bytes

    def quirks(self) -> Quirks:
        return convert(dict(self.runtime.provider.quirks), Quirks)

    def path(self, operation: str, model: str | None) -> str:
        return operation

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        served = self._served_model(target.name, self._uses_responses(target, request))
        notes: list[str] = []
        body: dict[str, Any] = {"model": target.name}
        if request.options is not NO_OPTIONS:
            body |= served.option_profile(target, request.options.reasoning_effort).fit(
                request, target, notes
            )
            off = served.model.thinking_off
            if off and self._quirks.thinking_switch and body.get("reasoning_effort") == "none":
                del body["reasoning_effort"]
                body["thinking"] = {"type": off}

        messages: Sequence[Message] = request.messages
        form = None
        if is_mixed := not is_plain(messages):
            rules = served.history_rules(self.takes_documents(target))
            messages = rules.fit(messages, target, notes)
            if served.cache_control:
                _, messages = with_allowed_markers((), messages, rules.content.cache_ttls, notes)
        if output := request.output:
            form = _response_format(request, output, served, notes)
            # A self-hosted model never reads the grammar, and so would miss the fields' descriptions.
            if not form or form["type"] == "json_object" or served.grammars:
                messages = ask_for_json(messages, output, notes)
        tools: list[Block] = []
        choice = None
        if request.tools:
            tools, choice = _tools_and_choice(request, served, self._may_think(target, request, body), notes)

        if served.responses:
            from registry.providers.openai.responses import responses_body

            body = responses_body(body, messages, tools, choice, form, served.model, target)
        else:
            may_hold_reasoning = served.returns_call_reasoning and (is_mixed or request.tools)
            back = served.reasoning_field(request, messages) if may_hold_reasoning else ""
            body["messages"] = [*map(MessageWriter(served, back).write, messages)]
            if tools or form:
                body |= _chat_fields(tools, choice, form)
            if stream and self._quirks.stream_usage:
                body["stream_options"] = _WITH_USAGE
        if stream:
            body["stream"] = True
        path = self.path("/responses" if served.responses else "/chat/completions", target.name)
        fixed: Block = {}
        if (self._may_store or "store" in body) and "store" not in self._quirks.unsupported:
            fixed |= self.store_field(target, request)
        if self._is_openrouter:
            extra = self.extra_body(target)
            fixed |= provider_field(extra, target.max_price) | plugins_field(extra, has_pdf(request))
        return self.chat_request(path, body, request.options.max_tokens is not None, notes, target, 0, fixed)

    def reader(self, target: Target, request: ChatRequest, stream: bool) -> Reader:
        served = self._served_model(target.name, self._uses_responses(target, request))
        if served.responses:
            from registry.providers.openai.responses_reply import ResponsesReader

            responses = self.new_reader(ResponsesReader, served.maker, target, request, stream)
            responses.is_openrouter = self._is_openrouter
            return responses
        reader = self.new_reader(self.reader_class, served.maker, target, request, stream)
        reader.is_openrouter, reader.keeps_reasoning = self._is_openrouter, served.returns_call_reasoning
        if request.tools:
            reader.keeps_all_reasoning = served.returns_reasoning
            if self._quirks.returns_reasoning_details:
                reader.details = ReasoningDetails(served.maker)
        return reader

    def takes_documents(self, target: Target) -> bool:
        if (stated := target.capabilities.documents) is not None:
            return stated
        # Mistral reads a PDF for any of its models, and OpenRouter says which of its models can't.
        for_any_model = not self._quirks.openai_models
        return bool(self._quirks.pdf_part) and (for_any_model or quirks_of(target.name).documents)

    def caps_reasoning(self, target: Target) -> bool:
        return self._self_hosted or quirks_of(target.name).caps_reasoning

    def _uses_responses(self, target: Target, request: ChatRequest) -> bool:
        if stated := target.api or self.runtime.api:
            return stated == "responses"
        api, options = self._quirks.openai_models and quirks_of(target.name).api, request.options
        if api == "responses_for_reasoning_tools":
            return bool(request.tools) and options.reasoning_effort not in (None, "none")
        if api == "responses":
            too_short = options.max_tokens is not None and options.max_tokens < SMALLEST_RESPONSES_LIMIT
            return bool(request.tools) or not too_short
        return api == "responses_only"

    def _may_think(self, target: Target, request: ChatRequest, body: Block) -> bool:
        """True if the model may reason. `extra-body` wins over the options, as it does on the wire."""
        thinking = {**body, **self.runtime.extra_body, **target.extra_body}.get("thinking")
        if thinking == {"type": "disabled"}:
            return False
        return bool(thinking or request.options.reasoning_effort or quirks_of(target.name).reasons_by_default)

    def list_request(self) -> WireRequest:
        return WireRequest(self.path("/models", None), method="GET")

    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage:
        bare = body.lstrip().startswith(b"[")
        models = decode_body(body, list[_Model]) if bare else decode_body(body, _Models).data or []
        return ModelPage([ListedModel(m.id, not find_quirk(m.id, "chats")) for m in models])

    def is_listed(self, name: str, listed: frozenset[str]) -> bool:
        return name in listed or f"{name}:latest" in listed or f"models/{name}" in listed

    def encode_embedding(self, target: Target, texts: Sequence[str], dimensions: int | None) -> WireRequest:
        if not self._quirks.embeddings:
            return super().encode_embedding(target, texts, dimensions)
        body: dict[str, Any] = {"model": target.name, "input": list(texts)}
        if dimensions:
            body[self._quirks.dimensions_name] = dimensions
        if self._is_openrouter:
            body |= provider_field(self.extra_body(target), target.max_price)
        return WireRequest(self.path("/embeddings", target.name), encode_json(body))

    def decode_embedding(self, target: Target, body: bytes) -> CountedVectors:
        reply = decode_body(body, _Embeddings)
        places = [place if item.index is None else item.index for place, item in enumerate(reply.data)]
        if sorted(places) != list(range(len(places))):
            raise ServerError("The reply's embeddings are not numbered one for each text.")
        by_place, usage = dict(zip(places, reply.data, strict=True)), reply.usage or _Tokens()
        vectors = [by_place[place].values() for place in range(len(places))]
        return checked_vectors(vectors, usage.prompt_tokens, usage.nanos(self._is_openrouter))


def _tools_and_choice(
    request: ChatRequest, served: ServedModel, may_think: bool, notes: list[str]
) -> tuple[list[Block], str | None]:
    model, tools, choice = served.model, request.tools, request.tool_choice
    can_force = model.forced_tools and (
        model.forced_tools_while_reasoning or served.grammars or not may_think
    )
    if forces_tool(request) and not can_force:
        notes.append("dropped tool_choice")
        tools, choice = tuple(chosen_tools(request)), None
    elif choice and choice not in MODES and not served.quirks.named_tool_choice:
        notes.append(f"offered only the tool {choice}, and required a call")
        tools, choice = tuple(chosen_tools(request)), "required"
    note_tool_markers(tools, notes)
    strict, inline = _strict_schemas(served), model.inline_references or served.grammars
    rewrite = for_grammar if served.llama_grammars else dict
    return [tool_declaration(tool, "parameters", strict, inline, notes, rewrite) for tool in tools], choice


def _response_format(
    request: ChatRequest, output: OutputSpec, served: ServedModel, notes: list[str]
) -> Block | None:
    if may_call_tools(request) and not served.formats_with_tools:
        return None
    schema = None if output.schema is None else portable(output.schema)
    if schema is not None and (schema.get("type") != "object" or schema.keys() & _CHOICES):
        return None
    if schema is None or not served.schemas:
        return {"type": "json_object"} if served.json_mode else None
    # A self-hosted server compiles any schema to a grammar, with its optional fields left optional.
    fitted = schema if served.grammars else _strict_schemas(served).fit(output.schema)
    if fitted is None:
        if served.model.family == "claude":
            return None
        notes.append("sent the output's schema without strict mode, which would change its meaning")
    sent = for_grammar(fitted or schema) if served.llama_grammars else fitted or schema
    named = {"name": schema_name(output), "schema": sent, "strict": fitted is not None}
    return {"type": "json_schema", "json_schema": named}


def _chat_fields(tools: list[Block], choice: str | None, form: Block | None) -> Block:
    fields: Block = {"response_format": form} if form else {}
    if tools:
        fields["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if choice:
        fields["tool_choice"] = (
            choice if choice in MODES else {"type": "function", "function": {"name": choice}}
        )
    return fields


def _strict_schemas(served: ServedModel) -> StrictSchemas:
    """OpenAI's schema rules, or Claude's where a proxy passes the schema on to it."""
    return StrictSchemas(CLAUDE_RULES if served.model.family == "claude" else OPENAI_RULES)
