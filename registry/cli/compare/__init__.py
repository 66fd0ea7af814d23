"""`modelreg compare`"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from registry.cli import terminal
from registry.cli.batch.job import concurrency_option
from registry.cli.batch.output_lock import USE_ANOTHER_FILE, lock_output
from registry.cli.batch.rows import decode_json
from registry.cli.compare.asking import Asker, answers_file
from registry.cli.compare.comparison import Comparison
from registry.cli.compare.prompts import read_prompts
from registry.cli.compare.report import figures, in_words
from registry.cli.invocation import Invocation
from registry.cli.options import max_tokens_option, system_option
from registry.core.errors import InvalidRequestError
from registry.output.extraction import output_spec

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("compare")
@click.argument("source", metavar="PROMPTS", type=_FILE)
@click.option("--weak", metavar="NAME", required=True, help="The cheaper tier or model.")
@click.option("--strong", metavar="NAME", required=True, help="The dearer tier or model.")
@click.option(
    "-o", "--output", "target", metavar="OUTCOMES", required=True, type=Path, help="The JSONL file to write."
)
@click.option("--exact", is_flag=True, help="An answer must be the `expected` text, and not only state it.")
@click.option(
    "--schema",
    metavar="FILE",
    type=_FILE,
    help="A JSON Schema for the answers. With no `expected`, the strong model's answer counts as right.",
)
@click.option("--judge", metavar="NAME", help="A tier or model that grades the rows that nothing else can.")
@click.option("--column", metavar="NAME", help="The column or key that holds the prompt.")
@concurrency_option
@click.option("--local-only", is_flag=True, help="Use no model outside the premises.")
@system_option
@max_tokens_option
@terminal.json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    source: Path,
    weak: str,
    strong: str,
    target: Path,
    exact: bool,
    schema: Path | None,
    judge: str | None,
    column: str | None,
    concurrency: int,
    local_only: bool,
    system: str | None,
    max_tokens: int | None,
    as_json: bool,
) -> None:
    """Ask two tiers or models the same prompts, and grade both.

    A row has a `prompt` or `messages`, and may have `expected`, `id`, `system` and `local_only`.
    Run the same command again to resume, or to retry the rows that failed.
    """
    terminal.show_warnings()
    output = _read_schema(schema) if schema else None
    prompts = read_prompts(source, column, needs_expected=not (schema or judge))
    with lock_output(target, source) as path:
        if path.exists() and path.stat().st_size and not answers_file(path, "weak").exists():
            raise InvalidRequestError(f"{target} holds something else. {USE_ANOTHER_FILE}")
        asker = Asker(invocation.container(), path, concurrency, local_only)
        comparison = Comparison(asker, prompts, weak, strong, judge, exact, output)
        outcomes = comparison.run(path, system, max_tokens)
    if outcomes:
        found = figures(outcomes, len(prompts))
        if as_json:
            terminal.print_json(found)
        else:
            terminal.show(*in_words(found, outcomes, target))
    if len(outcomes) < len(prompts):
        terminal.complain(f"{len(prompts) - len(outcomes):,} of {len(prompts):,} rows have no outcome yet.")
        raise click.exceptions.Exit(1)


def _read_schema(path: Path) -> Mapping[str, Any]:
    schema = decode_json(path.read_text("utf-8-sig", errors="replace"), str(path))
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{path} must hold a JSON Schema, which is one object.")
    output_spec(schema)
    return schema
