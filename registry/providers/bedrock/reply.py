"""Reads the replies of Bedrock's Converse, whose stream sends the usage after the finish reason."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from registry.core.errors import ContentFilterError, InvalidOutputError
from registry.providers.anthropic.prompt import PromptReader
from registry.providers.bedrock.eventstream import EventStream
from registry.providers.common.assembly import Ending
from registry.providers.common.failures import error_in_success
from registry.providers.common.wire import CamelCase, decoder


class _Reasoning(CamelCase):
    text: str = ""
    signature: str | None = None
    redacted_content: str = ""
    reasoning_text: _Reasoning | None = None


class _ToolUse(CamelCase):
    tool_use_id: str = ""
    name: str = ""
    input: Any = None
    type: str | None = None


class _Cited(CamelCase):
    content: list[_Block] | None = None
    citations: list[dict[str, Any]] | None = None


class _Block(CamelCase):
    text: str | None = None
    tool_use: _ToolUse | None = None
    reasoning_content: _Reasoning | None = None
    citations_content: _Cited | None = None
    citation: dict[str, Any] | None = None


class _BlockEvent(CamelCase):
    content_block_index: int = 0
    start: _Block | None = None
    delta: _Block | None = None


class _CacheWrite(CamelCase):
    ttl: str = ""
    input_tokens: int = 0


class _Tier(CamelCase):
    type: str | None = None


class _Usage(CamelCase):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    cache_details: list[_CacheWrite] | None = None


class _Message(CamelCase):
    content: list[_Block]


class _Output(CamelCase):
    message: _Message | None = None


class _Reply(CamelCase):
    output: _Output | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    service_tier: _Tier | None = None


class _Event(CamelCase):
    content_block_start: _BlockEvent | None = None
    content_block_delta: _BlockEvent | None = None
    message_stop: _Reply | None = None
    metadata: _Reply | None = None
    error: Any = None


_EVENT = decoder(_Event)
_REPLY = decoder(_Reply)


class BedrockReader(PromptReader):
    """Reads one reply of Bedrock's Converse API."""

    framing = EventStream
    endings: ClassVar[Mapping[str, Ending]] = {
        "tool_use": "tool_calls",
        **dict.fromkeys(("guardrail_intervened", "content_filtered", "refusal"), ContentFilterError),
        **dict.fromkeys(("malformed_model_output", "malformed_tool_use"), InvalidOutputError),
        **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    }
    _server_tool_block = -1

    def read_event(self, data: bytes) -> None:
        event = self.decode(_EVENT, data)
        if change := event.content_block_delta or event.content_block_start:
            if block := change.delta or change.start:
                self._read_block(change.content_block_index, block, whole=False)
        elif event.message_stop:
            self.end(event.message_stop.stop_reason or "end_turn")
        elif event.metadata:
            self._read_usage(event.metadata)
            self.done = self.finished
        elif event.error:
            raise error_in_success(data)

    def read_whole(self, data: bytes) -> bool:
        reply = self.decode(_REPLY, data)
        if reply.stop_reason:
            self.end(reply.stop_reason)
        message = reply.output.message if reply.output else None
        for index, block in enumerate(message.content if message else ()):
            self._read_block(index, block, whole=True)
        self._read_usage(reply)
        return message is not None or self._rejection is not None

    def _read_block(self, index: int, block: _Block, whole: bool) -> None:
        if block.text:
            self.add_text(block.text)
        elif reasoning := block.reasoning_content:
            said = reasoning.reasoning_text or reasoning
            self.add_thought(index, said.text, said.signature or "", reasoning.redacted_content)
        elif (call := block.tool_use) and (
            call.type == "server_tool_use" or index == self._server_tool_block
        ):
            # Bedrock runs this one itself, so it is no call for the caller.
            self._server_tool_block = index
        elif call and whole:
            self.add_call(call.tool_use_id, call.name, call.input)
        elif call:
            self.add_call_fragment(index, call.tool_use_id, call.name, call.input)
        elif cited := block.citations_content:
            self.add_text("".join(each.text or "" for each in cited.content or ()))
            self.add_annotations(cited.citations or ())
        elif block.citation:
            self.add_annotations([block.citation])

    def _read_usage(self, reply: _Reply) -> None:
        if usage := reply.usage:
            read, written = usage.cache_read_input_tokens or 0, usage.cache_write_input_tokens or 0
            self.set_usage(
                usage.input_tokens + read + written,
                usage.output_tokens,
                read,
                written,
                long_lived=sum([each.input_tokens for each in usage.cache_details or () if each.ttl == "1h"]),
                service_tier=reply.service_tier.type if reply.service_tier else None,
            )
