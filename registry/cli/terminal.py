"""All that commands print goes through here, so that others' text stays text."""

from __future__ import annotations

import io
import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click
import msgspec

from registry.cli.figures import digits
from registry.core.escaping import printable as printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

_UNPRINTABLE_IN_JSON = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PIPED_WIDTH = 400
_MOST_FITTED_ROWS = 200
"""Fitting columns to the screen costs half a millisecond a row, so longer tables are only padded."""


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, and wraps no lines for a pipe. Style text with `styled`."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    _escape_unencodable(stream)
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def styled(*pieces: object) -> Text:
    """Joins pieces into printable text. Each is any value, or a pair of a value and its style."""
    from rich.text import Text

    pairs = (piece if isinstance(piece, tuple) else (piece, "") for piece in pieces)
    return Text.assemble(*((printable(value), style) for value, style in pairs))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    """A table whose cells are `Text` or pieces for `styled`. A heading that starts with `>` aligns right."""
    from rich.table import Table
    from rich.text import Text

    cells = [[cell if isinstance(cell, Text) else styled(cell) for cell in row] for row in rows]
    titles, to_right = [each.lstrip(">") for each in headings], [each[:1] == ">" for each in headings]
    if len(cells) > _MOST_FITTED_ROWS:
        lines = [[cell.plain for cell in row] for row in cells]
        return Text(_padded([titles, *lines] if any(titles) else lines, to_right))
    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=any(titles))
    for title, right in zip(titles, to_right, strict=True):
        grid.add_column(title, justify="right" if right else "left", overflow="fold")
    for row in cells:
        grid.add_row(*row)
    return grid


def pairs(rows: Iterable[Sequence[object]]) -> RenderableType:
    """Two columns with no headings, such as names and their values."""
    return table(("", ""), rows)


def _padded(lines: Sequence[Sequence[str]], to_right: Sequence[bool]) -> str:
    columns = []
    for column, right in zip(zip(*lines, strict=True), to_right, strict=True):
        width, pad = max(map(len, column)), str.rjust if right else str.ljust
        columns.append([pad(cell.replace("\n", " "), width) for cell in column])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def show(*blocks: RenderableType, stderr: bool = False) -> None:
    """Prints tables and styled text, without the spaces that pad their lines. `""` is an empty line."""
    screen = console(stderr=stderr)
    with screen.capture() as captured:
        for block in blocks:
            screen.print(block)
    screen.file.write("".join(f"{line.rstrip(' ')}\n" for line in captured.get().split("\n")[:-1]))
    screen.file.flush()


def section(title: str, *blocks: RenderableType) -> list[RenderableType]:
    from rich.padding import Padding

    return ["", styled((title, "bold")), *(Padding(block, (0, 0, 0, 2), expand=False) for block in blocks)]


def note(text: str, colour: str | None = None) -> None:
    """One remark on stderr: dim, unless it has a colour."""
    click.secho(printable(text), err=True, fg=colour, dim=colour is None)


def complain(message: str) -> None:
    click.echo(click.style("Error: ", fg="red", bold=True) + printable(message), err=True)


def show_warnings() -> None:
    """Prints the library's warnings, but not its line for each fallback: the caller reports those."""
    logging.getLogger("modelreg").addHandler(_WARNINGS)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "modelreg.fallback":
            note(record.getMessage(), "yellow")


_WARNINGS = _Warnings(logging.WARNING)


def write(text: str) -> None:
    """Writes to stdout at once: printable on a terminal, and exactly, in UTF-8, anywhere else."""
    if sys.stdout.isatty():
        _escape_unencodable(sys.stdout)
        sys.stdout.write(printable(text))
        sys.stdout.flush()
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()


def print_json(value: object) -> None:
    """Prints JSON, in which structs become objects, and money a string of exact digits."""
    write_json(json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n")


def write_json(text: str) -> None:
    """Escapes the characters that JSON leaves as they are, and that a terminal would obey."""
    write(_UNPRINTABLE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def plain(value: object) -> Any:
    """`value` as dicts, lists and scalars."""
    return _spell_money(msgspec.to_builtins(value, builtin_types=(Decimal,), str_keys=True))


def _spell_money(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_money(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_money(item) for item in value]
    return digits(value) if isinstance(value, Decimal) else value


def _escape_unencodable(stream: object) -> None:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
