"""Splits the input of `batch`, `compare` or `tune` into records. A broken one costs only itself."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from registry.core.errors import InvalidRequestError, did_you_mean

MAX_ROW_CHARACTERS = 16_000_000
_MAX_LINES_ABOVE_HEADER = 100
TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")

_TOO_LONG = f"The row is longer than {MAX_ROW_CHARACTERS:,} characters."
_NOT_UTF8 = "The row is not UTF-8 text. Save the file as UTF-8."
_OPENS_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_UNDECODED = re.compile("[\udc80-\udcff]|\0.\0")
"""Bytes that are no UTF-8, or the zeros between UTF-16's letters."""
_SWITCH = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "0,0"), False),
}
"""Spreadsheets and data frames write a column with gaps as 1.0 or 1,0."""
_Lines = Iterator[tuple[int, str]]
"""Each with its number, from 1."""


class Record(NamedTuple):
    """One row of a file: its keys and values, without the empty ones; or why it can't be read."""

    line: int
    fields: Sequence[tuple[str, Any]] = ()
    problem: str | None = None


@lru_cache(1024)
def field_name(key: str) -> str:
    """A key in the form that makes `Local-Only`, `local_only` and `localOnly` one name."""
    return re.sub(r"[\s_-]", "", key.casefold())


def text_field(fields: Mapping[str, Any], name: str) -> str | None:
    if not isinstance(value := fields.get(name), str | None):
        raise InvalidRequestError(f"`{name}` must be a string.")
    return value


def switch_field(fields: Mapping[str, Any], name: str) -> bool:
    """Reads a true-or-false field, which is false where it is absent."""
    if (switch := _SWITCH.get(str(fields.get(name, False)).strip().lower())) is None:
        raise InvalidRequestError(f"`{name}` must be true or false.")
    return switch


def decode_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise InvalidRequestError(f"{what} is not JSON: {reason}.") from None


def decoded_cell(value: Any) -> Any:
    """Decodes a cell that holds an object or a list as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(InvalidRequestError):
            return decode_json(value, "A cell")
    return value


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Puts the file's name before any complaint about its content."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error}") from None


def read_records(path: Path, prompt_columns: Sequence[str], remedy: str = "") -> Iterator[Record]:
    """Reads a file's rows. A table's header must name one of `prompt_columns`, or `remedy` is suggested."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise InvalidRequestError("it is a workbook. Save its sheet as CSV UTF-8, and give that file.")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = _lines(file)
        if path.suffix.lower() not in TABLE_SUFFIXES:
            yield from (_json_record(n, line, prompt_columns[0]) for n, line in lines if not line.isspace())
        else:
            yield from _table_records(_bounded(lines), prompt_columns, remedy)


def _record(line: int, pairs: Iterable[tuple[str, Any]]) -> Record:
    return Record(line, [(key, value) for key, value in pairs if not _is_empty(value)])


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _lines(file: TextIO) -> _Lines:
    """Yields the numbered lines. An over-long one is cut just past the limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(2**20)
        yield number, line


def _is_too_long(line: str) -> bool:
    return len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n")


def _json_record(number: int, line: str, prompt_key: str) -> Record:
    if _is_too_long(line):
        return Record(number, problem=_TOO_LONG)
    if _UNDECODED.search(line):
        return Record(number, problem=_NOT_UTF8)
    if number == 1 and _OPENS_ARRAY.match(line):
        raise InvalidRequestError(
            "it is one JSON array. Write an object on each line, as `jq -c '.[]'` does."
        )
    try:
        fields = decode_json(line, "The row")
    except InvalidRequestError as error:
        return Record(number, problem=str(error))
    if not isinstance(fields, dict):
        return Record(number, problem=f'The row must be one object, such as {{"{prompt_key}": "Hello"}}.')
    return _record(number, fields.items())


def _table_records(lines: Iterator[str], names: Sequence[str], remedy: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(lines, _MAX_LINES_ABOVE_HEADER))
    if not (found := _header(top, names, remedy)):
        return
    skipped, delimiter = found
    rows = _rows(chain(top[skipped:], lines), skipped + 1, delimiter, spaced=f"{delimiter} " in top[skipped])
    _, header, _ = next(rows)
    for number, cells, typed in rows:
        has_more = any(map(str.strip, cells[len(header) :]))
        if _UNDECODED.search(typed):
            yield Record(number, problem=_NOT_UTF8)
        elif has_more and len(header) > 1:
            yield Record(
                number, problem=f"The row has more cells than the header. Quote text with {delimiter!r}."
            )
        elif any(map(str.strip, cells)):
            # With one column, a comma can only be part of its text.
            yield _record(number, zip(header, [typed.rstrip("\n")] if has_more else cells, strict=False))


def _rows(
    lines: Iterator[str], number: int, delimiter: str, spaced: bool
) -> Iterator[tuple[int, list[str], str]]:
    """Each row's first line, its cells as Python's `csv` reads them, and its text."""
    lines, copy = tee(lines)
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced), number
    try:
        for cells in reader:
            typed = "".join(islice(copy, start + reader.line_num - number))
            # A stray quote would make one cell of all the rows up to the next quote.
            if any("\n" in cell and '"{}"'.format(cell.replace('"', '""')) not in typed for cell in cells):
                raise InvalidRequestError(f"line {number}: a quote is not closed, or not doubled.")
            yield number, cells, typed
            number = start + reader.line_num
    except csv.Error:
        raise InvalidRequestError(f"line {number}: a quote is not closed. {_TOO_LONG}") from None


def _bounded(lines: _Lines) -> Iterator[str]:
    for number, line in lines:
        if _is_too_long(line):
            raise InvalidRequestError(f"line {number}: {_TOO_LONG}")
        yield line


def _header(top: Sequence[str], names: Sequence[str], remedy: str) -> tuple[int, str] | None:
    """The index and the delimiter of the first row that names the prompt's column."""
    delimiters, wanted = ",;\t", set(map(field_name, names))
    filled = [index for index, line in enumerate(top) if line.strip(" \t\n,;")]
    for index in filled:
        if _UNDECODED.search(top[index]):
            raise InvalidRequestError(f"line {index + 1}: {_NOT_UTF8}")
        if stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', top[index], re.IGNORECASE):
            delimiters = stated[1] + delimiters
        for delimiter in delimiters:
            with suppress(InvalidRequestError):
                _, cells, _ = next(_rows(iter(top[index:]), 1, delimiter, spaced=True))
                if not wanted.isdisjoint(map(field_name, cells)):
                    return index, delimiter
    if not filled:
        return None
    nearest = did_you_mean(names[0], re.findall(r'[^,;\t\n"]+', "".join(line[:2000] for line in top)))
    raise InvalidRequestError(
        f"line {filled[0] + 1}: the header has no column `{names[0]}`.{nearest} "
        f"A line at the top must name the columns.{remedy}"
    )
