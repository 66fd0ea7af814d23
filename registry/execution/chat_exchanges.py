"""One chat attempt: with a server, or with an application's own model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from registry.core.errors import (
    ConnectionFailedError,
    InvalidRequestError,
    ProviderError,
    RequestTimeoutError,
    ServerError,
)
from registry.core.ports import ChatModel, Driver, HttpResponse
from registry.core.reply import Completion, ReasoningDelta, StreamEvent, TextDelta, Usage
from registry.core.request import ChatRequest
from registry.core.tokens import answer_size, request_size
from registry.execution.http_exchange import HttpExchange
from registry.execution.job import AttemptTimer
from registry.health.routes import Route, RuntimeLink
from registry.providers.codec import MAX_BODY_BYTES, WireRequest
from registry.transports import requests as wire

_DRAIN_SECONDS = 0.05
_LONGEST_REASONING = 131_072
_USUAL_ANSWER_TOKENS = 256
Deltas = Sequence[TextDelta | ReasoningDelta]


class Receiver(Protocol):
    streams: bool

    def relay(self, deltas: Deltas) -> Sequence[StreamEvent]: ...

    def accept(self, completion: Completion, unseen: Deltas) -> Sequence[StreamEvent]:
        """The stream's last events. Raises a `ProviderError` for an answer that will not do."""


def _forecast(request: ChatRequest, uncapped_reasoning: int = 0) -> tuple[Usage, int]:
    size, answer = request_size(request), request.options.max_tokens or _USUAL_ANSWER_TOKENS
    return Usage(size.at_most, answer + uncapped_reasoning), size.about + answer


def _usage(request: ChatRequest, seen: Completion, whole: bool, generous: bool) -> Usage:
    if seen.usage and whole:
        return seen.usage
    asked, answered = request_size(request), answer_size(seen)
    prompt, answer = (asked.at_most, answered.at_most) if generous else (asked.about, answered.about)
    reported = seen.usage or Usage()
    answer = min(answer, request.options.max_tokens or answer)
    return Usage(reported.input_tokens or prompt, max(reported.output_tokens, answer), estimated=True)


class ServerChat(HttpExchange):
    _completion: Completion | None = None

    def __init__(
        self, receiver: Receiver, request: ChatRequest, route: Route, link: RuntimeLink, under_budget: bool
    ) -> None:
        super().__init__(route, link, under_budget)
        self._receiver = receiver
        self._request = request
        self._streamed = receiver.streams and route.target.capabilities.streaming is not False
        self._reader = link.codec.reader(route.target, request, self._streamed)

    def forecast(self) -> tuple[Usage, int]:
        target = self._route.target
        uncapped = target.capabilities.max_output_tokens or _LONGEST_REASONING
        return _forecast(self._request, 0 if self._link.codec.caps_reasoning(target) else uncapped)

    def usage(self, generous: bool) -> Usage:
        return _usage(self._request, self._completion or self._reader.partial(), self.whole, generous)

    async def read(self, driver: Driver, server: int, limits: AttemptTimer) -> Sequence[StreamEvent] | None:
        if self._completion:
            return None
        if response := self._response:
            # Counted from now, so that a slow reader is never taken for a slow model.
            limits.allow(limits.policy.timeout)
        else:
            limits.allow(limits.policy.first_token_timeout if self._streamed else limits.policy.timeout)
            response = await self._open(driver, server, self._encode(), limits.deadline)
        reader = self._reader
        if not self._streamed:
            await self._read_whole(response)
        elif events := await self._read_stream(response, limits):
            return events
        self.close()
        held_back = reader.flush() if self._receiver.streams else ()
        try:
            self._completion = reader.finish()
        except ProviderError:
            self.whole = (reader.finished or not self._streamed) and reader.partial().usage is not None
            raise
        self.whole = True
        return self._receiver.accept(self._completion, held_back) or None

    def _encode(self) -> WireRequest:
        try:
            encoded = self._link.codec.encode(self._route.target, self._request, self._streamed)
        except (UnicodeError, TypeError, RecursionError) as error:
            raise InvalidRequestError(
                f"The request cannot be written as JSON ({type(error).__name__})."
            ) from None
        self.adjustments += encoded.adjustments
        return encoded

    async def _read_whole(self, response: HttpResponse) -> None:
        size = 0
        while piece := await response.read():
            if (size := size + len(piece)) > MAX_BODY_BYTES:
                raise wire.too_large()
            self._reader.feed(piece)

    async def _read_stream(self, response: HttpResponse, limits: AttemptTimer) -> Sequence[StreamEvent]:
        """The next events, or none at the stream's end."""
        reader, deadline = self._reader, limits.deadline
        try:
            while not reader.done:
                if deadline.remaining() <= 0:
                    raise RequestTimeoutError("timed out")
                if not (piece := await response.read()):
                    return ()
                progress = reader.progress
                if (deltas := reader.feed(piece)) and (events := self._receiver.relay(deltas)):
                    return events
                if reader.progress != progress:
                    limits.allow(limits.policy.timeout)
        except (ConnectionFailedError, RequestTimeoutError):
            if reader.finished:
                return ()
            raise
        if reader.finished:
            # The body's last bytes may trail the terminator; without them the connection is lost for reuse.
            limits.allow(_DRAIN_SECONDS)
            with suppress(ProviderError):
                await response.read()
        return ()


class BeanChat:
    adjustments: tuple[str, ...] = ()
    billable = False
    whole = False

    def __init__(self, receiver: Receiver, request: ChatRequest, bean: ChatModel) -> None:
        self._receiver = receiver
        self._request = request
        self._bean = bean
        self._completion = Completion()

    def forecast(self) -> tuple[Usage, int]:
        return _forecast(self._request)

    def usage(self, generous: bool) -> Usage:
        return _usage(self._request, self._completion, self.whole, generous)

    async def read(self, driver: Driver, server: int, limits: AttemptTimer) -> Sequence[StreamEvent] | None:
        if self.whole:
            return None
        limits.allow(limits.policy.timeout)
        self.billable = True
        try:
            answer = await driver.call(
                self._bean.complete, self._request, timeout=limits.deadline.remaining()
            )
        except ProviderError as error:
            self.billable = isinstance(error, RequestTimeoutError)
            raise
        except Exception as error:
            raise ServerError(f"{type(error).__name__}: {error}") from None
        if not isinstance(answer, str | Completion):
            raise ServerError(f"complete() returned {type(answer).__name__}, not a str or a Completion")
        self._completion = completion = Completion(answer) if isinstance(answer, str) else answer
        self.whole = True
        deltas: Deltas = (ReasoningDelta(completion.reasoning), TextDelta(completion.text))
        return self._receiver.accept(completion, [each for each in deltas if each.text]) or None

    def close(self) -> None:
        """It holds no connection."""
