"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from registry.core.context import ExecutionContext

Command = Callable[..., None]


def _number_or_name(text: str) -> int | str:
    if not text.lstrip("+-").isdecimal():
        return text
    if int(text) < 1:
        raise ValueError("a tier is a name, or a whole number from 1.")
    return int(text)


_SELECTION = (
    click.option(
        "--tier", type=_number_or_name, metavar="TIER", help="1 is layer 1, and above it layer 2; or a name."
    ),
    click.option("--model", metavar="NAME", help="A model or alias to try first."),
    click.option("--level", metavar="NAME", help="An analysis level: quick, normal or deep."),
    click.option("--task", metavar="NAME", help="A task type, such as threat-filtering."),
    click.option("--no-fallback", is_flag=True, help="The first candidate answers, or the call fails."),
    click.option("--local-only", is_flag=True, help="Use no model outside the premises."),
)


def utf8_text(_context: object, _parameter: object, text: str | None) -> str | None:
    """Python hands over an argument's undecodable bytes as surrogates, which no server takes."""
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise click.BadParameter("it is not UTF-8 text.") from None
    return text


system_option = click.option("--system", metavar="TEXT", callback=utf8_text, help="A system prompt.")
max_tokens_option = click.option(
    "--max-tokens", type=click.IntRange(1, 10**7), metavar="N", help="The longest answer, in tokens."
)


def selection_options(function: Command) -> Command:
    """The command receives them as one `context`."""

    @wraps(function)
    def with_context(*args: Any, **given: Any) -> None:
        context = ExecutionContext(
            tier=given.pop("tier"),
            preferred_model=given.pop("model"),
            analysis_level=given.pop("level"),
            security_task_type=given.pop("task"),
            allow_fallback=not given.pop("no_fallback"),
            local_only=given.pop("local_only"),
        )
        function(*args, context=context, **given)

    command: Command = with_context
    for option in reversed(_SELECTION):
        command = option(command)
    return command
