"""The paths by which a prompt could leave the premises, as `explain` and `check` show them."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import RenderableType

from registry.cli import terminal
from registry.selection.explain import Exit


def exits_section(exits: Sequence[Exit], title: str) -> list[RenderableType]:
    if not exits:
        return terminal.section(title, terminal.styled(("None: only local models can be used.", "green")))
    rows = ((each.request, (each.model_id or "any", "yellow"), each.destination) for each in exits)
    return terminal.section(title, terminal.table(("From", "Model", "To"), rows))
