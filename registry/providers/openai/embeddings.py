"""Reads the embeddings of OpenAI's protocol."""

from __future__ import annotations

import struct

from msgspec import Struct

from registry.core.errors import ServerError
from registry.providers.codec import CountedVectors
from registry.providers.common.base import checked_vectors, decode_body


class _Vector(Struct):
    embedding: list[float] | bytes
    index: int | None = None

    def values(self) -> list[float]:
        if isinstance(self.embedding, list):
            return self.embedding
        if len(self.embedding) % 4:
            raise ServerError("An embedding in the reply is cut short.")
        return [value for (value,) in struct.iter_unpack("<f", self.embedding)]


class _Tokens(Struct):
    prompt_tokens: int | None = None


class _Embeddings(Struct):
    data: list[_Vector]
    usage: _Tokens | None = None


def read_embeddings(body: bytes) -> CountedVectors:
    reply = decode_body(body, _Embeddings)
    by_place = {
        place if item.index is None else item.index: item.values() for place, item in enumerate(reply.data)
    }
    places = range(len(reply.data))
    if by_place.keys() != set(places):
        raise ServerError("The reply's embeddings are not numbered one for each text.")
    tokens = reply.usage.prompt_tokens if reply.usage else None
    return checked_vectors([by_place[place] for place in places], tokens)
