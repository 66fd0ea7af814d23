"""What the importer says. A note names keys and lines, and quotes nothing that could be secret."""

from __future__ import annotations

from collections.abc import Iterator

_MAX_LINES_NAMED = 6


class Notes:
    """Each remark once, with all the lines that it is about."""

    def __init__(self) -> None:
        self._left: dict[str, set[int]] = {}
        self._changed: dict[str, set[int]] = {}
        self._to_do: dict[str, set[int]] = {}

    def not_moved(self, line: int, text: str) -> None:
        self._left.setdefault(text, set()).add(line)

    def changed(self, line: int, text: str) -> None:
        self._changed.setdefault(text, set()).add(line)

    def to_do(self, line: int, text: str) -> None:
        self._to_do.setdefault(text, set()).add(line)

    def sections(self) -> Iterator[tuple[str, list[str]]]:
        for title, remarks in (
            ("Not moved", self._left),
            ("Moved, with a difference", self._changed),
            ("Before you start", self._to_do),
        ):
            if remarks:
                in_order = sorted(remarks.items(), key=lambda remark: min(remark[1]))
                yield title, [_where(sorted(lines - {0})) + text for text, lines in in_order]


def _where(lines: list[int]) -> str:
    named = ", ".join(map(str, lines[:_MAX_LINES_NAMED]))
    more = f" and {len(lines) - _MAX_LINES_NAMED} more" if len(lines) > _MAX_LINES_NAMED else ""
    return f"line{'s' if len(lines) > 1 else ''} {named}{more}: " if lines else ""
