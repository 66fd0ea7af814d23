"""Keeps store operations off the event loop, in order, and crosses threads once for a whole batch."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from registry.core.forking import reset_after_fork

T = TypeVar("T")
log = logging.getLogger("modelreg")

_Job = tuple[Callable[..., Any], tuple[Any, ...], "asyncio.Future[Any] | None"]
_Outcome = tuple["asyncio.Future[Any]", Any, Exception | None]
_BATCH = 128


class StoreThread:
    """Runs the store operations of async calls on one thread."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def query(self, function: Callable[..., T], args: tuple[Any, ...]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        self._submit((function, args, future), loop)
        return future

    def defer(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        self._submit((function, args, None), loop)

    def drain(self) -> None:
        """Waits for all that was submitted so far."""
        if self._jobs or self._working:
            with suppress(RuntimeError):
                self._executor.submit(self._work).result()

    def after_fork(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._executor = ThreadPoolExecutor(1, "modelreg-store")
        self._wakes_on: asyncio.AbstractEventLoop | None = None
        self._working = False

    def _submit(self, job: _Job, loop: asyncio.AbstractEventLoop | None) -> None:
        """Queues a job. The thread wakes after the loop's present round, so that its calls share a commit."""
        self._jobs.append(job)
        if loop is None:
            self._wake()
        elif self._wakes_on is not loop:
            self._wakes_on = loop
            loop.call_soon(self._wake)

    def _wake(self) -> None:
        self._wakes_on = None
        try:
            self._executor.submit(self._work)
        except RuntimeError:  # The interpreter is ending, and starts no more threads.
            self._work()

    def _work(self) -> None:
        self._working = True
        while self._jobs:
            outcomes: defaultdict[asyncio.AbstractEventLoop, list[_Outcome]] = defaultdict(list)
            for _ in range(min(len(self._jobs), _BATCH)):
                function, args, future = self._jobs.popleft()
                result, failure = None, None
                try:
                    result = function(*args)
                except Exception as error:
                    failure = error
                if future is not None:
                    outcomes[future.get_loop()].append((future, result, failure))
                elif failure:
                    log.error("A store operation failed", exc_info=failure)
            for loop, finished in outcomes.items():
                with suppress(RuntimeError):  # That loop has ended, and its callers with it.
                    loop.call_soon_threadsafe(_resolve, finished)
        self._working = False


def _resolve(outcomes: list[_Outcome]) -> None:
    for future, result, failure in outcomes:
        if future.cancelled():
            continue
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(result)
