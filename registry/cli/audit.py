"""`modelreg audit`"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from registry.audit import HEAD, AuditLog, BrokenChainError, ConfigurationChange, Pruning, Send, Verification
from registry.cli import exports, terminal
from registry.cli.figures import counted
from registry.cli.invocation import Invocation
from registry.cli.options import INPUT_FILE
from registry.cli.receipt import exiting_if_unreadable, key_option, signing_key
from registry.cli.terminal import section, styled, table

_COLUMNS = (
    *("number", "time", "request_id", "user_id", "caller", "team", "labels"),
    *("model_id", "host", "rule", "masked", "sha256"),
)
_HEADINGS = (">Record", "Time (UTC)", "Request", "Caller", "User", "Labels", "Model", "Host", "Masked")
_UNANCHORED = (
    "Whoever can write the store could rewrite the whole chain. Only a head saved elsewhere shows that."
)


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise click.BadParameter("write it as NAME=VALUE.")
    return name, value


@click.command("audit")
@exports.day_options
@click.option("--user", metavar="ID", help="Only this user's prompts.")
@click.option("--host", metavar="HOST", help="Only those that went to this host.")
@click.option(
    "--label", "labels", metavar="NAME=VALUE", type=_label, multiple=True, help="Only those with this label."
)
@click.option("--changes", is_flag=True, help="List accepted configurations and prunings instead.")
@click.option("--verify", is_flag=True, help="Check the whole chain, and print its head.")
@click.option("--head", "head_file", type=INPUT_FILE, help="A file with what earlier --verify runs printed.")
@key_option
@click.option("--prune-before", metavar="YYYY-MM-DD", help="Delete the records from before this day.")
@exports.form_options
@click.pass_obj
def command(
    invocation: Invocation,
    days: exports.Days,
    user: str | None,
    host: str | None,
    labels: tuple[tuple[str, str], ...],
    changes: bool,
    verify: bool,
    head_file: Path | None,
    key_file: Path | None,
    prune_before: str | None,
    form: exports.Form,
) -> None:
    """List the prompts that left the premises, or verify that the list is whole.

    It needs `audit: digests` or `audit: payloads` in the application's configuration. --json prints one
    object a line. --verify and the table exit 1 if a record was changed, removed or reordered.

    \b
      modelreg audit --month 2026-12
      modelreg audit --verify --head heads.txt
    """
    filters, prunes = bool(user is not None or host or labels), prune_before is not None
    if filters + changes + verify + prunes > 1 or ((verify or prunes) and (any(days) or form == "csv")):
        raise click.UsageError("--verify and --prune-before take no filter, and --changes only days.")
    if (head_file or key_file) and not verify:
        raise click.UsageError("--head and --key-file go with --verify.")
    container = invocation.container_of_an_application()
    log = container.audit()
    if container.registry().snapshot().settings.audit == "off":
        terminal.note("`audit` is off in this configuration, so it records nothing.", "yellow")
    if verify:
        _verify(log, head_file, key_file, form)
    elif prune_before is not None:
        pruned = log.prune(prune_before)
        if form == "json":
            terminal.print_json({"pruned": pruned})
        else:
            terminal.write(f"Deleted {counted(pruned, 'record')} from before {prune_before}.\n")
    elif changes:
        _print_changes(log.changes(days.first, days.last), form)
    else:
        sends = partial(log.sends, days.first, days.last, user=user, host=host, labels=dict(labels))
        if form == "json":
            exports.print_json_lines(sends())
        elif form == "csv":
            exports.print_csv(_COLUMNS, map(_as_csv, sends()))
        else:
            _print_table(log, sends, days)
        if form != "table" and (gap := _gap(log, days)):
            terminal.note(gap, "yellow")


def _verify(log: AuditLog, head_file: Path | None, key_file: Path | None, form: exports.Form) -> None:
    with exiting_if_unreadable():
        key = signing_key(key_file)
    saved = [found[0] for found in HEAD.finditer(head_file.read_text("latin-1"))] if head_file else []
    if head_file and not saved:
        raise click.UsageError(f"{head_file} holds no head. Save what --verify prints there, as UTF-8.")
    try:
        found = log.verify(saved, key)
    except BrokenChainError as broken:
        if form == "json":
            terminal.print_json({"valid": False, "number": broken.number, "problem": str(broken)})
        raise
    if form == "json":
        terminal.print_json({"valid": True, **terminal.plain(found)})
    else:
        anchored = f"It agrees with {counted(found.heads_checked, 'saved head')}."
        terminal.write(f"{_whole(found)}\n{anchored if saved else _UNANCHORED}\nhead {found.head}\n")


def _whole(found: Verification) -> str:
    pruned = f", after {found.pruned:,} that were pruned" if found.pruned else ""
    return f"The chain is whole: {counted(found.records, 'record')}{pruned}."


def _gap(log: AuditLog, days: exports.Days) -> str | None:
    missed = log.unaudited(days.first, days.last)
    return f"Not listed: {counted(missed, 'attempt')} that left while `audit` was off." if missed else None


def _print_table(log: AuditLog, sends: Callable[[], Iterator[Send]], days: exports.Days) -> None:
    def readable() -> Iterator[Send]:
        with suppress(BrokenChainError):  # The verdict tells of it.
            yield from listed

    listed, broken = sends(), None
    destinations = log.destinations(readable())
    try:
        verdict = _whole(log.verify()), "green"
    except BrokenChainError as error:
        broken, verdict = error, (str(error), "red")
    total = sum(each.masked + each.clear for each in destinations)
    title = days.in_words() or "All days", "bold"
    blocks = [
        styled(title, f": {counted(total, 'send')} to {counted(len(destinations), 'host')}"),
        styled(verdict),
    ]
    if gap := _gap(log, days):
        blocks.append(styled((gap, "yellow")))
    terminal.show(*blocks)
    if destinations:
        headings = ("Host", ">Masked", ">In clear", ">Identifiers hidden", "First", "Last", "Models")
        rows = [
            (
                d.host,
                *(f"{n:,}" for n in (d.masked, d.clear, d.identifiers)),
                d.first.date(),
                d.last.date(),
                ", ".join(sorted(d.models)),
            )
            for d in destinations
        ]
        terminal.show(*section("By destination", table(headings, rows)), "")
        exports.print_table(_HEADINGS, map(_as_line, sends()))
    if broken:
        raise broken


def _print_changes(records: Iterator[ConfigurationChange | Pruning], form: exports.Form) -> None:
    rows = ((str(each.number), _clock_time(each.time), *_change(each)) for each in records)
    if form == "json":
        exports.print_json_lines(records)
    elif form == "csv":
        exports.print_csv(("number", "time", "kind", "digest", "what"), rows)
    else:
        exports.print_table(
            (">Record", "Time (UTC)", "Kind", "Digest", "What"), ((*r[:3], r[3][:12], r[4]) for r in rows)
        )


def _change(record: ConfigurationChange | Pruning) -> tuple[str, str, str]:
    if isinstance(record, Pruning):
        return "pruning", "", f"the records up to {record.through}, from before {record.before}"
    return "configuration", record.digest, f"audit is {record.audit}; changed {', '.join(record.changed)}"


def _as_csv(send: Send) -> tuple[object, ...]:
    return (
        *(send.number, send.time, send.request_id, send.user_id, send.caller, send.team),
        *(exports.pairs(send.labels), send.model_id, send.host, send.rule, _masked(send), send.sha256),
    )


def _as_line(send: Send) -> tuple[str | None, ...]:
    return (
        *(str(send.number), _clock_time(send.time), send.request_id, send.caller, send.user_id),
        *(exports.pairs(send.labels), send.model_id, send.host, _masked(send)),
    )


def _masked(send: Send) -> str:
    return "not searched" if send.masked is None else exports.pairs(send.masked) or "none found"


def _clock_time(moment: datetime) -> str:
    return moment.isoformat(" ")[:19]
