"""Reads JSON into the SDK's objects with pydantic's parser, which is several times faster than the SDK's."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from functools import cache, partial
from typing import Any, get_args

import msgspec
import openai
from pydantic import ValidationError

from registry.integrations.openai.transport import Exchange

ReadEvent = Callable[[bytes], openai.BaseModel]

_EVENT_DATA = re.compile(rb"data: (\{.*)")


def read_object(kind: type[openai.BaseModel], data: bytes) -> openai.BaseModel:
    try:
        return kind.model_validate_json(data)
    except ValidationError:
        # The SDK accepts what does not fit its types: base64 embeddings, or a field that it added since.
        return kind.model_construct(**msgspec.json.decode(data))


class Stream(openai.Stream[Any]):
    """The SDK's stream, read from the in-process transport."""

    def __init__(self, client: openai.OpenAI, exchange: Exchange, wanted: Any) -> None:
        [kind] = get_args(wanted)
        super().__init__(cast_to=kind, response=exchange.http_response(), client=client)
        self._events = _events(exchange, _reader(kind))

    def __iter__(self) -> Iterator[Any]:
        return self._events

    def __next__(self) -> Any:
        return next(self._events)


class AsyncStream(openai.AsyncStream[Any]):
    """As `Stream`, for asyncio."""

    def __init__(self, client: openai.AsyncOpenAI, exchange: Exchange, wanted: Any) -> None:
        [kind] = get_args(wanted)
        super().__init__(cast_to=kind, response=exchange.http_response(), client=client)
        self._events = _async_events(exchange, _reader(kind))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._events

    async def __anext__(self) -> Any:
        return await anext(self._events)


def _events(exchange: Exchange, read: ReadEvent) -> Iterator[Any]:
    with closing(exchange):
        for piece in exchange:
            for data in _EVENT_DATA.findall(piece):
                yield read(data)


async def _async_events(exchange: Exchange, read: ReadEvent) -> AsyncIterator[Any]:
    async with aclosing(exchange):
        async for piece in exchange:
            for data in _EVENT_DATA.findall(piece):
                yield read(data)


class _Typed(msgspec.Struct):
    type: str


@cache
def _reader(kind: Any) -> ReadEvent:
    """Chat completions have one class of event. Responses have a union of them, told apart by `type`."""
    if isinstance(kind, type):
        return partial(read_object, kind)
    union, *_ = get_args(kind)
    by_type = {get_args(each.model_fields["type"].annotation)[0]: each for each in get_args(union)}
    read_type = msgspec.json.Decoder(_Typed).decode
    return lambda data: read_object(by_type[read_type(data).type], data)
