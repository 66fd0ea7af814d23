"""Reads `.env` files and the environment."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from registry.core.errors import ConfigError
from registry.settings.files import read_text
from registry.settings.nodes import Node

PREFIX = "MODELREG_"


class Variables:
    """One `.env` file, or the environment."""

    def __init__(self, values: Mapping[str, str], origins: Mapping[str, str] | None = None) -> None:
        self.values = dict(values)
        self.ours = {
            name.upper(): Node(value, (origins or {}).get(name, name), style="variable")
            for name, value in self.values.items()
            if name.upper().startswith((PREFIX, "SPRING_", "CONTEXA_"))
        }

    @classmethod
    def read(cls, path: Path) -> Variables:
        """A folder of that name is somebody's virtual environment."""
        if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, it is quiet in a closed folder
            return cls({})
        values, origins = {}, {}
        for binding in parse_stream(io.StringIO(read_text(path), newline=None)):
            statement = binding.original.string.lstrip()
            line = binding.original.line + binding.original.string.removesuffix(statement).count("\n")
            if "\0" in statement:  # Windows PowerShell's >> appends UTF-16 to any file.
                raise ConfigError(f"{path.name}:{line}: not UTF-8 text. Save the file as UTF-8.")
            if binding.key and binding.value is not None:
                values[binding.key] = binding.value
                origins[binding.key] = f"{path.name}:{line} ({binding.key})"
            elif (binding.error or binding.key) and re.match(rf"(?i)(\w+ +)?{PREFIX}", statement):
                raise ConfigError(f"{path.name}:{line}: write NAME=value, and close any quotes.")
        return cls(values, origins)


def latest(sources: Iterable[Variables], name: str) -> Node | None:
    """The last source's value that is not empty."""
    nodes = [
        source.ours[name] for source in sources if name in source.ours and source.ours[name].value.strip()
    ]
    return nodes[-1] if nodes else None


def visible_variables() -> dict[str, str]:
    """The environment over the working directory's `.env`, for what runs without a configuration."""
    return {**Variables.read(Path(".env")).values, **os.environ}
