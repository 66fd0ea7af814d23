"""The clients that services hold. They differ only in how they wait."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from registry.client.arguments import ChatOptions, read_context, read_request
from registry.client.batch import DEFAULT_CONCURRENCY, Batch, BatchPrompt, BatchResult
from registry.client.prompts import Prompt
from registry.client.router import Router
from registry.client.streams import AsyncStream, Stream
from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext
from registry.core.reply import Embeddings, Reply
from registry.execution.chat_job import ChatJob
from registry.health.discovery import ModelCheck

T = TypeVar("T")
Context = ExecutionContext | None
Schema = Mapping[str, Any] | None

MAX_TOOL_ROUNDS = 8


class _Client:
    def __init__(self, router: Router, release: Callable[[], None]) -> None:
        self._router = router
        self._release = release

    async def _run_tools(
        self, prompt: Prompt, context: Context, output: Any, max_rounds: int, options: ChatOptions
    ) -> Reply[Any]:
        from registry.tools.loop import ToolLoop

        router, request = self._router, read_request(prompt, output, options)
        ask = partial(router.chat, output=output)
        loop = ToolLoop(ask, router.driver, router.services.clock, options.get("tools") or ())
        return await loop.run(request, read_context(context), max_rounds)


class Client(_Client):
    """Safe to share among threads, and to use after `fork()` or inside a running event loop."""

    @overload
    def chat(
        self, prompt: Prompt, context: Context = None, *, output: type[T], **options: Unpack[ChatOptions]
    ) -> Reply[T]: ...
    @overload
    def chat(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Any]: ...
    def chat(
        self, prompt: Prompt, context: Context = None, *, output: Any = None, **options: Unpack[ChatOptions]
    ) -> Reply[Any]:
        """One whole answer. Tool calls are returned, not run."""
        return run_blocking(
            self._router.chat(read_request(prompt, output, options), read_context(context), output)
        )

    def stream(
        self, prompt: Prompt, context: Context = None, *, output: Any = None, **options: Unpack[ChatOptions]
    ) -> Stream[Any]:
        job = ChatJob(read_request(prompt, output, options), output, streams=True)
        return Stream(self._router, job, read_context(context))

    def run_tools(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Any = None,
        max_rounds: int = MAX_TOOL_ROUNDS,
        **options: Unpack[ChatOptions],
    ) -> Reply[Any]:
        """Runs the functions in `tools` as the model asks, until it answers."""
        return run_blocking(self._run_tools(prompt, context, output, max_rounds, options))

    def batch(
        self,
        prompts: Iterable[BatchPrompt],
        context: Context = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        in_order: bool = True,
        output: Any = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[BatchResult, None, None]:
        """One result for each prompt, read and asked only as the results are taken."""
        return Batch(self._router, prompts, context, concurrency, in_order, output, options).results()

    def embed(
        self, texts: str | Sequence[str], context: Context = None, *, dimensions: int | None = None
    ) -> Embeddings:
        return run_blocking(self._router.embed(texts, read_context(context), dimensions))

    def warm_up(self) -> list[ModelCheck]:
        return self._router.directory.warm_up()

    def close(self) -> None:
        """Writes the ledger and closes connections. A later call opens them again."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client):
    """As `Client`, on any number of asyncio loops."""

    @overload
    async def chat(
        self, prompt: Prompt, context: Context = None, *, output: type[T], **options: Unpack[ChatOptions]
    ) -> Reply[T]: ...
    @overload
    async def chat(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Any]: ...
    async def chat(
        self, prompt: Prompt, context: Context = None, *, output: Any = None, **options: Unpack[ChatOptions]
    ) -> Reply[Any]:
        return await self._router.chat(read_request(prompt, output, options), read_context(context), output)

    def stream(
        self, prompt: Prompt, context: Context = None, *, output: Any = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream[Any]:
        job = ChatJob(read_request(prompt, output, options), output, streams=True)
        return AsyncStream(self._router, job, read_context(context))

    async def run_tools(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Any = None,
        max_rounds: int = MAX_TOOL_ROUNDS,
        **options: Unpack[ChatOptions],
    ) -> Reply[Any]:
        return await self._run_tools(prompt, context, output, max_rounds, options)

    def batch(
        self,
        prompts: Iterable[BatchPrompt] | AsyncIterable[BatchPrompt],
        context: Context = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        in_order: bool = True,
        output: Any = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[BatchResult, None]:
        return Batch(self._router, prompts, context, concurrency, in_order, output, options).async_results()

    async def embed(
        self, texts: str | Sequence[str], context: Context = None, *, dimensions: int | None = None
    ) -> Embeddings:
        return await self._router.embed(texts, read_context(context), dimensions)

    async def warm_up(self) -> list[ModelCheck]:
        checks: list[ModelCheck] = await self._router.driver.call(self._router.directory.warm_up)
        return checks

    async def aclose(self) -> None:
        await self._router.driver.close()
        await self._router.driver.call(self._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
