"""A tool call's arguments as they stream. Some clients run a call once they parse, so their end is held."""

from __future__ import annotations

from msgspec import DecodeError, json

from registry.gateway.errors import ApiError
from registry.output.streamed import LeadingJson


class StreamedArguments:
    """One call's JSON in pieces. Text that does not begin as an object is never passed on."""

    def __init__(self) -> None:
        self._json = LeadingJson()
        self._pieces: list[str] = []
        self._sent = 0

    @property
    def complete(self) -> bool:
        return self._json.ended

    @property
    def has_news(self) -> bool:
        return len(self._pieces) > self._sent and not self.complete

    def add(self, piece: str) -> None:
        if text := self._json.feed(piece):
            self._pieces.append(text)

    def take(self) -> str:
        start, self._sent = self._sent, len(self._pieces)
        return "".join(self._pieces[start:])

    def finish(self, checked: object) -> str:
        """The rest, if the whole is what the library read from the answer."""
        try:
            if json.decode("".join(self._pieces)) == checked:
                return self.take()
        except (DecodeError, RecursionError):
            pass
        raise ApiError(502, "invalid_output", "The arguments that the model streamed are not valid JSON.")
