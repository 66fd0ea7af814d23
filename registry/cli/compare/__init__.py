"""`modelreg compare`"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from registry.cli import terminal
from registry.cli.batch.job import concurrency_option
from registry.cli.compare.asking import Asker, answers_file
from registry.cli.compare.comparison import Comparison
from registry.cli.compare.prompts import read_prompts
from registry.cli.compare.report import figures, in_words
from registry.cli.invocation import Invocation
from registry.cli.options import (
    INPUT_FILE,
    column_option,
    json_option,
    local_only_option,
    max_tokens_option,
    output_option,
    system_option,
)
from registry.cli.output_files import USE_ANOTHER_FILE, lock_output
from registry.cli.records import decode_json
from registry.core.errors import InvalidRequestError
from registry.output.extraction import output_spec
from registry.settings.files import read_text


@click.command("compare")
@click.argument("source", metavar="PROMPTS", type=INPUT_FILE)
@click.option("--weak", metavar="NAME", required=True, help="The cheaper tier or model.")
@click.option("--strong", metavar="NAME", required=True, help="The dearer tier or model.")
@output_option("OUTCOMES", "The JSONL file to write, which `modelreg tune` reads.")
@click.option("--exact", is_flag=True, help="An answer must be the `expected` text, and not only state it.")
@click.option(
    "--schema",
    metavar="FILE",
    type=INPUT_FILE,
    help="A JSON Schema for the answers. With no `expected`, the strong model's answer counts as right.",
)
@click.option("--judge", metavar="NAME", help="A tier or model that grades the rows that nothing else can.")
@column_option
@concurrency_option
@local_only_option
@system_option
@max_tokens_option
@json_option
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

    PROMPTS is JSONL, CSV or TSV. A row has a `prompt` or `messages`, and may have `expected`, `id`,
    `system` and `local_only`. `expected` is a text, a number, a list of right answers, or the fields
    of a JSON answer. A row without it is graded by --schema or --judge.

    A tier means its primary model alone, with no backup, canary, cache or escalation. Each model's
    answers are kept beside OUTCOMES, so none is paid for twice. Run the same command again to resume,
    to retry the rows that failed, or to grade by a corrected `expected`. Exits 1 while any row has no
    outcome.

    \b
      modelreg compare prompts.csv --weak 1 --strong 2 -o outcomes.jsonl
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
    schema = decode_json(read_text(path), str(path))
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{path} must hold a JSON Schema, which is one object.")
    output_spec(schema)
    return schema
