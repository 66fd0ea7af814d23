"""`modelreg chat`"""

from __future__ import annotations

import sys
from typing import Any

import click

from registry.cli import calls, terminal
from registry.cli.invocation import Invocation
from registry.cli.options import json_option, max_tokens_option, selection_options, system_option
from registry.cli.prompt import read_prompt
from registry.core.context import ExecutionContext
from registry.core.errors import RegistryError, StreamInterruptedError
from registry.core.reply import Reply


@click.command("chat")
@click.argument("words", nargs=-1, metavar="[PROMPT] [-]")
@selection_options
@system_option
@max_tokens_option
@json_option
@click.pass_obj
def command(
    invocation: Invocation,
    /,
    words: tuple[str, ...],
    context: ExecutionContext,
    as_json: bool,
    **options: Any,
) -> None:
    """Ask a model. The answer goes to stdout, and who answered to stderr.

    With no configuration, a local Ollama's first chat model answers. After a prompt, standard input is
    read only if you add -. It may be up to 16 MiB of UTF-8.

    An answer that your own token limit cut is reported, and exits 0. Any other cut answer exits 1.

    --json prints `text`, `reasoning`, `model_id`, `finish_reason`, `usage`, `cost`, `metadata`,
    `request_id` and `attempts`. On a failure, `error` has `kind`, `message` and `retry_after`.

    \b
      modelreg chat --tier 1 "What is the capital of France?"
      modelreg chat < question.txt
      modelreg chat "Summarise this report." - < report.txt
    """
    terminal.show_warnings()
    if as_json:
        reply = _print_json(invocation, words, context, options)
    else:
        reply = _print_stream(invocation, words, context, options)
        if lost := calls.who_lost(reply):
            terminal.note(lost, "yellow")
        terminal.note(f"Answered by {calls.who_answered(reply)}")
    if reply.finish_reason == "length":
        limit = "--max-tokens" if options["max_tokens"] else "a token limit"
        terminal.note(f"The answer is incomplete: it was cut off by {limit}.", "yellow")


def _print_stream(
    invocation: Invocation, words: tuple[str, ...], context: ExecutionContext, options: dict[str, Any]
) -> Reply[Any]:
    client, last = invocation.container().client(), "\n"
    try:
        with client.stream(read_prompt(words), context, **options) as stream:
            for text in stream:
                terminal.write(text)
                last = text or last
    except StreamInterruptedError as error:
        error.args = (f"The answer is incomplete. {error}",)
        raise
    finally:
        # The line is ended outside the answer, so that a file or pipe gets the answer alone.
        if not last.endswith("\n"):
            click.echo(err=not sys.stdout.isatty())
    return stream.reply


def _print_json(
    invocation: Invocation, words: tuple[str, ...], context: ExecutionContext, options: dict[str, Any]
) -> Reply[Any]:
    try:
        reply = invocation.container().client().chat(read_prompt(words), context, **options)
    except RegistryError as error:
        terminal.print_json(
            {
                "error": calls.error_fields(error),
                "attempts": list(map(calls.priced, error.attempts)),
                "metadata": {key: _unmarked(value) for key, value in context.metadata.items()},
                "request_id": error.request_id,
            }
        )
        raise
    names = ("text", "reasoning", "model_id", "finish_reason", "usage", "cost", "metadata", "request_id")
    fields = {name: getattr(reply, name) for name in names}
    terminal.print_json({**fields, "attempts": list(map(calls.priced, reply.attempts))})
    return reply


def _unmarked(value: object) -> object:
    """Turns a subclass of `str`, which selection writes and msgspec refuses, into a plain one."""
    return str(value) if isinstance(value, str) else value
