"""LangChain's chat model, answered by the registry."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from operator import itemgetter
from typing import Any, Literal, Self

from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig, RunnableMap, RunnablePassthrough
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass
from msgspec import structs
from pydantic import ConfigDict, Field, InstanceOf, model_validator

from registry.client.arguments import ChatOptions
from registry.core.blocks import current_context, keeps_context, read_context
from registry.core.context import ExecutionContext, within_seconds
from registry.core.errors import InvalidRequestError
from registry.core.messages import Message
from registry.core.request import ToolSpec
from registry.integrations.answers import StreamRelay
from registry.integrations.errors import also_raising
from registry.integrations.langchain.context import ContextBinding, keep_context
from registry.integrations.langchain.errors import langchain_errors
from registry.integrations.langchain.messages import chunk, last_chunk, read_message, result
from registry.integrations.protection import remember_tool_calls
from registry.tools.definitions import tool_spec
from registry.tools.functions import injected_parameters

_CONFIGURED_ELSEWHERE = ("max_retries", "api_key")
"""LangChain asks every model to take these. Here the YAML holds them, for each tier and runtime."""
_HIDDEN = "modelreg_hidden"


class RegistryChatModel(BaseChatModel):
    """Asks under `context`, or else under `use_context`'s. It also takes the options of `Client.chat`."""

    # A misspelt `context=` that was ignored would lose its `local_only`.
    model_config = ConfigDict(extra="forbid", ignored_types=(partial,))

    container: Any = Field(exclude=True, repr=False)
    context: InstanceOf[ExecutionContext] | None = Field(None, exclude=True)
    model: str | None = None
    """As the context's `preferred_model`."""
    timeout: float | None = None
    """Seconds for a whole call."""
    streaming: bool = False
    model_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        options = {name: value for name, value in given.items() if name in ChatOptions.__annotations__}
        rest = {k: v for k, v in given.items() if k not in options and k not in _CONFIGURED_ELSEWHERE}
        return rest | {"model_kwargs": given.get("model_kwargs", {}) | options}

    @property
    def _llm_type(self) -> str:
        return "modelreg"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """LangChain's cache is keyed by these, so they hold all that decides who answers, and for whom."""
        context = self._context(None)
        names = ("preferred_model", "analysis_level", "security_task_type", "tier", "local_only", "user_id")
        asked = {name: str(value) for name in names if (value := getattr(context, name))}
        if context.identifiers or context.inherited:
            rules = repr((sorted(context.identifiers), context.inherited))
            asked["protection"] = sha256(rules.encode()).hexdigest()
        return (
            asked | self.model_kwargs | ({"allowance": context.allowance.name} if context.allowance else {})
        )

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        options = {"model": self.model or "auto"} | self.model_kwargs | kwargs
        usual_stop: Any = options.pop("stop", None)
        return super()._get_ls_params(stop or usual_stop, **options) | {"ls_provider": "modelreg"}

    @keeps_context
    async def ainvoke(self, *args: Any, **kwargs: Any) -> AIMessage:
        return await super().ainvoke(*args, **kwargs)

    @keeps_context
    async def abatch(self, *args: Any, **kwargs: Any) -> list[AIMessage]:
        return await super().abatch(*args, **kwargs)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[AIMessageChunk]:
        return BaseChatModel.stream(self._under_present_context(), *args, **kwargs)

    def astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[AIMessageChunk]:
        return BaseChatModel.astream(self._under_present_context(), *args, **kwargs)

    def stream_events(self, *args: Any, **kwargs: Any) -> Any:
        return BaseChatModel.stream_events(self._under_present_context(), *args, **kwargs)

    def astream_events(self, *args: Any, **kwargs: Any) -> Any:
        return BaseChatModel.astream_events(self._under_present_context(), *args, **kwargs)

    def bind(self, **kwargs: Any) -> Any:
        return ContextBinding(bound=self, kwargs=kwargs)

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self.bind().with_config(config, **kwargs)

    def with_retry(self, **kwargs: Any) -> Any:
        return keep_context(super().with_retry(**kwargs))

    def with_fallbacks(self, *args: Any, **kwargs: Any) -> Any:
        return keep_context(super().with_fallbacks(*args, **kwargs))

    def _under_present_context(self) -> Self:
        """A stream starts when it is read, and a web framework reads it after `use_context` has ended.

        A copy holds the context even for a `v3` stream, which is no generator that `keep_context` could wrap.
        """
        if current_context() is None:
            return self
        return self.model_copy(update={"context": read_context(self.context)})

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        prompt, context, options = self._read(messages, stop, kwargs)
        with also_raising(langchain_errors):
            reply = self.container.client().chat(prompt, context, **options)
        remember_tool_calls(reply, context)
        return result(reply)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        prompt, context, options = self._read(messages, stop, kwargs)
        with also_raising(langchain_errors):
            reply = await self.container.async_client().chat(prompt, context, **options)
        remember_tool_calls(reply, context)
        return result(reply)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        prompt, context, options = self._read(messages, stop, kwargs)
        relay = StreamRelay("output" in options)
        with (
            also_raising(langchain_errors),
            self.container.client().stream(prompt, context, **options) as stream,
        ):
            for event in stream.events(tool_deltas=True):
                if relay.admits(event):
                    yield chunk(event, relay, stream)
        remember_tool_calls(stream.reply, context)
        yield last_chunk(stream.reply, relay)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        prompt, context, options = self._read(messages, stop, kwargs)
        relay = StreamRelay("output" in options)
        with also_raising(langchain_errors):
            async with self.container.async_client().stream(prompt, context, **options) as stream:
                async for event in stream.events(tool_deltas=True):
                    if relay.admits(event):
                        yield chunk(event, relay, stream)
        remember_tool_calls(stream.reply, context)
        yield last_chunk(stream.reply, relay)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if tool_choice:
            kwargs["tool_choice"] = tool_choice
        kwargs["tools"] = [_describe(tool, strict) for tool in tools]
        return ContextBinding(bound=self, kwargs=kwargs)

    def with_structured_output(
        self,
        schema: Any = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """The default method works without tool calling, and an answer that breaks the schema fails over."""
        if method == "function_calling":
            return keep_context(super().with_structured_output(schema, include_raw=include_raw, **kwargs))
        if method not in ("json_schema", "json_mode") or (schema is None and method == "json_schema"):
            raise InvalidRequestError(
                "Give a schema, and json_schema, function_calling or json_mode as method."
            )
        model = self.bind(
            response_format=convert_to_json_schema(schema)
            if method == "json_schema"
            else {"type": "json_object"},
            ls_structured_output_format={"kwargs": {"method": method}, "schema": schema},
            **kwargs,
        )
        is_class = isinstance(schema, type) and is_basemodel_subclass(schema)
        parser = PydanticOutputParser(pydantic_object=schema) if is_class else JsonOutputParser()
        if not include_raw:
            return keep_context(model | parser)
        parsed = RunnablePassthrough.assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        with_error = parsed.with_fallbacks([unparsed], exception_key="parsing_error")
        return keep_context(RunnableMap(raw=model) | with_error)

    def _read(
        self, messages: list[BaseMessage], stop: list[str] | None, given: dict[str, Any]
    ) -> tuple[list[Message], ExecutionContext, dict[str, Any]]:
        options = self.model_kwargs | given
        options.pop("stream", None)
        if stop:
            options["stop"] = stop
        if tools := options.get("tools"):
            options["tools"] = _read_tools(tools)
        if choice := options.get("tool_choice"):
            options["tool_choice"] = _tool_choice(choice)
        if wanted := options.pop("response_format", None):
            options |= _output(wanted)
        return list(map(read_message, messages)), self._context(options.pop("model", None)), options

    def _context(self, model: str | None) -> ExecutionContext:
        context = read_context(self.context)
        if model := model or self.model:
            context = replace(context, preferred_model=model)
        return context if self.timeout is None else within_seconds(context, self.timeout)


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, Mapping):
        return choice.get("function", choice).get("name") or choice
    return "required" if choice in ("any", True) else choice


def _output(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"output": dict}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"output": schema}
        case Mapping():
            return {"output": response_format}
    return {"output": convert_to_json_schema(response_format)}


def _describe(tool: Any, strict: bool | None) -> dict[str, Any]:
    """A dict in OpenAI's form, since LangGraph reads the tools that are bound."""
    schema = convert_to_openai_tool(tool, strict=strict)
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool
    if not (inspect.isroutine(function) and (hidden := injected_parameters(function))):
        return schema
    given = schema["function"]["parameters"]
    parameters = given | {
        "properties": {name: each for name, each in given["properties"].items() if name not in hidden},
        "required": [name for name in given.get("required", ()) if name not in hidden],
    }
    return schema | {"function": schema["function"] | {"parameters": parameters}, _HIDDEN: hidden}


def _read_tools(tools: Sequence[Any]) -> list[ToolSpec]:
    return [
        structs.replace(tool_spec(tool), hidden=tuple(tool[_HIDDEN]))
        if isinstance(tool, dict) and _HIDDEN in tool
        else tool_spec(tool)
        for tool in tools
    ]
