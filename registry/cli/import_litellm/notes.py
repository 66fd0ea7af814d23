"""What the importer says. A note names keys and lines, and quotes nothing that could be secret."""

from __future__ import annotations

from collections.abc import Iterator

_MAX_LINES_NAMED = 6
_LINES_OF_A_FILE = 10**9
"""More than any file has, so that one number gives both a file and a line."""


class Notes:
    """Each remark once, with all the lines that it is about."""

    def __init__(self) -> None:
        self._left: dict[str, set[int]] = {}
        self._changed: dict[str, set[int]] = {}
        self._to_do: dict[str, set[int]] = {}
        self._files: list[str] = []

    def add_file(self, name: str) -> int:
        """What to add to the numbers of its lines."""
        self._files.append(name)
        return (len(self._files) - 1) * _LINES_OF_A_FILE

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
                yield title, [self.where(sorted(lines - {0})) + text for text, lines in in_order]

    def where(self, lines: list[int]) -> str:
        """The lines of an included file have its name."""
        places = (divmod(line, _LINES_OF_A_FILE) for line in lines[:_MAX_LINES_NAMED])
        named = ", ".join(f"{line} of {self._files[file]}" if file else str(line) for file, line in places)
        more = f" and {len(lines) - _MAX_LINES_NAMED} more" if len(lines) > _MAX_LINES_NAMED else ""
        return f"line{'s' if len(lines) > 1 else ''} {named}{more}: " if lines else ""
