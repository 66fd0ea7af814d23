"""Makes the SDK's objects with pydantic's validator, which is several times faster than the SDK's own way."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from functools import cache
from typing import Any, get_args

import httpx2
import msgspec
import openai
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem
from pydantic import ValidationError

from registry.gateway.protocols.base import Json
from registry.integrations.openai.transport import Exchange

Kind = type[openai.BaseModel]

_EVENT_DATA = re.compile(rb"data: (\{.*)")
_OUTPUT_ITEMS: dict[str, Kind] = {
    "message": ResponseOutputMessage,
    "function_call": ResponseFunctionToolCall,
    "reasoning": ResponseReasoningItem,
}
_decode = msgspec.json.Decoder().decode


def read_object(kind: Kind, data: bytes) -> openai.BaseModel:
    return _object(kind, _decode(data))


class Stream(openai.Stream[Any]):
    """The SDK's stream, read from the in-process transport."""

    def __init__(self, client: openai.OpenAI, exchange: Exchange, wanted: Any) -> None:
        [kind] = get_args(wanted)
        super().__init__(cast_to=kind, response=exchange.http_response(), client=client)
        self._events = _events(exchange, self.response, _classes_by_type(kind))

    def __iter__(self) -> Iterator[Any]:
        return self._events

    def __next__(self) -> Any:
        return next(self._events)


class AsyncStream(openai.AsyncStream[Any]):
    """As `Stream`, for asyncio."""

    def __init__(self, client: openai.AsyncOpenAI, exchange: Exchange, wanted: Any) -> None:
        [kind] = get_args(wanted)
        super().__init__(cast_to=kind, response=exchange.http_response(), client=client)
        self._events = _async_events(exchange, self.response, _classes_by_type(kind))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._events

    async def __anext__(self) -> Any:
        return await anext(self._events)


def _events(exchange: Exchange, response: httpx2.Response, kinds: dict[str | None, Kind]) -> Iterator[Any]:
    with closing(response):
        for piece in exchange:
            for event in map(_decode, _EVENT_DATA.findall(piece)):
                yield _object(kinds[event.get("type")], event)


async def _async_events(
    exchange: Exchange, response: httpx2.Response, kinds: dict[str | None, Kind]
) -> AsyncIterator[Any]:
    async with aclosing(response):
        async for piece in exchange:
            for event in map(_decode, _EVENT_DATA.findall(piece)):
                yield _object(kinds[event.get("type")], event)


@cache
def _classes_by_type(kind: Any) -> dict[str | None, Kind]:
    """Chat completions have one class of event, with no `type`. Responses have a union of them."""
    if isinstance(kind, type):
        return {None: kind}
    union, *_ = get_args(kind)
    return {get_args(each.model_fields["type"].annotation)[0]: each for each in get_args(union)}


def _object(kind: Kind, fields: Json) -> openai.BaseModel:
    # Left to itself, pydantic would try each of thirty classes on an output item.
    if "item" in fields:
        fields["item"] = _item(fields["item"])
    elif "output" in (response := fields.get("response", fields)):
        response["output"] = list(map(_item, response["output"]))
    try:
        return kind.model_validate(fields)
    except ValidationError:
        # The SDK accepts what does not fit its types: base64 embeddings, or a field that it has added since.
        return kind.model_construct(**fields)


def _item(fields: Json) -> openai.BaseModel:
    return _object(_OUTPUT_ITEMS[fields["type"]], fields)
