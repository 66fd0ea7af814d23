"""Reads a file and those under its `include` as one, by LiteLLM's rules."""

from __future__ import annotations

from os.path import isfile
from pathlib import Path

from msgspec.structs import replace

from registry.cli.import_litellm.notes import Notes
from registry.core.errors import ConfigError
from registry.settings.files import read_documents
from registry.settings.nodes import Node, Pairs


def read_with_includes(first: Path, notes: Notes) -> Node:
    """A later file's lists are added to the earlier ones, and its other sections replace them."""
    merged: dict[str, Node] = {}
    paths, seen = [first], {first.resolve()}
    for path in paths:
        for key, node in _sections(path, notes).items():
            earlier = merged.get(key)
            if key == "include":
                for included in _included(node, path, first, notes):
                    if included.resolve() not in seen:
                        seen.add(included.resolve())
                        paths.append(included)
            elif earlier and isinstance(earlier.value, tuple) and isinstance(node.value, tuple):
                earlier.value += node.value
            else:
                if earlier:
                    notes.not_moved(
                        earlier.line, f"{path.name} replaces this section, as it does in LiteLLM."
                    )
                merged[key] = node
    return Node(Pairs(merged.items()), first.name, 1)


def _sections(path: Path, notes: Notes) -> dict[str, Node]:
    start = notes.add_file(path.name)
    documents = [_with_lines_shifted(each, start) for each in read_documents(path)]
    if not documents:
        return {}
    first, *others = documents
    for document in others:
        if document.value:
            notes.not_moved(document.line, "a further YAML document: LiteLLM reads only one.")
    if first.value is not None and not isinstance(first.value, Pairs):
        notes.not_moved(first.line, "the file: it should hold keys and values.")
    return dict(first.value) if isinstance(first.value, Pairs) else {}


def _included(include: Node, declaring: Path, first: Path, notes: Notes) -> list[Path]:
    """A missing file may hold a budget or a key, so nothing is written without it."""
    paths = []
    for entry in include.as_list() if include.value else ():
        places = (each.parent / entry.value for each in (declaring, first) if isinstance(entry.value, str))
        if (path := next(filter(isfile, places), None)) is None:
            raise ConfigError(f"{notes.where([entry.line])}`include` names a file that is not there.")
        paths.append(path)
    return paths


def _with_lines_shifted(node: Node, lines: int) -> Node:
    value = node.value
    if isinstance(value, Pairs):
        value = Pairs((key, _with_lines_shifted(child, lines)) for key, child in value)
    elif isinstance(value, tuple):
        value = tuple(_with_lines_shifted(child, lines) for child in value)
    return replace(node, value=value, line=node.line + lines)
