"""Splits a JSONL or CSV file into rows. One that is broken costs only itself."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from registry.cli.batch.rows import Row, RowReader, decode_json
from registry.core.errors import InvalidRequestError

MAX_ROW_CHARACTERS = 16_000_000
_MAX_LINES_ABOVE_HEADER = 100
TABLE_SUFFIXES = (".csv", ".tsv")

_TOO_LONG = f"The row is longer than {MAX_ROW_CHARACTERS:,} characters."
_NOT_UTF8 = "The row is not UTF-8 text. Save the file as UTF-8."
_OPENS_ARRAY = re.compile(r"\s*\[\s*(\{|$)")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Puts the file's name before any complaint about its content."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error}") from None


def read_rows(path: Path, reader: RowReader) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        if path.suffix.lower() in TABLE_SUFFIXES:
            yield from _table_rows(_lines(file), reader)
        else:
            yield from (_json_row(n, line, reader) for n, line in _lines(file) if not line.isspace())


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Of an over-long line, only enough is kept to know it for one."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(2**20)
        yield number, line


def _is_too_long(line: str) -> bool:
    return len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n")


def _json_row(number: int, line: str, reader: RowReader) -> Row:
    if problem := _TOO_LONG if _is_too_long(line) else _UNDECODED.search(line) and _NOT_UTF8:
        return Row(number, problem=problem)
    if number == 1 and _OPENS_ARRAY.match(line):
        raise InvalidRequestError(
            "it is one JSON array. Write an object on each line, as `jq -c '.[]'` does."
        )
    try:
        fields = decode_json(line, "The row")
    except InvalidRequestError as error:
        return Row(number, problem=str(error))
    if not isinstance(fields, dict):
        return Row(number, problem=f'The row must be one object, such as {{"{reader.column}": "Hello"}}.')
    return reader.read(number, fields.items())


def _table_rows(lines: Iterator[tuple[int, str]], reader: RowReader) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    if (found := _header(lines, reader)) is None:
        return
    start, first, delimiter = found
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
            yield Row(number, problem='A quote is not closed, or not doubled. Write " as "".')
            continue
        if not header:
            header = cells
        elif any(map(_UNDECODED.search, cells)):
            yield Row(number, problem=_NOT_UTF8)
        elif any(map(str.strip, cells[len(header) :])):
            yield Row(
                number, problem=f"The row has more cells than the header. Quote text with {delimiter!r}."
            )
        elif any(map(str.strip, cells)):
            yield reader.read(number, zip(header, cells, strict=False))


def _bounded(lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    for number, line in lines:
        if _is_too_long(line):
            raise InvalidRequestError(f"line {number}: {_TOO_LONG}")
        yield line


def _header(lines: Iterator[tuple[int, str]], reader: RowReader) -> tuple[int, str, str] | None:
    """The first line that names the prompt's column, with its number and its delimiter."""
    first, delimiters = 0, ",;\t"
    for number, line in islice(_filled(lines), _MAX_LINES_ABOVE_HEADER):
        first = first or number
        if _UNDECODED.search(line):
            raise InvalidRequestError(f"line {number}: {_NOT_UTF8}")
        if stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', line, re.IGNORECASE):
            delimiters = stated[1] + delimiters
        for delimiter in () if _is_too_long(line) else delimiters:
            if reader.has_prompt(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return number, line, delimiter
    if not first:
        return None
    raise InvalidRequestError(
        f"line {first}: the header has no column `{reader.column}`. "
        "A line at the top must name the columns; choose the prompt's with --column."
    )


def _filled(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in lines if line.strip(" \t\n,;"))
