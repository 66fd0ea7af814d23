"""The state of a tool loop, whole or streamed. Failover happens inside each round, so no tool runs twice."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from functools import partial
from math import inf
from typing import Any

from msgspec import structs
from pydantic_core import to_json

from registry.core.blocks import current_context, inside, kept
from registry.core.clock import Clock, Deadline
from registry.core.context import ExecutionContext
from registry.core.errors import (
    InvalidRequestError,
    RegistryError,
    RequestTimeoutError,
    ToolError,
    ToolLoopError,
)
from registry.core.ledger import NO_USAGE
from registry.core.lost_blocks import LostBlocks
from registry.core.messages import Document, Image, Message, ToolCall, with_protection
from registry.core.ports import Driver
from registry.core.reply import Reply, ToolResult
from registry.core.request import ChatRequest
from registry.privacy.inheritance import tools_caller
from registry.providers.common.wire import encode_json
from registry.tools.definitions import Tool, runnable_tool

_QUICK_ARGUMENT_BYTES = 16_000
_NOT_RUN = "Error: the tool was not run."
_UNFINISHED = "Error: the tool was started and gave no result. It may have taken effect."


class _Conversation(tuple[Message, ...]):
    """The `messages` that a loop has put on a tool's exception."""


class ToolLoop:
    """Inside `running()`, send `request` under `context` and `take` the reply, until `reply` is set."""

    reply: Reply[Any] | None = None
    """The last answer, with the usage, cost and attempts of all rounds."""

    def __init__(
        self,
        request: ChatRequest,
        context: ExecutionContext,
        tools: Sequence[Any],
        max_rounds: int,
        driver: Driver,
        clock: Clock,
    ) -> None:
        if not tools or not all(map(callable, tools)):
            raise InvalidRequestError("run_tools needs Python functions as tools. With schemas, use chat.")
        if not isinstance(max_rounds, int) or max_rounds < 1:
            raise InvalidRequestError("max_rounds must be a whole number, at least 1.")
        # A call that names a hidden argument is refused here, where the model can be told and try again.
        specs = tuple([structs.replace(spec, hidden=()) for spec in request.tools])
        self.request = structs.replace(request, tools=specs)
        self._context = context
        self._around = current_context()
        """`use_context`'s, for the calls that tools make. A stream may be read after its block."""
        self._tools = {tool.spec.name: tool for tool in map(runnable_tool, tools)}
        self._max_rounds = max_rounds
        self._driver = driver
        self._deadline = Deadline(clock, inf, inf)
        self._replies: list[Reply[Any]] = []

    @property
    def context(self) -> ExecutionContext:
        if self._deadline.at == inf:
            return self._context
        return replace(self._context, timeout_ms=self._deadline.remaining() * 1000)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the deadline, and gives an error what is needed to go on from it."""
        if (limit := self._context.timeout_ms) is not None:
            self._deadline.at = self._deadline.clock.monotonic() + limit / 1000
        try:
            yield
        except RegistryError as error:
            error.attempts = (*(each for reply in self._replies for each in reply.attempts), *error.attempts)
            error.messages = self.request.messages
            raise
        except Exception as error:
            # A tool's own exception. Some have `messages` that mean something else, and those stay.
            if isinstance(getattr(error, "messages", _Conversation()), _Conversation):
                vars(error)["messages"] = _Conversation(self.request.messages)
            raise

    async def take(self, reply: Reply[Any]) -> list[ToolResult]:
        """Runs the tools that the reply calls. With none, it is the answer."""
        self._replies.append(reply)
        if not reply.tool_calls:
            self.reply = _whole_conversation(self._replies)
            return []
        if len(self._replies) > self._max_rounds:
            raise ToolLoopError(
                f"The model still calls tools after {self._max_rounds} rounds. Raise max_rounds."
            )
        round_ = ToolRound(reply.tool_calls, self._tools, self._driver, self._deadline)
        mark = reply.messages[-1].protection
        caller = tools_caller(self._context, reply)
        try:
            with kept(block := inside(caller, self._around)), LostBlocks.watching(block, is_own=True):
                await round_.run(together=self.request.options.parallel_tool_calls is not False)
        except RequestTimeoutError as error:
            if error.request_id or self._deadline.at == inf:  # The tool's own, as from a call that it made.
                raise
            late = RequestTimeoutError(f"timeout_ms ran out while running {', '.join(round_.unfinished())}.")
            late.request_id = reply.request_id
            raise late from None
        finally:
            results = with_protection(round_.results, mark)
            # A forced choice binds the first round alone, or the model could never answer.
            messages = (*reply.messages, *results)
            self.request = structs.replace(self.request, messages=messages, tool_choice=None)
        return list(map(ToolResult, reply.tool_calls, results))


def _whole_conversation(replies: Sequence[Reply[Any]]) -> Reply[Any]:
    costs = [reply.cost for reply in replies if reply.cost is not None]
    return structs.replace(
        replies[-1],
        usage=sum((reply.usage for reply in replies), NO_USAGE),
        cost=sum(costs, Decimal(0)) if len(costs) == len(replies) else None,
        attempts=tuple(attempt for reply in replies for attempt in reply.attempts),
    )


class ToolRound:
    """Runs the calls of one answer: plain functions one after another, and then the async ones together."""

    def __init__(
        self, calls: Sequence[ToolCall], tools: Mapping[str, Tool], driver: Driver, deadline: Deadline
    ) -> None:
        self._calls = calls
        self._tools = tools
        self._driver = driver
        self._deadline = deadline
        self.results = [_result(call, _NOT_RUN) for call in calls]
        """One for each call at every moment, so that a round that fails leaves a valid conversation."""

    async def run(self, together: bool) -> None:
        """Runs the calls. The model hears of its mistakes and of a `ToolError`; others may hold secrets."""
        waiting: dict[int, Callable[[], Any]] = {}
        for place, call in enumerate(self._calls):
            tool = self._tools.get(call.name)
            try:
                if tool is None:
                    raise ValueError(f"there is no such tool; use one of {', '.join(self._tools)}")
                read = partial(tool.read_arguments, call.arguments)
                is_quick = len(encode_json(call.arguments)) <= _QUICK_ARGUMENT_BYTES
                function = partial(tool.function, **(read() if is_quick else await self._driver.call(read)))
            except ValueError as mistake:
                self._set(place, f"Error: {mistake}")
                continue
            if not tool.is_async:
                await self._run_plain(place, function)
            elif together:
                waiting[place] = function
            else:
                await self._run_async({place: function})
        if waiting:
            await self._run_async(waiting)

    async def _run_plain(self, place: int, function: Callable[[], Any]) -> None:
        limit = self._time_left()
        await self._run_one(place, partial(self._driver.call, function, timeout=limit))

    async def _run_one(self, place: int, function: Callable[[], Any]) -> None:
        self._set(place, _UNFINISHED)
        try:
            self._set(place, await function())
        except ToolError as error:
            self._set(place, f"Error: {error}")

    async def _run_async(self, functions: Mapping[int, Callable[[], Any]]) -> None:
        limit = self._time_left()
        await self._driver.wait_for(self._gather(functions, limit), limit)

    async def _gather(self, functions: Mapping[int, Callable[[], Any]], limit: float | None) -> None:
        """Runs them as tasks. It cancels them at `limit`, since the sync driver can only stop waiting."""
        tasks = [asyncio.create_task(self._run_one(*each)) for each in functions.items()]
        try:
            done, running = await asyncio.wait(tasks, timeout=limit, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in filter(done.__contains__, tasks):
            task.result()
        if running:
            raise RequestTimeoutError("timed out")

    def unfinished(self) -> list[str]:
        return [result.name for result in self.results if result.content in (_UNFINISHED, _NOT_RUN)]

    def _time_left(self) -> float | None:
        if self._deadline.at == inf:
            return None
        if (left := self._deadline.remaining()) <= 0:
            raise RequestTimeoutError("timed out")
        return left

    def _set(self, place: int, value: object) -> None:
        self.results[place] = _result(self._calls[place], value)


def _result(call: ToolCall, value: object) -> Message:
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Image | Document) for item in items):
        parts = tuple([item if isinstance(item, Image | Document) else _text(item) for item in items])
        return Message("tool", parts, tool_call_id=call.id, name=call.name)
    return Message("tool", _text(value), tool_call_id=call.id, name=call.name)


def _text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
