"""Numbers as models write them in answers, and as spreadsheets save them in `expected`."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
_WITH_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:[. \xa0\u202f]\d{3})+|\d+)(?:,\d+)?")
_EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def number_of(value: Any) -> Decimal | None:
    """Where all of it is one number, with a decimal point."""
    if isinstance(value, float):
        return Decimal(str(value))
    text = str(value).strip().rstrip(".")
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return number_of(found[-1]) if found else None


def european_number(value: Any) -> Decimal | None:
    """Such as `1234,5`, `1.234,5` or `12 000`, which `number_of` can't read."""
    if not isinstance(value, str) or not _WITH_DECIMAL_COMMA.fullmatch(text := value.strip()):
        return None
    if number_of(text) is not None:
        return None
    return Decimal(re.sub(r"[.\s]", "", text).replace(",", "."))


def reads_either_way(value: Any) -> bool:
    """`12.000` is twelve in one country, and twelve thousand in another."""
    return isinstance(value, str) and _EITHER_WAY.fullmatch(value.strip()) is not None
