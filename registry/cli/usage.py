"""`modelreg usage`"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from registry.cli import calls, terminal, usage_view
from registry.cli.invocation import Invocation
from registry.cli.options import json_option
from registry.core.errors import RegistryError
from registry.core.ledger import CallRecord
from registry.usage.report import UsageRow

# Also after a semicolon, tab or line break, where some spreadsheets start a new cell.
_FORMULA = re.compile(r'(?<![^;\t\n])[ "]*[=+@-]')
_CALL_COLUMNS = (
    *("request_id", "started_at", "user_id", "model_id", "source", "fallback_cause", "error_kind"),
    *("latency_ms", "input_tokens", "output_tokens", "cost"),
)


@click.command("usage")
@click.option("--month", metavar="YYYY-MM", help="The month to report. Default: the present one.")
@click.option(
    "--by",
    type=click.Choice(["model", "day", "user", "caller", "tier"], case_sensitive=False),
    help="What each row of the table stands for. Default: model.",
)
@click.option("--request", "request_id", metavar="ID", help="Show the calls made under this request ID.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@click.pass_obj
def command(
    invocation: Invocation,
    month: str | None,
    by: str | None,
    request_id: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Report a month's spend, budgets, fallbacks and latency.

    To see an application's calls, give its file with --config, so that both use one store. A cost marked
    +? leaves out calls whose price is unknown. --json prints the whole report. --csv puts an apostrophe
    before anything that a spreadsheet would run as a formula.

    \b
      modelreg usage --month 2026-12 --by user --csv
      modelreg usage --request REQUEST_ID
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if request_id is not None and (month or by):
        raise click.UsageError("--request does not go with --month or --by.")
    ledger = invocation.container_of_an_application().usage()
    if request_id is not None:
        _print_calls(ledger.find(request_id), request_id, as_json, as_csv)
        return
    report, by = ledger.report(month), by or "model"
    rows: list[UsageRow] = getattr(report, f"by_{by}")
    if as_json:
        terminal.print_json(report)
    elif as_csv:
        _print_csv((by, *UsageRow.__struct_fields__[1:]), (row.values() for row in terminal.plain(rows)))
    else:
        terminal.show(*usage_view.month(report, by, rows))


def _print_calls(records: list[CallRecord], request_id: str, as_json: bool, as_csv: bool) -> None:
    if not records:
        raise RegistryError(
            f"No call has the request ID {request_id!r}. Single calls are kept for ledger-retention-days."
        )
    priced = [{**calls.priced(each), "attempts": list(map(calls.priced, each.attempts))} for each in records]
    if as_json:
        terminal.print_json(priced)
    elif as_csv:
        flat = (call | call["usage"] for call in terminal.plain(priced))
        _print_csv(_CALL_COLUMNS, ([call[column] for column in _CALL_COLUMNS] for call in flat))
    else:
        terminal.show(*[block for record in records for block in usage_view.call(record)][1:])


def _print_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([header, *map(_inert, rows)])
    terminal.write(text.getvalue())


def _inert(row: Iterable[Any]) -> Iterator[Any]:
    """An apostrophe keeps a spreadsheet from running a user's name as a formula."""
    for cell in row:
        yield _FORMULA.sub(r"'\g<0>", terminal.printable(cell)) if isinstance(cell, str) else cell
