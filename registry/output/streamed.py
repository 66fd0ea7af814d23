"""JSON while it streams: the value so far, and the text without what a model puts around it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from registry.concurrency.collector import collector_paused
from registry.core.errors import InvalidOutputError
from registry.core.reply import Delta, Restart, StreamEvent, TextDelta
from registry.core.request import OutputSpec
from registry.output.json_scan import parse

_GROWTH = 100
"""The text is parsed again once it has grown by one part in this many, which keeps the work linear."""
_NUMBER_CHARACTERS = "0123456789.eE+-"
_STRUCTURE = re.compile(r'["\\{}\[\]]')


def _opening(spec: OutputSpec) -> str:
    return "[" if spec.schema and spec.schema.get("type") == "array" else "{"


class PartialValues:
    """Turns a stream's events into the JSON value so far."""

    def __init__(self, spec: OutputSpec) -> None:
        self._opening = _opening(spec)
        self._pieces: list[str] = []
        self._length = self._parsed_at = 0
        self._last: Any = None

    def feed(self, events: Sequence[StreamEvent]) -> list[Any]:
        """The new value, if these events change it."""
        for event in events:
            if type(event) is Restart:
                self._pieces, self._length, self._parsed_at = [], 0, 0
            elif type(event) is TextDelta and (self._pieces or self._opening in event.text):
                self._pieces.append(event.text[0 if self._pieces else event.text.index(self._opening) :])
                self._length += len(self._pieces[-1])
        if self._length - self._parsed_at <= self._length // _GROWTH:
            return []
        self._pieces, self._parsed_at = ["".join(self._pieces)], self._length
        with suppress(ValueError), collector_paused():
            value = _so_far(self._pieces[0])
            return self._changed(value) if value or self._last else []
        return []

    def finish(self, output: Any) -> list[Any]:
        """The validated value, unless it has been given already."""
        with collector_paused():
            return [] if output is None else self._changed(to_jsonable_python(output))

    def _changed(self, value: Any) -> list[Any]:
        before, self._last = self._last, value
        return [] if value == before else [value]


def _so_far(text: str) -> Any:
    # A number is left out until it has ended: 12 may yet become 125.
    if text[-1].isdigit():
        text = text.rstrip(_NUMBER_CHARACTERS)
    return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)


class LeadingJson:
    """Follows the JSON value that opens a text, piece by piece, up to its closing bracket."""

    ended = False
    _opens_text: bool | None = None
    """`None` until the text has had anything but space."""
    _depth = 0
    _in_string = False
    _escaped_at = -1

    def __init__(self, opening: str = "{") -> None:
        self._opening = opening

    def feed(self, text: str) -> str:
        """The part of this piece that belongs to the value."""
        if self._opens_text is None and (text := text.lstrip()):
            self._opens_text = text[0] == self._opening
        if not text or not self._opens_text or self.ended:
            return ""
        for found in _STRUCTURE.finditer(text):
            if found.start() == self._escaped_at:
                continue
            if found[0] == "\\":
                self._escaped_at = found.end()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] in "{[" else -1
                if not self._depth:
                    self.ended = True
                    return text[: found.end()]
        self._escaped_at = 0 if self._escaped_at == len(text) else -1
        return text


class BareJson:
    """A stream filter. JSON that opens the answer passes as it comes; all other text is held back."""

    def __init__(self, spec: OutputSpec) -> None:
        self._json = LeadingJson(_opening(spec))
        self._shown: list[str] = []

    def feed(self, delta: Delta) -> Sequence[Delta]:
        if type(delta) is not TextDelta:
            return (delta,)
        if not (text := self._json.feed(delta.text)):
            return ()
        self._shown.append(text)
        return (TextDelta(text),)

    def rest(self, answer: str, parsed: Any, calls_tools: bool) -> Sequence[Delta]:
        """What is left to show of an accepted answer, whose JSON is `parsed`."""
        if not self._shown:
            text = answer if calls_tools else to_json(parsed).decode()
            return (TextDelta(text),) if text else ()
        with suppress(ValueError):
            if calls_tools or parse("".join(self._shown)) == parsed:
                return ()
        raise InvalidOutputError("The answer opens with text that is not the JSON asked for.")
