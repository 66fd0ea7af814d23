"""`modelreg cache clear`"""

from __future__ import annotations

import click

from registry.cli import terminal
from registry.cli.figures import counted
from registry.cli.invocation import Invocation


@click.group("cache")
def command() -> None:
    """Manage the response cache."""


@command.command("clear")
@click.pass_obj
def clear(invocation: Invocation) -> None:
    """Delete every cached answer from the state store. Spend and records stay."""
    store = invocation.container_of_an_application().store()
    count = store.cache.clear()
    terminal.show(terminal.styled(f"Deleted {counted(count, 'cached answer')} from {store}."))
