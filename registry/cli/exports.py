"""The options and output of commands that list stored records. A list of any length takes little memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeVar

import click
from msgspec import json

from registry.cli import terminal
from registry.cli.options import Command, json_option
from registry.core.errors import RegistryError
from registry.core.escaping import csv_text
from registry.usage.periods import month_days

T = TypeVar("T")
Form = Literal["table", "json", "csv"]

_ROWS_A_WRITE = 1000
_BYTES_A_WRITE = 2**18
_WIDEST_COLUMN = 48


class Days(NamedTuple):
    """The days that were asked for. `None` leaves that side open."""

    first: date | str | None
    last: date | str | None
    month: str | None

    def in_words(self) -> str:
        ends = f"{f'from {self.first}' if self.first else ''} {f'to {self.last}' if self.last else ''}"
        return self.month or ends.strip().capitalize()


def day_options(function: Command) -> Command:
    """Adds --month, --from and --to, which the command receives as `days`."""

    @click.option("--month", metavar="YYYY-MM", help="One month. Days begin in budget-timezone.")
    @click.option("--from", "first", metavar="YYYY-MM-DD", help="The first day.")
    @click.option("--to", "last", metavar="YYYY-MM-DD", help="The last day, which is included.")
    @wraps(function)
    def with_days(*args: Any, month: str | None, first: str | None, last: str | None, **given: Any) -> None:
        if month is not None and (first or last):
            raise click.UsageError("Give --month, or --from and --to, not both.")
        days = Days(first, last, None) if month is None else Days(*month_days(month), month.strip())
        function(*args, days=days, **given)

    return with_days


def form_options(function: Command) -> Command:
    """Adds --json and --csv, which the command receives as `form`."""

    @json_option
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
    @wraps(function)
    def with_form(*args: Any, as_json: bool, as_csv: bool, **given: Any) -> None:
        if as_json and as_csv:
            raise click.UsageError("Give --json or --csv, not both.")
        function(*args, form="json" if as_json else "csv" if as_csv else "table", **given)

    return with_form


def pairs(named: Mapping[str, object] | None) -> str | None:
    return ", ".join([f"{name}={value}" for name, value in named.items()]) if named else None


def print_json_lines(values: Iterable[object]) -> int:
    """Prints one object a line. Like the next two, it returns how many rows it printed."""
    count, lines, encode = 0, bytearray(), json.Encoder().encode_into
    try:
        for count, value in enumerate(values, 1):  # noqa: B007
            encode(value, lines, -1)
            lines += b"\n"
            if len(lines) >= _BYTES_A_WRITE:
                _write_json(lines)
    finally:
        _write_json(lines)
    return count


def print_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> int:
    count = 0
    terminal.write(csv_text([header]))
    for page in _pages(rows):
        terminal.write(csv_text(page))
        count += len(page)
    return count


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> int:
    """Prints columns as wide as the first rows need. A heading that starts with `>` aligns right."""
    count, layout = 0, ""
    for page in _pages(rows):
        lines = [[_one_line(cell) if cell else "" for cell in row] for row in page]
        if not layout:
            lines.insert(0, [each.lstrip(">") for each in headings])
            widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*lines, strict=True)]
            sides = [">" if each.startswith(">") else "<" for each in headings]
            layout = "  ".join([f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True)])
        terminal.write("".join([layout.format(*line).rstrip() + "\n" for line in lines]))
        count += len(page)
    return count


def _pages(rows: Iterable[T]) -> Iterator[list[T]]:
    """Yields the rows in pages. Those that came before an error are given before it is raised."""
    page: list[T] = []
    try:
        for row in rows:
            page.append(row)
            if len(page) == _ROWS_A_WRITE:
                yield page
                page = []
    except RegistryError:
        yield page
        raise
    yield page


def _write_json(lines: bytearray) -> None:
    terminal.write_json(lines.decode())
    lines.clear()


def _one_line(cell: str) -> str:
    """Escapes a cell, in which a line break could otherwise draw a row that is not there."""
    return cell if cell.isprintable() else repr(cell)[1:-1]
