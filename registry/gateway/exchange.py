"""A request to the API, with its caller, its answer and its response, apart from any server."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from string import punctuation
from typing import Any, Literal, Protocol
from urllib.parse import quote

from msgspec import Struct, json

from registry.core.context import Allowance, ExecutionContext, Priority, TierId
from registry.core.ids import new_id
from registry.core.ledger import Usage
from registry.core.messages import Message, ToolCall
from registry.core.reply import Reply, TokenLogprob
from registry.gateway.errors import ApiError, Headers
from registry.models.entry import ModelEntry
from registry.models.snapshot import Snapshot
from registry.selection.permissions import allowed_tiers, may_use_tier, permission_refusal
from registry.settings.schema.gateway import Role

Json = dict[str, Any]
Ending = Literal["stop", "length", "tool_calls", "refusal", "content_filter"]

_MAX_HEADER_CHARACTERS = 300
_HEADER_SAFE = punctuation.replace("%", " ")
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request to the gateway, and their limits."""

    allowance: Allowance | None = None
    """`None` for a caller on this machine, of a gateway without keys."""
    local_only: bool = False
    expires_at: float = inf
    role: Role = "caller"
    user: str | None = None
    """The user that its key or token fixes."""
    user_header: bytes | None = None
    signed_in: bool = False
    """It came with a token, and shares its allowance's name with the others of its team who did."""
    priority: Priority = "interactive"

    @property
    def key(self) -> str | None:
        """The name under which its calls are recorded."""
        return self.allowance.name if self.allowance else None

    @property
    def team(self) -> str | None:
        return self.allowance.team.name if self.allowance and self.allowance.team else None

    def only_tier(self, snapshot: Snapshot) -> TierId | None:
        """What `auto` means where the `layers` of a key and its team leave no choice."""
        lists = [
            {snapshot.tiers.resolve(tier) for tier in layers or ()}
            for layers, models in allowed_tiers(self.allowance)
            if not models
        ]
        tiers = set.intersection(*lists) if lists else set()
        return tiers.pop() if len(tiers) == 1 else None

    def may_use_tier(self, tier: TierId | None, snapshot: Snapshot) -> bool:
        return may_use_tier(tier, snapshot, allowed_tiers(self.allowance))

    def may_use(self, entry: ModelEntry, snapshot: Snapshot) -> bool:
        return permission_refusal(entry, snapshot, self.local_only, allowed_tiers(self.allowance)) is None


class Answer(Struct):
    """A model's answer or refusal, ready to be written."""

    model: str
    ending: Ending
    usage: Usage
    cost: float | None
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    refusal: str | None = None
    annotations: Sequence[Json] = ()
    logprobs: Sequence[TokenLogprob] = ()
    notes: Json | None = None
    """What the protocol has no field for. It is written as `modelreg`."""
    signature: str = ""
    """The sealed reasoning of an answer with no call."""

    def with_notes(self, written: Json) -> Json:
        if self.notes:
            written["modelreg"] = self.notes
        return written


class History(Protocol):
    """Takes protection from turn to turn, for a client in the application's own process."""

    def marked(self, messages: Sequence[Message], body: Json) -> Sequence[Message]: ...

    def remember(self, reply: Reply[Any]) -> None: ...


class Request:
    """One HTTP request. Its headers' names are in lower case."""

    caller: Caller | None = None
    """Set by a gateway that has admitted it. Without one, the request is the application's own."""

    history: History | None = None

    claims: tuple[object, object] = None, None
    """The model and the user that its body names, before any check."""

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

    @property
    def summary_secret(self) -> bytes:
        """Seals a conversation's summary. A person's is their name, since the summary outlasts a token."""
        caller = self.caller
        return f"sign-in\0{caller.user}".encode() if caller and caller.signed_in else self.secret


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
