"""`modelreg import-litellm`"""

from __future__ import annotations

from pathlib import Path

import click

from registry.cli import terminal
from registry.cli.import_litellm.deployments import read_deployments
from registry.cli.import_litellm.groups import Groups
from registry.cli.import_litellm.settings import general_settings
from registry.cli.import_litellm.source import Source
from registry.cli.import_litellm.writing import as_yaml, note_problems
from registry.cli.options import INPUT_FILE
from registry.core.errors import InvalidRequestError


@click.command("import-litellm")
@click.argument("file", type=INPUT_FILE)
def command(file: Path) -> None:
    """Print a LiteLLM proxy's config.yaml as modelreg's YAML.

    Each model group becomes a tier of the same name, and its fallbacks become backups. Read what goes to
    stderr: what did not move, what moved with a difference, and what to do before you start. No server
    is called, and no secret is printed.

    \b
      modelreg import-litellm litellm.yaml > application.yml
    """
    source = Source(file)
    groups = Groups(source, read_deployments(source))
    settings = general_settings(source, groups.served_wildcards) | groups.settings()
    if not groups.is_empty:
        text = as_yaml(settings)
        note_problems(text, settings, source.notes)
        terminal.write(text)
    source.note_unread()
    for title, lines in source.notes.sections():
        terminal.show(*terminal.section(title, *map(terminal.styled, lines)), stderr=True)
    if groups.is_empty:
        raise InvalidRequestError(f"{file} has no `model_list` with a model that can be moved.")
