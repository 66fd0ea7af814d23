"""The contract between the engine and a protocol."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from registry.core.descriptors import ModelCapabilities
from registry.core.errors import BadRequestError, ProviderError, ServerError
from registry.core.ledger import Usage
from registry.core.reply import Completion, Delta
from registry.core.request import ChatRequest
from registry.core.runtime import Runtime, Target

MAX_BODY_BYTES = 64 * 2**20
"""Of a whole reply, which the engine enforces; also of all the content of a streamed one."""

CountedVectors = tuple[list[list[float]], Usage | None]


def too_large(limit: int = MAX_BODY_BYTES) -> ServerError:
    return ServerError(f"the reply is over the limit of {limit >> 20} MiB")


class WireRequest(Struct, frozen=True):
    """A request as a codec has encoded it."""

    path: str
    """Appended to the server's address, unless it is a whole URL itself."""
    body: bytes = b""
    method: str = "POST"
    adjustments: tuple[str, ...] = ()
    """Such as `dropped temperature` or `renamed max_tokens to max_completion_tokens`."""
    own_limit: int = 0
    """The token limit that the codec chose below the model's own, where the protocol needs one."""


class ListedModel(Struct, frozen=True):
    """One model in a server's list."""

    name: str
    chat: bool = True
    remote: bool = False
    """The server only forwards this model's prompts to a cloud."""


class ModelPage(Struct, frozen=True):
    """One page of a server's list of models."""

    models: list[ListedModel]
    next_request: WireRequest | None = None


class ReplyReader(Protocol):
    """Reads the body of one 2xx reply, streamed or whole, in packets of any size."""

    progress: int
    """Grows with all content, also that which gives no delta yet. Comments and pings leave it alone."""
    done: bool
    """The stream's terminator or a failure was read, so nothing more will count."""
    finished: bool
    """A finish reason or the terminator was read: the answer is whole even if the socket now breaks."""

    adjustments: tuple[str, ...]
    """What it has changed in the answer, once that is finished."""

    shows_tool_deltas: bool
    """Set by the engine where the caller wants `ToolCallDelta` values."""

    def feed(self, data: bytes) -> Sequence[Delta]:
        """Never raises: a failure sets `done`, after the deltas before it, and `finish` raises it."""

    def flush(self) -> Sequence[Delta]:
        """At the body's end, before `finish`: the deltas that were held back."""

    def finish(self) -> Completion:
        """Raises a `ProviderError` unless the answer is whole and was neither refused nor filtered."""

    def partial(self) -> Completion:
        """What has been read, with any usage reported, for charging an attempt that failed."""


class Codec(ABC):
    """Translates for one runtime. It does no I/O and keeps nothing between requests."""

    embedding_batch_size = 96
    embedding_batch_bytes = 250_000
    """The most text that one request may hold, unless it is a single text."""
    lists_every_model = True
    """False where a model can be called although the list lacks it, as with deployments and aliases."""
    imitated_by_ollama = False
    """Ollama serves this protocol too, but cuts long prompts over it."""
    takes_max_price = False
    """The server's price varies, so a request under a budget needs its target's `max_price`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """Those of every request, in lower case: the content type, and the key if the runtime has one."""

    @abstractmethod
    def encode(self, target: Target, request: ChatRequest, stream: bool) -> WireRequest:
        """Raises `BadRequestError` for what this protocol cannot carry."""

    @abstractmethod
    def reader(self, target: Target, request: ChatRequest, stream: bool) -> ReplyReader: ...

    @abstractmethod
    def error(self, status: int, headers: Mapping[str, str], body: bytes, now: float) -> ProviderError:
        """Sorts a reply that is not 2xx. The engine redacts and shortens the message."""

    @abstractmethod
    def list_request(self) -> WireRequest:
        """A free request for the first page of models, which also proves the connection."""

    @abstractmethod
    def decode_list(self, request: WireRequest, body: bytes) -> ModelPage: ...

    def describe_request(self, name: str) -> WireRequest | None:
        """A free request for what a model can do, where the protocol has one. It loads no model."""
        return None

    def decode_description(self, body: bytes) -> ModelCapabilities:
        return ModelCapabilities()

    def takes_documents(self, target: Target) -> bool:
        """Whether a PDF can be sent. A text document always can."""
        return target.capabilities.documents is True

    def encode_embedding(self, target: Target, texts: Sequence[str], dimensions: int | None) -> WireRequest:
        raise BadRequestError(f"{self.runtime.provider.name} has no embeddings")

    def decode_embedding(self, target: Target, body: bytes) -> CountedVectors:
        raise BadRequestError(f"{self.runtime.provider.name} has no embeddings")

    def embedding_batch(self, target: Target) -> int:
        """The most texts that one request may hold."""
        return self.embedding_batch_size

    def accepts_prefill(self, target: Target) -> bool:
        """Whether a last message from the assistant is continued, and not answered or refused."""
        return False

    def caps_reasoning(self, target: Target) -> bool:
        """Whether `max_tokens` also bounds the reasoning that is billed, as a budget assumes."""
        return True

    def warm_up_request(self, target: Target, embedding: bool) -> WireRequest | None:
        """A free request that loads the model into memory, where the protocol has one."""
        return None

    def is_listed(self, name: str, listed: frozenset[str]) -> bool:
        return name in listed
