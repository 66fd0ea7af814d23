"""Anthropic's messages protocol."""

from __future__ import annotations

from functools import lru_cache

from msgspec import Struct

from registry.core.messages import CacheMarker, Document, Image, Message, Thought, ToolCall
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.providers.anthropic.claude import claude_options, claude_quirks, claude_tool_choice
from registry.providers.anthropic.prompt import FittedPrompt, PromptCodec, fit_prompt
from registry.providers.anthropic.reply import AnthropicReader
from registry.providers.codec import ListedModel, ModelPage, WireRequest
from registry.providers.common.base import decode_body, page_of
from registry.providers.common.content import (
    Block,
    ContentRules,
    cache_control,
    parts_to_send,
    text_of,
    turns,
)
from registry.providers.common.history import HistoryRules

_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_LIST = "/v1/models?limit=1000"


class _Model(Struct):
    id: str


class _Page(Struct):
    data: list[_Model] | None
    has_more: bool = False
    last_id: str | None = None


class AnthropicCodec(PromptCodec):
    """Writes requests for Anthropic's messages API."""

    reader_class = AnthropicReader
    key_header = "x-api-key"
    imitated_by_ollama = True

    def headers(self) -> dict[str, str]:
        return super().headers() | {"anthropic-version": "2023-06-01"}

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        notes: list[str] = []
        prompt = self.prompt(target, request, notes)
        fields, own_limit = claude_options(target, request, prompt.messages, True, notes)
        one_call = fields.pop("parallel_tool_calls", True) is False
        body = {"model": target.name, **fields}
        if prompt.schema:
            body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": prompt.schema}
        if (first := prompt.messages[0]).role == "system":
            body["system"] = first.content if isinstance(first.content, str) else _blocks(first)
        sent = turns(prompt.messages, _blocks, {"type": "text"})
        body["messages"] = [{"role": role, "content": blocks} for role, blocks in sent]
        if prompt.tools:
            body["tools"] = [
                tool | cache_control(marker) if marker else tool for tool, marker in prompt.tools
            ]
            choice = claude_tool_choice(claude_quirks(target.name), request, notes)
            if choice or one_call:
                body["tool_choice"] = _tool_choice(choice or "auto", one_call)
        if stream:
            body["stream"] = True
        capped = request.options.max_tokens is not None
        return self.chat_request("/v1/messages", body, capped, notes, target, own_limit)

    def prompt(self, target: Target, request: ChatRequest, notes: list[str]) -> FittedPrompt:
        model = claude_quirks(target.name)
        rules = _rules(self.runtime.id, target.name, self.takes_documents(target))
        return fit_prompt(target, request, model, rules, model.schemas, notes)

    def list_request(self) -> WireRequest:
        return WireRequest(_LIST, method="GET")

    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage:
        page = decode_body(body, _Page)
        models = [ListedModel(model.id) for model in page.data or ()]
        return page_of(models, f"{_LIST}&after_id=", page.last_id if page.has_more else None)


@lru_cache(maxsize=256)
def _rules(maker: str, name: str, pdfs: bool) -> HistoryRules:
    model = claude_quirks(name)
    is_claude = model.family == "claude"
    content = ContentRules(
        maker=maker,
        bound=model.binds_thinking,
        pdfs=pdfs,
        text_documents=is_claude,
        media_in_results=True,
        cache_ttls=("5m", "1h"),
    )
    rules = HistoryRules(content=content, one_system_message=True, strict_turns=True, prefill=not is_claude)
    return rules.for_model(model)


def _tool_choice(choice: str, one_call: bool) -> Block:
    wire: Block = {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}
    return wire | {"disable_parallel_tool_use": True} if one_call and choice != "none" else wire


def _blocks(message: Message) -> list[Block]:
    blocks: list[Block] = []
    result: Block = {"type": "tool_result", "tool_use_id": message.tool_call_id}
    for part in parts_to_send(message):
        if isinstance(part, CacheMarker):
            (result if message.role == "tool" else blocks[-1]).update(cache_control(part))
        else:
            blocks.append(_part(part))
    if message.role != "tool":
        return blocks
    return [result | {"content": blocks} if blocks else result]


def _part(part: str | Image | Document | Thought | ToolCall) -> Block:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
    if isinstance(part, Thought):
        if part.redacted:
            return {"type": "redacted_thinking", "data": part.redacted}
        return {"type": "thinking", "thinking": part.text, "signature": part.signature}
    inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
    if isinstance(part, Document):
        source = (
            {"type": "text", "media_type": "text/plain", "data": text_of(part)} if part.is_text else inline
        )
        return {"type": "document", "source": source} | ({"title": part.name[:500]} if part.name else {})
    return {"type": "image", "source": inline if part.data else {"type": "url", "url": part.url}}
