"""Whether an answer is the expected one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from registry.cli.compare import dates
from registry.cli.compare.numbers import european_number, normalised, number_of
from registry.cli.compare.stating import states_number, states_text
from registry.cli.records import decoded_cell
from registry.core.errors import InvalidOutputError
from registry.output.extraction import extract_json

MAX_LABELS = 30
_DECORATION = " .,:;!?*_`'\"“”‘’()[]。"


class Matcher:
    """Grades answers against the expected answers of one file. `None` is an unsure grade."""

    def __init__(self, all_expected: Sequence[Any], exact: bool) -> None:
        self._exact = exact
        texts = [plain_text(each) for each in all_expected if isinstance(each, str | bool)]
        labels = set(filter(None, texts))
        # Few answers that recur are the labels of a classification, and naming two of them is no answer.
        self._labels = labels if len(labels) <= min(MAX_LABELS, len(texts) / 2) else set()

    def text(self, answer: str, expected: Any) -> bool | None:
        if isinstance(expected := decoded_cell(expected), list):
            grades = {self.text(answer, each) for each in expected}
            return True in grades or (None if None in grades else False)
        if isinstance(expected, dict):
            try:
                return self.typed(extract_json(answer).value, expected)
            except InvalidOutputError:
                return False
        if (equal := same_value(answer, expected)) or self._exact:
            return equal
        lines = (" ".join(line.split()) for line in normalised(answer).splitlines())
        answer = "\n".join(filter(None, lines))
        if (european := european_number(expected)) is not None and states_number(answer, european):
            return True
        if (number := number_of(expected)) is not None:
            return states_number(answer, number)
        wanted = plain_text(expected)
        if dates.readings(wanted):
            answer = dates.with_iso_dates(answer)
            grade = states_text(answer, wanted, self._labels)
            return None if grade is False and dates.may_respell(answer, wanted) else grade
        answer = (answer.replace("\n", " ") if " " in wanted else answer).lstrip(_DECORATION)
        return bool(wanted) and states_text(answer, wanted, self._labels)

    def typed(self, output: Any, expected: Any) -> bool:
        """Grades a JSON answer by the fields of `expected`. A bare value stands for an only field."""
        expected = decoded_cell(expected)
        if isinstance(output, dict) and isinstance(expected, dict):
            output = {name: value for name, value in output.items() if name in expected}
        elif isinstance(output, dict) and len(output) == 1:
            (output,) = output.values()
        return same_value(output, expected)


def same_value(one: Any, other: Any) -> bool:
    """Equal but for letter case, spacing, punctuation around a text, and how a number or date is spelt."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_value(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_value, one, other))
    if (european := european_number(other)) is not None and number_of(one) == european:
        return True
    if (number := number_of(other)) is not None:
        return number_of(one) == number
    return plain_text(one) == plain_text(other)


def plain_text(value: Any) -> str:
    """In lower case, with single spaces and no punctuation around it. A date becomes YYYY-MM-DD."""
    text = " ".join(normalised(str(value)).lower().split())
    text = text.strip(_DECORATION) or text
    return dates.with_iso_dates(text) if dates.readings(text) else text
