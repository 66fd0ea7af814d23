"""Many prompts, a few at a time, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from msgspec import Struct

from registry.client.arguments import read_request
from registry.core.blocking import run_blocking
from registry.core.blocks import read_context
from registry.core.context import ExecutionContext, check_context
from registry.core.errors import InvalidRequestError, RegistryError, require_type
from registry.core.prompts import Prompt
from registry.core.reply import Reply
from registry.execution.chat import ChatCall
from registry.execution.services import Services

BatchPrompt = Prompt | tuple[Prompt, ExecutionContext] | tuple[Prompt, ExecutionContext, Mapping[str, Any]]

DEFAULT_CONCURRENCY = 8
MAX_CONCURRENCY = 1024
LOOK_AHEAD = 16
"""Results that may wait behind a slow one, for each call at once."""
_END: Any = object()


class BatchResult(Struct, frozen=True):
    """Either `reply` or `error` is set."""

    index: int
    """The prompt's position, from 0."""
    reply: Reply[Any] | None = None
    error: RegistryError | None = None


class Batch:
    """Keeps a bounded number of calls running, and hands out their results."""

    def __init__(
        self,
        services: Services,
        prompts: Iterable[BatchPrompt] | AsyncIterable[BatchPrompt],
        context: ExecutionContext | None,
        concurrency: int,
        in_order: bool,
        output: Any,
        options: Mapping[str, Any],
    ) -> None:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable | AsyncIterable):
            raise InvalidRequestError("A batch takes a list or other iterable of prompts.")
        if not isinstance(concurrency, int) or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise InvalidRequestError(f"concurrency must be a whole number from 1 to {MAX_CONCURRENCY}.")
        read_request("A mistake in the options fails once, here, and not in every row.", output, options)
        self._services = services
        self._prompts = iter(prompts) if isinstance(prompts, Iterable) else aiter(prompts)
        shared = read_context(context)
        self._context = replace(shared, priority=shared.priority or "background")
        self._concurrency = concurrency
        self._in_order = in_order
        self._output = output
        self._options = options
        self._workers = services.driver.workers()
        self._started = self._given = 0
        self._waiting: dict[int, BatchResult] = {}
        self._calls: dict[int, ChatCall] = {}
        self._exhausted = self._left = False
        self._source_error: Exception | None = None

    def results(self) -> Generator[BatchResult, None, None]:
        try:
            while result := run_blocking(self._next()):
                yield result
        finally:
            self._left = True
            for call in self._calls.copy().values():
                call.interrupt()
            run_blocking(self._workers.close())

    async def async_results(self) -> AsyncGenerator[BatchResult, None]:
        try:
            while result := await self._next():
                yield result
        finally:
            await self._workers.close()

    async def _next(self) -> BatchResult | None:
        while self._given not in self._waiting:
            await self._fill()
            if self._given == self._started:
                if self._source_error:
                    raise self._source_error
                return None
            result = await self._workers.next_result()
            self._waiting[result.index if self._in_order else self._given] = result
        self._given += 1
        return self._waiting.pop(self._given - 1)

    async def _fill(self) -> None:
        while not self._exhausted and self._has_room():
            source = self._prompts
            try:
                item = await anext(source, _END) if isinstance(source, AsyncIterator) else next(source, _END)
            except Exception as error:
                # Raised after the results of the calls under way, which are paid for.
                item, self._source_error = _END, error
            if item is _END:
                self._exhausted = True
                return
            try:
                self._workers.start(self._ask, self._started, *self._read_item(item))
            except InvalidRequestError as error:
                self._workers.start(_refused, self._started, error)
            self._started += 1

    def _has_room(self) -> bool:
        ahead = self._started - self._given
        return ahead - len(self._waiting) < self._concurrency and ahead < self._concurrency * LOOK_AHEAD

    def _read_item(self, item: Any) -> tuple[Prompt, ExecutionContext, dict[str, Any]]:
        """An item's prompt, context and options, copied since a source may change and reuse them."""
        shared = self._context
        has_own = isinstance(item, tuple) and len(item) in (2, 3) and isinstance(item[1], ExecutionContext)
        prompt, context, *own = item if has_own else (item, shared)
        check_context(context)
        options = own[0] if own else {}
        require_type("A prompt's own options", options, Mapping, "a dict")
        context = context.within(shared, keep_tier_rules=True)
        context.metadata = copy(context.metadata)
        context.allow_fallback = context.allow_fallback and shared.allow_fallback
        return prompt.copy() if isinstance(prompt, list) else prompt, context, {**self._options, **options}

    async def _ask(
        self, index: int, prompt: Prompt, context: ExecutionContext, options: dict[str, Any]
    ) -> BatchResult:
        try:
            output, accept = options.pop("output", self._output), options.get("accept")
            request = read_request(prompt, output, options)
            call = ChatCall(self._services, request, read_context(context), output, accept)
            self._calls[index] = call
            if self._left:
                call.interrupt()
            await call.advance()
            return BatchResult(index, call.result)
        except RegistryError as error:
            return BatchResult(index, error=error)
        finally:
            self._calls.pop(index, None)


async def _refused(index: int, error: RegistryError) -> BatchResult:
    return BatchResult(index, error=error)
