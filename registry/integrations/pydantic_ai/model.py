"""The model itself, and its replies in pydantic-ai's form."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse, check_allow_model_requests
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from registry.client.streams import AsyncStream
from registry.core.blocks import read_context
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError, RegistryError
from registry.core.messages import Message
from registry.core.reply import ReasoningDelta, Reply, StreamEvent, TextDelta, ToolCallDelta
from registry.integrations.answers import StreamRelay, details
from registry.integrations.errors import also_raising
from registry.integrations.protection import remember_tool_calls, written_mark
from registry.integrations.pydantic_ai.protection import MarkedPrompts, mark_unanswered_prompts
from registry.integrations.pydantic_ai.requests import read_history, read_options
from registry.output.structured import bare_text
from registry.privacy.inheritance import context_mark

if TYPE_CHECKING:
    from registry.container import RegistryContainer

_SYSTEM = "modelreg"
# No one model is behind this, so it claims all that the registry can fit to whichever answers.
_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    supports_thinking=True,
)
_ERRORS: dict[str, type[exceptions.ModelAPIError]] = {
    "authentication": exceptions.ModelAuthenticationError,
    "bad_request": exceptions.ModelRequestRejectedError,
    "breaker": exceptions.ModelUnavailableError,
    "connection": exceptions.ModelConnectionError,
    "context_length": exceptions.ModelContextWindowExceededError,
    "credentials": exceptions.ModelAuthenticationError,
    "model_not_found": exceptions.ModelNotFoundError,
    "quota": exceptions.ModelQuotaExceededError,
    "rate_limit": exceptions.ModelRateLimitError,
    "server": exceptions.ModelServerError,
    "timeout": exceptions.ModelTimeoutError,
    "unavailable": exceptions.ModelUnavailableError,
}


class RegistryModel(Model):
    """A pydantic-ai model that asks the registry under `context`, or else under `use_context`'s."""

    unsupported_settings = frozenset(
        {"timeout", "max_retries", "logit_bias", "extra_headers", "extra_body", "service_tier"}
    )

    def __init__(
        self,
        container: RegistryContainer,
        context: ExecutionContext | None = None,
        *,
        settings: ModelSettings | None = None,
    ) -> None:
        super().__init__(settings=settings, profile=_PROFILE)
        self._container = container
        self._context = context

    # The base class finds any two models with the same settings equal, whatever their contexts.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def model_name(self) -> str:
        return _SYSTEM

    @property
    def system(self) -> str:
        return _SYSTEM

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        prompt, options, _ = self._read(messages, model_settings, model_request_parameters)
        context = read_context(self._context)
        prompts = MarkedPrompts(messages[-1], written_mark(context_mark(context)))
        with also_raising(_errors):
            reply = await self._container.async_client().chat(prompt, context, **options)
        prompts.unmark()
        remember_tool_calls(reply, context)
        parts: list[ai.ModelResponsePart] = [ai.ThinkingPart(reply.reasoning)] if reply.reasoning else []
        if text := bare_text(reply):
            parts.append(ai.TextPart(text))
        parts += [ai.ToolCallPart(call.name, call.arguments, call.id) for call in reply.tool_calls]
        return ai.ModelResponse(
            parts,
            usage=_usage(reply),
            model_name=reply.model_id,
            provider_name=_SYSTEM,
            provider_details=details(reply),
            provider_response_id=reply.request_id,
            finish_reason=_finish_reason(reply),
        )

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        prompt, options, parameters = self._read(messages, model_settings, model_request_parameters)
        context = read_context(self._context)
        async with self._container.async_client().stream(prompt, context, **options) as stream:
            response = _StreamedResponse(parameters, stream, StreamRelay("output" in options), context)
            try:
                await response.start()
            finally:
                prompts = MarkedPrompts(messages[-1], written_mark(stream.protection))
            yield response
            if response.finish_reason:
                prompts.move_to(
                    run_context.messages[-1] if run_context and run_context.messages else messages[-1]
                )

    def _read(
        self, history: list[ai.ModelMessage], settings: ModelSettings | None, given: ModelRequestParameters
    ) -> tuple[list[Message], dict[str, Any], ModelRequestParameters]:
        check_allow_model_requests()
        mark_unanswered_prompts()
        settings, parameters = self.prepare_request(settings, given)
        instructions = [part.content for part in self._get_instruction_parts(history, parameters) or ()]
        return read_history(history, instructions), read_options(settings or {}, parameters), parameters


class _StreamedResponse(StreamedResponse):
    def __init__(
        self,
        parameters: ModelRequestParameters,
        stream: AsyncStream[Any],
        relay: StreamRelay,
        context: ExecutionContext,
    ) -> None:
        super().__init__(parameters)
        self._stream = stream
        self._events = stream.events(tool_deltas=True)
        self._relay = relay
        self._context = context
        self._timestamp = datetime.now(UTC)

    async def start(self) -> None:
        """Waits for the first event, so that a call which no model takes fails when the stream is opened."""
        with also_raising(_errors):
            self._first = await anext(self._events, None)
        self._model_name = str(self._stream.metadata.get("selectedModelId", _SYSTEM))
        self.provider_details = written_mark(self._stream.protection) or None  # It may be cut short.

    async def _get_event_iterator(self) -> AsyncIterator[ai.ModelResponseStreamEvent]:
        event = self._first
        with also_raising(_errors):
            while event is not None:
                if self._relay.admits(event):
                    for each in self._translate(event):
                        yield each
                event = await anext(self._events, None)
        reply = self._stream.reply
        remember_tool_calls(reply, self._context)
        if text := self._relay.held_text(reply):
            for each in self._translate(TextDelta(text)):
                yield each
        self._usage = _usage(reply)
        self._model_name = reply.model_id
        self.finish_reason = _finish_reason(reply)
        self.provider_details = details(reply)
        self.provider_response_id = reply.request_id

    def _translate(self, event: StreamEvent) -> Iterator[ai.ModelResponseStreamEvent]:
        parts = self._parts_manager
        if type(event) is TextDelta:
            yield from parts.handle_text_delta(vendor_part_id=None, content=event.text)
        elif type(event) is ReasoningDelta:
            yield from parts.handle_thinking_delta(vendor_part_id=None, content=event.text)
        elif type(event) is ToolCallDelta:
            name, call_id = (event.name, event.id) if self._relay.opens_call(event) else (None, None)
            if made := parts.handle_tool_call_delta(
                vendor_part_id=event.index, tool_name=name, args=event.arguments, tool_call_id=call_id
            ):
                yield made

    async def close_stream(self) -> None:
        self._stream.close()

    def get_stream_cancel_errors(self) -> tuple[type[BaseException], ...]:
        return (InvalidRequestError,)

    @property
    def model_name(self) -> str:
        return self._model_name

    @property
    def provider_name(self) -> str:
        return _SYSTEM

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._timestamp


def _errors(kind: str, error: RegistryError) -> list[Exception]:
    if kind == "content_filter":
        return [exceptions.ContentFilterError(str(error))]
    model = error.attempts[-1].model_id if error.attempts else "modelreg"
    category = _ERRORS.get(kind, exceptions.ModelAPIError)(model, str(error))
    status = getattr(error, "status", None) or 0
    if status < 400:
        return [category]
    http = exceptions.ModelHTTPError(status, model, str(error))
    return [http] if type(category) is exceptions.ModelAPIError else [http, category]


def _usage(reply: Reply[Any]) -> RequestUsage:
    usage = reply.usage
    return RequestUsage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
        details={"reasoning_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else {},
        cost=reply.cost,
    )


def _finish_reason(reply: Reply[Any]) -> ai.FinishReason:
    return "tool_call" if reply.finish_reason == "tool_calls" else reply.finish_reason
