"""One attempt's exchange with a server. Its prompt and its model come from an `Outbound` alone."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Generic, Protocol

from msgspec import Struct

from registry.core.clock import AttemptTimer
from registry.core.errors import (
    BadRequestError,
    ConnectionFailedError,
    ContextLengthError,
    InvalidRequestError,
    ProviderError,
    RequestTimeoutError,
    ServerError,
)
from registry.core.http import HttpRequest, HttpResponse
from registry.core.ledger import NO_USAGE, Usage
from registry.core.ports import Driver
from registry.core.reply import Completion, Delta
from registry.core.request import ChatRequest, EmbeddingRequest
from registry.core.runtime import MaxPrice
from registry.core.tokens import estimated_chat_usage, estimated_text_usage, utf8_length
from registry.privacy.audit import UnrecordedError
from registry.privacy.egress import Outbound, RequestT
from registry.providers.codec import MAX_BODY_BYTES, ReplyReader, WireRequest, too_large
from registry.providers.common.schemas import is_slow_to_encode
from registry.upstream.blame import reconsidered
from registry.upstream.hidden_ollama import refuse_cloud_copy, send_uncut
from registry.upstream.locality import LocalityCheck
from registry.upstream.requests import http_request, read_body, rejection, sign
from registry.upstream.routes import Route, RuntimeLink

_DRAIN_SECONDS = 0.05


class Exchange(Protocol):
    """One attempt's dealings with one model."""

    adjustments: tuple[str, ...]
    streamed: bool
    """The server streams its answer, and so stops when the connection is closed."""
    whole: bool
    """It was read to its end, so no more can be billed than was seen."""

    @property
    def billable(self) -> bool:
        """True if the model may have begun to work."""

    def usage(self) -> Usage:
        """As reported, or else estimated: roughly, or under a budget from above."""

    def close(self) -> None: ...


class ChatExchange(Exchange, Protocol):
    """An exchange that asks for one answer."""

    completion: Completion | None
    protocol_limit: int
    """The token limit that the codec chose, where the protocol needs one."""

    async def read(self) -> Sequence[Delta]:
        """The next pieces of the answer. With the last ones, which may be none, `completion` is set."""

    def so_far(self) -> Completion: ...


class EmbeddingExchange(Exchange, Protocol):
    """An exchange that asks for vectors."""

    batches: Batches

    async def read(self) -> None:
        """Embeds all the texts. After an error, `batches` holds those that were done."""


class Batches:
    """The vectors that an exchange has got so far, all of one width, and their usage."""

    def __init__(self, width: int) -> None:
        """`width` is that of the call's earlier vectors, or else the request's `dimensions`, or 0."""
        self.vectors: list[list[float]] = []
        self.usage = NO_USAGE
        self._width = width

    def add(self, vectors: list[list[float]], texts: int, usage: Usage, dimensions: int | None) -> None:
        if len(vectors) != texts:
            raise ServerError(f"{len(vectors)} vectors came back for {texts} texts")
        if dimensions and vectors and len(vectors[0]) != dimensions:
            raise BadRequestError(
                f"the model ignores `dimensions`: its vectors have {len(vectors[0])}, not {dimensions}"
            )
        self._width = width = self._width or (len(vectors[0]) if vectors else 0)
        if any(len(vector) != width for vector in vectors):
            raise ServerError(f"a vector does not have the expected {width} dimensions")
        self.vectors += vectors
        self.usage += usage


class _HttpExchange(Struct, Generic[RequestT], eq=False):
    """Opens a reply, and knows at each moment whether the request may be billed."""

    _outbound: Outbound[RequestT]
    _route: Route
    _link: RuntimeLink
    _server: int
    _driver: Driver
    _timer: AttemptTimer
    _under_budget: bool
    _max_price: MaxPrice | None

    adjustments: tuple[str, ...] = ()
    streamed: bool = False
    whole: bool = False
    _billable: bool = False
    _sending: HttpRequest | None = None
    _response: HttpResponse | None = None

    @property
    def billable(self) -> bool:
        # Asked of the transport for as long as it sends, since an attempt can be stopped at any moment.
        return self._sending.sent if self._sending else self._billable

    def close(self) -> None:
        if response := self._response:
            self._response = None
            response.close()

    async def _load_transport(self) -> None:
        """Imports its library off the event loop, and before the server's time begins."""
        await self._driver.call(lambda: self._driver.transport)

    def _open(self, encode: Callable[[], WireRequest]) -> Awaitable[HttpResponse]:
        """Sends the prompt. Afterwards `_link` has the codec that reads the reply, which may be Ollama's."""
        if self._route.entry is not self._outbound.entry:
            raise InvalidRequestError("The request was cleared for another model.")
        knows_protocol = self._server in self._link.as_configured or self._route.target.api
        if knows_protocol and not self._outbound.confirm_local:
            return self._send(encode())
        return self._check_and_send(encode, bool(knows_protocol))

    async def _check_and_send(self, encode: Callable[[], WireRequest], knows_protocol: bool) -> HttpResponse:
        """Sends with the checks for Ollama, which may forward a model or cut a prompt from another API."""
        configured, earlier = self._link, self.adjustments

        async def send(link: RuntimeLink) -> HttpResponse:
            if link is not configured:
                self._link, self.adjustments = link, (*earlier, "used Ollama's own API, which cuts no prompt")
            return await (self._send_if_local if self._outbound.confirm_local else self._send)(encode())

        if knows_protocol:
            return await send(configured)
        return await send_uncut(self._driver, configured, self._server, self._timer, send)

    async def _send_if_local(self, wire: WireRequest) -> HttpResponse:
        """Sends a prompt, unless its server is an Ollama that would forward the model to a cloud."""
        checks, server = self._route.locality_checks, self._server
        check = checks.get(server) or checks.setdefault(server, LocalityCheck(self._route.target.name))
        if self._link.runtime.provider.name != "ollama":
            await refuse_cloud_copy(self._driver, self._link, server, self._timer, check)
            return await self._send(wire)
        if not await check.confirm(self._link.codec, self._fetch, self._timer.clock.monotonic()):
            return await self._send(wire)
        try:
            return await self._send(check.with_suffix(wire))
        except ProviderError as error:
            if error.status in (400, 404):  # The model or the server may have been replaced.
                checks.pop(server, None)
            if error.status == 404:
                raise error.with_message(f"{error} (or it is a cloud model, which got no prompt)") from None
            raise

    async def _fetch(self, wire: WireRequest) -> bytes:
        """The body of the reply to a request that holds no prompt, and so is not billed."""
        try:
            return await read_body(await self._send(wire, has_prompt=False))
        finally:
            self.close()
            self._billable, self._sending = False, None

    async def _send(self, wire: WireRequest, has_prompt: bool = True) -> HttpResponse:
        link, timer = self._link, self._timer
        request = http_request(link, self._server, wire)
        if audit := self._outbound.audit if has_prompt else None:
            await audit.record(request.url, request.body, timer)
        if link.signer:
            await sign(self._driver, link.signer, request, timer)
        # A kept-alive connection that the server had closed looks just like a request that it took and
        # dropped. Sending again could then cost twice, which one reservation does not cover.
        may_resend = self._route.pool.endpoints[self._server].server.kept_alive and not self._under_budget
        self._sending = request
        try:
            response = await self._driver.transport.send(request, timer)
        except ConnectionFailedError as error:
            self._billable, self._sending = error.sent, None
            if not (error.sent and may_resend):
                raise
            try:
                if audit:
                    await audit.record(request.url, request.body, timer)
                response = await self._driver.transport.send(request, timer)
            except (ConnectionFailedError, UnrecordedError):
                raise error from None  # The server may have died with the first request in hand.
        # A gateway that gave up waiting says nothing of whether the model behind it did.
        self._billable = response.status < 300 or response.status in (504, 524)
        self._response, self._sending = response, None
        if response.status >= 300:
            refusal = await rejection(link, response, timer)
            asked, now = self._outbound.request, timer.clock.monotonic()
            raise reconsidered(refusal, asked, self._route.pool, self._server, now)
        return response


class ServerChat(_HttpExchange[ChatRequest], kw_only=True):
    """Sends one chat to a server, and reads its answer."""

    streams: bool
    tool_deltas: bool
    """These two say how the caller reads."""
    rejected_options: frozenset[str]
    """Those that the model has refused in this call."""

    completion: Completion | None = None
    protocol_limit: int = 0
    _reader: ReplyReader | None = None

    def so_far(self) -> Completion:
        return self.completion or (self._reader.partial() if self._reader else Completion())

    def usage(self) -> Usage:
        seen = self.so_far()
        if seen.usage and self.whole:
            return seen.usage
        return estimated_chat_usage(self._outbound.request, seen, self._under_budget)

    async def read(self) -> Sequence[Delta]:
        timer = self._timer
        if response := self._response:
            timer.restart()  # From now, so that a slow reader is never taken for a slow model.
        else:
            self.streamed = self.streams and self._route.target.capabilities.streaming is not False
            if not self._driver.has_transport:
                await self._load_transport()
            is_long = not self._driver.blocks and is_slow_to_encode(self._outbound.request)
            encode = await self._encoded_ahead() if is_long else self._encode
            timer.restart(timer.first_token_timeout if self.streamed else None)
            self._response = response = await self._open(encode)
        reader = self._reader
        assert reader is not None
        if not self.streamed:
            size = 0
            while piece := await response.read():
                if (size := size + len(piece)) > MAX_BODY_BYTES:
                    raise too_large()
                reader.feed(piece)
        elif deltas := await self._read_stream(response, reader):
            return deltas
        self._response = None
        response.close()
        held_back = reader.flush() if self.streams else ()
        try:
            self.completion = reader.finish()
        except ProviderError:
            self.whole = (reader.finished or not self.streamed) and reader.partial().usage is not None
            raise
        self.whole = True
        self.adjustments += reader.adjustments
        return held_back

    async def _encoded_ahead(self) -> Callable[[], WireRequest]:
        """Encodes on a thread, so that other calls don't wait. A link that changes needs it done again."""
        link, encoded = self._link, await self._driver.call(self._encode)
        return lambda: encoded if self._link is link else self._encode()

    def _encode(self) -> WireRequest:
        """Writes the request for the link's codec, and starts the reader of its reply."""
        codec, target, request = self._link.codec, self._route.target, self._outbound.request
        if self.rejected_options:
            target = replace(target, rejected_options=self.rejected_options)
        if self._max_price:
            target = replace(target, max_price=self._max_price)
        self._reader = codec.reader(target, request, self.streamed)
        self._reader.shows_tool_deltas = self.tool_deltas
        try:
            encoded = codec.encode(target, request, self.streamed)
        except (UnicodeError, TypeError, RecursionError) as error:
            raise InvalidRequestError(
                f"The request cannot be written as JSON ({type(error).__name__})."
            ) from None
        self.adjustments += encoded.adjustments
        self.protocol_limit = encoded.own_limit
        return encoded

    async def _read_stream(self, response: HttpResponse, reader: ReplyReader) -> Sequence[Delta]:
        """The next deltas, or none at the stream's end."""
        timer = self._timer
        try:
            while not reader.done:
                if timer.remaining() <= 0:
                    raise RequestTimeoutError("timed out")
                if not (piece := await response.read()):
                    return ()
                progress = reader.progress
                if deltas := reader.feed(piece):
                    return deltas
                if reader.progress != progress:
                    timer.restart()
        except (ConnectionFailedError, RequestTimeoutError):
            if reader.finished:
                return ()
            raise
        if reader.finished:
            # The body's last bytes may trail the terminator; without them the connection is lost for reuse.
            timer.restart(_DRAIN_SECONDS)
            with suppress(ProviderError):
                await response.read()
        return ()


class ServerEmbedding(_HttpExchange[EmbeddingRequest], kw_only=True):
    """Sends texts to a server in batches of the size that it takes."""

    batches: Batches
    whole: bool = True  # Input is all that embeddings cost, so what was sent bounds the bill.
    _unanswered: Sequence[str] = ()
    _most_texts: int = 0
    """Set once a batch has been refused as too long."""

    def usage(self) -> Usage:
        used = self.batches.usage
        return used + estimated_text_usage(self._unanswered, self._under_budget) if self._unanswered else used

    async def read(self) -> None:
        if not self._driver.has_transport:
            await self._load_transport()
        try:
            while len(self.batches.vectors) < len(self._outbound.request.texts):
                self._timer.restart()
                self._billable, self._unanswered = False, (batch := self._next_batch())
                try:
                    await self._embed(batch)
                except ContextLengthError as error:
                    # Halving finds the text that is too long, or a size of batch that the server takes.
                    if len(batch) == 1 or self.billable:
                        error.index = len(self.batches.vectors) if len(batch) == 1 else None
                        raise
                    self.close()
                    self._most_texts = len(batch) // 2
                self._unanswered = ()
        finally:
            self._unanswered = self._unanswered if self.billable else ()
            self._billable, self._sending = True, None

    async def _embed(self, batch: Sequence[str]) -> None:
        body = await read_body(await self._open(self._encode))
        self.close()
        vectors, usage = self._link.codec.decode_embedding(self._route.target, body)
        usage = usage or estimated_text_usage(batch, self._under_budget)
        self.batches.add(vectors, len(batch), usage, self._outbound.request.dimensions)

    def _encode(self) -> WireRequest:
        target = (
            replace(self._route.target, max_price=self._max_price) if self._max_price else self._route.target
        )
        try:
            return self._link.codec.encode_embedding(
                target, self._unanswered, self._outbound.request.dimensions
            )
        except UnicodeError:
            raise InvalidRequestError("A text holds a lone surrogate, which is not valid Unicode.") from None

    def _next_batch(self) -> Sequence[str]:
        codec, start, size = self._link.codec, len(self.batches.vectors), 0
        most = self._most_texts or codec.embedding_batch(self._route.target)
        batch = self._outbound.request.texts[start : start + most]
        for count, text in enumerate(batch):
            size += utf8_length([text])
            if count and size > codec.embedding_batch_bytes:
                return batch[:count]
        return batch
