"""Reads Anthropic's messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from registry.core.descriptors import Mergeable
from registry.core.errors import ContentFilterError, InvalidOutputError, ServerError
from registry.providers.anthropic.prompt import PromptReader
from registry.providers.common.assembly import Ending
from registry.providers.common.failures import error_in_success
from registry.providers.common.wire import decoder


class _OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _Lifetimes(Struct, gc=False):
    ephemeral_1h_input_tokens: int | None = None


class _Usage(Mergeable, frozen=True):
    type: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_creation: _Lifetimes | None = None
    output_tokens_details: _OutputDetails | None = None
    iterations: list[_Usage] | None = None
    service_tier: str | None = None
    speed: str | None = None

    def billed(self) -> list[_Usage]:
        """The totals leave out compaction, advisors and a model that declined. The iterations have all."""
        steps = self.iterations or []
        return (
            steps if any(step.type in ("message", "fallback_message") for step in steps) else [self, *steps]
        )


class _StopDetails(Struct, gc=False):
    explanation: str | None = None


class _Piece(Struct, gc=False):
    """A content block, or a delta to a block or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    citations: list[dict[str, Any]] | None = None
    citation: dict[str, Any] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Message(_Piece, gc=False):
    content: list[_Piece] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Piece | None = None
    content_block: _Piece | None = None
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = decoder(_Event)
_MESSAGE = decoder(_Message)


class AnthropicReader(PromptReader):
    """Reads one reply of Anthropic's messages API."""

    endings: ClassVar[Mapping[str, Ending]] = {
        **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
        "tool_use": "tool_calls",
        "refusal": ContentFilterError,
        # A paused turn is half an answer, and asking again would pay for the same half.
        **dict.fromkeys(("schema_enforcement_failed", "pause_turn", "compaction"), InvalidOutputError),
    }
    _counts = _Usage()
    _started = False
    _server_tool_block = -1

    def read_event(self, data: bytes) -> None:
        event = self.decode(_EVENT, data)
        if event.error or event.type == "error":
            raise error_in_success(data)
        if piece := event.delta or event.content_block:
            self._started = True
            self._read_ending(piece)
            self._read_piece(event.index, piece, whole=False)
        elif event.type == "message_stop":
            if not self._started:
                raise ServerError("The stream ended without any answer.")
            self.finished = self.done = True
        if usage := event.usage or (event.message and event.message.usage):
            self._read_usage(usage)

    def read_whole(self, data: bytes) -> bool:
        message = self.decode(_MESSAGE, data)
        if message.error or message.content is None:
            return False
        self._read_ending(message)
        for index, block in enumerate(message.content):
            self._read_piece(index, block, whole=True)
        if message.usage:
            self._read_usage(message.usage)
        return True

    def _read_ending(self, piece: _Piece) -> None:
        if piece.stop_reason:
            self.end(piece.stop_reason, (piece.stop_details and piece.stop_details.explanation) or "")

    def _read_piece(self, index: int, piece: _Piece, whole: bool) -> None:
        if piece.citations or piece.citation:
            self.add_annotations(piece.citations or [piece.citation or {}])
        if piece.text:
            self.add_text(piece.text)
        elif piece.thinking or piece.signature or piece.data:
            self.add_thought(index, piece.thinking or "", piece.signature or "", piece.data or "")
        elif piece.type == "tool_use" and whole:
            self.add_call(piece.id or "", piece.name or "", piece.input)
        elif piece.type == "tool_use":
            self.add_call_fragment(index, piece.id or "", piece.name or "", piece.input or None)
        elif piece.type.endswith("_tool_use"):
            # Anthropic runs this one itself, so its input is no call for the caller.
            self._server_tool_block = index
        elif piece.partial_json and index != self._server_tool_block:
            self.add_call_fragment(index, "", "", piece.partial_json)

    def _read_usage(self, newer: _Usage) -> None:
        counts = self._counts = self._counts.merged(newer)
        if counts.input_tokens is None or counts.output_tokens is None:
            return
        sent = made = read = written = long_lived = 0
        for step in counts.billed():
            sent += step.input_tokens or 0
            made += step.output_tokens or 0
            read += step.cache_read_input_tokens or 0
            written += step.cache_creation_input_tokens or 0
            long_lived += (step.cache_creation and step.cache_creation.ephemeral_1h_input_tokens) or 0
        thinking = (counts.output_tokens_details and counts.output_tokens_details.thinking_tokens) or 0
        tier = "fast" if counts.speed == "fast" else counts.service_tier
        self.set_usage(sent + read + written, made, read, written, thinking, long_lived, tier)
