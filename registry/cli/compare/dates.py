"""Dates as models write them in answers, and as spreadsheets save them in `expected`."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH, _DAY = rf"(?:{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?", r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    r"\b(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|{_DAY}(?:-{_MONTH}-(?:\d\d)?| (?:of )?{_MONTH},? \d\d)\d\d|{_MONTH} {_DAY},? \d{{4}})\b",
    re.ASCII | re.IGNORECASE,
)
_PART = re.compile(rf"\d+|{'|'.join(_MONTHS)}")


def readings(text: str) -> set[date]:
    """The days that a text may mean, if all of it is a date. `03/04/2024` has two."""
    if not _DATE.fullmatch(text):
        return set()
    first, second, third = _PART.findall(text.lower())
    if len(first) == 4:
        year, orders = first, [(second, third)]
    else:
        year, orders = third, [(first, second), (second, first)]
    days = set()
    for century in ("",) if len(year) == 4 else ("19", "20"):
        for month, day in orders:
            with suppress(ValueError):
                number = _MONTHS.index(month) + 1 if month in _MONTHS else int(month)
                days.add(date(int(century + year), number, int(day)))
    return days


def with_iso_dates(text: str) -> str:
    """Rewrites each date that has only one reading as YYYY-MM-DD."""
    return _DATE.sub(lambda found: str(*days) if len(days := readings(found[0])) == 1 else found[0], text)


def may_respell(answer: str, wanted: str) -> bool:
    """True if the answer has a date that is spelt otherwise than `wanted`, and may be the same day."""
    days = readings(wanted)
    return any(found != wanted and days & readings(found) for found in _DATE.findall(answer.lower()))
