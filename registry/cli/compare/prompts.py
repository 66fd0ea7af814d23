"""The input of a comparison: a batch's rows, each with the answer that is expected of it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from registry.cli.batch.rows import Row, RowReader
from registry.cli.compare.numbers import european_number, reads_either_way
from registry.cli.records import Record, field_name, naming_the_file
from registry.core.errors import InvalidRequestError

_OWN_CHOICE = (
    "The row has a `tier` or `model`, which a comparison can't honour. Remove it, or set `local_only`."
)


class Prompt(NamedTuple):
    """One row. Only `row` is sent, so `expected` can be corrected without asking again."""

    row: Row
    expected: Any = None


def read_prompts(path: Path, column: str | None, needs_expected: bool) -> list[Prompt]:
    reader = RowReader(column)
    with naming_the_file(path):
        prompts = [_prompt(record, reader) for record in reader.records(path)]
        if not prompts:
            raise InvalidRequestError("it has no rows.")
        if all(row.problem for row, _ in prompts):
            raise InvalidRequestError(f"line {prompts[0].row.line}: {prompts[0].row.problem}")
        if needs_expected and all(expected is None for _, expected in prompts):
            raise InvalidRequestError(
                "no row has an `expected` answer to grade by. Add those, or give --schema or --judge."
            )
        _require_clear_numbers(prompts)
    reader.note_ignored_keys()
    return prompts


def _require_clear_numbers(prompts: list[Prompt]) -> None:
    """Refuses a number such as 12.000 in a file that also has decimal commas."""
    european = next((each for each in prompts if european_number(each.expected) is not None), None)
    unclear = next((each for each in prompts if reads_either_way(each.expected)), None)
    if european and unclear:
        raise InvalidRequestError(
            f"line {unclear.row.line}: `expected` {unclear.expected} can be read in two ways, since line "
            f"{european.row.line} has {european.expected}. Write numbers as 1234.5, with no separator."
        )


def _prompt(record: Record, reader: RowReader) -> Prompt:
    expected = [value for key, value in record.fields if field_name(key) == "expected"]
    others = [(key, value) for key, value in record.fields if field_name(key) != "expected"]
    row = reader.read(record._replace(fields=others))
    if row.tier or row.model:
        row = Row(row.line, row.id, _OWN_CHOICE)
    elif len(expected) > 1:
        row = Row(row.line, row.id, "`expected` is given twice. For several right answers, write a list.")
    return Prompt(row, expected[0] if expected else None)
