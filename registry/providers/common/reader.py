"""The `ReplyReader` of every built-in protocol. A protocol adds only what its events mean."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import TYPE_CHECKING, ClassVar, TypeVar

from msgspec import convert
from msgspec.json import Decoder

from registry.core.errors import (
    ContextLengthError,
    InvalidOutputError,
    ProviderError,
    ServerError,
    TruncatedAnswerError,
)
from registry.core.reply import Completion, Delta, TextDelta
from registry.core.request import ChatRequest
from registry.providers.codec import MAX_BODY_BYTES, too_large
from registry.providers.common.assembly import Assembly
from registry.providers.common.cut_prompts import was_cut
from registry.providers.common.failures import error_in_success
from registry.providers.common.framing import Framing, ServerSentEvents, check_event_size
from registry.providers.common.thinking import Deltas
from registry.providers.common.wire import MAX_ANSWER_BYTES, MAX_REPLY_MARKS, UNREADABLE, count_marks

if TYPE_CHECKING:
    from registry.providers.common.written_calls import WrittenCalls

T = TypeVar("T")


class Reader(Assembly, ABC):
    """Reads one reply. The body's first bytes, and not the request, tell a stream from a whole reply."""

    framing: ClassVar[Callable[[], Framing]] = ServerSentEvents

    request: ChatRequest
    stream = False
    fewest_after_cut: float = inf
    """A lower count of the prompt's tokens is no sign of a cut, but of a server that does not count."""
    written_calls: WrittenCalls | None = None
    """Set where the model may write a tool call as text."""

    adjustments: tuple[str, ...] = ()
    done = False
    _events: Framing | None = None
    _body: bytes | bytearray = b""
    _is_whole = False
    _closed = False
    _failure: ProviderError | None = None

    @abstractmethod
    def read_event(self, data: bytes) -> None:
        """Passes one event's content to the `add_` methods. May raise a `ProviderError`."""

    @abstractmethod
    def read_whole(self, data: bytes) -> bool:
        """The same for a whole body. False where it is no answer, as with an error inside a 200."""

    def decode(self, decoder: Decoder[T], data: bytes) -> T:
        try:
            return decoder.decode(data)
        except UNREADABLE:
            # msgspec refuses what servers do send: half of a UTF-16 pair, as an escape.
            value: T = convert(json.loads(data), decoder.type, strict=False)
            self._surrogates = True
            return value

    def feed(self, data: bytes) -> Sequence[Delta]:
        if self.done or not data:
            return ()
        if self._events is not None:
            return self._read(self._events.feed, data)
        if not self._body:
            self._body = data
        else:
            if isinstance(self._body, bytes):
                self._body = bytearray(self._body)
            self._body += data
            if len(self._body) > MAX_BODY_BYTES:
                self._fail(too_large())
        return self._sniff() if self.stream and not self._is_whole else ()

    def flush(self) -> Sequence[Delta]:
        out = () if self._closed else self._close()
        # In a whole reply a lone end tag may have moved text to the reasoning, and nobody has seen either.
        return self._tags.as_deltas() if out is None else out

    def finish(self) -> Completion:
        if not self._closed:
            self._close()
        if self._failure:
            raise self._failure
        if not (self.finished or self._refusal):
            raise ServerError("The stream ended before the answer did, with no finish reason.")
        if self._tokens_read >= self.fewest_after_cut and was_cut(self.request, self._tokens_read):
            error = ContextLengthError(
                f"The server cut the prompt: it read only {self._tokens_read} tokens, far fewer than it "
                "was sent. Load the model with a larger context window."
            )
            error.retryable = False
            raise error
        return self._completion()

    def _close(self) -> Deltas | None:
        """Reads the body's end. Gives a stream's last deltas, or `None` for a whole answer."""
        self._closed = True
        out: Deltas = []
        if self._events is None and not self.done:
            if self._body[:1] != b"{":
                out = self._sniff()
            if self._events is None:
                self._read_body()
        if (events := self._events) is not None and not self.done:
            out += self._read(lambda _: events.close(), b"")
        if not self.finished or self._rejection or self._refusal:
            return out
        self._out = []
        self._release_text()
        if self._calls:
            self._show_held_arguments(self._calls)
        if self.written_calls:
            self._take_written_calls(self.written_calls)
        return None if self._events is None else out + self._out

    def _take_written_calls(self, written: WrittenCalls) -> None:
        """Turns a text that is nothing but tool calls into those calls, or else lets it be seen."""
        text, cut = "" if self._calls else "".join(self._tags.text), self._reason == "length"
        calls = written.calls_in(text)
        if not (calls or written.is_broken_call(text, cut)):
            self._out = written.hold(self._out) + written.release()
            return
        self._out = [delta for delta in self._out if type(delta) is not TextDelta]
        if not calls:
            kind = TruncatedAnswerError if cut else InvalidOutputError
            why = "the token limit cut it. Set a higher max_tokens" if cut else "it cannot be read"
            self._rejection = kind(f"The model wrote a tool call as text, and {why}.")
            return
        self._tags.text.clear()
        self.adjustments, counted = ("read a tool call that the model wrote as text",), self.progress
        try:
            for name, arguments in calls:
                self.add_call("", name, arguments)
        except ProviderError as error:
            self._fail(error)
        self._progress_at_usage += self.progress - counted

    def _sniff(self) -> Deltas:
        """Starts to read the body as events, once its beginning shows that it is a stream."""
        self._body = head = bytes(self._body).removeprefix(BOM_UTF8).lstrip()
        if BOM_UTF8.startswith(head):
            return []
        events = type(self).framing()
        framed = events.frames(head)
        self._is_whole = framed is False
        if not framed:
            return []
        self._events, self._body = events, b""
        return self._read(events.feed, head)

    def _read(self, split: Callable[[bytes], Iterable[bytes]], data: bytes) -> Deltas:
        out: Deltas = []
        self._out = [] if self._rejection else out
        try:
            for event in split(data):
                if len(event) > MAX_REPLY_MARKS:
                    check_event_size(len(event))
                    self._check_size(event)
                self.read_event(event)
                if self.done:
                    break
            if self.progress + self._extra_bytes > MAX_BODY_BYTES:
                raise too_large()
        except ProviderError as error:
            self._fail(error)
        except UNREADABLE:
            # A break in the usage that trails a finished answer costs nothing but the usage.
            if not (self.finished and self._closed):
                self._fail(ServerError("The stream was cut, or holds an event that cannot be read."))
        return self.written_calls.hold(out) if self.written_calls else out

    def _read_body(self) -> None:
        body = bytes(self._body)
        try:
            if len(body) > MAX_REPLY_MARKS:
                self._check_size(body)
            if self.read_whole(body):
                self.finished = self.done = True
            else:
                self._fail(error_in_success(body))
        except ProviderError as error:
            self._fail(error)
        except UNREADABLE:
            self._fail(error_in_success(body))

    def _check_size(self, data: bytes) -> None:
        """Refuses JSON that is slow to decode. Log probabilities may be larger, at 2 kB a token."""
        if self.request.options.logprobs or self.request.options.top_logprobs:
            return
        if len(data) > MAX_ANSWER_BYTES:
            raise too_large(MAX_ANSWER_BYTES)
        if count_marks(data) > MAX_REPLY_MARKS:
            raise ServerError(f"The reply is over the limit of {MAX_REPLY_MARKS:,} commas and brackets.")

    def _fail(self, error: ProviderError) -> None:
        self._failure = error
        self.done = True
        self.finished = False
