"""What the released code itself has put in SQLite or Redis opens whole."""

import contextlib
import json
import os
import sqlite3
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest
import yaml

from registry import ExecutionContext, create_container
from registry.pipeline import Receipt
from registry.stores.redis.scripts import RedisScripts
from registry.testing import ManualClock, faults
from tests import programs
from tests.budget.support import PAID
from tests.fleet import chain
from tests.released.conftest import BOTH, FIRST, SECOND

WRITER = """
import msgspec, registry
from decimal import Decimal
assert not hasattr(registry.RegistryContainer, "audit")
container = registry.create_container()
with container.client() as client:
    for n in range(12):
        allowance = registry.Allowance("ward", monthly_usd=Decimal(5)) if n % 3 == 0 else None
        client.chat("hi", registry.ExecutionContext(tier=n % 2 + 1, user_id=f"u{n % 4}", allowance=allowance))
        container.flush()
    usage = container.usage()
    print(msgspec.json.encode([usage.report(), usage.recent()]).decode())
"""

PIPELINE = """
import json, sys, registry
from registry.pipeline import Pipeline, RunStoppedError

credit = Pipeline("credit")

@credit.step(then="decide")
def collect(run):
    return run.client.chat(f"collect {run.input}", registry.ExecutionContext(tier=1)).text

@credit.step()
def decide(run):
    if run.input in sys.argv[1:]:
        raise RuntimeError("stopped")
    return run.client.chat(f"decide {run.input}", registry.ExecutionContext(tier=2)).text

container, receipts = registry.create_container(), []
for name in "finished", "stopped":
    try:
        receipts.append(credit.run(container, name, run_id=name).receipt.to_json())
    except RunStoppedError as error:
        receipts.append(error.receipt.to_json())
print(json.dumps(receipts))
"""

KILLED = """
import os, registry
container = registry.create_container()
client = container.client()
for tier in 1, 2:
    client.chat("hi", registry.ExecutionContext(tier=tier))
stream = client.stream("in flight", registry.ExecutionContext(tier=2))
next(words := iter(stream))
container.flush()
os._exit(0)
"""

CACHING = """
import registry
with registry.create_container().client() as client:
    client.chat("hi", registry.ExecutionContext(tier=1, user_id="kim"))
    client.embed(["one"], registry.ExecutionContext(preferred_model="b"))
"""


@pytest.fixture(params=["sqlite", "redis"])
def state(request):
    return request.getfixturevalue("redis_server").url if request.param == "redis" else "state.db"


@pytest.fixture
def configured(state, serve):
    first, second, priced = serve(), serve(), {"price": {"input": 3, "output": 7}}
    first.script(faults.error(500))
    settings = chain(first, second, models={"a": priced, "b": priced}, state=state, layer2="b")
    Path("application.yml").write_text(yaml.safe_dump(settings | {"monthly-usd": 10}))
    return first, second


def within(new, old):
    """`new` without the fields that were added since."""
    if isinstance(old, dict):
        return {key: within(new[key], value) for key, value in old.items()}
    return [within(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


def report_or_die(steps_left, together):
    """Prints the report, but dies at the given step: a migrating statement, or a script on Redis."""
    connect, run = sqlite3.connect, RedisScripts.run

    def step():
        nonlocal steps_left
        if (steps_left := steps_left - 1) == 0:
            os._exit(9)

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        changes = "ALTER", "CREATE", "DROP", "UPDATE"
        connection.set_trace_callback(lambda sql: sql.split()[0] in changes and step())
        return connection

    sqlite3.connect = traced
    RedisScripts.run = lambda *arguments: (run(*arguments), step())[0]
    usage = create_container().usage()
    together.wait()
    print(msgspec.json.encode(usage.report()).decode())


def reporters(*steps):
    """Lets them all open the store at the same moment, and gives each one's exit code and output."""
    together = programs.PROCESSES.Barrier(len(steps))
    with contextlib.ExitStack() as running:
        outcomes = [running.enter_context(programs.started(report_or_die, step, together)) for step in steps]
        return [((ran := outcome()).returncode, ran.stdout) for outcome in outcomes]


@pytest.mark.parametrize(
    ("released", "killed_at"),
    [(FIRST, ()), (FIRST, (4, 12)), (SECOND, (1, 3))],
    ids=["0.1.0, two at once", "0.1.0, killed half-way", "0.2.0, killed half-way"],
    indirect=["released"],
)
def test_the_ledger_and_spend_carry_over_and_gain_what_came_since(configured, run_released, killed_at):
    old = json.loads(run_released("-c", WRITER))
    for step in killed_at:
        assert reporters(step) == [(9, "")]
    first, second = reporters(-1, -1)
    assert first == second and within(json.loads(first[1]), old[0]) == old[0]
    container = create_container(settings={"audit": "digests", "runtimes": {"on-b": {"local": False}}})
    reports = [container.usage().report()]
    assert within(json.loads(msgspec.json.encode([reports[0], container.usage().recent()])), old) == old
    container.client().chat("hi", ExecutionContext(tier=2))
    report = container.usage().report()
    assert {row.name: row.calls for row in report.by_tier} == {"layer1": 6, "layer2": 7}
    assert {row.name: row.calls for row in report.by_caller} == {"ward": 4, None: 9}
    assert report.budgets[0].spent == report.total.cost > reports[0].total.cost
    assert [(row.name, row.calls, row.reported_cost) for row in report.by_team] == [(None, 13, 0)]
    crossed = container.usage().breakdown("caller", "tier")
    assert crossed.total == report.total and not crossed.missing_calls
    assert {names: row.calls for names, row in crossed.rows if names[0]} == {
        ("ward", "layer1"): 2,
        ("ward", "layer2"): 2,
    }
    assert [each.attempts[-1].locality for each in container.usage().calls()] == [None] * 12 + ["clear"]
    assert container.audit().verify().records == 2
    container.release()


@BOTH
def test_its_checkpoints_resume_and_its_receipts_open_whole(configured, run_released, monkeypatch, capsys):
    old = json.loads(run_released("-c", PIPELINE, "stopped"))
    assert [within(json.loads(Receipt.from_json(each).to_json()), json.loads(each)) for each in old] == [
        *map(json.loads, old)
    ]
    for each in old:
        Receipt.from_json(each).verify()
    paid = sum(len(server.requests) for server in configured)
    monkeypatch.setattr(sys, "argv", ["-c"])
    exec(PIPELINE, names := {})
    names["container"].release()
    finished, resumed = map(json.loads, json.loads(capsys.readouterr().out))
    assert sum(len(server.requests) for server in configured) == paid + 1
    assert within(finished, json.loads(old[0])) == json.loads(old[0])
    first_step = json.loads(old[1])["steps"][0]
    assert (resumed["status"], within(resumed["steps"][0], first_step)) == ("completed", first_step)


@BOTH
@pytest.mark.usefixtures("configured")
def test_a_day_with_calls_from_before_and_after_the_upgrade_is_whole(run_released):
    run_released("-c", WRITER)
    container, today = create_container(), datetime.now(UTC).date()
    usage, days = container.usage(), (today - timedelta(3), today + timedelta(3))
    container.client().chat("hi", ExecutionContext(tier=2, user_id="u1"))
    month, (week, missing) = usage.report(), usage.summarize(*days)
    assert (week.total, week.total.calls, missing) == (month.total, 13, 0)
    assert [(row.name, row.cost) for row in week.by_user] == [(row.name, row.cost) for row in month.by_user]
    assert [row.cache_hits for row in (*week.by_tier, *month.by_tier)] == [0, 0, None, None]
    for only, calls in (("caller", "ward"), 4), (("tier", "layer2"), 7), (("user", "u1"), 4):
        assert usage.summarize(*days, [only])[0].total.calls == len(usage.latest(*days, [only], 50)) == calls
    container.release()


@BOTH
def test_its_breakers_rate_limits_and_reservations_in_flight_still_count(state, serve, run_released):
    down, paid, spare = serve().always(faults.error(500)), serve(), serve()
    paid.script(faults.answer(), faults.answer(), faults.stall())
    models = {"b": PAID | {"monthly-usd": 1, "rate-limit": {"requests-per-minute": 3}}}
    keys = {"state": state, "layer2": "b", "retries": 0, "breaker": {"failure-threshold": 1}}
    Path("application.yml").write_text(yaml.safe_dump(chain(down, paid, spare, models=models, **keys)))
    run_released("-c", KILLED)
    container = create_container(clock=(clock := ManualClock(time.time())))
    with container.client() as client:
        [first] = container.usage().recent()[-1:]
        clock.advance(first.started_at + 1 - clock.now())
        container.status_board().report(check_servers=False)  # It builds each breaker, as a first call would.
        [budget] = container.usage().budgets()
        assert (budget.spent, budget.reserved) == (Decimal("0.10"), Decimal("0.10"))
        assert client.chat("hi", ExecutionContext(tier=1)).model_id == "c"
        assert container.usage().recent(1)[0].passed_over == (("a", "breaker"), ("b", "rate_limit"))
        clock.advance(3600)
        [budget] = container.usage().report(f"{datetime.fromtimestamp(first.started_at, UTC):%Y-%m}").budgets
        assert (budget.spent, budget.reserved) == (Decimal("0.20"), 0)
        assert client.chat("hi", ExecutionContext(tier=2)).model_id == "b"


def test_its_cached_answers_and_its_users_daily_spend_are_found(state, serve, run_released):
    server, keys = serve(), {"cache": {"ttl-ms": 3_600_000}, "per-user": {"daily-usd": 1}, "state": state}
    models = {"a": PAID, "b": {"type": "embedding"}}
    settings = chain(server, server, models=models, layer={"backups": []}, **keys)
    Path("application.yml").write_text(yaml.safe_dump(settings))
    run_released("-c", CACHING)
    container, asked = create_container(), [each for each in server.requests if each.body]
    assert [each.spent for each in container.usage().user_budgets(["kim"])] == [Decimal("0.05")]
    with container.client() as client:
        client.embed(["one"], ExecutionContext(preferred_model="b"))
        assert [each for each in server.requests if each.body] == asked
        assert client.chat("hi", ExecutionContext(tier=1, user_id="kim")).metadata["cacheHit"]
