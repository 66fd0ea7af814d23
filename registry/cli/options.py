"""The options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from registry.core.context import ExecutionContext

Command = Callable[..., None]
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _number_or_name(text: str) -> int | str:
    if not text.lstrip("+-").isdecimal():
        return text
    if int(text) < 1:
        raise click.BadParameter("a tier is a name, or a whole number from 1.")
    return int(text)


def _utf8_text(text: str) -> str:
    if not is_utf8(text):
        raise click.BadParameter("it is not UTF-8 text.")
    return text


def is_utf8(argument: str) -> bool:
    """False if an argument had undecodable bytes, which Python hands over as surrogates."""
    return re.search("[\ud800-\udfff]", argument) is None


def output_option(metavar: str, description: str) -> Callable[[Command], Command]:
    """Adds -o, which the command receives as `target`."""
    return click.option(
        "-o", "--output", "target", metavar=metavar, required=True, type=Path, help=description
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
local_only_option = click.option("--local-only", is_flag=True, help="Use no model outside the premises.")
system_option = click.option("--system", metavar="TEXT", type=_utf8_text, help="A system prompt.")
max_tokens_option = click.option(
    "--max-tokens", type=click.IntRange(1, 10**7), metavar="N", help="The longest answer, in tokens."
)
column_option = click.option(
    "--column",
    metavar="NAME",
    help="The column or key that holds the prompt. A row's `system`, `tier` and `model` are then not read.",
)
_SELECTION = (
    click.option(
        "--tier",
        type=_number_or_name,
        metavar="TIER",
        help="A tier's name, or a number: 1 is layer 1, and anything above is layer 2.",
    ),
    click.option("--model", metavar="NAME", help="A model or alias to try first."),
    click.option("--level", metavar="NAME", help="An analysis level: quick, normal or deep."),
    click.option(
        "--task", metavar="NAME", help="A task type, such as threat-filtering or one of your `task-types`."
    ),
    click.option("--no-fallback", is_flag=True, help="The first candidate answers, or the call fails."),
    local_only_option,
)


def selection_options(function: Command) -> Command:
    """Adds the options that choose a model, which the command receives as one `context`."""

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
