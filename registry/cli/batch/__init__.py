"""`modelreg batch`"""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import click

from registry.cli import terminal
from registry.cli.batch.job import BatchRun, concurrency_option
from registry.cli.batch.output import JobId, Output
from registry.cli.batch.rows import RowReader, Spool
from registry.cli.invocation import Invocation
from registry.cli.options import (
    INPUT_FILE,
    column_option,
    max_tokens_option,
    output_option,
    selection_options,
    system_option,
)
from registry.cli.output_files import lock_output
from registry.cli.records import naming_the_file
from registry.container import RegistryContainer
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError

_JOB_FIELDS = (
    *("preferred_model", "analysis_level", "security_task_type", "tier", "timeout_ms", "local_only"),
    *("allow_fallback", "request_id", "user_id", "allowance", "metadata"),
)
"""These names, in this order, are hashed into the job ID of every results file."""


@click.command("batch")
@click.argument("source", metavar="IN", type=INPUT_FILE)
@output_option("OUT", "The JSONL file for the results. Only its owner can read it.")
@column_option
@concurrency_option
@selection_options
@system_option
@max_tokens_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    source: Path,
    target: Path,
    column: str | None,
    concurrency: int,
    context: ExecutionContext,
    **options: Any,
) -> None:
    """Answer each row of a JSONL, CSV or TSV file.

    A row has a `prompt` or OpenAI-style `messages`, and may have `id`, `system`, `tier`, `model`,
    `local_only` and `identifiers`. OpenAI's batch format is read too. No row can lift --local-only or the
    rules of the job's tier. A bad row is reported with its line, and the rest go on.

    Each line of OUT has `row`, `line`, `id`, `text`, `model_id`, `finish_reason`, `fallback`, `cost`,
    `usage`, `request_id` and `error`.

    Run the same command again to resume, or to retry the rows that failed. With a higher --max-tokens,
    it also redoes the rows that were cut. Exits 1 while any row has no answer.

    \b
      modelreg batch alerts.jsonl -o results.jsonl --tier 1
      modelreg batch alerts.csv -o results.jsonl --column description
    """
    terminal.show_warnings()
    container, reader = invocation.container(), RowReader(column)
    terms = _terms(container, context)
    # The copy is beside the output, since the system's temporary folder may be memory, or less guarded.
    with lock_output(target, source) as path, TemporaryFile(dir=path.parent) as copy:
        with naming_the_file(source):
            spool = Spool(copy, map(reader.read, reader.records(source)))

        def job_with(max_tokens: int | None) -> JobId:
            return JobId.of(spool.digest, {**terms, **options, "max_tokens": max_tokens})

        output = Output(path, job_with(options["max_tokens"]), spool.count, options["max_tokens"], job_with)
        reader.note_ignored_keys()
        BatchRun(container.async_client(), spool, output, context, concurrency, **options).run()
        if output.answered < spool.count:
            raise click.exceptions.Exit(1)


def _terms(container: RegistryContainer, context: ExecutionContext) -> dict[str, Any]:
    """The settings that a resumed run must repeat. Refuses an unknown model before any row is paid for."""
    plan = container.planner().plan(container.registry().snapshot(), context)
    if plan.selection.model and (refusal := plan.candidates[0].refusal) and refusal.cause == "unknown":
        raise InvalidRequestError(f"{plan.selection.model}: {refusal.reason}")
    return {
        **{name: getattr(context, name) for name in _JOB_FIELDS},
        "profiles": plan.snapshot.configuration.profiles,
    }
