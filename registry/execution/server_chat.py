"""One chat attempt's exchange with a server."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from registry.core.errors import (
    ConnectionFailedError,
    InvalidRequestError,
    ProviderError,
    RequestTimeoutError,
)
from registry.core.ports import Driver, HttpResponse
from registry.core.reply import Completion, Delta, StreamEvent, Usage
from registry.core.request import ChatRequest
from registry.core.tokens import answer_size, request_size
from registry.execution.http_exchange import HttpExchange
from registry.execution.job import AttemptTimer
from registry.health.routes import Route
from registry.providers.codec import MAX_BODY_BYTES, WireRequest, too_large
from registry.transports.requests import RuntimeLink

_DRAIN_SECONDS = 0.05
Deltas = Sequence[Delta]


class Receiver(Protocol):
    """Takes an answer from an exchange, in pieces and then whole."""

    streams: bool
    shows_tool_deltas: bool
    rejected_options: frozenset[str]
    protocol_limit: int

    def relay(self, deltas: Deltas) -> Sequence[StreamEvent]: ...

    async def accept(self, completion: Completion, unseen: Deltas) -> Sequence[StreamEvent]:
        """The stream's last events. Raises a `ProviderError` for an answer that will not do."""


def chat_usage(request: ChatRequest, seen: Completion, whole: bool, generous: bool) -> Usage:
    if seen.usage and whole:
        return seen.usage
    asked, answered = request_size(request), answer_size(seen)
    prompt, answer = (asked.at_most, answered.at_most) if generous else (asked.about, answered.about)
    reported = seen.usage or Usage()
    answer = min(answer, request.options.max_tokens or answer)
    return Usage(reported.input_tokens or prompt, max(reported.output_tokens, answer), estimated=True)


class ServerChat(HttpExchange):
    """Sends one chat to a server, and reads its answer."""

    _completion: Completion | None = None

    def __init__(
        self, receiver: Receiver, request: ChatRequest, route: Route, link: RuntimeLink, under_budget: bool
    ) -> None:
        super().__init__(route, link, under_budget)
        self._receiver = receiver
        self._request = request
        rejected = receiver.rejected_options
        self._target = target = replace(route.target, rejected_options=rejected) if rejected else route.target
        self._streamed = receiver.streams and target.capabilities.streaming is not False
        self._start_reader()

    def _start_reader(self) -> None:
        self._reader = self._link.codec.reader(self._target, self._request, self._streamed)
        self._reader.shows_tool_deltas = self._receiver.shows_tool_deltas

    def usage(self, generous: bool) -> Usage:
        return chat_usage(self._request, self._completion or self._reader.partial(), self.whole, generous)

    async def read(self, driver: Driver, server: int, timer: AttemptTimer) -> Sequence[StreamEvent] | None:
        if self._completion:
            return None
        if response := self._response:
            # Counted from now, so that a slow reader is never taken for a slow model.
            timer.restart()
        else:
            timer.restart(for_first_token=self._streamed)
            configured = self._link
            self._response = response = await self._open(driver, server, self._encode, timer)
            if self._link is not configured:
                self._start_reader()
        reader = self._reader
        if not self._streamed:
            await self._read_whole(response)
        elif events := await self._read_stream(response, timer):
            return events
        self.close()
        held_back = reader.flush() if self._receiver.streams else ()
        try:
            self._completion = reader.finish()
        except ProviderError:
            self.whole = (reader.finished or not self._streamed) and reader.partial().usage is not None
            raise
        self.whole = True
        return await self._receiver.accept(self._completion, held_back) or None

    def _encode(self) -> WireRequest:
        try:
            encoded = self._link.codec.encode(self._target, self._request, self._streamed)
        except (UnicodeError, TypeError, RecursionError) as error:
            raise InvalidRequestError(
                f"The request cannot be written as JSON ({type(error).__name__})."
            ) from None
        self.adjustments += encoded.adjustments
        self._receiver.protocol_limit = encoded.own_limit
        return encoded

    async def _read_whole(self, response: HttpResponse) -> None:
        size = 0
        while piece := await response.read():
            if (size := size + len(piece)) > MAX_BODY_BYTES:
                raise too_large()
            self._reader.feed(piece)

    async def _read_stream(self, response: HttpResponse, timer: AttemptTimer) -> Sequence[StreamEvent]:
        """The next events, or none at the stream's end."""
        reader = self._reader
        try:
            while not reader.done:
                if timer.remaining() <= 0:
                    raise RequestTimeoutError("timed out")
                if not (piece := await response.read()):
                    return ()
                progress = reader.progress
                if (deltas := reader.feed(piece)) and (events := self._receiver.relay(deltas)):
                    return events
                if reader.progress != progress:
                    timer.restart()
        except (ConnectionFailedError, RequestTimeoutError):
            if reader.finished:
                return ()
            raise
        if reader.finished:
            # The body's last bytes may trail the terminator; without them the connection is lost for reuse.
            timer.allow(_DRAIN_SECONDS)
            with suppress(ProviderError):
                await response.read()
        return ()
