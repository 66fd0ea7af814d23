"""The files of one configuration, in the order in which Spring Boot merges them.

A later document wins. The main files come first, then each location that the environment adds.
Each of these has its own files, then its profiles' files, then the profiles' files of what it imports.
An import stands right after the document that asks for it, and a file is read once.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

from msgspec import Struct

from registry.core.errors import ConfigError
from registry.settings.files import read_documents
from registry.settings.nodes import Node
from registry.settings.placeholders import Placeholders
from registry.settings.problems import UnusableValueError
from registry.settings.profiles import Profiles, is_unconditional, spring_keys
from registry.settings.shapes import bare

SUFFIXES = (".yaml", ".yml", ".properties")
"""From weakest to strongest."""
_STEM = "application"
_IMPORTS = ("spring.config.additionallocation", "spring.config.import")


class _Group(Struct):
    """Locations of one rank, which Spring separates with `;`. Among them, a later profile always wins."""

    bases: list[Path]
    """For each location, the file from whose name its profiles' files are named."""
    files: list[Path]


class _Source(Struct):
    """The main files or one of the environment's locations, as read before any profile is known."""

    documents: list[Node]
    groups: list[_Group]
    """Its own, then those that it imports."""


class Locations:
    """Reads the main files, what they import, and each profile's files."""

    def __init__(
        self, file: Path | None, named: bool, directory: Path, watch: Callable[[Iterable[Path]], list[Path]]
    ) -> None:
        """`named` says that the user chose `file`. `watch` returns those of the paths that exist."""
        self.notes: list[str] = []
        self._directory = directory
        self._home = file.parent if file else directory
        self._watch = watch
        self._read: set[str] = set()
        self._sources: list[_Source] = []
        self._bases = (
            [file] if file and named else [directory / each / f"{_STEM}.yml" for each in ("", "config")]
        )

    def read(self, outside: Sequence[Node], environ: Mapping[str, str]) -> list[Node]:
        """The documents that can choose profiles. Those `outside` any file may add locations."""
        main = _Group([*self._bases], [path for base in self._bases for path in self._in_each_format(base)])
        self._sources = [_Source(self._documents(main.files), [main])]
        placeholders = Placeholders(environ, [*self._sources[0].documents, *outside])
        for document in filter(is_unconditional, outside):
            for group in self._imports(document, placeholders):
                self._sources.append(_Source(self._documents(group.files), [group]))
        for source in reversed(self._sources):
            source.documents, imported = self._with_imports(source.documents, is_unconditional, placeholders)
            source.groups += imported
        return [document for source in self._sources for document in source.documents]

    def read_profiles(self, profiles: Profiles, environ: Mapping[str, str]) -> list[Node]:
        """All documents: those of `read`, and those that the profiles add."""
        names, documents = profiles.effective, []
        for source in self._sources:
            documents += source.documents
            for group in source.groups:
                documents += self._documents(self._profile_files(group.bases, names))
        return self._with_imports(documents, profiles.applies, Placeholders(environ, documents), names)[0]

    def of_profile(self, name: str) -> list[Path]:
        return self._profile_files(self._bases, [name])

    def require_no_stray(self, profiles: Iterable[str]) -> None:
        """Raises for an unread file such as application_prod.yml, which was meant for an active profile."""
        for base, name in product(self._bases, profiles):
            for path in base.parent.glob(f"{base.stem}*"):
                is_meant = bare(path.stem) == bare(base.stem + name) and path.suffix.lower() in SUFFIXES
                if is_meant and os.path.realpath(path) not in self._read and not self.of_profile(name):
                    raise ConfigError(
                        f"{path}: is not read. Name it {base.stem}-{name}{path.suffix.lower()}."
                    )

    def profiles(self) -> list[str]:
        """The name of each profile that has a file."""
        paths = ((base, path) for base in self._bases for path in base.parent.glob(f"{base.stem}-*"))
        return [path.stem.removeprefix(f"{base.stem}-") for base, path in paths]

    def _with_imports(
        self,
        documents: Sequence[Node],
        applies: Callable[[Node], bool],
        placeholders: Placeholders,
        profiles: Sequence[str] = (),
    ) -> tuple[list[Node], list[_Group]]:
        """Puts after each document that applies what it imports. Also returns the imported locations.

        It goes from the strongest down, so that a file which two documents import wins over both.
        """
        merged, imported = [], list[_Group]()
        pending = [(document, False) for document in documents]
        while pending:
            document, has_imported = pending.pop()
            if has_imported or not applies(document):
                merged.append(document)
                continue
            groups = [*self._imports(document, placeholders)]
            imported[:0] = groups
            paths = [
                path for each in groups for path in each.files + self._profile_files(each.bases, profiles)
            ]
            pending += [(document, True), *((each, False) for each in self._documents(paths))]
        return merged[::-1], imported

    def _imports(self, document: Node, placeholders: Placeholders) -> Iterator[_Group]:
        keys = spring_keys(document)
        for node in (node for key in _IMPORTS for node in keys.get(key, ())):
            try:
                text = placeholders.expand(node)
            except UnusableValueError as error:
                raise ConfigError(f"{node.origin}: the import {error}") from None
            for locations in text.split(","):
                group = _Group([], [])
                for location in filter(None, map(str.strip, locations.split(";"))):
                    self._add_location(group, location, node)
                yield group

    def _add_location(self, group: _Group, location: str, node: Node) -> None:
        name = location.removeprefix("optional:")
        scheme, _, rest = name.partition(":") if ":" in name[2:] else ("", "", name)
        beside = (self._home / node.source).parent if node.line else self._directory
        start = {"": beside, "file": self._directory, "classpath": self._home}.get(scheme)
        if start is None or not rest.endswith(("/", *SUFFIXES)) or "*" in rest:
            self.notes.append(f"{node.origin}: only an import of a YAML or properties file is read.")
            return
        path = start / (rest.lstrip("/") if scheme == "classpath" else rest)
        base = path / f"{_STEM}.yml" if rest.endswith("/") else path
        if base not in self._bases:
            self._bases.append(base)
        group.bases.append(base)
        group.files += self._watch([path]) if base is path else self._in_each_format(base)
        if name == location and not os.path.lexists(path):
            raise ConfigError(f"{node.origin}: {path} does not exist. Put 'optional:' first if it need not.")

    def _in_each_format(self, base: Path) -> list[Path]:
        is_usual = base.stem == _STEM and base.suffix in SUFFIXES
        return self._watch(map(base.with_suffix, SUFFIXES) if is_usual else [base])

    def _profile_files(self, bases: Sequence[Path], names: Sequence[str]) -> list[Path]:
        return self._watch(
            base.with_name(f"{base.stem}-{name}{suffix}")
            for name, base in product(names, bases)
            for suffix in dict.fromkeys((*SUFFIXES, base.suffix))
        )

    def _documents(self, paths: Iterable[Path]) -> list[Node]:
        documents = []
        for path in paths:
            if (real := os.path.realpath(path)) not in self._read:
                self._read.add(real)
                documents += read_documents(path, os.path.relpath(path, self._home))
        return documents
