"""`modelreg batch`"""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Any

import click

from registry.cli import terminal
from registry.cli.batch.job import BatchRun, concurrency_option
from registry.cli.batch.output import JobId, Output
from registry.cli.batch.output_lock import lock_output
from registry.cli.batch.progress import Progress
from registry.cli.batch.spool import Spool
from registry.cli.invocation import Invocation
from registry.cli.options import max_tokens_option, selection_options, system_option
from registry.container import RegistryContainer
from registry.core.context import ExecutionContext
from registry.core.errors import InvalidRequestError

_JOB_FIELDS = (
    *("preferred_model", "analysis_level", "security_task_type", "tier", "timeout_ms", "local_only"),
    *("allow_fallback", "request_id", "user_id", "allowance", "metadata"),
)
"""These names, in this order, are hashed into the job ID of every results file."""


@click.command("batch")
@click.argument("source", metavar="IN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    "target",
    metavar="OUT",
    required=True,
    type=Path,
    help="The JSONL file for the results.",
)
@click.option(
    "--column", metavar="NAME", help="The column or key that holds the prompt. The others are then data."
)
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
    """Answer each row of a JSONL or CSV file.

    A row has a `prompt` or `messages`, and may have `id`, `system`, `tier`, `model` and `local_only`.
    Run the same command again to resume, or to retry the rows that failed. With a higher --max-tokens,
    it also redoes the rows that were cut.
    """
    terminal.show_warnings()
    container = invocation.container()
    terms = _terms(container, context)
    with lock_output(target, source) as path, Spool(source, column, path.parent) as spool:

        def job_with(max_tokens: int | None) -> JobId:
            return JobId.of(spool.digest, {**terms, **options, "max_tokens": max_tokens})

        output = Output(path, job_with(options["max_tokens"]), spool.count, options["max_tokens"], job_with)
        if spool.ignored:
            terminal.note(f"Not sent to the model: {', '.join(spool.ignored)}")
        with output, Progress(output) as progress:
            job = BatchRun(container.async_client(), spool, output, progress, context, concurrency, **options)
            asyncio.run(job.run())
            output.sort_rows()
        if job.stopped_by:
            terminal.complain(f"Stopped, since row after row was failing. {job.stopped_by}")
        if output.answered < spool.count:
            raise click.exceptions.Exit(1)


def _terms(container: RegistryContainer, context: ExecutionContext) -> dict[str, Any]:
    """What a resumed run must repeat. A mistake in it ends the command before any row is paid for."""
    plan = container.planner().plan(context)
    if plan.selection.model and (refusal := plan.candidates[0].refusal) and refusal.cause == "unknown":
        raise InvalidRequestError(f"{plan.selection.model}: {refusal.reason}")
    return {
        **{name: getattr(context, name) for name in _JOB_FIELDS},
        "profiles": plan.snapshot.configuration.profiles,
    }
