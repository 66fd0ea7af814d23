"""The state of a tool loop, whole or streamed. Failover happens inside each round, so no tool runs twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from decimal import Decimal
from math import inf
from typing import Any

from msgspec import structs

from registry.core.context import ExecutionContext, read_context, use_context
from registry.core.errors import InvalidRequestError, RegistryError, RequestTimeoutError, ToolLoopError
from registry.core.ports import Clock, Deadline, Driver
from registry.core.reply import NO_USAGE, Reply, ToolResult
from registry.core.request import ChatRequest
from registry.tools.definitions import runnable_tool
from registry.tools.runner import ToolRound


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
        self._around = read_context(None)
        """`use_context`'s, for the calls that tools make. A stream may be read after its block."""
        self._tools = {tool.spec.name: tool for tool in map(runnable_tool, tools)}
        self._max_rounds = max_rounds
        self._driver = driver
        self._deadline = Deadline(clock, inf)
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
        try:
            with nullcontext() if self._around == ExecutionContext() else use_context(self._around):
                await round_.run(together=self.request.options.parallel_tool_calls is not False)
        except RequestTimeoutError as error:
            if error.request_id or self._deadline.at == inf:  # The tool's own, as from a call that it made.
                raise
            late = RequestTimeoutError(f"timeout_ms ran out while running {', '.join(round_.unfinished())}.")
            late.request_id = reply.request_id
            raise late from None
        finally:
            # A forced choice binds the first round alone, or the model could never answer.
            messages = (*reply.messages, *round_.results)
            self.request = structs.replace(self.request, messages=messages, tool_choice=None)
        return list(map(ToolResult, reply.tool_calls, round_.results))


def _whole_conversation(replies: Sequence[Reply[Any]]) -> Reply[Any]:
    costs = [reply.cost for reply in replies if reply.cost is not None]
    return structs.replace(
        replies[-1],
        usage=sum((reply.usage for reply in replies), NO_USAGE),
        cost=sum(costs, Decimal(0)) if len(costs) == len(replies) else None,
        attempts=tuple(attempt for reply in replies for attempt in reply.attempts),
    )
