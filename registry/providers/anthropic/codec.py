"""Anthropic's messages protocol."""

from __future__ import annotations

from msgspec import Struct

from registry.core.messages import Image, Message, Thought, ToolCall
from registry.core.request import ChatRequest
from registry.core.runtime import Target
from registry.providers.anthropic.claude import claude
from registry.providers.anthropic.reply import AnthropicReader
from registry.providers.codec import ListedModel, ModelPage, WireRequest
from registry.providers.common import history
from registry.providers.common.base import JsonCodec, decode_body, page_of
from registry.providers.common.history import Block
from registry.providers.common.schemas import CLAUDE_RULES, ask_for_json, declared

_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_LIST = "/v1/models?limit=1000"


class _Model(Struct):
    id: str


class _Page(Struct):
    data: list[_Model] | None
    has_more: bool = False
    last_id: str | None = None


class AnthropicCodec(JsonCodec):
    """Writes requests for Anthropic's messages API."""

    reader_class = AnthropicReader
    key_header = "x-api-key"
    lists_every_model = False

    def headers(self) -> dict[str, str]:
        return super().headers() | {"anthropic-version": "2023-06-01"}

    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        notes: list[str] = []
        model = claude(target.name)
        body = {"model": target.name, **model.fit(target, request, self.runtime.id, notes)}
        messages = history.without_trailing_space(history.with_tool_ids(request.messages, r"[\w-]{1,64}"))
        if output := request.output:
            if model.schemas and (schema := CLAUDE_RULES.fit(output.schema)):
                body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
            else:
                messages = ask_for_json(messages, output, notes)
        if system := history.system_text(messages):
            body["system"] = system
        body["messages"] = [
            {"role": role, "content": blocks} for role, blocks in history.turns(messages, self._blocks)
        ]
        if request.tools:
            strict_rules = CLAUDE_RULES if model.schemas else None
            body["tools"] = [declared(tool, "input_schema", strict_rules, notes) for tool in request.tools]
            if choice := model.tool_choice(request, notes):
                named = {"type": "tool", "name": choice}
                body["tool_choice"] = {"type": _CHOICES[choice]} if choice in _CHOICES else named
        if stream:
            body["stream"] = True
        return self.chat_request("/v1/messages", body, request.options.max_tokens is not None, notes)

    def _blocks(self, message: Message) -> list[Block]:
        content = [_part(part) for part in history.ordered_parts(message, self.runtime.id)]
        if message.role == "tool":
            result = {"type": "tool_result", "tool_use_id": message.tool_call_id}
            return [{**result, "content": content} if content else result]
        return content

    def accepts_prefill(self, target: Target) -> bool:
        return claude(target.name).prefill

    def list_request(self) -> WireRequest:
        return WireRequest(_LIST, method="GET")

    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage:
        page = decode_body(body, _Page)
        models = [ListedModel(model.id) for model in page.data or ()]
        return page_of(models, f"{_LIST}&after_id=", page.last_id if page.has_more else None)


def _part(part: str | Image | Thought | ToolCall) -> Block:
    if isinstance(part, Thought):
        return _thought(part)
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
    if isinstance(part, str):
        return {"type": "text", "text": part}
    inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
    return {"type": "image", "source": inline if part.data else {"type": "url", "url": part.url}}


def _thought(thought: Thought) -> Block:
    if thought.redacted:
        return {"type": "redacted_thinking", "data": thought.redacted}
    return {"type": "thinking", "thinking": thought.text, "signature": thought.signature}
