"""The two ways to run the engine: on the calling thread, or on an asyncio loop."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from registry.concurrency.generators import AsyncioItems, BlockingItems
from registry.concurrency.store_thread import StoreThread
from registry.core.blocking import run_blocking
from registry.core.clock import Clock
from registry.core.errors import RequestTimeoutError
from registry.core.forking import lazy_property
from registry.core.http import Transport
from registry.core.lost_blocks import context_for_a_thread
from registry.core.ports import Items, Pending, Work, Workers

T = TypeVar("T")

_SECONDS_TO_SETTLE = 1.0


class _Driver:
    has_transport = False

    def __init__(self, transport: Callable[[], Transport], clock: Clock) -> None:
        self._open_transport = transport
        self._clock = clock

    @lazy_property
    def transport(self) -> Transport:
        transport, self.has_transport = self._open_transport(), True
        return transport

    async def close(self) -> None:
        if self.has_transport:
            await self.transport.close()


class BlockingDriver(_Driver):
    """Waits on the calling thread."""

    blocks = True

    async def sleep(self, seconds: float) -> None:
        time.sleep(self._clock.skip(seconds))  # noqa: ASYNC251

    async def wait_until_done(self, future: Future[Any], timeout: float | None) -> bool:
        return bool(wait([future], timeout).done)

    async def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        result = (
            function(*args) if timeout is None else _on_thread(lambda: _awaited(function(*args)), timeout)
        )
        return await self.wait_for(result, None) if inspect.isawaitable(result) else result

    async def wait_for(self, awaitable: Awaitable[T], timeout: float | None) -> T:
        # The caller's thread may be running a loop already, so async code gets a thread of its own.
        result: T = _on_thread(lambda: _awaited(awaitable), timeout)
        return result

    def iterate(self, function: Callable[..., Any], *args: Any) -> Items:
        return BlockingItems(function, args)

    async def query(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def defer(self, function: Callable[..., object], *args: Any) -> None:
        function(*args)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> Pending:
        return start_thread(lambda: run_blocking(coroutine))

    async def wait_for_first(self, spawned: Sequence[Any], timeout: float | None) -> None:
        wait(spawned, timeout, FIRST_COMPLETED)

    def workers(self) -> Workers:
        return ThreadWorkers()


class AsyncioDriver(_Driver):
    """Waits on the running event loop."""

    blocks = False

    def __init__(self, transport: Callable[[], Transport], clock: Clock, store_thread: StoreThread) -> None:
        super().__init__(transport, clock)
        self._store_thread = store_thread

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(self._clock.skip(seconds))

    async def wait_until_done(self, future: Future[Any], timeout: float | None) -> bool:
        # Not `wrap_future`: a waiter that is cancelled would cancel the future for all who share it.
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # That loop has ended, and its waiter with it.
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await done.wait()
        return future.done()

    async def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        async def run() -> Any:
            is_async = inspect.iscoroutinefunction(function)
            result = function(*args) if is_async else await asyncio.to_thread(_in_thread, function, args)
            return await result if inspect.isawaitable(result) else result

        return await self.wait_for(run(), timeout)

    def iterate(self, function: Callable[..., Any], *args: Any) -> Items:
        return AsyncioItems(function, args)

    async def wait_for(self, awaitable: Awaitable[T], timeout: float | None) -> T:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await awaitable
        except TimeoutError:
            if limit.expired():
                raise RequestTimeoutError("timed out") from None
            raise

    async def query(self, function: Callable[..., T], *args: Any) -> T:
        return await self._store_thread.query(function, args)

    def defer(self, function: Callable[..., object], *args: Any) -> None:
        self._store_thread.defer(function, args)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> Pending:
        return asyncio.create_task(coroutine)

    async def wait_for_first(self, spawned: Sequence[Any], timeout: float | None) -> None:
        await asyncio.wait(spawned, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    def workers(self) -> Workers:
        return TaskWorkers()


def _in_thread(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    try:
        return function(*args)
    except StopIteration as stop:  # A future cannot hold this one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from stop


def _awaited(result: Any) -> Any:
    async def wait_for(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    return asyncio.run(wait_for(result)) if inspect.isawaitable(result) else result


def _on_thread(function: Callable[[], T], timeout: float | None) -> T:
    outcome = start_thread(function)
    if not wait([outcome], timeout).done:
        raise RequestTimeoutError("timed out")
    return outcome.result()


def start_thread(function: Callable[[], T]) -> Future[T]:
    """Runs it on a daemon thread, because code that outlives its limit can only be left behind."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    Thread(target=context_for_a_thread().run, args=(_run_into, outcome, function), daemon=True).start()
    return outcome


def _run_into(outcome: Future[T], function: Callable[[], T]) -> Future[T]:
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)
    return outcome


class ThreadWorkers:
    """Runs a sync batch's calls on daemon threads. An executor's would keep a hung call's process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._ended: SimpleQueue[Future[Any]] = SimpleQueue()
        self._threads: list[Future[None]] = []
        self._running = 0

    def start(self, function: Work, *args: Any) -> None:
        self._running += 1
        if self._running > len(self._threads):
            self._threads.append(start_thread(self._work))
        self._jobs.put(partial(context_for_a_thread().run, lambda: run_blocking(function(*args))))

    async def next_result(self) -> Any:
        outcome = self._ended.get()
        self._running -= 1
        return outcome.result()

    async def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        wait(self._threads, _SECONDS_TO_SETTLE)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._ended.put(_run_into(Future(), job))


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
