"""Runs the tool calls of one round."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

from pydantic_core import to_json

from registry.core.errors import RequestTimeoutError
from registry.core.messages import Document, Image, Message, ToolCall
from registry.core.ports import Deadline, Driver
from registry.tools.definitions import Tool

_NOT_RUN = "Error: the tool was not run."
_UNFINISHED = "Error: the tool was started and gave no result. It may have taken effect."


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
        """The model hears of its own mistakes. A tool's exception may hold anything, so it is raised."""
        waiting: dict[int, Callable[[], Any]] = {}
        for place, call in enumerate(self._calls):
            tool = self._tools.get(call.name)
            try:
                if tool is None:
                    raise ValueError(f"there is no such tool; use one of {', '.join(self._tools)}")
                function = partial(tool.function, **tool.read_arguments(call.arguments))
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
        self._set(place, _UNFINISHED)
        self._set(place, await self._driver.call(function, timeout=limit))

    async def _run_async(self, functions: Mapping[int, Callable[[], Any]]) -> None:
        limit = self._time_left()
        await self._driver.wait_for(self._gather(functions, limit), limit)

    async def _gather(self, functions: Mapping[int, Callable[[], Any]], limit: float | None) -> None:
        """It cancels what outlives `limit` itself, since the sync client's driver can only stop waiting."""

        async def run(place: int, function: Callable[[], Any]) -> None:
            self._set(place, _UNFINISHED)
            self._set(place, await function())

        tasks = [asyncio.create_task(run(*each)) for each in functions.items()]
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
