"""Finds the files and variables that configure modelreg, and loads them in order."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from registry.core.errors import ConfigError
from registry.core.forking import building
from registry.settings.binder import Binder
from registry.settings.configuration import Configuration
from registry.settings.files import read_text
from registry.settings.locations import SUFFIXES, Locations
from registry.settings.merging import LayeredSource
from registry.settings.nodes import Node, from_python, leaves
from registry.settings.placeholders import Placeholders
from registry.settings.problems import Problems, UnusableValueError
from registry.settings.profiles import DEFAULT, Profiles, split_names
from registry.settings.protections import misplaced, require_known_names
from registry.settings.shapes import relaxed
from registry.settings.spring import ROOTS, is_spring, own_shape, root_shape
from registry.settings.values import ValueReader
from registry.settings.variable_binder import VariableBinder
from registry.settings.variables import Variables, latest, spring_json, spring_sources

USUAL_FILES = tuple(
    f"{folder}application{suffix}"
    for suffixes in ((".yml", ".yaml"), (".properties",))
    for folder in ("config/", "")
    for suffix in suffixes
)
"""The first that exists is the main file. The others are merged with it."""


class FileStamp(NamedTuple):
    """Enough of a file's status to tell that it has changed."""

    modified_at: float
    mtime_ns: int
    size: int
    inode: int


class ConfigSource:
    """Loads a configuration. Later wins: the files, their profiles, `.env`, the environment, `overrides`."""

    def __init__(
        self,
        file: str | os.PathLike[str] | None = None,
        profiles: Sequence[str] | str | None = None,
        overrides: Mapping[str, Any] | None = None,
        environ: Mapping[str, str] | None = None,
        directory: Path | None = None,
    ) -> None:
        """`environ` and `directory` stand in for the process's variables and its working directory."""
        self._directory = directory or Path.cwd()
        self._file = file
        self._profiles = profiles if isinstance(profiles, str) else ",".join(profiles or ())
        self._overrides = overrides
        self._environ = os.environ if environ is None else environ
        self._watched: tuple[Path, ...] = ()
        self._previewed: tuple[object, Configuration] | None = None
        self._inherited: Configuration | None = None

    def inherit(self, configuration: Configuration) -> None:
        """The next `load` gives what another process was using. The files then count as an edit of it."""
        self._inherited = configuration

    def preview(self) -> Configuration:
        """As `load`. The next `load` takes this result, unless a file or a variable has changed."""
        self._previewed = previewed = self._inputs(), self.load()
        return previewed[1]

    def load(self) -> Configuration:
        if inherited := self._inherited:
            self._inherited = None
            return inherited
        previewed, self._previewed = self._previewed, None
        if previewed and previewed[0] == self._inputs():
            return previewed[1]
        try:
            return self._load()
        except ConfigError as error:
            message = str(error)
        # Raised afresh, since a library's error in its context could quote a secret.
        raise ConfigError(message)

    def stamp(self) -> tuple[FileStamp | None, ...]:
        """The state of each file that `load` reads, or would read if it appeared."""
        if self._inherited:
            return ()
        if not self._watched:
            with suppress(ConfigError):
                _, locations, variables = self._locate()
                spring = latest(variables, "SPRING_PROFILES_ACTIVE")
                names = self._chosen_profiles(variables)[0] or (
                    split_names(spring.value, "") if spring else []
                )
                for name in names or [DEFAULT]:
                    locations.of_profile(name)
        return tuple(map(_stamp, self._watched))

    def texts(self) -> dict[Path, str]:
        """What the files of `stamp` hold now, of those that can be read."""
        texts = {}
        for path in filter(os.path.isfile, self._watched):
            with suppress(OSError):
                texts[path] = path.read_text("utf-8-sig", "replace")
        return texts

    def _inputs(self) -> object:
        return self.stamp(), dict(self._environ)

    def _load(self) -> Configuration:
        file, locations, variables = self._locate()
        environ = {name: value for source in variables for name, value in source.values.items()}
        inline = spring_json(variables)
        documents, active, profiles = self._read(locations, variables, inline, environ)

        binder, code = Binder(Problems()), from_python(self._overrides, "code")
        project = _project_of(file) if file else self._directory
        placeholders = Placeholders(environ, [*active, inline], partial(self._secret, project))
        values = ValueReader(placeholders, binder.problems, self._directory, project)
        source = LayeredSource(binder, values)
        root = root_shape(shared=True) if is_spring(documents) else own_shape()
        for document in active:
            binder.next_source()
            binder.bind(root, document)

        @cache
        def in_files(pattern: str) -> set[str]:
            texts = (str(node.value) for document in documents for _, node in leaves(document))
            return {word for text in texts for word in re.findall(pattern, text)}

        VariableBinder(binder, lambda name: name in in_files(r"MODELREG_\w+"), source.names_under).bind(
            variables, has_file=file is not None, openai_address=bool(environ.get("OPENAI_BASE_URL"))
        )
        if inline.value:
            binder.next_source()
            binder.bind(root_shape(shared=True), inline)
        binder.next_source()
        binder.bind(root_shape(shared=False) if is_spring([code]) else own_shape(), code)
        referred_to = {*map(relaxed, in_files(r"\$\{([^:}]+)"))} if binder.ignored else set()
        notes = [*dict.fromkeys(locations.notes), *misplaced(binder.ignored, referred_to, binder.problems)]

        spring = None
        if is_spring([*active, inline]) or any(path[0] in ROOTS for path in binder.assignments):
            with building:
                from registry.settings.spring_models import SpringModels
            spring = SpringModels(binder.assignments, values.read, binder.problems)
            spring.translate()
        settings = source.settings()
        server = latest(variables, "MODELREG_BASE_URL") or latest(variables, "MODELREG_PROVIDER")
        if server and not (file or settings.default_model or settings.all_tiers or settings.models):
            raise ConfigError(
                f"{server.origin}: set MODELREG_MODEL too, to the model that this server should run."
            )
        policies = (settings.routing, *(tier.escalate for tier in settings.all_tiers.values()))
        self._watch(Path(each.policy) for each in policies if each and each.policy)
        if spring:
            notes += (*spring.notes, *spring.unread_keys([*active, inline], settings))
        configuration = Configuration(
            settings, file, profiles, source.origins, source.files, environ, tuple(notes), source.mentions
        )
        require_known_names(configuration)
        return configuration

    def _secret(self, project: Path, name: str) -> str:
        """A secret file's text, without the space around it. The file is watched, so it can be rotated."""
        path = project / name
        self._watch([path])
        try:
            return read_text(path).strip()
        except ConfigError:
            raise UnusableValueError(f"needs the file {path}, which can't be read as UTF-8 text.") from None

    def _locate(self) -> tuple[Path | None, Locations, list[Variables]]:
        """The main file, the reader of all files, and the sources of variables from weakest to strongest."""
        own_dotenv = self._directory / ".env"
        self._watch([own_dotenv])
        variables = [Variables.read(own_dotenv), Variables(self._environ)]
        named = latest(variables, "MODELREG_CONFIG")
        file: Path | None
        if name := self._file or (named and named.value):
            file = self._directory / os.path.expanduser(name)  # noqa: PTH111 - Path's raises for an unknown user
            self._watch([file])
            self._require(file, named.origin + ": " if named and not self._file else "")
        elif spring := latest(variables, "SPRING_CONFIG_LOCATION") or latest(variables, "SPRING_CONFIG_NAME"):
            raise ConfigError(f"{spring.origin}: is not read. Name the file in MODELREG_CONFIG too.")
        else:
            file = next(iter(self._watch(self._directory / name for name in USUAL_FILES)), None)
        folders = dict.fromkeys(
            (_project_of(file), file.parent) if file and name else [self._directory / "config"]
        )
        dotenvs = self._watch(folder / ".env" for folder in folders if folder != self._directory)
        locations = Locations(file, bool(name), self._directory, self._watch)
        return file, locations, [*map(Variables.read, dotenvs), *variables]

    @staticmethod
    def _require(file: Path, origin: str) -> None:
        if os.path.isdir(file):  # noqa: PTH112 - unlike Path.is_dir, it is quiet in a closed folder
            raise ConfigError(
                f"{origin}{file} is a directory. Name the file, such as {file / 'application.yml'}."
            )
        if _stamp(file) is None:
            twins = [twin for suffix in SUFFIXES if _stamp(twin := file.with_suffix(suffix))]
            fix = f"Did you mean {twins[0].name}?" if twins else "Check the path, or run 'modelreg init'."
            raise ConfigError(f"{origin}{file} does not exist or can't be reached. {fix}")

    def _read(
        self, locations: Locations, variables: list[Variables], inline: Node, environ: Mapping[str, str]
    ) -> tuple[list[Node], list[Node], tuple[str, ...]]:
        """All documents of files, those that apply, and the active profiles."""
        outside = [spring_sources(variables), inline]
        documents = locations.read(outside, environ)
        chosen, origin = self._chosen_profiles(variables)
        profiles = Profiles(chosen, [*documents, *outside], environ)
        documents = locations.read_profiles(profiles, environ)
        active = [*filter(profiles.applies, documents)]
        profiles.require_no_more(active)
        for name in profiles.active:
            if not locations.of_profile(name):
                profiles.require(name, origin if name in chosen else None, locations.profiles())
        locations.require_no_stray(profiles.active)
        return documents, active, profiles.active

    def _chosen_profiles(self, variables: list[Variables]) -> tuple[list[str], str | None]:
        """The profiles that the caller or our own variable names, and their origin."""
        if self._profiles.strip():
            return split_names(self._profiles, "profiles"), "profiles"
        node = latest(variables, "MODELREG_PROFILES")
        return (split_names(node.value, node.origin), node.origin) if node else ([], None)

    def _watch(self, paths: Iterable[Path]) -> list[Path]:
        """Adds the paths to `stamp`, and returns those that are there, be it as a broken link."""
        paths = list(paths)
        self._watched = tuple(dict.fromkeys((*self._watched, *paths)))
        return [path for path in paths if os.path.lexists(path)]


def _project_of(file: Path) -> Path:
    return file.parent.parent if file.parent.name == "config" else file.parent


def _stamp(path: Path) -> FileStamp | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return FileStamp(status.st_mtime, status.st_mtime_ns, status.st_size, status.st_ino)
