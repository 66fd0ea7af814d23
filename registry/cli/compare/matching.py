"""Whether an answer is the expected one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from registry.cli.compare.numbers import european_number, last_number, number_of
from registry.cli.records import decode_json
from registry.core.errors import InvalidOutputError, InvalidRequestError
from registry.output.extraction import extract_json

MAX_LABELS = 30
_DECORATION = " .,:;!?*_`'\"“”‘’()[]。"
_DENIAL_BEFORE = re.compile(r"(?:\bnot|n['’]t|\bnever|\bnon)[ *-]+(?:(?:an?|the|be) )?\Z", re.IGNORECASE)
_DENIAL_AFTER = re.compile("[이가은는]? ?아[니닙닌님]")
_CLAUSE_END = re.compile(r"[*_`'\"]*(?:[.,:;!)]|\Z)")


class Matcher:
    """Grades answers against the expected answers of one file."""

    def __init__(self, all_expected: Sequence[Any], exact: bool) -> None:
        self._exact = exact
        texts = [_plain(each) for each in all_expected if isinstance(each, str | bool)]
        labels = set(texts)
        # Few answers that recur are the labels of a classification, and naming two of them is no answer.
        self._labels = labels if len(labels) <= min(MAX_LABELS, len(texts) / 2) else set()

    def text(self, answer: str, expected: Any) -> bool:
        if isinstance(expected := _decoded(expected), list):
            return any(self.text(answer, each) for each in expected)
        if isinstance(expected, dict):
            try:
                return self.typed(extract_json(answer).value, expected)
            except InvalidOutputError:
                return False
        if (equal := same_value(answer, expected)) or self._exact:
            return equal
        if (european := european_number(expected)) is not None and last_number(answer) == european:
            return True
        if (number := number_of(expected)) is not None:
            return last_number(answer) == number
        return bool(wanted := _plain(expected)) and self._stated(answer, wanted) == {wanted}

    def typed(self, output: Any, expected: Any) -> bool:
        """Only the fields that `expected` has count. A bare value stands for an object's one field."""
        expected = _decoded(expected)
        if isinstance(output, dict) and isinstance(expected, dict):
            output = {name: value for name, value in output.items() if name in expected}
        elif isinstance(output, dict) and len(output) == 1:
            (output,) = output.values()
        return same_value(output, expected)

    def _stated(self, answer: str, wanted: str) -> set[str]:
        """The labels that the answer asserts. One that opens it, as in "No, because", is its verdict."""
        text, stated = " ".join(normalize("NFKC", answer).split()).lstrip(_DECORATION), set()
        for found in _any_of({wanted, *self._labels}).finditer(text):
            start, end = found.span()
            if start == 0 and _CLAUSE_END.match(text, end):
                return {_plain(found[0])}
            if not (_DENIAL_BEFORE.search(text, max(start - 16, 0), start) or _DENIAL_AFTER.match(text, end)):
                stated.add(_plain(found[0]))
        return stated


def same_value(one: Any, other: Any) -> bool:
    """Equal but for letter case, spacing, punctuation around a text, and the spelling of a number."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_value(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_value, one, other))
    if (european := european_number(other)) is not None and number_of(one) == european:
        return True
    if (number := number_of(other)) is not None:
        return number_of(one) == number
    return _plain(one) == _plain(other)


def _decoded(expected: Any) -> Any:
    """A table's cell holds an object or a list as JSON."""
    if isinstance(expected, str) and expected.lstrip().startswith(("{", "[")):
        with suppress(InvalidRequestError):
            return decode_json(expected, "`expected`")
    return expected


def _plain(value: Any) -> str:
    text = " ".join(normalize("NFKC", str(value)).lower().split())
    return text.strip(_DECORATION) or text


def _any_of(labels: Iterable[str]) -> re.Pattern[str]:
    """Whole words, though Korean may add an ending. A lone letter is a capital, or "a" would be choice A."""
    choices = [
        re.escape(label.upper()) if len(label) == 1 else f"(?i:{re.escape(label)})"
        for label in sorted(filter(None, labels), key=len, reverse=True)
    ]
    return re.compile(rf"(?<![^\W_\u3040-\u9fff])(?:{'|'.join(choices)})(?![A-Za-z0-9])")
