"""What budgets and queues cost: CPU a call, 100,000 users, 10,000 waiters, a burst, and how far we overcount.

Run from the project's folder: python -m tests.benchmarks.money [cpu users waiters burst overcount]
"""

import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from registry import ExecutionContext, create_container
from registry.core.limits import day_scope, user_scope
from registry.core.money import day_of
from tests.benchmarks.stub import Stub, whole
from tests.budget import chaos
from tests.redis_server import RedisServer

REPLY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
}
AT_ONCE, CALLS, ROUNDS = 64, 1280, 5
BUDGET = {"monthly-usd": 1_000_000}
_names = count()


def container_for(url, state, limit=None, **top):
    model = {"runtime": "stub", "price": {"input": 1, "output": 1}} | ({"rate-limit": limit} if limit else {})
    runtime = {"provider": "openai", "base-url": url, "api-key": "none"}
    return create_container(
        settings={"runtimes": {"stub": runtime}, "models": {"m": model}, **state(), **top}
    )


async def least_cpu(**entrants):
    """Microseconds a call, in the best of several rounds that take turns."""
    best = dict.fromkeys(entrants, float("inf"))
    for _ in range(ROUNDS):
        for name, (call, flush) in entrants.items():

            async def caller(call=call):
                for _ in range(CALLS // AT_ONCE):
                    await call()

            began = time.process_time()
            await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
            flush()
            best[name] = min(best[name], (time.process_time() - began) / CALLS * 1e6)
    return best


def entrant(container, context=lambda: None):
    client = container.async_client()
    return lambda: client.chat("hi", context()), container.flush


async def cpu(stub, state):
    from openai import AsyncOpenAI

    url, messages = stub.add(whole(REPLY)), [{"role": "user", "content": "hi"}]
    async with AsyncOpenAI(base_url=url, api_key="none") as sdk:
        best = await least_cpu(
            budget=entrant(container_for(url, state, **BUDGET)),
            plain=entrant(container_for(url, state)),
            sdk=(lambda: sdk.chat.completions.create(model="m", messages=messages), lambda: None),
        )
    return "{budget:.0f} µs under a budget, {plain:.0f} under none, openai SDK {sdk:.0f}".format(**best) + (
        f": {best['sdk'] / best['budget']:.1f}x less"
    )


async def users(stub, state):
    def with_users(number):
        container = container_for(url, state, **{"per-user": {"daily-usd": 999, "monthly-usd": 9999}})
        day = day_of(time.time(), container.registry().snapshot().zone)
        for first in range(0, number, 1000):
            scopes = [user_scope(n) for n in range(first, min(first + 1000, number))]
            container.store().add_spend(
                day[:7], dict.fromkeys([*scopes, *(day_scope(day, s) for s in scopes)], 1)
            )
        turns = count()
        return entrant(container, lambda: ExecutionContext(user_id=str(next(turns) * 7919 % number)))

    url = stub.add(whole(REPLY))
    best = await least_cpu(few=with_users(10), many=with_users(100_000))
    return "{few:.0f} µs a call with 10 users, {many:.0f} with 100,000".format(**best)


async def waiters(stub, state):
    client = container_for(stub.add(whole(REPLY, delay=300)), state, {"concurrent-calls": 4}).async_client()
    calls = [asyncio.create_task(client.chat("hi")) for _ in range(10_000)]
    shares = []
    for _ in range(4):  # The first hold the calls' own start.
        began = time.process_time()
        await asyncio.sleep(3)
        shares.append((time.process_time() - began) / 3)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    return f"10,000 waiters use {shares[-1]:.2%} of a core"


async def burst(stub, state):
    url, results = stub.add(whole(REPLY)), []
    for limit in None, {"concurrent-calls": 64}:
        client, began = container_for(url, state, limit, **BUDGET).async_client(), time.process_time()
        replies = await asyncio.gather(*(client.chat("hi") for _ in range(10_000)), return_exceptions=True)
        failures = [each for each in replies if isinstance(each, BaseException)]
        seconds = time.process_time() - began
        results.append(
            f"{len(failures)} of 10,000 fail in {seconds:.1f} s of CPU under {limit} {failures[:1] or ''}"
        )
    return "; ".join(results)


async def overcount(stub, state):
    results = []
    for label, options in (
        ("cancellations alone", {"fault_rate": 0, "kills": False}),
        ("with faults and a kill", {}),
    ):
        counted = billed = 0
        for seed in range(2):
            with tempfile.TemporaryDirectory() as folder:
                budgets, bill = chaos.run(seed, f"{folder}/state.db", scale=1000, **options)
            counted, billed = counted + budgets[0].spent + budgets[0].reserved, billed + bill["total"]
        results.append(f"{label}: ${counted:.2f} counted for ${billed:.2f} billed")
    return "; ".join(results)


def main():
    rows = {each.__name__: each for each in (cpu, users, waiters, burst, overcount)}
    with ExitStack() as stack:
        folder, stub = Path(stack.enter_context(tempfile.TemporaryDirectory())), Stub(["m"])
        stack.callback(stub.close)
        redis = stack.enter_context(RedisServer(folder))
        stores = {
            "SQLite": lambda: {"state": str(folder / f"{next(_names)}.db")},
            "Redis": lambda: {"state": redis.url, "application-name": f"run-{next(_names)}"},
        }
        for name in sys.argv[1:] or rows:
            for store, state in list(stores.items())[: 1 if name == "overcount" else 2]:
                print(f"{name}, {store}: {asyncio.run(rows[name](stub, state))}", flush=True)


if __name__ == "__main__":
    main()
