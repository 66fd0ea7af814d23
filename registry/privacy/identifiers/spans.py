"""Places in a text, and the form of a text that is searched."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

_INVISIBLE = "\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"
_WRAP = r"[\r\n](?:(?<=\d-.)\n?[ \t]{0,12}(?=\d)|(?<=\w@.)\n?[ \t]{0,12}(?=\w))"
"""A line break inside a number or an email address, where editors and PDFs put one."""
# JSON's escapes of what is not ASCII, apart from surrogates.
_ENCODED = re.compile(rf"\\\\|\\u(?!00[0-7]|[dD][89a-fA-F])([0-9a-fA-F]{{4}})|[{_INVISIBLE}]|{_WRAP}", re.S)
_LOOKALIKES = {
    **{chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\u3161", "-"),
    **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
    "\u2019": "'",
    **dict.fromkeys((r"\n", r"\r", r"\t"), "\n\n"),
    "%28": "  (",
    "%29": ")  ",
    "%2B": "  +",
    r"\u002B": "     +",
}
_LOOKALIKE = re.compile(
    rf"[{''.join(each for each in _LOOKALIKES if len(each) == 1)}]|\\[nrt]"
    r"|%(?:2[0289C]|3[AD]|0A|2B(?=[\d%]{7}))|\\u00(?:2[267]|3[cCeE]|2B(?=\d))"  # Escaped punctuation.
    r"|\x1b\[[\d;]{0,20}m|\\u001[bB]\[[\d;]{0,20}m"  # A terminal's colours.
    r"|\.0(?<=\d{9}\.0)(?!\d)"  # A number that was exported as a float.
)
"""Each is replaced by as many characters: its entry above, or else spaces."""


class Span(Struct, frozen=True, gc=False):
    """Where an identifier stands in a text."""

    start: int
    end: int
    kind: str
    by_shape: bool = False
    """Its shape alone shows it, with no help from a cue, a rule or a detector."""


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order. Spans that overlap become one, of the first's kind, so that no piece of either is left."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda each: (each.start, -each.end)):
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
        elif span.end > kept[-1].end:
            last = kept[-1]
            kept[-1] = Span(last.start, span.end, last.kind, last.by_shape and span.by_shape)
    return kept


def found_after(label: str, text: str, find: Callable[[str], Iterable[Span]]) -> Iterator[Span]:
    """What `find` finds in a text that its label stands before, as a key does before its value."""
    lead = f"{label}: " if label else ""
    for span in find(lead + text):
        if span.start >= len(lead):
            yield Span(span.start - len(lead), span.end - len(lead), span.kind)


def value_at(source: str, span: Span) -> str:
    """What stands at a span of the source, as a model would read it."""
    written = source[span.start : span.end]
    return written if written.isascii() and "\\" not in written else SearchText(written).decoded


def _plain(match: re.Match[str]) -> str:
    return _LOOKALIKES.get(match[0]) or " " * len(match[0])


class SearchText:
    """A text as a model would read it. Spans count places in `decoded`, which `plain` shares."""

    def __init__(self, source: str) -> None:
        self._places, self._shifts = [0], [0]
        is_simple = source.isascii() and "\\" not in source
        is_simple = is_simple and not any(wrap in source for wrap in ("-\n", "-\r", "@\n", "@\r"))
        self.decoded = source if is_simple else _ENCODED.sub(self._decode, source)
        """Without JSON's `\\u` escapes, invisible characters, and line breaks inside an identifier."""
        is_plain = is_simple and not any(mark in source for mark in ("%", "\x1b", ".0"))
        self.plain = source if is_plain else _LOOKALIKE.sub(_plain, self.decoded)
        """The same, with ASCII's digits, dashes and spaces for those that look like them."""

    def in_source(self, span: Span, offset: int = 0) -> Span:
        """The same span, counted in a text in which the source starts at `offset`."""
        start, end = self._in_source(span.start), self._in_source(span.end)
        return Span(offset + start, offset + end, span.kind, span.by_shape)

    def _in_source(self, place: int) -> int:
        return place + self._shifts[bisect_right(self._places, place) - 1]

    def _decode(self, match: re.Match[str]) -> str:
        if match[0] == "\\\\":
            return match[0]
        character = chr(int(match[1], 16)) if match[1] else ""
        self._shifts.append(self._shifts[-1] + len(match[0]) - len(character))
        self._places.append(match.end() - self._shifts[-1])
        return character
