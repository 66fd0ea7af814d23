"""OpenAI's protocols: chat completions, which most other servers speak too, and the Responses API."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct, convert

from registry.core.messages import Message
from registry.core.request import ChatRequest
from registry.core.runtime import Runtime, Target
from registry.providers.codec import ListedModel, ModelPage, WireRequest
from registry.providers.common.base import JsonCodec, Vectors, decode_body
from registry.providers.common.cache_markers import with_allowed_markers
from registry.providers.common.content import Block, ContentRules
from registry.providers.common.history import SHORT_TOOL_ID, HistoryRules
from registry.providers.common.reader import Reader
from registry.providers.common.schemas import ask_for_json
from registry.providers.common.wire import encode_json
from registry.providers.model_quirks import quirks_of
from registry.providers.openai.chat_messages import MessageWriter
from registry.providers.openai.embeddings import read_embeddings
from registry.providers.openai.profiles import SMALLEST_RESPONSES_LIMIT, Quirks, model_at, profile_of
from registry.providers.openai.reasoning_details import ReasoningDetails
from registry.providers.openai.reply import OpenAIReader
from registry.providers.openai.tools_and_formats import chat_fields, response_format, tools_and_choice

_NOT_FOR_CHAT = "embed|whisper|tts|dall-e|moderation|transcribe|rerank|gpt-image|sora"
_WITH_USAGE = {"include_usage": True}


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model] | None


class OpenAICodec(JsonCodec):
    """Writes requests for chat completions, the Responses API and embeddings."""

    reader_class = OpenAIReader
    raw_models = True
    imitated_by_ollama = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._quirks = quirks = self.quirks()
        self._profile = lru_cache(maxsize=256)(
            partial(profile_of, quirks, self._self_hosted, runtime.provider.self_hosted)
        )
        self._history_rules = lru_cache(maxsize=256)(self._rules_of)
        self._maker = lru_cache(maxsize=256)(self._maker_of)
        self._writer = lru_cache(maxsize=256)(self._writer_of)
        self.lists_every_model = quirks.lists_every_model
        # No token is shorter than a byte.
        self.embedding_batch_bytes = quirks.embedding_tokens or self.embedding_batch_bytes

    def quirks(self) -> Quirks:
        return convert(dict(self.runtime.provider.quirks), Quirks)

    def path(self, operation: str, model: str | None) -> str:
        return operation

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        options, responses = request.options, self._uses_responses(target, request)
        profile = self._profile(
            target.name,
            target.capabilities.reasoning,
            options.reasoning_effort,
            "max_tokens" in target.rejected_options,
            responses,
        )
        notes: list[str] = []
        body: dict[str, Any] = {"model": target.name, **profile.options.fit(request, target, notes)}
        rules = self._history_rules(target.name, self.takes_documents(target), responses)
        messages, form = rules.fit(request.messages, target, notes), None
        if self._takes_cache_control(target.name):
            _, messages = with_allowed_markers((), messages, rules.content.cache_ttls, notes)
        if output := request.output:
            form = response_format(request, output, profile, notes)
            # A self-hosted model never reads the grammar, and so would miss the fields' descriptions.
            if not form or form["type"] == "json_object" or profile.grammars:
                messages = ask_for_json(messages, output, notes)
        if profile.thinking_off and body.get("reasoning_effort") == "none":
            del body["reasoning_effort"]
            body["thinking"] = {"type": profile.thinking_off}
        tools: list[Block] = []
        choice = None
        if request.tools:
            thinking = {**body, **self.runtime.extra_body, **target.extra_body}.get("thinking")
            may_think = bool(thinking or options.reasoning_effort or profile.model.reasons_by_default)
            may_think = may_think and thinking != {"type": "disabled"}
            tools, choice = tools_and_choice(request, profile, may_think, notes)
        if responses:
            from registry.providers.openai.responses import responses_body

            reasons = profile.model.reasoning_levels or (
                profile.model.family != "gpt" and target.capabilities.reasoning is not False
            )
            body = responses_body(body, messages, tools, choice, form, reasons, profile.model.phases)
        else:
            writer = self._writer(target.name, self._sends_reasoning(target.name, request, messages))
            body["messages"] = [*map(writer.write, messages)]
            body |= chat_fields(tools, choice, form)
            if stream and self._quirks.stream_usage:
                body["stream_options"] = _WITH_USAGE
        if stream:
            body["stream"] = True
        path = self.path("/responses" if responses else "/chat/completions", target.name)
        return self.chat_request(path, body, options.max_tokens is not None, notes, target)

    def reader(self, target: Target, request: ChatRequest, stream: bool) -> Reader:
        if self._uses_responses(target, request):
            from registry.providers.openai.responses_reply import ResponsesReader

            return self.new_reader(ResponsesReader, self._maker(target.name, True), target, request, stream)
        maker = self._maker(target.name, False)
        reader = self.new_reader(self.reader_class, maker, target, request, stream)
        assert isinstance(reader, OpenAIReader)
        reader.request = request
        reader.keeps_reasoning = self._returns_reasoning(target.name)
        if request.tools:
            reader.keeps_all_reasoning = reader.keeps_reasoning
            if self._quirks.returns_reasoning_details:
                reader.details = ReasoningDetails(maker)
        return reader

    def takes_documents(self, target: Target) -> bool:
        if (stated := target.capabilities.documents) is not None:
            return stated
        # OpenRouter and Mistral read a PDF for any of their models.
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

    def _maker_of(self, name: str, responses: bool) -> str:
        """One runtime may front many models, and each takes only its own signatures."""
        if responses:
            return f"{self.runtime.id} {name} responses"
        signs = self._quirks.returns_reasoning_details or not self._returns_reasoning(name)
        return f"{self.runtime.id} {name}" if signs else self.runtime.id

    def _returns_reasoning(self, name: str) -> bool:
        stated = self._quirks.returns_reasoning
        return quirks_of(name).returns_reasoning if stated is None else stated

    def _sends_reasoning(self, name: str, request: ChatRequest, messages: Sequence[Message]) -> bool:
        if not self._returns_reasoning(name):
            return False
        if self._quirks.returns_reasoning or quirks_of(name).requires_reasoning:
            return bool(request.tools) or any(message.tool_calls for message in messages)
        return any(message.thoughts for message in messages)

    def _takes_cache_control(self, name: str) -> bool:
        """A proxy that serves Claude passes Anthropic's markers on."""
        quirks = self._quirks
        return quirks.cache_control or (quirks.openai_models and quirks_of(name).family == "claude")

    def _rules_of(self, name: str, pdfs: bool, responses: bool) -> HistoryRules:
        quirks, model = self._quirks, model_at(self._quirks, name)
        as_anthropic = not responses and self._takes_cache_control(name)
        ttls = model.cache_ttls[: 2 if responses else 1] if model.family == "gpt" else ()
        content = ContentRules(
            maker=self._maker(name, responses),
            pdfs=pdfs,
            media_in_results=responses,
            image_detail=True,
            names=quirks.message_names and not responses,
            cache_ttls=("5m", "1h") if as_anthropic else ttls,
            assistant_markers=as_anthropic,
        )
        tool_id = r"[\w-]{1,40}" if model.family == "claude" else r"[\w.:-]{1,40}"
        rules = HistoryRules(
            content=content,
            tool_id=SHORT_TOOL_ID if quirks.short_tool_ids else tool_id,
            # Such a server's name for a model may be any alias, and many chat templates take only one.
            one_system_message=self.runtime.provider.self_hosted,
            strict_turns=quirks.strict_turns,
            prefill=quirks.strict_turns and not (model.thinking_template or model.strict_turns),
        )
        return rules.for_model(quirks_of(quirks.turns_of)).for_model(model)

    def _writer_of(self, name: str, sends_reasoning: bool) -> MessageWriter:
        details = self._quirks.returns_reasoning_details
        signs_calls = quirks_of(name).signs_calls and not details
        return MessageWriter(
            self._quirks.pdf_part, self._takes_cache_control(name), sends_reasoning, details, signs_calls
        )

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
        return read_embeddings(body)
