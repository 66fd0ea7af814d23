"""A streamed call as callers iterate over it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from registry.client.dispatcher import ChatCall
from registry.core.blocking import run_blocking
from registry.core.errors import InvalidRequestError
from registry.core.reply import Reply, StreamEvent, TextDelta

OutputT = TypeVar("OutputT")


class _Stream(Generic[OutputT]):
    """The request goes out at the first read, and ends when the reading does."""

    _started = _closed = False

    def __init__(self, call: ChatCall) -> None:
        self._call = call

    @property
    def reply(self) -> Reply[OutputT]:
        if self._call.reply is None:
            raise InvalidRequestError("The stream has no reply, since it was not read to its end.")
        return self._call.reply

    @property
    def metadata(self) -> dict[str, Any]:
        """Who is answering, from the first event on. Recovery may yet change it."""
        return self._call.metadata

    def close(self) -> None:
        self._started = self._closed = True
        self._call.abandon()

    def _begin(self, shows_events: bool, tool_deltas: bool) -> None:
        if self._started:
            raise InvalidRequestError("A stream can be read only once, inside its `with` block.")
        job = self._call.job
        self._started, job.shows_events, job.shows_tool_deltas = True, shows_events, tool_deltas

    def _next(self) -> Coroutine[Any, Any, Sequence[StreamEvent] | None]:
        if self._closed:
            raise InvalidRequestError("The stream was closed before its end.")
        return self._call.advance()


class Stream(_Stream[OutputT]):
    """A streamed answer. Iterate for its text, or use `events()`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return self._read(shows_events=False)

    def events(self, *, tool_deltas: bool = False) -> Iterator[StreamEvent]:
        return self._read(shows_events=True, tool_deltas=tool_deltas)

    def _read(self, shows_events: bool, tool_deltas: bool = False) -> Iterator[Any]:
        self._begin(shows_events, tool_deltas)
        try:
            while (events := run_blocking(self._next())) is not None:
                yield from events if shows_events else _texts(events)
        finally:
            self.close()


class AsyncStream(_Stream[OutputT]):
    """As `Stream`, with `async with` and `async for`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[str]:
        return self._read(shows_events=False)

    def events(self, *, tool_deltas: bool = False) -> AsyncIterator[StreamEvent]:
        return self._read(shows_events=True, tool_deltas=tool_deltas)

    async def _read(self, shows_events: bool, tool_deltas: bool = False) -> AsyncIterator[Any]:
        self._begin(shows_events, tool_deltas)
        try:
            while (events := await self._next()) is not None:
                for item in events if shows_events else _texts(events):
                    yield item
        finally:
            self.close()


def _texts(events: Sequence[StreamEvent]) -> list[str]:
    return [event.text for event in events if type(event) is TextDelta]
