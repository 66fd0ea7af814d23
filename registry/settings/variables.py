"""Reads `.env` files and the environment."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dotenv.parser import parse_stream

from registry.core.errors import ConfigError
from registry.settings.files import read_text
from registry.settings.nodes import Node, Pairs, from_python

PREFIX = "MODELREG_"
_OURS = r"(?i:modelreg|spring|contexa)[_.-]"
_SPRING_SOURCES = re.compile(
    r"SPRING_(PROFILES_(?:ACTIVE|INCLUDE|DEFAULT|GROUP_\w+?)|MAIN_CLOUD_?PLATFORM"
    r"|CONFIG_(?:IMPORT|ADDITIONAL_?LOCATION))(?:_(\d+)_?)?"
)


class Variables:
    """One `.env` file, or the environment."""

    def __init__(self, values: Mapping[str, str], origins: Mapping[str, str] | None = None) -> None:
        self.values = dict(values)
        self.ours = {
            _usual_spelling(name): Node(value, (origins or {}).get(name, name), style="variable")
            for name, value in self.values.items()
            if re.match(_OURS, name)
        }

    @classmethod
    def read(cls, path: Path) -> Variables:
        """Reads a `.env` file. Skips a directory of that name, which is a virtual environment."""
        if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, it is quiet in a closed folder
            return cls({})
        values, origins = {}, {}
        for binding in parse_stream(io.StringIO(read_text(path), newline=None)):
            statement = binding.original.string.lstrip()
            line = binding.original.line + binding.original.string.removesuffix(statement).count("\n")
            if "\0" in statement:  # Windows PowerShell's >> appends UTF-16 to any file.
                raise ConfigError(f"{path.name}:{line}: not UTF-8 text. Save the file as UTF-8.")
            is_broken = binding.error or (binding.key and binding.value is None)
            # A quote that is left open takes the lines after it into its value.
            if re.search(rf"(?m)^(\w+ +)?{_OURS}", statement if is_broken else statement.partition("\n")[2]):
                raise ConfigError(f"{path.name}:{line}: write NAME=value, and close any quotes.")
            if binding.key and binding.value is not None:
                values[binding.key] = binding.value
                origins[binding.key] = f"{path.name}:{line} ({binding.key})"
        return cls(values, origins)


def _usual_spelling(name: str) -> str:
    """The name in capitals, with underscores for the dots that Docker and Kubernetes allow."""
    return (name if re.match(r"[^_.-]+_", name) else re.sub(r"[.-]", "_", name)).upper()


def spring_sources(sources: Sequence[Variables]) -> Node:
    """Spring's variables that choose profiles and files, as a document."""
    found = {}
    for name in sorted({name for source in sources for name in source.ours}):
        if (match := _SPRING_SOURCES.fullmatch(name)) and (node := latest(sources, name)):
            key = match[1].lower().replace("_", ".", 2 if "GROUP" in name else 1)
            found[f"spring.{key}[{match[2] or 0}]"] = node
    return Node(Pairs(found.items()), "the environment", style="variable")


def spring_json(sources: Sequence[Variables]) -> Node:
    """`SPRING_APPLICATION_JSON`, as a document."""
    if not (node := latest(sources, "SPRING_APPLICATION_JSON")):
        return Node(None, "")
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(node.value), dict):
            return from_python(value, node.source)
    raise ConfigError(f"{node.origin}: is not a JSON object.")


def latest(sources: Iterable[Variables], name: str) -> Node | None:
    """The last source's value that is not empty."""
    nodes = [
        source.ours[name] for source in sources if name in source.ours and source.ours[name].value.strip()
    ]
    return nodes[-1] if nodes else None


def visible_variables() -> dict[str, str]:
    """The environment over the working directory's `.env`, for what runs without a configuration."""
    return {**Variables.read(Path(".env")).values, **os.environ}
