"""Whole processes against one budget, judged by what the provider billed."""

import subprocess
import threading
from decimal import Decimal

from registry import create_container
from registry.testing import faults
from tests.budget.support import PAID, start
from tests.fleet import chain

CALLERS = """
import asyncio, json, sys
from registry import ExecutionContext, ModelSelectionError, create_container

client = create_container(settings=json.loads(sys.argv[1])).async_client()

async def caller():
    while True:
        try:
            reply = await client.chat(sys.argv[2], ExecutionContext(timeout_ms=20_000))
        except ModelSelectionError as error:
            if "budget" in error.causes:
                return
        else:
            if reply.model_id == "b" and "monthly budget" in reply.metadata["modelSelectionFailure"]:
                return

async def main():
    await asyncio.gather(*(caller() for _ in range(16)))

asyncio.run(main())
"""
CAP_CENTS = 3000


def test_four_processes_race_and_one_is_killed(serve, state):
    billed, victim_waits = [], threading.Event()

    def bill(request):
        billed.append(cents := 1 + len(billed) % 10)
        if request.body["messages"][0]["content"] == "victim":
            victim_waits.set()
            return faults.hang()
        return faults.answer(usage=(1, cents))

    provider = serve().always(bill)
    settings = chain(provider, serve(), models={"a": PAID}, state=state, **{"monthly-usd": 30})
    victim = start(CALLERS, settings, "victim", stderr=subprocess.DEVNULL)
    try:
        assert victim_waits.wait(60)
        racers = [start(CALLERS, settings, "racer", stderr=subprocess.DEVNULL) for _ in range(3)]
        assert provider.wait_for_requests(100, 60)
    finally:
        victim.kill()
        victim.wait()
    assert [racer.wait(120) for racer in racers] == [0, 0, 0]

    [budget] = create_container(settings=settings).usage().report().budgets
    assert CAP_CENTS * 0.8 < sum(billed) <= CAP_CENTS
    assert Decimal(sum(billed)) / 100 <= budget.spent + budget.reserved <= 30


def test_redis_stops_and_restarts_under_load(serve, redis_server):
    redis_server.restart("--appendonly", "yes", "--appendfsync", "always")
    paid, free = serve().always(faults.answer(usage=(1, 10))), serve()
    settings = chain(paid, free, models={"a": PAID}, state=redis_server.url, **{"monthly-usd": 30})
    racers = [start(CALLERS, settings, "racer", stderr=subprocess.DEVNULL) for _ in range(2)]
    try:
        assert paid.wait_for_requests(50, 60)
        redis_server.stop()
        assert free.wait_for_requests(100, 60)
        during = len(paid.requests)
        redis_server.start()
        assert [racer.wait(120) for racer in racers] == [0, 0]
    finally:
        for racer in racers:
            racer.kill()
    assert during < len(paid.requests) <= CAP_CENTS / 10
