"""A request to the API and its response, apart from any server."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import lru_cache
from string import punctuation
from typing import TYPE_CHECKING
from urllib.parse import quote

from msgspec import json

from registry.core.context import ExecutionContext
from registry.core.ids import new_id
from registry.gateway.errors import ApiError, Headers

if TYPE_CHECKING:
    from registry.gateway.access import Caller
    from registry.gateway.protocols.base import Answer

_MAX_HEADER_CHARACTERS = 300
_HEADER_SAFE = punctuation.replace("%", " ")
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


class Request:
    """One HTTP request. Its headers' names are in lower case."""

    caller: Caller | None = None
    """Set by a gateway that has admitted it. Without one, the request is the application's own."""

    # What became of it, for the access log.
    model: str | None = None
    user: str | None = None
    answer: Answer | None = None
    error: ApiError | None = None

    def __init__(
        self,
        method: str,
        path: str,
        headers: dict[bytes, bytes],
        body: bytes = b"",
        context: ExecutionContext | None = None,
    ) -> None:
        self.method = method
        self.path = path
        self.headers = headers
        self.body = body
        self.context = context
        self.id = self.own_id = new_id()
        if (given := headers.get(b"x-request-id")) and _REQUEST_ID.fullmatch(given):
            self.id = given.decode()

    @property
    def secret(self) -> bytes:
        """The API key, as OpenAI's clients send it or else as Anthropic's do."""
        scheme, _, secret = self.headers.get(b"authorization", b"").partition(b" ")
        return (secret if scheme.lower() == b"bearer" else self.headers.get(b"x-api-key", b"")).strip()


@dataclass(slots=True)
class Response:
    """One HTTP response. A stream has its first events in `body`, and the others in `rest`."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    rest: AsyncGenerator[bytes, None] | None = None
    """Read it to its end, or close it."""
    stop: Callable[[], None] | None = None
    """Ends a stream's call, even while another thread or task waits in `rest`. Reading on is an error."""

    @classmethod
    def of(cls, content_type: bytes, body: bytes, headers: Headers = (), status: int = 200) -> Response:
        return cls(
            status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers], body
        )

    @classmethod
    def of_json(cls, value: object, headers: Headers = (), status: int = 200) -> Response:
        return cls.of(b"application/json", json.encode(value), headers, status)


def header_text(text: str) -> bytes:
    """Percent-encodes all but printable ASCII."""
    return _quoted(text[:_MAX_HEADER_CHARACTERS])


@lru_cache(1024)
def _quoted(text: str) -> bytes:
    return quote(text.strip(), _HEADER_SAFE).encode()
