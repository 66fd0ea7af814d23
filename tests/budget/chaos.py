"""Random faults, cancellations, forks and kills against one store, with a provider that keeps the bill."""

import random
import subprocess
import threading
from collections import Counter
from decimal import Decimal

from registry import create_container
from registry.testing import FaultServer, faults
from tests.budget.support import limit_of, start
from tests.fleet import chain

CALLERS = """
import asyncio, json, os, random, sys
from contextlib import suppress
from registry import Allowance, ExecutionContext, RegistryError, create_container

container, rng = create_container(settings=json.loads(sys.argv[1])), random.Random(sys.argv[2])
ward = Allowance("ward", daily_usd=float(sys.argv[3]))

def request():
    user, caller = f"u{rng.randrange(3)}", rng.choice([None, ward])
    context = ExecutionContext(user_id=user, allowance=caller, timeout_ms=rng.choice([20] + [1000] * 9))
    prompt = f"{user} {caller and caller.name} {'x' * rng.randrange(400)}"
    return (prompt, context), {"max_tokens": rng.choice([None] + [300, 1000] * 6)}

async def one_call(client):
    arguments, options = request()
    if rng.random() < 0.7:
        return await client.chat(*arguments, **options)
    async with client.stream(*arguments, **options) as stream:
        async for _ in stream:
            if rng.random() < 0.03:
                return

async def caller(client):
    for _ in range(12):
        with suppress(RegistryError, TimeoutError):
            await asyncio.wait_for(one_call(client), rng.choice([rng.random() / 50] + [None] * 9))

async def main():
    async with container.async_client() as client:
        await asyncio.gather(*(caller(client) for _ in range(4)))

def blocking_calls(count):
    for _ in range(count):
        arguments, options = request()
        with suppress(RegistryError):
            container.client().chat(*arguments, **options)

blocking_calls(3)
if hasattr(os, "fork") and os.fork() == 0:
    rng.seed(rng.random())
    blocking_calls(10)
    os._exit(0)
asyncio.run(main())
if hasattr(os, "fork"):
    os.wait()
"""
PRICES = {"a": {"input": 2, "output": 10}, "b": {"input": 1, "output": 30}}
_MISHAPS = (
    faults.drop(),
    faults.hang(),
    faults.cut(),
    faults.error_event(1),
    faults.garbage(),
    faults.error(504),
)


class Provider:
    """Bills each request that it takes for its whole answer, whether or not that arrives."""

    def __init__(self, seed, fault_rate):
        self.rng, self.fault_rate, self.billed = random.Random(seed), fault_rate, Counter()
        self.lock = threading.Lock()

    def __call__(self, request):
        with self.lock:
            rng, body = self.rng, request.body
            if rng.random() < self.fault_rate / 2:
                return faults.error(rng.choice([400, 500, 503]))
            prompt = body["messages"][0]["content"]
            needed = rng.randrange(20, 300 if body.get("stream") else 1500)
            usage = len(prompt) // 4, min(needed, limit_of(request) or needed)
            price = PRICES[body["model"]]
            user, caller, _ = prompt.split(" ")
            for scope in "total", f"model:{body['model']}", f"user:{user}", f"key:{caller}":
                self.billed[scope] += Decimal(usage[0] * price["input"] + usage[1] * price["output"]) / 10**6
            if rng.random() < self.fault_rate / 2:
                return rng.choice(_MISHAPS)
            return faults.answer(usage=usage, finish_reason="length" if usage[1] < needed else "stop")


def run(seed, state, *, scale=1, fault_rate=0.1, kills=True):
    """Gives each budget's status, and what the provider billed in each scope. `scale` multiplies the caps."""
    rng, provider = random.Random(seed), Provider(seed, fault_rate)

    def cap(most):
        return round(rng.uniform(most / 2, most) * scale, 4)

    with FaultServer() as server:
        server.always(provider)
        models = {"a": {"price": PRICES["a"], "daily-usd": cap(0.5)}, "b": {"price": PRICES["b"]}}
        top = {"monthly-usd": cap(1.2), "per-user": {"daily-usd": cap(0.5)}, "timeout-ms": 500}
        settings, ward = chain(server, server, models=models, state=state, **top), str(cap(0.5))
        processes = [
            start(CALLERS, settings, f"{seed}-{n}", ward, stderr=subprocess.DEVNULL) for n in range(3)
        ]
        try:
            if kills:
                server.wait_for_requests(rng.randrange(10, 60), 20)
                processes[0].kill()
            exits = [process.wait(150) for process in processes]
            server.wait_until_idle(30)
        finally:
            for process in processes:
                process.kill()
    assert exits[1:] == [0, 0]
    container = create_container(settings=settings)
    report = container.usage().report()
    container.release()
    return report.budgets + report.user_budgets, provider.billed
