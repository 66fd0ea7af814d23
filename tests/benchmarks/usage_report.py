"""Times the state stores: a million calls written and reported, and one admission with its settlement.

Run from the project's folder: python -m tests.benchmarks.usage_report
"""

import argparse
import random
import tempfile
import time
from datetime import UTC, date
from pathlib import Path
from types import SimpleNamespace

from registry.core.ledger import Usage
from registry.core.limits import RateLimit
from registry.stores.factory import open_store
from registry.usage.ledger import UsageLedger
from registry.usage.terms import UsageTerms
from tests.redis_server import RedisServer
from tests.stores.samples import DAY, MONTH, NOW, admit, attempt, call, moment, reservation, settle

START = moment(f"{MONTH}-01T00:00Z")
PAIRS = 10_000


class Meter:
    """Adds up the CPU seconds of this process and of the Redis server, if there is one."""

    def __init__(self, server):
        self.server = server
        self.client_seconds = 0
        self.server_start = self.server_cpu()

    def server_cpu(self):
        if not self.server:
            return 0
        info = self.server.command("INFO", "cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    def run(self, function, *args):
        start = time.process_time()
        result = function(*args)
        self.client_seconds += time.process_time() - start
        return result

    def show(self, label, scale, unit):
        server = f" + {(self.server_cpu() - self.server_start) * scale:.1f} in Redis" if self.server else ""
        print(f"  {label:<34}{self.client_seconds * scale:7.1f} {unit}{server}", flush=True)


def sample_call(rng, number, options):
    at = START + number * 30 * DAY / options.calls
    usage = Usage(rng.randrange(2000), rng.randrange(500))
    answered = attempt(
        f"model-{rng.randrange(5)}", rng.randrange(10**6), usage, started_at=at, server="gpu", local=True
    )
    user = rng.randrange(options.users)
    fell_back = rng.random() < 0.05
    return call(
        *([attempt("primary", 0, Usage(), error_kind="server"), answered] if fell_back else [answered]),
        at=at,
        request_id=f"{number:032x}",
        user_id=f"user-{user}",
        allowance=f"key-{user % 30}",
        team=f"team-{user % 10}",
        tier=f"layer{number % 2 + 1}",
        counts=(("cache_hits", 1),) if rng.random() < 0.05 else (),
        fallback_cause="server" if fell_back else None,
        latency_ms=rng.lognormvariate(6, 1),
    )


def measure(state, server, options):
    store, rng = open_store(state, None, None, 90), random.Random(0)
    meter = Meter(server)
    for first in range(0, options.calls, options.batch):
        numbers = range(first, min(first + options.batch, options.calls))
        meter.run(store.append_calls, [sample_call(rng, number, options) for number in numbers])
    meter.show("write, a call", 1e6 / options.calls, "µs")

    terms = UsageTerms(UTC, {("total", "monthly"): 10**12}, lambda usage: 1000 * usage.input_tokens)
    ledger = UsageLedger(store, SimpleNamespace(now=lambda: NOW), lambda: None, lambda: terms)
    meter = Meter(server)
    assert meter.run(ledger.report).total.calls == options.calls
    meter.show("the month's report", 1e3, "ms")
    meter = Meter(server)
    assert len(meter.run(ledger.find, f"{0:032x}")) == 1
    meter.show("find a request ID", 1e3, "ms")
    meter = Meter(server)
    assert meter.run(ledger.breakdown, "day", "tier").total.calls == options.calls
    meter.show("cross two dimensions", 1e3, "ms")
    for label, users in ("a week", 0), ("a week, with its dearest users", 20):
        meter = Meter(server)
        assert meter.run(ledger.summarize, date(2026, 6, 8), date(2026, 6, 14), (), users)[0].total.calls
        meter.show(label, 1e3, "ms")

    for label, limits in ("a budget", ()), ("a budget and limits", (RateLimit("gpu", 10**6, 10**9, 64),)):
        meter, caps = Meter(server), {"total": 10**15}
        for number in range(PAIRS):
            each = reservation(1000, None, *limits, at=NOW + number / 50, tokens=100, caps=caps)
            assert meter.run(admit, store, each)[0] is None
            meter.run(settle, store, each, 500, 50)
        meter.show(f"admit, settle: {label}", 1e6 / PAIRS, "µs")
    store.close()
    size = server.command("MEMORY STATS")["total.allocated"] if server else Path(state).stat().st_size
    print(f"  {'size':<34}{size / 1e6:7.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--users", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print("SQLite")
        measure(f"{folder}/state.db", None, options)
        print("Redis")
        with RedisServer(Path(folder)) as server:
            measure(server.url, server, options)


if __name__ == "__main__":
    main()
