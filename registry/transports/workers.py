"""Runs the engine's coroutines side by side: on threads, or as asyncio tasks."""

from __future__ import annotations

import asyncio
import contextvars
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from registry.core.blocking import run_blocking
from registry.core.ports import Work


class ThreadWorkers:
    """Runs a sync batch's calls on threads."""

    def __init__(self, limit: int) -> None:
        self._threads = ThreadPoolExecutor(limit, "modelreg-batch")
        self._ended: SimpleQueue[Future[Any]] = SimpleQueue()

    def start(self, function: Work, *args: Any) -> None:
        future = self._threads.submit(contextvars.copy_context().run, lambda: run_blocking(function(*args)))
        future.add_done_callback(self._ended.put)

    async def next_result(self) -> Any:
        return self._ended.get().result()

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class TaskWorkers:
    """Runs an async batch's calls as tasks."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()

    def start(self, function: Work, *args: Any) -> None:
        task = asyncio.create_task(function(*args))
        self._tasks.add(task)
        task.add_done_callback(self._ended.put_nowait)

    async def next_result(self) -> Any:
        task = await self._ended.get()
        self._tasks.remove(task)
        return task.result()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
