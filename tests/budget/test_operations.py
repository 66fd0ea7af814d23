"""Budgets and limits through kills, locks, deployments, worker pools, failovers and wrong clocks."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import registry
from registry import ExecutionContext, create_container
from registry.cli import main
from registry.testing import ManualClock, faults
from tests.budget.support import PAID, spent, start
from tests.fleet import chain
from tests.redis_server import RedisServer

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and symbolic links")
HOLDER = """
import json, sys, threading, time, registry
from registry.budget import leases
from registry.testing import ManualClock

leases._RENEW_SECONDS, clock = 0.01, ManualClock()
container = registry.create_container(settings=json.loads(sys.argv[1]), clock=clock)
threading.Thread(target=container.client().chat, args=["hi"]).start()
sys.stdin.read()
clock.advance(10)
while container.meter().lease._renewed_at < clock.now() - 5:
    time.sleep(0.01)
print("renewed", flush=True)
threading.Event().wait()
"""


def test_a_process_keeps_its_slot_and_reservation_only_while_it_lives(serve, state):
    server, clock = serve().script(faults.hang()), ManualClock()
    model = PAID | {"rate-limit": {"concurrent-calls": 1}, "monthly-usd": 1}
    settings = chain(server, serve(), models={"a": model}, state=state)
    holder = start(HOLDER, settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    container = create_container(settings=settings, clock=clock)
    with holder, container.client() as client:
        try:
            assert server.wait_for_requests(1, 60)
            holder.stdin.close()
            assert holder.stdout.readline().strip() == b"renewed"
            clock.advance(10)  # Past the first lease, so only a renewal can hold it.
            assert client.chat("hi").model_id == "b"
            assert container.usage().budgets()[0].reserved == Decimal("0.10")
        finally:
            holder.kill()
            holder.wait()
        clock.advance(10)
        assert client.chat("hi").model_id == "a"
        [budget] = container.usage().budgets()
        assert (budget.spent, budget.reserved) == (Decimal("0.15"), 0)


@pytest.mark.parametrize("mode", ["threads", "tasks"])
def test_while_sqlite_is_locked_each_call_ends_by_its_deadline(serve, mode):
    settings = chain(serve(), serve(), models={"a": PAID}, state="s.db", **{"monthly-usd": 9})
    container = create_container(settings=settings)
    contexts = [ExecutionContext(timeout_ms=2000, allow_fallback=n > 0) for n in range(20)]

    async def tasks():
        async with container.async_client() as client:
            outcomes = await asyncio.gather(
                *(client.chat("hi", each) for each in contexts), return_exceptions=True
            )
            return outcomes, ended()

    def threads():
        with ThreadPoolExecutor(20) as pool:
            calls = [pool.submit(container.client().chat, "hi", each) for each in contexts]
        return [each.exception() or each.result() for each in calls], ended()

    def ended():
        other.execute("ROLLBACK")
        return time.monotonic()

    container.client().chat("hi")
    container.flush()
    with closing(sqlite3.connect("s.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        began = time.monotonic()
        (alone, *replies), ended_at = threads() if mode == "threads" else asyncio.run(tasks())
    assert ended_at - began < 4 and "database is locked" in str(alone)
    assert {reply.model_id for reply in replies} == {"b"}
    assert container.client().chat("hi").model_id == "a"
    assert container.usage().report().total.calls == 22


@posix
@pytest.mark.parametrize(("link", "by_shell"), [("live", True), ("current", False)])
def test_deployments_behind_a_link_share_one_budget(serve, tmp_path, monkeypatch, link, by_shell):
    settings = yaml.safe_dump(chain(serve(), models={"a": PAID}, **{"monthly-usd": 9}))
    for number in range(3):
        (release := tmp_path / "releases" / str(number)).mkdir(parents=True)
        (release / "application.yml").write_text(settings)
        monkeypatch.chdir(release)
        for linked in False, True:  # Each release is tried out before the link moves to it.
            if linked:
                (tmp_path / link).unlink(missing_ok=True)
                (tmp_path / link).symlink_to(release)
                monkeypatch.setenv("PWD", str(tmp_path / link) if by_shell else "/")
            with create_container().client() as client:
                client.chat("hi")
    assert create_container().usage().budgets()[0].spent == Decimal("0.20")


POOLS = {
    "pool": """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(call, range(10))
""",
    "async pool": """
import asyncio, multiprocessing
def call_async(_):
    asyncio.run(container().async_client().chat("hi"))
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(call_async, range(10))
""",
    "fork, import and _exit": """
if os.fork() == 0:
    list(map(call, range(10)))
    os._exit(0)
os.wait()
""",
}
WORKER = """
import functools, json, os, sys
@functools.cache
def container():
    import registry
    return registry.create_container(settings=json.loads(sys.argv[1]))
def call(_):
    container().client().chat("hi")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("kind", POOLS)
def test_workers_that_are_ended_abruptly_lose_no_call(serve, state, kind):
    settings = chain(serve(), models={"a": PAID}, state=state)
    assert start(WORKER + POOLS[kind], settings, stderr=subprocess.DEVNULL).wait(120) == 0
    report = create_container(settings=settings | {"monthly-usd": 9}).usage().report()
    assert (report.total.calls, report.budgets[0].spent) == (10, Decimal("0.5"))


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (("--appendonly", "no"), "appendonly yes"),
        (("--maxmemory", "99mb", "--maxmemory-policy", "allkeys-lru"), "noeviction"),
    ],
)
def test_a_redis_that_would_forget_a_budget_refuses_it(connect, serve, redis_server, options, fix):
    redis_server.restart(*options)
    models = {"a": PAID | {"monthly-usd": 1}, "b": {"rate-limit": {"requests-per-minute": 1}}}
    settings = chain(serve(), serve(), serve(), models=models, state=redis_server.url)
    assert [connect(settings).chat("hi").model_id for _ in range(2)] == ["b", "c"]
    with pytest.raises(registry.ModelSelectionError, match=fix):
        connect(settings).chat("hi", ExecutionContext(tier=1, allow_fallback=False))
    Path("application.yml").write_text(yaml.safe_dump(settings))
    checked = CliRunner().invoke(main, ["check", "--json"])
    assert checked.exit_code and fix in checked.output


def test_a_replica_will_do_and_after_a_failover_the_new_primary_is_used(
    connect, serve, redis_server, tmp_path
):
    redis_server.restart("--appendonly", "no", "--repl-diskless-sync-delay", "0")
    with RedisServer(
        tmp_path, "--appendonly", "no", "--replicaof", "127.0.0.1", str(redis_server.port)
    ) as replica:
        redis_server.command("SET", "probe", 1)
        while not replica.command("GET", "probe"):
            time.sleep(0.01)
        client = connect(chain(serve(), models={"a": PAID}, state=redis_server.url, **{"monthly-usd": 9}))
        client.chat("hi")
        client.container.flush()
        # The address passes to the replica, while the old primary keeps its connections.
        replica.command("REPLICAOF", "NO", "ONE")
        address, redis_server.port = redis_server.port, RedisServer(tmp_path).port
        redis_server.command("REPLICAOF", "127.0.0.1", replica.port)
        redis_server.command("CONFIG", "SET", "port", redis_server.port)
        replica.command("CONFIG", "SET", "port", address)
        assert client.chat("hi").model_id == "a"
        assert spent(client) == {"total": Decimal("0.10")}


class CorrectedClock(ManualClock):
    error = 0

    def now(self):
        return super().now() + self.error


def test_a_clock_that_is_set_back_holds_a_rate_limit_for_a_minute_at_most(connect, serve, state):
    clock, limit = CorrectedClock(), {"rate-limit": {"requests-per-minute": 2}}
    client = connect(chain(serve(), serve(), models={"a": limit}, state=state), clock=clock)
    clock.error = 3600
    client.chat("hi")
    client.container.store().share_cooldowns({"server": clock.now() + 30}, clock.now())
    clock.error = 0
    assert [client.chat("hi").model_id for _ in range(2)] == ["a", "b"]
    clock.advance(61)
    assert [client.chat("hi").model_id for _ in range(2)] == ["a", "a"]
    assert not client.container.store().share_cooldowns({}, clock.now())


def test_a_clock_that_jumps_ahead_frees_no_slot_of_a_running_call(connect, serve, state):
    clock, limit = CorrectedClock(), {"rate-limit": {"concurrent-calls": 1}}
    client = connect(
        chain(serve().script(faults.stall()), serve(), models={"a": limit}, state=state), clock=clock
    )
    with client.stream("hi") as stream:
        next(words := iter(stream))
        clock.error = 3600
        assert client.chat("hi").model_id == "b"
        words.close()
