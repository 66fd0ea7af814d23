"""Reads the replies of OpenAI's Responses API."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct, structs

from registry.core.errors import ContentFilterError, InvalidOutputError
from registry.core.reply import Completion
from registry.providers.common.assembly import Ending
from registry.providers.common.failures import error_in_success
from registry.providers.common.logprobs import Logprob, token_logprobs
from registry.providers.common.reader import Reader
from registry.providers.common.wire import decoder, fix_surrogates
from registry.providers.openai.openrouter import StatedCost
from registry.providers.openai.reply import NO_DETAILS, TokenDetails


class _Part(Struct, gc=False):
    text: str = ""
    refusal: str = ""
    annotations: list[dict[str, Any]] | None = None
    logprobs: list[Logprob] | None = None


class _Item(Struct, gc=False):
    type: str = ""
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    phase: str | None = None


class _Usage(StatedCost, gc=False):
    input_tokens: int
    output_tokens: int
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    service_tier: str | None = None
    error: Any = None
    error_type: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    output_index: int = 0
    summary_index: int = 0
    delta: Any = None
    logprobs: list[Logprob] | None = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = decoder(_Event)
_RESPONSE = decoder(_Response)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class ResponsesReader(Reader):
    """Reads one response. A stream gives each item in deltas, then whole, and again at its end."""

    endings: ClassVar[Mapping[str, Ending]] = {
        "completed": "stop",
        **dict.fromkeys(("max_output_tokens", "max_tokens", "repetition"), "length"),
        "content_filter": ContentFilterError,
        **dict.fromkeys(("max_messages", "reasoning_deadline_exceeded"), InvalidOutputError),
    }
    is_openrouter = False
    _summary = (-1, 0)
    _commenting = -1
    """The item that is commentary."""
    _commentary: list[str] | None = None
    """Held until the next item shows what it is: text before a call, or reasoning before the answer."""

    def __init__(self, maker: str, turn: int, thinking_expected: bool, think_tag: str = "think") -> None:
        super().__init__(maker, turn, thinking_expected, think_tag)
        self._streamed: set[int] = set()
        """The items whose content has come in deltas."""
        self._ended: set[int] = set()

    def partial(self) -> Completion:
        so_far = super().partial()
        return structs.replace(
            so_far, reasoning=so_far.reasoning + fix_surrogates("".join(self._commentary or ()))
        )

    def read_event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = self.decode(_EVENT, data)
        kind, index = event.type, event.output_index
        if event.error or kind == "error":
            raise error_in_success(data)
        if isinstance(event.delta, str):
            self._read_delta(event, event.delta)
        elif (item := event.item) and kind == "response.output_item.done":
            self._read_item(index, item)
        elif item:
            self._begin_item(index, item)
            if item.type == "function_call":
                self.add_call_fragment(index, item.call_id or "", item.name or "", None)
        elif event.response and kind in _LAST_EVENTS:
            self._read_response(event.response, kind.removeprefix("response."))
            self.done = True

    def read_whole(self, data: bytes) -> bool:
        response = self.decode(_RESPONSE, data)
        if response.output is None and not response.error:
            return False
        self._read_response(response, response.status or "completed")
        return True

    def _read_delta(self, event: _Event, delta: str) -> None:
        index = event.output_index
        match event.type:
            case "response.output_text.delta":
                self._add_message_text(index, delta, event.logprobs)
            case "response.function_call_arguments.delta":
                self.add_call_fragment(index, "", "", delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._add_summary((index, event.summary_index), delta)
            case "response.refusal.delta":
                self.add_refusal(delta)
            case _:
                return
        if delta:
            self._streamed.add(index)

    def _begin_item(self, index: int, item: _Item) -> None:
        if item.phase == "commentary":
            if self._commentary and index != self._commenting:
                self._commentary.append("\n\n")
            self._commenting = index
        elif item.type in ("message", "function_call"):
            self._release_commentary(as_text=item.type == "function_call")

    def _add_message_text(self, index: int, text: str, logprobs: list[Logprob] | None) -> None:
        if index == self._commenting:
            self._commentary = self._commentary or []
            self._commentary.append(text)
            self.progress += len(text)
            return
        self.add_text(text)
        if logprobs:
            self.add_logprobs(token_logprobs(logprobs))

    def _release_commentary(self, as_text: bool) -> None:
        text, self._commentary = "".join(self._commentary or ()), None
        self.progress -= len(text)
        if as_text:
            self.add_text(text)
        else:
            self._add_summary((self._commenting, 0), text)

    def _add_summary(self, place: tuple[int, int], text: str) -> None:
        if text:
            self.add_reasoning(text if place == self._summary or self._summary[0] < 0 else f"\n\n{text}")
            self._summary = place

    def _read_item(self, index: int, item: _Item) -> None:
        self._ended.add(index)
        self._begin_item(index, item)
        is_new = index not in self._streamed
        if item.type == "message":
            for part in item.content or ():
                if is_new:
                    self._add_message_text(index, part.text, part.logprobs)
                    if part.refusal:
                        self.add_refusal(part.refusal)
                self.add_annotations(part.annotations or ())
        elif item.type == "function_call" and is_new:
            self.add_call_fragment(index, item.call_id or "", item.name or "", item.arguments)
        elif item.type == "function_call":
            self.set_call_arguments(index, item.arguments)
        elif item.type == "reasoning":
            for place, part in enumerate((item.summary or item.content or ()) if is_new else ()):
                self._add_summary((index, place), part.text)
            self._keep_reasoning(index, item)

    def _keep_reasoning(self, index: int, item: _Item) -> None:
        """Keeps the item for the next turn: if it is encrypted, or else for a tool loop."""
        if item.encrypted_content:
            content: dict[str, Any] = {"encrypted_content": item.encrypted_content}
        elif item.content and self.request.tools:
            texts = [{"type": "reasoning_text", "text": fix_surrogates(part.text)} for part in item.content]
            content = {"content": texts} | ({"id": item.id} if item.id else {})
        else:
            return
        summary = [{"type": "summary_text", "text": fix_surrogates(part.text)} for part in item.summary or ()]
        self.add_thought(index, redacted=json.dumps({"type": "reasoning", "summary": summary, **content}))

    def _read_response(self, response: _Response, status: str) -> None:
        if not response.error:
            self.end((response.incomplete_details and response.incomplete_details.reason) or status)
            for index, item in enumerate(response.output or ()):
                if index not in self._ended:
                    self._read_item(index, item)
            self._release_commentary(as_text=True)
        if usage := response.usage:
            cache, made = usage.input_tokens_details or NO_DETAILS, usage.output_tokens_details or NO_DETAILS
            self.set_usage(
                usage.input_tokens,
                usage.output_tokens,
                cache.cached_tokens or 0,
                cache.cache_write_tokens or 0,
                made.reasoning_tokens or 0,
                cache.long_lived(),
                response.service_tier,
                usage.nanos(self.is_openrouter),
            )
        if response.error:
            said = {"error": response.error, "error_type": response.error_type}
            raise error_in_success(json.dumps(said).encode())
