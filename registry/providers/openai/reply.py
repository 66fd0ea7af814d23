"""Reads chat completions, as OpenAI and the servers that imitate it write them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from registry.core.errors import ContentFilterError, ContextLengthError, InvalidOutputError, ServerError
from registry.core.messages import Thought
from registry.core.request import ChatRequest
from registry.core.tokens import utf8_length
from registry.providers.common.assembly import Ending
from registry.providers.common.failures import error_in_success
from registry.providers.common.logprobs import Logprob, token_logprobs
from registry.providers.common.reader import Reader
from registry.providers.common.wire import decoder, encode_json
from registry.providers.openai.openrouter import ReasoningDetails, StatedCost
from registry.providers.openai.served_model import AS_REASONING


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Part(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[_Part] | None = None


class _Audio(Struct, gc=False):
    transcript: str | None = None


class _Logprobs(Struct, gc=False):
    content: list[Logprob] | None = None


class _Message(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Any = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    annotations: list[dict[str, Any]] | None = None
    audio: _Audio | None = None


class _Choice(Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    index: int | None = None
    logprobs: _Logprobs | float | list[Any] | None = None
    error: Any = None


class _Lifetimes(Struct, gc=False):
    ttl_12h_tokens: int | None = None


class TokenDetails(Struct, gc=False):
    """What OpenAI reports about input or output tokens."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_tokens_details: _Lifetimes | None = None

    def long_lived(self) -> int:
        return (self.cache_write_tokens_details and self.cache_write_tokens_details.ttl_12h_tokens) or 0


class _Usage(StatedCost, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Chunk | None = None
    error: Any = None
    message: Any = None
    detail: Any = None
    system_fingerprint: Any = None
    service_tier: str | None = None
    citations: Any = None


_CHUNK = decoder(_Chunk)
NO_DETAILS = TokenDetails()
_NO_FUNCTION = _Function()
_CUT_BY_OLLAMA = "Ollama cut the prompt to fit. Point this runtime at Ollama itself, with `provider: ollama`."
_SMALLEST_OLLAMA_WINDOW = 2048


def _was_cut(request: ChatRequest, tokens_read: int) -> bool:
    """A last check, for an Ollama whose own API is out of reach, as behind a proxy.

    It cuts one message to the window, and drops earlier ones. A few dropped turns do not show here.
    """
    size = utf8_length(message.text for message in request.messages)
    fills_a_window = tokens_read >= _SMALLEST_OLLAMA_WINDOW and tokens_read.bit_count() == 1
    return size > _SMALLEST_OLLAMA_WINDOW and tokens_read > 0 and (fills_a_window or tokens_read < size // 8)


class OpenAIReader(Reader):
    """Reads one chat completion."""

    endings: ClassVar[Mapping[str, Ending]] = {
        **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "STOP"), "stop"),
        **dict.fromkeys(("length", "model_length", "max_tokens", "repetition"), "length"),
        **dict.fromkeys(("tool_calls", "function_call"), "tool_calls"),
        **dict.fromkeys(("content_filter", "refusal", "sensitive"), ContentFilterError),
        "malformed_function_call": InvalidOutputError,
    }
    is_openrouter = False
    details: ReasoningDetails | None = None
    _has_choices = False
    _reasoning_suffix: str | None = None
    """For the maker of reasoning that came in a field of its own."""
    _service_tier: str | None = None
    _citations: Any = None

    def read_event(self, data: bytes) -> None:
        if data != b"[DONE]":
            self._read_chunk(data, whole=False)
        elif self._has_choices:
            self.finished = self.done = True
        else:
            raise ServerError("The stream ended without any answer.")

    def read_whole(self, data: bytes) -> bool:
        self._read_chunk(data, whole=True)
        return self._has_choices or self._rejection is not None

    def _leading_thoughts(self, reasoning: str) -> tuple[Thought, ...]:
        if self.details:
            return self.details.thoughts()
        if self._reasoning_suffix is None or not (self.keeps_reasoning and reasoning):
            return ()
        return (Thought(self._maker + self._reasoning_suffix, reasoning),)

    def _read_chunk(self, data: bytes, whole: bool) -> None:
        chunk = self.decode(_CHUNK, data)
        failure = None
        self._service_tier = chunk.service_tier or self._service_tier
        # Perplexity lists its sources beside the choices, and again in each chunk.
        if chunk.citations and chunk.citations != self._citations:
            self._citations = chunk.citations
            self.add_annotations([{"citations": chunk.citations}])
        if chunk.error or (not chunk.choices and (chunk.message or chunk.detail)):
            failure = data
        for choice in chunk.choices or ():
            if choice.error:
                failure = encode_json(choice.error)
            if failure or (choice.index and len(chunk.choices or ()) > 1):
                continue
            if choice.finish_reason:
                self.end(choice.finish_reason)
            if message := (choice.message if whole else choice.delta or self._unstreamed(choice)):
                self._has_choices = True
                self._read_message(message, whole)
            if type(logprobs := choice.logprobs) is _Logprobs and logprobs.content:
                self.add_logprobs(token_logprobs(logprobs.content))
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self._read_usage(usage)
            if chunk.system_fingerprint == "fp_ollama" and _was_cut(self.request, usage.prompt_tokens or 0):
                raise ContextLengthError(_CUT_BY_OLLAMA)
        if failure:
            raise error_in_success(failure)

    def _unstreamed(self, choice: _Choice) -> _Message | None:
        """Some servers send a whole message as their one event; others repeat it after its deltas."""
        return None if self.progress else choice.message

    def _read_message(self, message: _Message, whole: bool) -> None:
        if reasoning := message.reasoning_content or message.reasoning:
            self._reasoning_suffix = "" if message.reasoning_content else AS_REASONING
            self.add_reasoning(reasoning)
        if self.details and isinstance(fragments := message.reasoning_details, list):
            self.progress += sum(self.details.add(each) for each in fragments if isinstance(each, dict))
        if isinstance(content := message.content, str):
            self.add_text(content)
        elif content:
            self._read_parts(content)
        if message.audio and not content:
            self.add_text(message.audio.transcript or "")
        if message.annotations:
            self.add_annotations(message.annotations)
        if message.refusal:
            self.add_refusal(message.refusal)
        for call in message.tool_calls or ():
            function = call.function or _NO_FUNCTION
            # Gemini's signature, which it wants back as it came.
            signature = json.dumps(call.extra_content) if call.extra_content else ""
            fields = str(call.id or ""), function.name or "", function.arguments, signature
            if whole:
                self.add_call(*fields)
            else:
                self.add_call_fragment(call.index, *fields)

    def _read_parts(self, parts: list[_Part]) -> None:
        for part in parts:
            thinking = part.thinking or ""
            self.add_reasoning(
                thinking if isinstance(thinking, str) else "".join(piece.text or "" for piece in thinking)
            )
            self.add_text(part.text or "")
            if part.refusal:
                self.add_refusal(part.refusal)

    def _read_usage(self, usage: _Usage) -> None:
        sent, made = usage.prompt_tokens, usage.completion_tokens
        if sent is None or made is None:
            return
        # Google and xAI count reasoning in the total alone.
        beyond_prompt = (usage.total_tokens or 0) - sent
        cache = usage.prompt_tokens_details or NO_DETAILS
        self.set_usage(
            sent,
            beyond_prompt if beyond_prompt > made else made,
            cache.cached_tokens or usage.prompt_cache_hit_tokens or 0,
            cache.cache_write_tokens or 0,
            (usage.completion_tokens_details or NO_DETAILS).reasoning_tokens or 0,
            cache.long_lived() if cache.cache_write_tokens_details else 0,
            self._service_tier,
            usage.nanos(self.is_openrouter) if self.is_openrouter or usage.cost_in_usd_ticks else None,
        )
        # A proxy for Claude may leave these out of `prompt_tokens`.
        self._tokens_read += (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
