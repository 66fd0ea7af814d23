"""A LiteLLM file that remembers which keys were read, so that none is dropped without a word."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import chain, count
from os.path import isfile
from pathlib import Path

from msgspec.structs import replace

from registry.cli.import_litellm.notes import Notes, why_not_moved
from registry.core.errors import ConfigError
from registry.settings.files import read_documents
from registry.settings.nodes import Node, Pairs, leaves
from registry.settings.variables import Variables

_VARIABLE = re.compile(r"os\.environ/([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}")
_NUMBER = re.compile(r"\+?(?:\d{1,15}\.?\d{0,30}|\.\d{1,30})(?:e-\d\d?|e\+?0?\d)?", re.IGNORECASE)
_KEY = re.compile(r"[A-Za-z_][A-Za-z_-]{0,60}\d?")


def variable_in(text: str) -> str | None:
    """The name in `os.environ/NAME`. `None` for any other text."""
    found = _VARIABLE.fullmatch(text)
    return found[1] or found[2] if found else None


def placeholder(text: str) -> str | None:
    """`os.environ/NAME` as `${NAME}`."""
    return f"${{{name}}}" if (name := variable_in(text)) else None


def unused_name(wanted: str, is_taken: Callable[[str], bool], separator: str = "-") -> str:
    numbered = (f"{wanted}{separator}{number}" for number in count(2))
    return next(name for name in chain([wanted], numbered) if not is_taken(name))


class Source:
    """One file, the notes about it, and the variables that stand for its secrets."""

    def __init__(self, path: Path) -> None:
        self.notes = Notes()
        self.sections: list[Section] = []
        first = read_with_includes(path, self.notes)
        self.root = Section(self, first, "")
        self.router = self.root.section("router_settings")
        self.litellm = self.root.section("litellm_settings")
        self.general = self.root.section("general_settings")
        self._own_variables = self.root.section("environment_variables")
        self._environ = {**Variables.read(path.with_name(".env")).values, **os.environ}
        self._secrets: dict[str, str] = {}
        self._names = {word for _, leaf in leaves(first) for word in re.findall(r"\w+", str(leaf.value))}
        for name in filter(str.isidentifier, self._own_variables.names()):
            self._names.add(name)
            self.notes.to_do(
                self._own_variables.take(name).line, f"Set {name} in the environment or in .env."
            )

    def sets(self, variable: str) -> bool:
        """Whether the file, its `.env` or this process has the variable, which LiteLLM would read unasked."""
        return variable in self._own_variables.names() or bool(self._environ.get(variable))

    def value_of(self, variable: str) -> str | None:
        return (self._environ.get(variable) or "").strip() or self._own_variables.text(variable)

    def hidden(self, secret: str, wanted: str, line: int, default: str = "") -> str:
        """A placeholder for a secret that the file spells out. `wanted` suggests its variable's name."""
        if secret not in self._secrets:
            wanted = re.sub(r"[^A-Z0-9]+", "_", wanted.upper()).strip("_")
            self._secrets[secret] = unused_name(wanted, self._names.__contains__, "_")
            self._names.add(self._secrets[secret])
        self.notes.to_do(line, f"Set {self._secrets[secret]} to the value that stands here.")
        return f"${{{self._secrets[secret]}{default}}}"

    def note_unread(self) -> None:
        for section in self.sections:
            for key, node in section.unread():
                # A slip such as `api_key:sk-1` in braces makes a secret into a key.
                name = f"{section.path}.{key}".lstrip(".") if _KEY.fullmatch(key) else "an unknown key"
                self.notes.not_moved(node.line, f"{name}: {why_not_moved(key)}")


class Section:
    """One mapping of the file. A value of the wrong kind is noted, and counts as absent."""

    def __init__(self, source: Source, node: Node, path: str) -> None:
        self.source, self.path, self.line = source, path, node.line
        self._nodes: dict[str, Node] = dict(node.value) if isinstance(node.value, Pairs) else {}
        self._read: set[str] = set()
        source.sections.append(self)
        if node.value is not None and not isinstance(node.value, Pairs):
            source.notes.not_moved(node.line, f"{path}: it should hold keys and values.")

    def names(self) -> list[str]:
        return list(self._nodes)

    def line_of(self, key: str) -> int:
        return self._nodes[key].line if key in self._nodes else self.line

    def unread(self) -> Iterator[tuple[str, Node]]:
        return ((key, node) for key, node in self._nodes.items() if key not in self._read)

    def discard(self) -> None:
        """Marks every key as read, where one note has covered the whole section."""
        self._read.update(self._nodes)

    def inherit(self, defaults: Section) -> None:
        self._nodes = defaults._nodes | self._nodes

    def take(self, key: str) -> Node:
        self._read.add(key)
        return self._nodes.get(key) or Node(None, "", self.line)

    def section(self, key: str) -> Section:
        return Section(self.source, self.take(key), key)

    def each(self, key: str) -> list[Section]:
        return [Section(self.source, node, key) for node in self.take(key).as_list()]

    def texts(self, key: str) -> list[str]:
        """A list of names. An item may be `{model: name}`."""
        names = (
            node.value if isinstance(node.value, str) else Section(self.source, node, self.path).text("model")
            for node in self.take(key).as_list()
        )
        return list(filter(None, names))

    def text(self, key: str) -> str | None:
        node = self.take(key)
        if node.style != "tagged" and isinstance(node.value, str | None):
            return (node.value or "").strip() or None
        self.refuse(key, "it should be one value, with no YAML tag.")
        return None

    def known_text(self, key: str) -> str | None:
        """The text, or the present value of the variable that it names."""
        text = self.text(key)
        if not (variable := variable_in(text or "")):
            return text
        if value := self.source.value_of(variable):
            self.source.notes.changed(self.line_of(key), f"{variable} was read now, and written out.")
        else:
            self.refuse(key, f"set {variable}, and import again.")
        return value

    def setting(self, key: str) -> str | None:
        """A text that is no secret, or the variable that holds it."""
        text = self.text(key)
        return text and (placeholder(text) or text)

    def secret(self, key: str, wanted: str, default: str = "") -> str | None:
        """A placeholder for the secret, and never the secret itself."""
        text = self.text(key)
        return text and (placeholder(text) or self.source.hidden(text, wanted, self.line_of(key), default))

    def number(self, key: str) -> Decimal | None:
        if (text := self.known_text(key)) is None:
            return None
        if _NUMBER.fullmatch(digits := text.replace("_", "")):
            return Decimal(digits)
        self.refuse(key, "only a plain number from 0 can be converted.")
        return None

    def switch(self, key: str) -> bool | None:
        text = self.known_text(key)
        return None if text is None else text.lower() in ("true", "yes", "on", "1")

    def refuse(self, key: str, reason: str) -> None:
        self.source.notes.not_moved(self.line_of(key), f"{self.path}.{key}: {reason}".lstrip("."))


def read_with_includes(first: Path, notes: Notes) -> Node:
    """Merges a file and its includes: later lists add to earlier ones, and other sections replace them."""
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
    documents = [_with_lines_shifted(each, start) for each in read_documents(path, path.name)]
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
    """The included files. A missing one is an error, since it may hold a budget or a key."""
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
