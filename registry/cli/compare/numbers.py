"""Numbers as models write them in answers, and as spreadsheets save them in `expected`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from unicodedata import normalize

Number = int | Fraction

_DECIMAL = (
    r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,30}(?!\d)|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99})(?:e[-+]?\d{1,3}(?!\d))?"
)
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])(?:[-−–][$€£]?|minus |negative ))?"
    rf"(?:\\d?frac\{{(?P<over>\d{{1,99}})\}}\{{(?P<under>\d{{1,99}})\}}"
    rf"|(?<![a-z\d.^])(?:(?P<whole>\d{{1,9}}) (?=\d{{1,2}}[/⁄]\d))?"
    rf"(?P<digits>{_DECIMAL})(?:[/⁄](?P<divisor>\d{{1,99}}))?)"
    r"(?P<more>\d+|(?:[-–/:.^]\d+)+)?(?:(?P<scale>k| thousand| million| billion)\b)?",
)
"""`more` makes it a date, a time, a range or a power, of which no part is the answer."""
_SCALES = {None: 1, "k": 10**3, " thousand": 10**3, " million": 10**6, " billion": 10**9}
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_VALUES = {word: value for value, word in enumerate(_WORDS.split())}
_WORD = re.compile(rf"(?<![\w-])(?:{'|'.join(_VALUES)})\b(?!-| hundred| thousand| million)")
_WITH_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:[. \xa0\u202f]\d{3}){1,30}|\d{1,99})(?:,\d{1,99})?")
_EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def number_of(value: Any) -> Number | None:
    """The value as a number, if all of it is one, with a decimal point or as a fraction."""
    found = _NUMBER.fullmatch(str(value).strip().rstrip(".").lower())
    return _value(found) if found else None


def numbers_in(text: str) -> Iterator[tuple[Number | None, int, int]]:
    """Each number of a text in lower case, with its start and end. `None` stands for a date or the like."""
    if not any(map(str.isdecimal, text)):
        return ((_VALUES[found[0]], *found.span()) for found in _WORD.finditer(text))
    return ((_value(found), *found.span()) for found in _NUMBER.finditer(text))


def normalised(text: str) -> str:
    """NFKC, but 2³ does not become 23, nor 1½ eleven halves."""
    if text.isascii():
        return text
    return normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", re.sub(r"(?<=\d)(?=[¹²³⁴-⁹])", "^", text)))


def _value(found: re.Match[str]) -> Number | None:
    digits = (found["digits"] or found["over"]).replace(",", "")
    divisor = int(found["divisor"] or found["under"] or 1)
    if found["more"] or not divisor:
        return None
    value = int(digits) if digits.isdecimal() and divisor == 1 else Fraction(digits) / divisor
    if found["whole"]:
        value += int(found["whole"])
    factor = _SCALES[found["scale"]] * (-1 if found["minus"] else 1)
    return value if factor == 1 else value * factor


def european_number(value: Any) -> Number | None:
    """Reads a number such as `1234,5`, `1.234,5` or `12 000`, which `number_of` can't read."""
    if not isinstance(value, str) or not _WITH_DECIMAL_COMMA.fullmatch(text := value.strip()):
        return None
    if number_of(text) is not None:
        return None
    return Fraction(re.sub(r"[.\s]", "", text).replace(",", "."))


def reads_either_way(value: Any) -> bool:
    """True for a number such as `12.000`: twelve in one country, and twelve thousand in another."""
    return isinstance(value, str) and _EITHER_WAY.fullmatch(value.strip()) is not None
