"""`modelreg check`"""

from __future__ import annotations

from collections.abc import Iterator

import click
from msgspec import Struct

from registry.cli import terminal
from registry.cli.explain import exits_section
from registry.cli.figures import counted
from registry.cli.invocation import Invocation
from registry.cli.options import json_option
from registry.container import RegistryContainer
from registry.core.errors import StoreError
from registry.core.limits import TOTAL_SCOPE
from registry.selection.explain import exits
from registry.status.budgets import name_of
from registry.status.refused_edits import refused_edits
from registry.status.report import StatusReport
from registry.upstream.discovery import ModelCheck

_OK, _WARNING, _FAILED = ("ok", "green"), ("warning", "yellow"), ("FAILED", "bold red")


class _Trouble(Struct):
    problem: str
    fatal: bool


@click.command("check")
@click.option("--warm-up", is_flag=True, help="Also load the local models that requests go to first.")
@json_option
@click.pass_obj
def command(invocation: Invocation, warm_up: bool, as_json: bool) -> None:
    """Validate the configuration, and reach each server and the store.

    It looks for each model on each of its servers, and lists every way for a prompt to leave your
    premises. No prompt is sent. Under a top-level `local-only`, only local servers are contacted.

    Exits 1, with the fix, if a server, a model or a key is missing, be it a backup's, if the latest
    calls keep failing, or if a running gateway has refused the file's last edit.
    """
    container = invocation.container()
    directory = container.directory()
    snapshot = directory.ensure_a_model()
    file, ways_out = snapshot.configuration.file, exits(snapshot)
    models = directory.check()
    warmed = directory.warm_up() if warm_up else []
    store, store_problem = str(container.store()), _store_problem(container)
    status = container.status_board().report(check_servers=False, with_store=not store_problem)
    troubles = list(_met_by_calls(status, {check.model_id for check in models if check.problem}))
    failed = {(check.model_id, check.server) for check in (*models, *warmed) if check.problem}
    refused = [] if store_problem else refused_edits(container.store(), file, container.clock().now())
    warnings = sum(not each.fatal for each in troubles)
    problems = bool(store_problem) + len(failed) + len(refused) + len(troubles) - warnings
    if as_json:
        state = {"location": store, "problem": store_problem}
        found = {"models": models, "warmed_up": warmed, "store": state, "calls": troubles, "exits": ways_out}
        terminal.print_json(
            {"ok": not problems, "file": file and str(file), "refused_edits": refused, **found}
        )
    else:
        state_row = (_FAILED, store_problem) if store_problem else (_OK, store)
        trouble_rows = [(_FAILED if each.fatal else _WARNING, each.problem) for each in troubles]
        edit_rows = [
            (_FAILED, f"The gateway at {each.gateway} refused it: {each.problem}") for each in refused
        ]
        warm_rows = terminal.pairs(_rows(warmed)) if warmed else "No model needs it."
        terminal.show(
            terminal.styled(f"{file} is valid." if file else "There is no configuration file."),
            *(terminal.section("Last edit", terminal.pairs(edit_rows)) if refused else ()),
            *terminal.section("Models", terminal.pairs(_rows(models))),
            *(terminal.section("Warm-up", warm_rows) if warm_up else ()),
            *(terminal.section("Latest calls", terminal.pairs(trouble_rows)) if troubles else ()),
            *terminal.section("State", terminal.pairs([state_row])),
            *exits_section(ways_out, "Ways for a prompt to leave the premises"),
            "",
            terminal.styled(_summary(problems, warnings)),
        )
    if problems:
        raise click.exceptions.Exit(1)


def _summary(problems: int, warnings: int) -> tuple[str, str]:
    if problems:
        return f"{counted(problems, 'problem')}.", "bold red"
    return f"Ready, with {counted(warnings, 'warning')}." if warnings else "Ready.", "green"


def _store_problem(container: RegistryContainer) -> str | None:
    try:
        container.usage().check_store()
    except StoreError as error:
        return str(error)
    return None


def _met_by_calls(status: StatusReport, reported: set[str]) -> Iterator[_Trouble]:
    """Yields the troubles that only real calls show: failing models and spent budgets."""
    for model in status.models:
        found = model.finding
        if found.is_own_fault and model.id not in reported:
            yield _Trouble(f"{model.id}: {found.problem}", found.failing or found.health == "down")
    for budget in status.budgets:
        if budget.health == "down":
            yield _Trouble(f"{name_of(budget)} {budget.problem}", budget.scope == TOTAL_SCOPE)


def _rows(checks: list[ModelCheck]) -> Iterator[tuple[object, object]]:
    for check in checks:
        place = f" on {check.runtime} at {check.server}" if check.server else ""
        yield _FAILED if check.problem else _OK, terminal.styled((check.model_id, "bold"), place)
        if check.problem:
            yield "", check.problem
        if check.fix:
            yield "", (check.fix, "cyan")
        if not check.verified:
            yield "", ("The server answers, but its list of models cannot show this one.", "dim")
