"""Splits the input of `batch`, `compare` or `tune` into records. A broken one costs only itself."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from registry.core.errors import InvalidRequestError

MAX_ROW_CHARACTERS = 16_000_000
_MAX_LINES_ABOVE_HEADER = 100
TABLE_SUFFIXES = (".csv", ".tsv")

_TOO_LONG = f"The row is longer than {MAX_ROW_CHARACTERS:,} characters."
_NOT_UTF8 = "The row is not UTF-8 text. Save the file as UTF-8."
_OPENS_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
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
    """`Local-Only`, `local_only` and `localOnly` are one name."""
    return re.sub(r"[\s_-]", "", key.casefold())


def text_field(fields: Mapping[str, Any], name: str) -> str | None:
    if not isinstance(value := fields.get(name), str | None):
        raise InvalidRequestError(f"`{name}` must be a string.")
    return value


def switch_field(fields: Mapping[str, Any], name: str) -> bool:
    """False where it is absent."""
    if (switch := _SWITCH.get(str(fields.get(name, False)).strip().lower())) is None:
        raise InvalidRequestError(f"`{name}` must be true or false.")
    return switch


def decode_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise InvalidRequestError(f"{what} is not JSON: {reason}.") from None


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Puts the file's name before any complaint about its content."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error}") from None


def read_records(path: Path, prompt_columns: Sequence[str], remedy: str = "") -> Iterator[Record]:
    """A table's header names one of `prompt_columns`. `remedy` is what else to do where none does."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = _lines(file)
        if path.suffix.lower() not in TABLE_SUFFIXES:
            yield from (_json_record(n, line, prompt_columns[0]) for n, line in lines if not line.isspace())
        elif header := _header(lines, prompt_columns, remedy):
            yield from _table_records(lines, *header)


def _record(line: int, pairs: Iterable[tuple[str, Any]]) -> Record:
    return Record(line, [(key, value) for key, value in pairs if not _is_empty(value)])


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _lines(file: TextIO) -> _Lines:
    """Of an over-long line, only enough is kept to know it for one."""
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


def _table_records(lines: _Lines, start: int, first: str, delimiter: str) -> Iterator[Record]:
    """`first` is the header, and `start` its line."""
    texts, spaced = _bounded(chain([(start, first)], lines)), f"{delimiter} " in first
    records = csv.reader(texts, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        number = start + records.line_num
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error as error:
            # After a quote that ran over other lines, nobody can say where the next row starts.
            if start + records.line_num - 1 > number or not header:
                raise InvalidRequestError(
                    f"line {number}: a quote is not closed, or not doubled ({error})."
                ) from None
            yield Record(number, problem='A quote is not closed, or not doubled. Write " as "".')
            continue
        if not header:
            header = cells
        elif any(map(_UNDECODED.search, cells)):
            yield Record(number, problem=_NOT_UTF8)
        elif any(map(str.strip, cells[len(header) :])):
            yield Record(
                number, problem=f"The row has more cells than the header. Quote text with {delimiter!r}."
            )
        elif any(map(str.strip, cells)):
            yield _record(number, zip(header, cells, strict=False))


def _bounded(lines: _Lines) -> Iterator[str]:
    for number, line in lines:
        if _is_too_long(line):
            raise InvalidRequestError(f"line {number}: {_TOO_LONG}")
        yield line


def _header(lines: _Lines, names: Sequence[str], remedy: str) -> tuple[int, str, str] | None:
    """The first line that names the prompt's column, with its number and its delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first, delimiters, wanted = 0, ",;\t", set(map(field_name, names))
    for number, line in islice(_filled(lines), _MAX_LINES_ABOVE_HEADER):
        first = first or number
        if _UNDECODED.search(line):
            raise InvalidRequestError(f"line {number}: {_NOT_UTF8}")
        if stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', line, re.IGNORECASE):
            delimiters = stated[1] + delimiters
        for delimiter in () if _is_too_long(line) else delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if not wanted.isdisjoint(map(field_name, cells)):
                return number, line, delimiter
    if not first:
        return None
    raise InvalidRequestError(
        f"line {first}: the header has no column `{names[0]}`. "
        f"A line at the top must name the columns.{remedy}"
    )


def _filled(lines: _Lines) -> _Lines:
    return ((number, line) for number, line in lines if line.strip(" \t\n,;"))
