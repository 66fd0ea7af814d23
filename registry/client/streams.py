"""A streamed call as callers iterate over it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from registry.client.router import Router, reply_of
from registry.core.blocking import run_blocking
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError
from registry.core.reply import Reply, StreamEvent, TextDelta
from registry.execution.call import Call
from registry.execution.chat_job import ChatJob

OutputT = TypeVar("OutputT")


class _Stream(Generic[OutputT]):
    """The request goes out at the first read, and ends when the reading does."""

    _call: Call | None = None
    _reply: Reply[OutputT] | None = None
    _started = False

    def __init__(self, router: Router, job: ChatJob, context: ExecutionContext) -> None:
        self._router = router
        self._job = job
        self._context = context

    @property
    def reply(self) -> Reply[OutputT]:
        if self._reply is None:
            raise InvalidRequestError("The stream has no reply, since it was not read to its end.")
        return self._reply

    @property
    def metadata(self) -> dict[str, Any]:
        """Who is answering, from the first event on. Recovery may yet change it."""
        return self._call.recorder.describe(self._call.recorder.chosen) if self._call else {}

    def close(self) -> None:
        self._started = True
        if self._call:
            self._call.abandon()

    def _begin(self, shows_events: bool) -> None:
        if self._started:
            raise InvalidRequestError("A stream can be read only once, inside its `with` block.")
        self._started, self._job.shows_events = True, shows_events

    async def _next(self) -> Sequence[StreamEvent] | None:
        if self._call is None:
            self._call = await self._router.start(self._job, self._context)
        elif self._call.recorder.record:
            raise InvalidRequestError("The stream was closed before its end.")
        if (events := await self._call.advance()) is None:
            self._reply = reply_of(self._call, self._job)
        return events


class Stream(_Stream[OutputT]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return self._read(shows_events=False)

    def events(self) -> Iterator[StreamEvent]:
        return self._read(shows_events=True)

    def _read(self, shows_events: bool) -> Iterator[Any]:
        self._begin(shows_events)
        try:
            while (events := run_blocking(self._next())) is not None:
                yield from events if shows_events else _texts(events)
        finally:
            self.close()


class AsyncStream(_Stream[OutputT]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[str]:
        return self._read(shows_events=False)

    def events(self) -> AsyncIterator[StreamEvent]:
        return self._read(shows_events=True)

    async def _read(self, shows_events: bool) -> AsyncIterator[Any]:
        self._begin(shows_events)
        try:
            while (events := await self._next()) is not None:
                for item in events if shows_events else _texts(events):
                    yield item
        finally:
            self.close()


def _texts(events: Sequence[StreamEvent]) -> list[str]:
    return [event.text for event in events if type(event) is TextDelta]
