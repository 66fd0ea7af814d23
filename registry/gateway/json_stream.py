"""Passes JSON on as it comes, but holds its end back until the whole is known to be right."""

from __future__ import annotations

import re

from msgspec import DecodeError, json

from registry.gateway.errors import ApiError

_STRUCTURE = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)


class JsonStream:
    """One JSON value in pieces. Text that does not begin as an object or a list is all held back."""

    complete = False
    """The closing bracket has come."""

    _depth = 0
    _in_string = _escaped = _is_prose = False

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._held: list[str] = []
        self._sent: list[str] = []

    @property
    def started(self) -> bool:
        return bool(self._sent)

    @property
    def has_news(self) -> bool:
        return bool(self._ready) and not self.complete

    def add(self, piece: str) -> None:
        if not (self._depth or self.complete or self._is_prose):
            piece = piece.lstrip()
            self._is_prose = piece[:1] not in ("", "{", "[")
        if self._is_prose:
            self._held.append(piece)
        elif piece and not self.complete:
            end = self._end_in(piece)
            self.complete = end is not None
            (self._held if self.complete else self._ready).append(piece[:end])

    def take(self, to_the_end: bool = False) -> str:
        pieces, self._ready = self._ready, []
        if to_the_end:
            pieces, self._held = pieces + self._held, []
        if text := "".join(pieces):
            self._sent.append(text)
        return text

    def finish(self, checked: str) -> str:
        """The rest, given the JSON that the library read from the whole answer."""
        if not self._sent:
            return checked
        rest = self.take(to_the_end=True)
        try:
            if json.decode("".join(self._sent)) == json.decode(checked):
                return rest
        except (DecodeError, RecursionError):
            pass
        raise ApiError(502, "invalid_output", "The JSON that the model streamed turned out to be invalid.")

    def _end_in(self, piece: str) -> int | None:
        start, self._escaped = int(self._escaped), False
        for found in _STRUCTURE.finditer(piece, start):
            mark = found[0]
            if mark == '"':
                self._in_string = not self._in_string
            elif mark[0] == "\\":
                self._escaped = len(mark) == 1
            elif not self._in_string:
                self._depth += 1 if mark in "{[" else -1
                if not self._depth:
                    return found.end()
        return None
