"""The usage ledger as people read it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from rich.console import RenderableType

from registry.cli import terminal
from registry.cli.calls import priced
from registry.cli.figures import counted, dollars, duration
from registry.cli.terminal import pairs, section, styled, table
from registry.core.ledger import CallRecord
from registry.core.money import to_usd
from registry.usage.report import BudgetStatus, CanaryRow, Saving, UsageReport, UsageRow

_BAR_WIDTH = 20


def month(report: UsageReport, by: str, rows: list[UsageRow]) -> Iterator[RenderableType]:
    total = report.total
    failed = f", {total.failures:,} failed" if total.failures else ""
    summary = f": {counted(total.calls, 'call')}{failed}, {dollars(total.cost)}"
    yield styled((f"{report.month} ({report.timezone})", "bold"), summary)
    if total.unpriced:
        yield styled((f"That leaves out the cost of {counted(total.unpriced, 'call')} (+?).", "yellow"))
    if total.estimated:
        yield styled((f"The tokens and cost of {counted(total.estimated, 'call')} are estimates.", "yellow"))
    for title, budgets in ("Budgets", report.budgets), ("Dearest users' budgets", report.user_budgets):
        if budgets:
            yield from section(title, table(("", "", ">", ""), map(_budget, budgets)))
    if rows:
        count = ">Attempts" if by == "model" else ">Calls"
        headings = (by.title(), count, ">Failed", ">Tokens in", ">Tokens out", ">Cost")
        yield from section(f"By {by}", table(headings, map(_row, rows)))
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


def call(record: CallRecord) -> list[RenderableType]:
    outcome = f"answered by {record.model_id} ({record.source}), finish reason {record.finish_reason}"
    facts = {
        "Started": datetime.fromtimestamp(record.started_at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
        "User": record.user_id,
        "Key": record.allowance,
        "Tier": record.tier,
        "Asked for": record.requested_model,
        "Outcome": f"failed: {record.error_kind}" if record.error_kind else outcome,
        "Tokens": f"{record.usage.input_tokens:,} in, {record.usage.output_tokens:,} out",
        "Cost": dollars(priced(record)["cost"]),
        "Latency": duration(record.latency_ms),
    }
    rows = [(name, value) for name, value in facts.items() if value is not None]
    rows += [("Passed over", f"{model}: {cause}") for model, cause in record.passed_over]
    rows += [
        (f"Attempt {n}", f"{a.model_id} at {a.server}: {a.error_kind or 'ok'}, {duration(a.latency_ms)}")
        for n, a in enumerate(record.attempts, 1)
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


def _row(row: UsageRow) -> tuple[object, ...]:
    counts = (row.calls, row.failures, row.input_tokens, row.output_tokens)
    cost = dollars(row.cost) + (" +?" if row.unpriced else "")
    return row.name or ("(none)", "dim"), *(f"{count:,}" for count in counts), cost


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
