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

_EVENT = re.compile(rb"(?:event: (.*)\n)?data: (\{.*)")
_OUTPUT_ITEMS: dict[str, Kind] = {
    "message": ResponseOutputMessage,
    "function_call": ResponseFunctionToolCall,
    "reasoning": ResponseReasoningItem,
}
_decode = msgspec.json.Decoder().decode


def read_object(kind: Kind, data: bytes) -> openai.BaseModel:
    try:
        if _holds_items(kind):
            return kind.model_validate(_with_typed_items(_decode(data)))
        return kind.model_validate_json(data)
    except ValidationError:
        # The SDK accepts what does not fit its types: base64 embeddings, or a field that it has added since.
        return kind.model_construct(**_decode(data))


class Stream(openai.Stream[Any]):
    """The SDK's stream, read from the in-process transport."""

    def __init__(self, client: openai.OpenAI, exchange: Exchange, wanted: Any) -> None:
        [kind] = get_args(wanted)
        super().__init__(cast_to=kind, response=exchange.http_response(), client=client)
        self._events = _events(exchange, self.response, _classes_by_name(kind))

    def __iter__(self) -> Iterator[Any]:
        return self._events

    def __next__(self) -> Any:
        return next(self._events)


class AsyncStream(openai.AsyncStream[Any]):
    """As `Stream`, for asyncio."""

    def __init__(self, client: openai.AsyncOpenAI, exchange: Exchange, wanted: Any) -> None:
        [kind] = get_args(wanted)
        super().__init__(cast_to=kind, response=exchange.http_response(), client=client)
        self._events = _async_events(exchange, self.response, _classes_by_name(kind))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._events

    async def __anext__(self) -> Any:
        return await anext(self._events)


def _events(exchange: Exchange, response: httpx2.Response, kinds: dict[bytes, Kind]) -> Iterator[Any]:
    with closing(response):
        for piece in exchange:
            for name, data in _EVENT.findall(piece):
                yield read_object(kinds[name], data)


async def _async_events(
    exchange: Exchange, response: httpx2.Response, kinds: dict[bytes, Kind]
) -> AsyncIterator[Any]:
    async with aclosing(response):
        async for piece in exchange:
            for name, data in _EVENT.findall(piece):
                yield read_object(kinds[name], data)


@cache
def _classes_by_name(kind: Any) -> dict[bytes, Kind]:
    """Chat completions have one class of event, with no name. Responses name theirs by `type`."""
    if isinstance(kind, type):
        return {b"": kind}
    union, *_ = get_args(kind)
    return {get_args(each.model_fields["type"].annotation)[0].encode(): each for each in get_args(union)}


@cache
def _holds_items(kind: Kind) -> bool:
    return not kind.model_fields.keys().isdisjoint(("item", "response", "output"))


def _with_typed_items(fields: Json) -> Json:
    """Left to itself, pydantic would try each of thirty classes on an output item."""
    if "item" in fields:
        fields["item"] = _item(fields["item"])
    else:
        response = fields.get("response", fields)
        response["output"] = list(map(_item, response["output"]))
    return fields


def _item(fields: Json) -> openai.BaseModel:
    return _OUTPUT_ITEMS[fields["type"]].model_validate(fields)
