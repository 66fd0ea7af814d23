"""A configuration that the user's own files and variables don't reach."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from registry.container import RegistryContainer
from registry.settings.source import ConfigSource


@contextmanager
def sandbox(yaml: str, environ: Mapping[str, str]) -> Iterator[tuple[RegistryContainer, Path]]:
    """The container and its file. Neither outlives the block."""
    with isolated_source(yaml, environ) as (source, file):
        container = RegistryContainer()
        container.source.override(source)
        with container.client():
            yield container, file


@contextmanager
def isolated_source(yaml: str, environ: Mapping[str, str]) -> Iterator[tuple[ConfigSource, Path]]:
    with TemporaryDirectory(prefix="modelreg-") as folder:
        file = Path(folder, "application.yml")
        file.write_text(yaml, encoding="utf-8")
        yield ConfigSource(file, overrides={"state": "memory"}, environ=environ, directory=file.parent), file
