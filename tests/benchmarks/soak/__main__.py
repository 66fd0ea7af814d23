"""Mixed calls with faults, cancellations and reloads. Exits 1 on a leak, a wrong answer or a wrong ledger.

python -m tests.benchmarks.soak --minutes 10 [--state redis://127.0.0.1:6379/0]
"""

import argparse
import gc
import logging
import math
import sys
import tempfile
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path
from statistics import median

import psutil

from registry import Allowance, create_container
from registry.core.runtime import Runtime
from tests.benchmarks.soak import audit
from tests.benchmarks.soak.load import SHIFT_SECONDS, USERS, Load, configure
from tests.benchmarks.soak.stub import PLANTED, stub

GROWTH_ALLOWED = {"memory, MB": 4, "objects": 5000, "runtimes": 6, "sockets": 8, "threads": 4}
BUDGET_USD_A_MINUTE = Decimal("0.02")
"""For the allowance, and for all users together. About half of what their calls would spend."""
FEATURES = ["canary", "cache_hits", "hedges", "escalations", "identifiers:email"]


def measure():
    gc.collect()
    process, objects = psutil.Process(), gc.get_objects()
    held = (
        process.memory_info().rss // 2**20,
        len(objects),
        sum(type(each) is Runtime for each in objects),
        len(process.net_connections("tcp")),
        process.num_threads(),
    )
    return dict(zip(GROWTH_ALLOWED, held, strict=True))


def soak(folder, minutes, state, allowance, user_usd):
    """The closed container, what the process held after each shift, and how many edits took effect."""
    file, samples, edits = folder / "application.yml", [], 0
    with stub(folder / "served") as urls, (folder / "outcomes").open("ab", buffering=0) as sink:
        configure(file, urls, 0, user_usd)
        container = create_container(file, settings={"state": state, "application-name": folder.name})
        load = Load(container, allowance, sink)
        for edition in range(1, math.ceil(minutes * 60 / SHIFT_SECONDS) + 1):
            before, workers = container.registry().snapshot(), load.start_shift()
            time.sleep(1)
            configure(file, urls, edition, user_usd)
            for worker in workers:
                worker.join()
            edits += container.registry().snapshot() is not before
            samples.append(measure())
        container.client().close()
        samples.append(measure())
    return container, samples, edits


def checks(folder, minutes, state):
    """Yields each check's name, its figure, and whether it holds."""
    allowance = Allowance("team", monthly_usd=BUDGET_USD_A_MINUTE * minutes)
    user_usd = allowance.monthly_usd / len(USERS)
    container, (*samples, closed), edits = soak(folder, minutes, state, allowance, user_usd)
    outcomes, requests = audit.read_lines(folder / "outcomes"), audit.read_lines(folder / "served")
    tally = Counter(outcome for _, outcome in outcomes)
    sound = tally.keys() <= {"answered", "left", "failed"} and tally["failed"] < len(outcomes) / 20
    yield "calls", ", ".join(f"{count:,} {outcome}" for outcome, count in tally.most_common()), sound
    yield "edits that took effect", edits, edits == len(samples) - (len(samples) + 1) // 5

    quarter = len(samples) // 4
    for name, allowed in GROWTH_ALLOWED.items():
        series = [sample[name] for sample in samples]
        early, late = median(series[quarter : 2 * quarter]), median(series[-quarter:])
        yield f"{name}, second and last quarter", f"{early:,.0f} and {late:,.0f}", late - early <= allowed
    yield "sockets after closing", closed["sockets"], not closed["sockets"]

    report, store = container.usage().report(), container.store()
    records = store.recent_calls(report.total.calls + 1)
    wrong = list(audit.mismatches(records, outcomes, requests))
    print(*wrong[:5], sep="\n", end="", file=sys.stderr)
    yield f"calls whose records disagree with the {len(requests):,} requests served", len(wrong), not wrong
    spend = store.spend(
        report.month, time.time(), ["total", *(f"model:{row.name}" for row in report.by_model)]
    )
    totals = f"{len(records):,} records, ${report.total.cost:.4f}"
    yield "report and spend equal the records", totals, audit.totals_agree(records, report, spend)
    for name, cap, spender in [
        ("a caller's monthly budget", allowance.monthly_usd, lambda r: r.allowance),
        ("a user's daily budget", user_usd, lambda r: r.user_id and (r.user_id, r.started_at // 86_400)),
    ]:
        spent = audit.most_spent(records, spender)
        yield f"{name} runs out", f"${spent:.4f} of ${cap:.4f}", cap * Decimal("0.9") < spent <= cap
    used = audit.features_used(records)
    yield "calls by feature", ", ".join(f"{used[n]:,} {n}" for n in FEATURES), all(map(used.get, FEATURES))
    yield from leaks(folder, requests, records, report)


def leaks(folder, requests, records, report):
    seen = Counter(model == "free" for _, model, _, planted in requests if planted)
    yield "requests with the address: local, cloud", f"{seen[True]:,}, {seen[False]}", seen.keys() == {True}
    lines = (folder / "log").read_text().splitlines()
    for name, texts in [
        ("lines of logs and errors", lines),
        ("ledger records", map(repr, [*records, report])),
    ]:
        found = Counter(PLANTED in text for text in texts)
        yield (
            f"{name} with the key or the address",
            f"{found[True]} of {found.total():,}",
            found.keys() == {False},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--state", help="by default, a new SQLite file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        logging.basicConfig(filename=f"{folder}/log")
        logging.getLogger("modelreg").setLevel(logging.DEBUG)
        results = list(checks(Path(folder), arguments.minutes, arguments.state or f"{folder}/state.db"))
    print("| check | figure | holds |\n| --- | --- | --- |")
    for name, figure, holds in results:
        print(f"| {name} | {figure} | {'yes' if holds else 'NO'} |")
    return 0 if all(holds for *_, holds in results) else 1


if __name__ == "__main__":
    sys.exit(main())
