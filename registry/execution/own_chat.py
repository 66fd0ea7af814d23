"""One chat attempt's exchange with the application's own code: its model, or an advisor's answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import structs

from registry.core.errors import ProviderError, RequestTimeoutError, ServerError
from registry.core.ports import END, Driver, Items
from registry.core.reply import NO_USAGE, Completion, ReasoningDelta, StreamEvent, TextDelta, Usage
from registry.core.request import ChatRequest
from registry.execution.job import AttemptTimer
from registry.execution.server_chat import Deltas, Receiver, chat_usage


class OwnExchange:
    """What every exchange with the application's own code shares."""

    adjustments: tuple[str, ...] = ()
    billable = False
    whole = False

    def usage(self, generous: bool) -> Usage:
        return NO_USAGE

    def close(self) -> None:
        """It holds no connection."""

    @contextmanager
    def _as_provider_errors(self) -> Iterator[None]:
        was_billable, self.billable = self.billable, True
        try:
            yield
        except ProviderError as error:
            self.billable = was_billable or isinstance(error, RequestTimeoutError)
            raise
        except Exception as error:
            raise ServerError(f"{type(error).__name__}: {error}") from None


class GivenAnswer(OwnExchange):
    """An advisor's answer, which passes the same checks as a model's and costs nothing."""

    def __init__(self, receiver: Receiver, completion: Completion) -> None:
        self._receiver = receiver
        self._completion = completion

    async def read(self, driver: Driver, server: int, timer: AttemptTimer) -> Sequence[StreamEvent] | None:
        if self.whole:
            return None
        self.whole = True
        return await self._receiver.accept(self._completion, _as_deltas(self._completion)) or None


class BeanChat(OwnExchange):
    """Asks an application's `ChatModel`: by `stream` for a caller who streams, if it has that method."""

    _items: Items | None = None

    def __init__(self, receiver: Receiver, request: ChatRequest, bean: Any) -> None:
        self._receiver = receiver
        self._request = request
        self._bean = bean
        self._completion = Completion()
        self._streamed: list[TextDelta | ReasoningDelta] = []

    def usage(self, generous: bool) -> Usage:
        return chat_usage(self._request, self._so_far(), self.whole, generous)

    async def read(self, driver: Driver, server: int, timer: AttemptTimer) -> Sequence[StreamEvent] | None:
        if self.whole:
            return None
        if self._receiver.streams and callable(getattr(self._bean, "stream", None)):
            if events := await self._read_stream(driver, timer):
                return events
        else:
            await self._read_whole(driver, timer)
        self.whole = True
        unseen = () if self._streamed else _as_deltas(self._completion)
        return await self._receiver.accept(self._so_far(), unseen) or None

    def close(self) -> None:
        if self._items:
            self._items.close()

    async def _read_whole(self, driver: Driver, timer: AttemptTimer) -> None:
        timer.restart()
        with self._as_provider_errors():
            answer = await driver.call(self._bean.complete, self._request, timeout=timer.remaining())
        if not isinstance(answer, str | Completion):
            raise ServerError(f"complete() returned {type(answer).__name__}, not a str or a Completion")
        self._completion = Completion(answer) if isinstance(answer, str) else answer

    async def _read_stream(self, driver: Driver, timer: AttemptTimer) -> Sequence[StreamEvent]:
        """The next events, or none at the stream's end."""
        timer.restart(for_first_token=self._items is None)
        self._items = self._items or driver.iterate(self._bean.stream, self._request)
        while True:
            with self._as_provider_errors():
                item = await self._items.next(timer.remaining())
            if item is END:
                return ()
            if isinstance(item, Completion):
                self._completion = item
                return ()
            delta = TextDelta(item) if isinstance(item, str) else item
            if not isinstance(delta, TextDelta | ReasoningDelta):
                raise ServerError(f"stream() gave {type(item).__name__}, not a str, a delta or a Completion")
            if delta.text:
                self._streamed.append(delta)
                if events := self._receiver.relay([delta]):
                    return events
                timer.restart()

    def _so_far(self) -> Completion:
        """The pieces that the caller saw are the text, whatever a closing `Completion` says."""
        if not self._streamed:
            return self._completion
        text, reasoning = (
            "".join([each.text for each in self._streamed if type(each) is kind])
            for kind in (TextDelta, ReasoningDelta)
        )
        return structs.replace(self._completion, text=text, reasoning=reasoning or self._completion.reasoning)


def _as_deltas(completion: Completion) -> Deltas:
    return [each for each in (ReasoningDelta(completion.reasoning), TextDelta(completion.text)) if each.text]
