"""`modelreg usage`"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import click
from msgspec import structs
from rich.console import RenderableType

from registry.cli import exports, terminal
from registry.cli.calls import priced
from registry.cli.figures import counted, digits, dollars, duration, exact_dollars
from registry.cli.invocation import Invocation
from registry.cli.terminal import pairs, section, styled, table
from registry.core.errors import RegistryError
from registry.core.ledger import Attempt, CallRecord
from registry.core.money import to_usd
from registry.usage.ledger import DIMENSIONS, UsageLedger, dimension_named
from registry.usage.report import Breakdown, BudgetStatus, CanaryRow, Saving, UsageReport, UsageRow

_CALL_COLUMNS = (
    *("request_id", "started_at", "user_id", "model_id", "source", "fallback_cause", "error_kind"),
    *("latency_ms", "input_tokens", "output_tokens", "cost", "reported_cost", "time", "operation"),
    *("tier", "team", "caller", "labels", "priority", "waited_ms", "attempts", "locality"),
)
_CALL_HEADINGS = ("Time (UTC)", "Request", "Caller", "User", "Model", "Locality", "Outcome", ">Cost")
_ROW_COLUMNS = UsageRow.__struct_fields__[1:]
_BAR_WIDTH = 20


@click.command("usage")
@exports.day_options
@click.option(
    "--by",
    metavar="A[,B]",
    help=f"What a row stands for: one or two of {', '.join(DIMENSIONS)} and label:NAME. Default: model.",
)
@click.option("--calls", "each_call", is_flag=True, help="List each call. Default: all that are kept.")
@click.option("--request", "request_id", metavar="ID", help="Show the calls made under this request ID.")
@exports.form_options
@click.pass_obj
def command(
    invocation: Invocation,
    days: exports.Days,
    by: str | None,
    each_call: bool,
    request_id: str | None,
    form: exports.Form,
) -> None:
    """Report spend, budgets, fallbacks and latency, by default of this month.

    To see an application's calls, give its file with --config, so that both use one store. A cost marked
    +? leaves out calls whose price is unknown. --json prints the whole report, or with --calls one object
    a line. --csv puts an apostrophe before anything that a spreadsheet would run as a formula.

    \b
      modelreg usage --month 2026-12 --by team,model
      modelreg usage --calls --from 2026-12-01 --to 2026-12-15 --csv
      modelreg usage --request REQUEST_ID
    """
    if request_id is not None and (any(days) or by or each_call):
        raise click.UsageError("--request does not go with --month, --from, --to, --by or --calls.")
    if each_call and by:
        raise click.UsageError("Give --calls or --by, not both.")
    dimensions = [*map(dimension_named, (by or "model").split(","))]
    ledger = invocation.container_of_an_application().usage()
    if request_id is not None:
        _print_request(ledger.find(request_id), request_id, form)
    elif each_call:
        _print_calls(ledger, days.first, days.last, form)
    elif len(dimensions) == 1 and dimensions[0] in DIMENSIONS and (days.month or not any(days)):
        _print_month(ledger.report(days.month), dimensions[0], form)
    else:
        _print_breakdown(ledger.breakdown(*dimensions, first=days.first, last=days.last), days, form)


def _print_month(report: UsageReport, by: str, form: exports.Form) -> None:
    rows: list[UsageRow] = getattr(report, f"by_{by}")
    if form == "json":
        terminal.print_json(report)
    elif form == "csv":
        exports.print_csv((by, *_ROW_COLUMNS), ((row.name, *_figures(row)) for row in rows))
    else:
        terminal.show(*_month(report, by, rows))


def _print_breakdown(breakdown: Breakdown, days: exports.Days, form: exports.Form) -> None:
    by, header = breakdown.by, (*breakdown.by, *_ROW_COLUMNS)
    rows = ((*names, *_figures(row)) for names, row in breakdown.rows)
    if form == "json":
        terminal.print_json([dict(zip(header, row, strict=True)) for row in rows])
    elif form == "csv":
        exports.print_csv(header, rows)
    else:
        counts = "attempt" if "model" in by else "call"
        summary = _summary(days.in_words() or "This month", breakdown.total, counts)
        terminal.show(*summary, *_table(by, breakdown.rows))
    _require_all(breakdown.missing_calls)


def _print_calls(ledger: UsageLedger, first: date | str | None, last: date | str | None, form: str) -> None:
    missing = ledger.count(first, last) if first else 0
    records = ledger.calls(first, last)
    if form == "json":
        missing -= exports.print_json_lines(map(_as_json, records))
    elif form == "csv":
        missing -= exports.print_csv(_CALL_COLUMNS, map(_as_csv, records))
    else:
        missing -= exports.print_table(_CALL_HEADINGS, map(_as_line, records))
    _require_all(missing)


def _require_all(missing_calls: int) -> None:
    if missing_calls > 0:
        raise RegistryError(
            f"That leaves out {counted(missing_calls, 'call')}, since single calls are kept only for "
            "ledger-retention-days. --month with one dimension, other than a label, counts them all."
        )


def _print_request(records: list[CallRecord], request_id: str, form: exports.Form) -> None:
    if not records:
        raise RegistryError(
            f"No call has the request ID {request_id!r}. Single calls are kept for ledger-retention-days."
        )
    if form == "json":
        terminal.print_json([*map(_as_json, records)])
    elif form == "csv":
        exports.print_csv(_CALL_COLUMNS, map(_as_csv, records))
    else:
        terminal.show(*[block for record in records for block in _call(record)][1:])


def _as_json(record: CallRecord) -> dict[str, Any]:
    fields = priced(record)
    fields["attempts"] = [priced(each) | {"locality": each.locality} for each in record.attempts]
    fields["reported_cost"] = _reported(record)
    return fields


def _cost(call: CallRecord) -> str:
    return dollars(None if call.cost_nanos is None else to_usd(call.cost_nanos))


def _reported(record: CallRecord) -> str | None:
    return exact_dollars(sum([each.reported_nanos for each in record.attempts]))


def _as_csv(call: CallRecord) -> tuple[object, ...]:
    attempts = map(_attempt, call.attempts)
    return (
        *(call.request_id, call.started_at, call.user_id, call.model_id, call.source, call.fallback_cause),
        *(call.error_kind, call.latency_ms, call.usage.input_tokens, call.usage.output_tokens),
        *(exact_dollars(call.cost_nanos), _reported(call)),
        *(datetime.fromtimestamp(call.started_at, UTC), call.operation, call.tier, call.team, call.allowance),
        *(exports.pairs(call.labels), call.priority, call.waited_ms, ", ".join(attempts), _localities(call)),
    )


def _as_line(call: CallRecord) -> tuple[str | None, ...]:
    return (
        *(_started(call), call.request_id, call.allowance, call.user_id, call.model_id, _localities(call)),
        *(call.error_kind or "ok", _cost(call)),
    )


def _attempt(attempt: Attempt) -> str:
    return f"{attempt.model_id} at {attempt.server}: {attempt.error_kind or 'ok'}"


def _localities(call: CallRecord) -> str:
    return ", ".join([each.locality or "unknown" for each in call.attempts])


def _started(call: CallRecord) -> str:
    return f"{datetime.fromtimestamp(call.started_at, UTC):%Y-%m-%d %H:%M:%S}"


def _figures(row: UsageRow) -> list[object]:
    return [digits(each) if isinstance(each, Decimal) else each for each in structs.astuple(row)[1:]]


def _summary(title: str, total: UsageRow, counts: str) -> Iterator[RenderableType]:
    failed = f", {total.failures:,} failed" if total.failures else ""
    yield styled((title, "bold"), f": {counted(total.calls, counts)}{failed}, {dollars(total.cost)}")
    if total.reported_cost:
        rest = dollars(total.cost - total.reported_cost)
        yield styled(
            f"Providers reported {dollars(total.reported_cost)}, and {rest} is estimated from prices."
        )
    if total.unpriced:
        yield styled((f"That leaves out the cost of {counted(total.unpriced, counts)} (+?).", "yellow"))
    if total.estimated:
        yield styled((f"The tokens and cost of {counted(total.estimated, counts)} are estimates.", "yellow"))


def _table(by: Sequence[str], rows: Sequence[tuple[Sequence[str | None], UsageRow]]) -> list[RenderableType]:
    count = ">Attempts" if "model" in by else ">Calls"
    apart = (">Reported", ">Estimated") if any(row.reported_cost for _, row in rows) else ()
    titles = [each.partition(":")[2].lstrip(">") or each.title() for each in by]
    headings = (
        *map(terminal.printable, titles),
        count,
        ">Failed",
        ">Tokens in",
        ">Tokens out",
        ">Cost",
        *apart,
    )
    lines = (_row(names, row)[: len(headings)] for names, row in rows)
    return section(f"By {' and '.join(by)}", table(headings, lines)) if rows else []


def _month(report: UsageReport, by: str, rows: list[UsageRow]) -> Iterator[RenderableType]:
    yield from _summary(f"{report.month} ({report.timezone})", report.total, "call")
    for title, budgets in ("Budgets", report.budgets), ("Dearest users' budgets", report.user_budgets):
        if budgets:
            yield from section(title, table(("", "", ">", ""), map(_budget, budgets)))
    yield from _table([by], [([row.name], row) for row in rows])
    if any(each.masked or each.clear for each in report.destinations):
        places = ((d.server, f"{d.local:,}", f"{d.masked:,}", f"{d.clear:,}") for d in report.destinations)
        headings = ("Server", ">Stayed local", ">Left masked", ">Left in clear")
        yield from section("Attempts by destination", table(headings, places))
    if report.canaries:
        columns = ("Tier", "Role", "Model", ">Calls", ">Failed", ">Fell back", ">Median", ">Cost a call")
        yield from section("Canaries", table(columns, map(_canary, report.canaries)))
    if report.fallbacks:
        causes = ((each.cause, counted(each.calls, "call"), f"{each.rate:.1%}") for each in report.fallbacks)
        yield from section(f"Fallbacks: {report.fallback_rate:.1%} of calls", table(("", ">", ">"), causes))
    if features := list(_features(report)):
        yield from section("Caches, escalation, hedges and identifiers", pairs(features))
    if latency := report.latency:
        times = map(duration, (latency.p50_ms, latency.p95_ms, latency.p99_ms))
        yield from section("Latency", "median {}, 95th percentile {}, 99th {}".format(*times))
    if report.saving and (report.saving.cost or report.saving.layer2_cost):
        yield from section("Against sending every chat to layer 2", _saving(report.saving))


def _call(record: CallRecord) -> list[RenderableType]:
    outcome = f"answered by {record.model_id} ({record.source}), finish reason {record.finish_reason}"
    facts = {
        "Started": f"{_started(record)} UTC",
        "User": record.user_id,
        "Key": record.allowance,
        "Team": record.team,
        "Labels": exports.pairs(record.labels),
        "Tier": record.tier,
        "Asked for": record.requested_model,
        "Outcome": f"failed: {record.error_kind}" if record.error_kind else outcome,
        "Locality": _localities(record) or None,
        "Tokens": f"{record.usage.input_tokens:,} in, {record.usage.output_tokens:,} out",
        "Cost": _cost(record),
        "Latency": duration(record.latency_ms),
        "Queued": duration(record.waited_ms) if record.waited_ms else None,
    }
    rows = [(name, value) for name, value in facts.items() if value is not None]
    rows += [("Refused by", f"the budget {scope}, for {model}") for model, scope in record.refused_by]
    rows += [("Passed over", f"{model}: {cause}") for model, cause in record.passed_over]
    rows += [
        (f"Attempt {n}", f"{_attempt(a)}, {duration(a.latency_ms)}") for n, a in enumerate(record.attempts, 1)
    ]
    return section(f"Request {record.request_id} ({record.operation})", pairs(rows))


def _features(report: UsageReport) -> Iterator[tuple[str, str]]:
    total, counts = report.total, Counter(report.counts)

    def share(name: str) -> str:
        return f"{counts[name]:,} ({counts[name] / total.calls:.1%} of calls)"

    if total.cached_tokens or total.cache_write_tokens:
        read = f"{total.cached_tokens:,} tokens read ({total.cached_tokens / max(total.input_tokens, 1):.1%})"
        yield "Providers' prompt caches", f"{read}, {total.cache_write_tokens:,} written"
    if counts["cache_hits"]:
        yield "Cache hits", f"{share('cache_hits')}, saving {dollars(to_usd(counts['cache_saved_nanos']))}"
    if counts["escalations"] or counts["escalations_refused"]:
        refused = counts["escalations_refused"]
        yield (
            "Escalations",
            share("escalations") + (f"; {refused:,} more could not be made" if refused else ""),
        )
    if counts["hedges"]:
        yield "Hedges", f"{share('hedges')}, of which {counts['hedge_wins']:,} answered first"
    found = [
        f"{n:,} {name.partition(':')[2]}" for name, n in counts.items() if name.startswith("identifiers:")
    ]
    if found:
        yield "Identifiers found", ", ".join(found)


def _row(names: Iterable[str | None], row: UsageRow) -> tuple[object, ...]:
    counts = (row.calls, row.failures, row.input_tokens, row.output_tokens)
    return (
        *(name or ("(none)", "dim") for name in names),
        *(f"{count:,}" for count in counts),
        dollars(row.cost) + (" +?" if row.unpriced else ""),
        dollars(row.reported_cost),
        dollars(row.cost - row.reported_cost),
    )


def _canary(row: CanaryRow) -> tuple[object, ...]:
    usage, median = row.usage, duration(row.latency.p50_ms) if row.latency else ""
    shares = (f"{count / usage.calls:.1%}" for count in (usage.failures, usage.fallbacks))
    return (
        row.tier,
        row.role,
        usage.name,
        f"{usage.calls:,}",
        *shares,
        median,
        dollars(usage.cost / usage.calls),
    )


def _budget(budget: BudgetStatus) -> tuple[object, ...]:
    share = budget.spent / budget.cap if budget.cap else 1
    filled = min(int(share * _BAR_WIDTH), _BAR_WIDTH)
    full, empty = "#-" if terminal.console().options.ascii_only else "█░"
    colour = "red" if share >= 1 else "yellow" if share >= 0.8 else "green"
    bar = styled((full * filled, colour), (empty * (_BAR_WIDTH - filled), "dim"))
    reserved = f", {dollars(budget.reserved)} reserved" if budget.reserved else ""
    return (
        budget.scope + (", today" if budget.period == "daily" else ""),
        bar,
        f"{int(share * 100)}%",
        f"{dollars(budget.spent)} of {dollars(budget.cap)}{reserved}",
    )


def _saving(saving: Saving) -> RenderableType:
    verdict = ("Saved", "green") if saving.saved >= 0 else ("Cost more by", "yellow")
    comparison = (
        f" {dollars(abs(saving.saved))}: {dollars(saving.cost)} in place of {dollars(saving.layer2_cost)}"
    )
    return styled(verdict, comparison)
