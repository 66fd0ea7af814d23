"""What the routing logic needs from outside. The container supplies each of these."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar, runtime_checkable

from registry.core.http import Transport
from registry.core.reply import Completion
from registry.core.request import ChatRequest, EmbeddingRequest

T = TypeVar("T")
Work = Callable[..., Coroutine[Any, Any, Any]]
Vectors = Sequence[Sequence[float]]


@runtime_checkable
class ChatModel(Protocol):
    """A model that can answer. An application's own needs only `complete`, which may be async.

    One whose prompts never leave the premises also sets `local = True`. To stream, it adds `stream`.
    """

    def complete(self, request: ChatRequest) -> Completion | str | Awaitable[Completion | str]: ...


@runtime_checkable
class EmbeddingModel(Protocol):
    """An application's own model of embeddings. As with `ChatModel`, it may be async and set `local`."""

    def embed(self, request: EmbeddingRequest) -> Vectors | Awaitable[Vectors]: ...


class Workers(Protocol):
    """Runs coroutines side by side, each in a copy of its starter's context variables."""

    def start(self, function: Work, *args: Any) -> None: ...

    async def next_result(self) -> Any:
        """Of whichever ends first. Raises what it raised."""

    async def close(self) -> None:
        """Cancels those that run. A thread cannot be cancelled, and ends by itself."""


class Pending(Protocol):
    """A coroutine that runs beside its starter, on a thread or as a task."""

    def done(self) -> bool: ...

    def result(self) -> Any: ...

    def exception(self) -> BaseException | None: ...

    def cancel(self) -> bool:
        """A thread cannot be cancelled, and ends by itself."""

    def cancelled(self) -> bool: ...

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class Items(Protocol):
    """What an application's generator yields, read one item at a time."""

    async def next(self, timeout: float) -> Any:
        """The next item, or `END`. Raises what the generator raised, or `RequestTimeoutError`."""

    def close(self) -> None:
        """Stops the generator, at once or at its next item."""


END: Any = object()
AS_NAMED: Any = object()
"""As the `local` of a test's model: it is as local as the model whose name it has."""
LATER: Any = None
"""The default of a field that is set in a later step, before anything reads it."""


class Driver(Protocol):
    """How the engine waits. The blocking driver never suspends, so its coroutines need no event loop."""

    blocks: bool
    """It waits on the calling thread, and not on an event loop."""
    has_transport: bool
    """False until `transport` is first read, which imports a library."""

    @property
    def transport(self) -> Transport: ...

    async def sleep(self, seconds: float) -> None: ...

    async def wait_until_done(self, future: Future[Any], timeout: float | None) -> bool:
        """Waits for what another thread or task will finish. False if the time runs out first."""

    async def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """Runs code that may block or be async: an application's model or tool, or a cloud SDK."""

    async def wait_for(self, awaitable: Awaitable[T], timeout: float | None) -> T:
        """Awaits what an application's async code has returned."""

    def iterate(self, function: Callable[..., Any], *args: Any) -> Items:
        """Starts an application's generator, which may block or be async."""

    async def query(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a store operation, after all that were queried or deferred before it."""

    def defer(self, function: Callable[..., object], *args: Any) -> None:
        """As `query`, without waiting, so that it also works while a call is being cancelled."""

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> Pending:
        """Runs it in a copy of the caller's context variables."""

    async def wait_for_first(self, spawned: Sequence[Pending], timeout: float | None) -> None:
        """Until one of them is done, or the time has passed. None is cancelled either way."""

    def workers(self) -> Workers: ...

    async def close(self) -> None: ...
