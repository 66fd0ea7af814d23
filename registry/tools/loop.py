"""Runs the tools that a model asks for. Failover happens inside each round, so no tool runs twice."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import structs
from pydantic_core import to_json

from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError, RegistryError, ToolLoopError
from registry.core.messages import Message, ToolCall
from registry.core.ports import Clock, Driver
from registry.core.reply import NO_USAGE, Reply
from registry.core.request import ChatRequest
from registry.tools.definitions import function_tool

Ask = Callable[[ChatRequest, ExecutionContext], Awaitable[Reply[Any]]]


class ToolLoop:
    """Asks a model and runs its tools in turn, until it answers."""

    def __init__(self, ask: Ask, driver: Driver, clock: Clock, tools: Sequence[Any]) -> None:
        if not tools or not all(map(callable, tools)):
            raise InvalidRequestError("run_tools needs Python functions as tools. With schemas, use chat.")
        self._ask = ask
        self._driver = driver
        self._clock = clock
        self._functions = {function_tool(function).spec.name: function for function in tools}

    async def run(self, request: ChatRequest, context: ExecutionContext, max_rounds: int) -> Reply[Any]:
        if not isinstance(max_rounds, int) or max_rounds < 1:
            raise InvalidRequestError("max_rounds must be a whole number, at least 1.")
        replies: list[Reply[Any]] = []
        started = self._clock.monotonic()
        try:
            for rounds_left in reversed(range(max_rounds + 1)):
                replies.append(reply := await self._ask(request, self._with_time_left(context, started)))
                if not reply.tool_calls:
                    return _whole_conversation(replies)
                if rounds_left:
                    results = [await self._result(call) for call in reply.tool_calls]
                    # A forced choice binds the first round alone, or the model could never answer.
                    request = structs.replace(request, messages=(*reply.messages, *results), tool_choice=None)
            raise ToolLoopError(f"The model still calls tools after {max_rounds} rounds. Raise max_rounds.")
        except RegistryError as error:
            error.attempts = (*(attempt for reply in replies for attempt in reply.attempts), *error.attempts)
            error.messages = request.messages
            raise

    def _with_time_left(self, context: ExecutionContext, started: float) -> ExecutionContext:
        if context.timeout_ms is None:
            return context
        return replace(context, timeout_ms=context.timeout_ms - (self._clock.monotonic() - started) * 1000)

    async def _result(self, call: ToolCall) -> Message:
        """The model hears of its own mistakes. A tool's exception may hold anything, so it is raised."""
        function = self._functions.get(call.name)
        try:
            if function is None:
                raise ValueError(f"there is no such tool; use one of {', '.join(self._functions)}")
            arguments = function_tool(function).read_arguments(call.arguments)
        except ValueError as mistake:
            result: Any = f"Error: {mistake}"
        else:
            result = await self._driver.call(partial(function, **arguments))
        text = result if isinstance(result, str) else to_json(result).decode()
        return Message("tool", text, tool_call_id=call.id, name=call.name)


def _whole_conversation(replies: Sequence[Reply[Any]]) -> Reply[Any]:
    costs = [reply.cost for reply in replies if reply.cost is not None]
    return structs.replace(
        replies[-1],
        usage=sum((reply.usage for reply in replies), NO_USAGE),
        cost=sum(costs, Decimal(0)) if len(costs) == len(replies) else None,
        attempts=tuple(attempt for reply in replies for attempt in reply.attempts),
    )
