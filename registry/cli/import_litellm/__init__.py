"""`modelreg import-litellm`"""

from __future__ import annotations

from pathlib import Path

import click

from registry.cli import terminal
from registry.cli.import_litellm.check import check
from registry.cli.import_litellm.deployments import read_deployments
from registry.cli.import_litellm.groups import Groups
from registry.cli.import_litellm.reasons import why_not_moved
from registry.cli.import_litellm.settings import general_settings
from registry.cli.import_litellm.source import Source
from registry.cli.import_litellm.writing import as_yaml
from registry.core.errors import InvalidRequestError


@click.command("import-litellm")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def command(file: Path) -> None:
    """Print a LiteLLM proxy's config.yaml as modelreg's YAML.

    What could not be moved is listed on stderr. No server is called, and no secret is printed.
    """
    source = Source(file)
    groups = Groups(source, read_deployments(source))
    settings = general_settings(source, groups.served_wildcards) | groups.settings()
    if not groups.is_empty:
        check(settings, source)
        terminal.write(as_yaml(settings))
    source.note_unread(why_not_moved)
    for title, lines in source.notes.sections():
        terminal.show(*terminal.section(title, *map(terminal.styled, lines)), stderr=True)
    if groups.is_empty:
        raise InvalidRequestError(f"{file} has no `model_list` with a model that can be moved.")
