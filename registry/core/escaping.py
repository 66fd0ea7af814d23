"""Keeps users' text from being obeyed by a terminal or a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable

# Controls but tab and newline, the marks that reorder a line, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Also after a semicolon, tab or line break, where some spreadsheets start a new cell.
_FORMULA = re.compile(r'(?<![^;\t\n])[ "]*[=+@-]')


def printable(text: object) -> str:
    """With each control character spelled out, as `\\x1b`, so that no terminal obeys it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(c) if type(c) is str else c for c in row] for row in rows)
    return text.getvalue()


def _inert(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    if cell[:1].isalnum() and cell.isprintable() and ";" not in cell:
        return cell
    return _FORMULA.sub(r"'\g<0>", printable(cell))
