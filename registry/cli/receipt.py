"""`modelreg receipt`: draw, check or sign the receipt of a pipeline's run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from registry.cli import terminal
from registry.cli.options import json_option
from registry.pipeline import Receipt, ReceiptError, ReceiptMismatchError
from registry.pipeline.receipt import configured_key, read_key

_UNREADABLE = 2
_file_argument = click.argument("file", type=click.Path())
key_option = click.option(
    "--key-file", type=click.Path(path_type=Path), help="A file with the key. Default: MODELREG_RECEIPT_KEY."
)


@click.group()
def command() -> None:
    """Show, verify or sign a pipeline's receipt."""


@command.command()
@_file_argument
@json_option
def show(file: str, as_json: bool) -> None:
    """Draw the run. This checks nothing: `verify` does."""
    with exiting_if_unreadable():
        receipt = Receipt.read(file)
    if as_json:
        terminal.print_json(receipt)
        return
    title = _line(f"{receipt.pipeline}, run {receipt.run_id}: "), "bold"
    status = receipt.status, "green" if receipt.status == "completed" else "red"
    on_model = _line(f" on {receipt.final_model}") if receipt.final_model else ""
    signed = "unsigned" if receipt.signature is None else "signed"
    terminal.show(
        terminal.styled(title, status, on_model),
        "",
        *(terminal.styled((_line(text), style)) for text, style in _drawing(receipt)),
        "",
        terminal.styled(_line(f"trace_hash {receipt.trace_hash}")),
        terminal.styled((f"This receipt is {signed}. `modelreg receipt verify` checks it.", "dim")),
    )


@command.command()
@_file_argument
@key_option
@json_option
def verify(file: str, key_file: Path | None, as_json: bool) -> None:
    """Recompute the hashes and, with a key, the signature.

    With a key, an unsigned receipt is refused. Exits 1 on a mismatch, and 2 if a file can't be read.
    """
    with exiting_if_unreadable():
        key, receipt = signing_key(key_file), Receipt.read(file)
    try:
        receipt.verify(key)
    except ReceiptMismatchError as mismatch:
        if as_json:
            terminal.print_json({"valid": False, "problem": str(mismatch)})
        raise
    if as_json:
        terminal.print_json(
            {"valid": True, "signature_checked": key is not None, "trace_hash": receipt.trace_hash}
        )
        return
    if key is not None:
        verdict = "The hashes and the signature match."
    elif receipt.signature is None:
        verdict = "The hashes match. It is unsigned, so whoever changed it could have recomputed them."
    else:
        verdict = "The hashes match. The signature was not checked, since no key was given."
    terminal.write(f"{verdict}\ntrace_hash {receipt.trace_hash}\n")


@command.command()
@_file_argument
@key_option
def sign(file: str, key_file: Path | None) -> None:
    """Print the receipt with a signature."""
    with exiting_if_unreadable():
        key, receipt = signing_key(key_file), Receipt.read(file)
    if key is None:
        raise click.UsageError("Give --key-file, or set MODELREG_RECEIPT_KEY.")
    terminal.write(receipt.signed(key).to_json() + "\n")


def signing_key(file: Path | None) -> str | None:
    return read_key(file) if file else configured_key()


@contextmanager
def exiting_if_unreadable() -> Iterator[None]:
    try:
        yield
    except ReceiptError as error:
        terminal.complain(str(error))
        raise click.exceptions.Exit(_UNREADABLE) from None


def _drawing(receipt: Receipt) -> Iterator[tuple[str, str]]:
    """Each step, after what happened on the way to its end."""
    lines: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for switch in receipt.switches:
        text = f"│ {switch.step}: {switch.from_model} → {switch.to_model} ({switch.cause})"
        lines[switch.position].append((text, "yellow"))
    for rejected in receipt.rejected_transitions:
        text = f"│ {rejected.from_step}: refused to go to {rejected.to_step or 'an unknown step'}"
        lines[rejected.position].append((text, "red"))
    for stop in receipt.stops:
        lines[stop.position].append((f"✗ {stop.step}: stopped ({stop.error_kind})", "red"))
    name_width = min(max((len(step.name) for step in receipt.steps), default=0), 40)
    for position, step in enumerate(receipt.steps):
        text = f"● {step.name:{name_width}}  {step.output_hash[:12]}  {step.model or 'no model'}"
        lines[position].append((text, ""))
    for position in sorted(lines):
        yield from lines[position]


def _line(text: str) -> str:
    """The text on one line, since a line break in a field could draw a step that is not there."""
    return " ".join(text.splitlines())
