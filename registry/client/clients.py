"""The clients that services hold. They differ only in how they wait."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from typing_extensions import TypeVar

from registry.client.arguments import ChatOptions, read_request, read_texts
from registry.client.batch import DEFAULT_CONCURRENCY, Batch, BatchPrompt, BatchResult
from registry.client.streams import AsyncStream, Stream
from registry.client.tool_streams import AsyncToolStream, ToolStream
from registry.core.blocking import run_blocking
from registry.core.blocks import keeps_context, read_context
from registry.core.context import ExecutionContext
from registry.core.prompts import Prompt
from registry.core.reply import Accept, Completion, Embeddings, Reply
from registry.core.request import ChatRequest
from registry.execution.chat import ChatCall
from registry.execution.embedding import EmbeddingCall
from registry.execution.services import Services
from registry.selection.guards import CallScope
from registry.upstream.discovery import ModelCheck, ModelDiscovery

if TYPE_CHECKING:
    from registry.tools.loop import ToolLoop

T = TypeVar("T", default=Any)
Context = ExecutionContext | None
Output = type[T] | Mapping[str, Any] | None
"""The answer's type, or a JSON Schema."""

MAX_TOOL_ROUNDS = 8


class _Client:
    def __init__(self, services: Services, discovery: ModelDiscovery, release: Callable[[], None]) -> None:
        self._services = services
        self._discovery = discovery
        self._release = release

    def _in_scope(self, scope: CallScope) -> Self:
        """This client, for one pipeline step."""
        return type(self)(replace(self._services, scope=scope), self._discovery, self._release)

    def _tool_loop(
        self, prompt: Prompt, context: Context, output: Any, max_rounds: int, options: ChatOptions
    ) -> ToolLoop:
        from registry.tools.loop import ToolLoop

        request, tools = read_request(prompt, output, options), options.get("tools") or ()
        driver, clock = self._services.driver, self._services.clock
        return ToolLoop(request, read_context(context), tools, max_rounds, driver, clock)

    async def _run_tools(self, loop: ToolLoop, output: Any, accept: Accept | None) -> Reply[Any]:
        with loop.running():
            while loop.reply is None:
                call = ChatCall(self._services, loop.request, loop.context, output, accept)
                await call.advance()
                await loop.take(call.result)
        return loop.reply


def complete(
    services: Services, prompt: ChatRequest | Prompt, context: ExecutionContext, canary: bool
) -> Completion:
    """Calls a model that the registry or the strategy handed out. The strategy is not asked again."""
    request = prompt if isinstance(prompt, ChatRequest) else read_request(prompt, None, {})
    call = ChatCall(services, request, context, asks_strategy=False, canary=canary)
    run_blocking(call.advance())
    return call.result.as_completion()


def _accept_of_answer(options: ChatOptions) -> Accept | None:
    """The caller's `accept` for a tool loop, where it judges the answer and not the rounds of tools."""
    if (accept := options.get("accept")) is None:
        return None
    return lambda reply: reply.tool_calls or accept(reply)


class Client(_Client):
    """Safe to share among threads, and to use after `fork()` or inside a running event loop."""

    def chat(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[T]:
        """One whole answer. Tool calls are returned, not run."""
        request = read_request(prompt, output, options)
        call = ChatCall(self._services, request, read_context(context), output, options.get("accept"))
        run_blocking(call.advance())
        return call.result

    def stream(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        **options: Unpack[ChatOptions],
    ) -> Stream[T]:
        """The answer as it is written. The request goes out at the first read."""
        request = read_request(prompt, output, options)
        return Stream(self._services, request, read_context(context), output, options.get("accept"))

    def run_tools(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        max_rounds: int = MAX_TOOL_ROUNDS,
        **options: Unpack[ChatOptions],
    ) -> Reply[T]:
        """Runs the functions in `tools` as the model asks, until it answers."""
        loop = self._tool_loop(prompt, context, output, max_rounds, options)
        return run_blocking(self._run_tools(loop, output, _accept_of_answer(options)))

    def stream_tools(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        max_rounds: int = MAX_TOOL_ROUNDS,
        **options: Unpack[ChatOptions],
    ) -> ToolStream[T]:
        """`run_tools`, as a stream."""
        loop = self._tool_loop(prompt, context, output, max_rounds, options)
        accept = _accept_of_answer(options)
        return ToolStream(loop, partial(Stream, self._services, output=output, accept=accept))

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
        return Batch(self._services, prompts, context, concurrency, in_order, output, options).results()

    def embed(
        self, texts: str | Sequence[str], context: Context = None, *, dimensions: int | None = None
    ) -> Embeddings:
        """One vector for each text, all from one model."""
        call = EmbeddingCall(self._services, read_texts(texts, dimensions), read_context(context))
        run_blocking(call.advance())
        return call.result

    def warm_up(self) -> list[ModelCheck]:
        return self._discovery.warm_up()

    def close(self) -> None:
        """Writes the ledger and closes connections. A later call opens them again."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client):
    """As `Client`, on any number of asyncio loops."""

    @keeps_context
    async def chat(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[T]:
        request = read_request(prompt, output, options)
        call = ChatCall(self._services, request, read_context(context), output, options.get("accept"))
        await call.advance()
        return call.result

    def stream(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream[T]:
        request = read_request(prompt, output, options)
        return AsyncStream(self._services, request, read_context(context), output, options.get("accept"))

    @keeps_context
    async def run_tools(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        max_rounds: int = MAX_TOOL_ROUNDS,
        **options: Unpack[ChatOptions],
    ) -> Reply[T]:
        loop = self._tool_loop(prompt, context, output, max_rounds, options)
        return await self._run_tools(loop, output, _accept_of_answer(options))

    def stream_tools(
        self,
        prompt: Prompt,
        context: Context = None,
        *,
        output: Output[T] = None,
        max_rounds: int = MAX_TOOL_ROUNDS,
        **options: Unpack[ChatOptions],
    ) -> AsyncToolStream[T]:
        """`run_tools`, as a stream."""
        loop = self._tool_loop(prompt, context, output, max_rounds, options)
        accept = _accept_of_answer(options)
        return AsyncToolStream(loop, partial(AsyncStream, self._services, output=output, accept=accept))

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
        return Batch(self._services, prompts, context, concurrency, in_order, output, options).async_results()

    @keeps_context
    async def embed(
        self, texts: str | Sequence[str], context: Context = None, *, dimensions: int | None = None
    ) -> Embeddings:
        call = EmbeddingCall(self._services, read_texts(texts, dimensions), read_context(context))
        await call.advance()
        return call.result

    async def warm_up(self) -> list[ModelCheck]:
        checks: list[ModelCheck] = await self._services.driver.call(self._discovery.warm_up)
        return checks

    async def aclose(self) -> None:
        await self._services.driver.close()
        await self._services.driver.call(self._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
