"""A prompt from the command line, from standard input, or from both."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Sequence

import click

from registry.cli import terminal
from registry.cli.options import is_utf8
from registry.core.errors import InvalidRequestError

MAX_PIPED_BYTES = 16 * 2**20


def read_prompt(words: Sequence[str]) -> str:
    """The prompt. Standard input is read only without words or with `-`: it may never end."""
    instruction = " ".join(word for word in words if word != "-")
    if not is_utf8(instruction):
        raise InvalidRequestError("The prompt is not UTF-8 text.")
    if words and "-" not in words:
        if _input_is_redirected():
            terminal.note("Standard input was not read. To add it to the prompt, end the command with -")
        return instruction
    if sys.stdin is None or (not words and sys.stdin.isatty()):
        raise click.UsageError("Give a prompt, or pipe one in.")
    piped = _read_input()
    return f"{instruction}\n\n{piped}" if instruction else piped


def _read_input() -> str:
    content = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(content) > MAX_PIPED_BYTES:
        raise InvalidRequestError(f"Standard input holds more than {MAX_PIPED_BYTES // 2**20} MiB.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequestError("Standard input is not UTF-8 text.") from None
    if not text.strip():
        raise InvalidRequestError("Standard input is empty. Give a prompt, or pipe one in.")
    return text


def _input_is_redirected() -> bool:
    try:
        status = os.fstat(0)
    except OSError:
        return False
    return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
