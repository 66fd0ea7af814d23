"""The input of a comparison: a batch's rows, each with the answer that is expected of it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from registry.cli import terminal
from registry.cli.batch.formats import naming_the_file, read_rows
from registry.cli.batch.rows import Row, RowReader, field_name
from registry.core.errors import InvalidRequestError

_OWN_CHOICE = (
    "The row has a `tier` or `model`, which a comparison can't honour. Remove it, or set `local_only`."
)


class Prompt(NamedTuple):
    """One row. Only `row` is sent, so `expected` can be corrected without asking again."""

    row: Row
    expected: Any = None


class _Reader(RowReader):
    def __init__(self, column: str | None) -> None:
        super().__init__(column)
        self.expected: dict[int, Any] = {}

    def read(self, line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
        others = []
        for key, value in pairs:
            if field_name(key) != "expected":
                others.append((key, value))
            elif str(value).strip():
                self.expected[line] = value
        row = super().read(line, others)
        return Row(line, row.id, _OWN_CHOICE) if row.tier or row.model else row


def read_prompts(path: Path, column: str | None, needs_expected: bool) -> list[Prompt]:
    reader = _Reader(column)
    with naming_the_file(path):
        prompts = [Prompt(row, reader.expected.get(row.line)) for row in read_rows(path, reader)]
        if not prompts:
            raise InvalidRequestError("it has no rows.")
        if all(row.problem for row, _ in prompts):
            raise InvalidRequestError(f"line {prompts[0].row.line}: {prompts[0].row.problem}")
        if needs_expected and all(expected is None for _, expected in prompts):
            raise InvalidRequestError(
                "no row has an `expected` answer to grade by. Add those, or give --schema or --judge."
            )
    if reader.ignored:
        terminal.note(f"Not sent to the model: {', '.join(reader.ignored)}")
    return prompts
