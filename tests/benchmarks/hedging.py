"""Latency with and without hedging, on a pool of two loopback servers where 3% of requests straggle.

python -m tests.benchmarks.hedging [--calls 1500]
"""

import argparse
import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

from registry import create_container
from registry.testing import FaultServer, faults
from tests.fleet import chain

AT_ONCE = 32
MEDIAN_SECONDS, SPREAD = 0.15, 0.25
STRAGGLERS, STRAGGLER_SECONDS = 0.03, 4.0


def blocking(container, calls, streams):
    client = container.client()

    def timed(number):
        began = time.perf_counter()
        if streams:
            with client.stream(f"question {number}") as stream:
                "".join(stream)
        else:
            client.chat(f"question {number}")
        return time.perf_counter() - began

    with client, ThreadPoolExecutor(AT_ONCE) as threads:
        timed(-1)  # The first call imports the transport, which is no server's doing.
        return list(threads.map(timed, range(calls)))


async def concurrent(container, calls, streams):
    client, numbers, waits = container.async_client(), iter(range(calls)), []

    async def caller():
        for number in numbers:
            began = time.perf_counter()
            if streams:
                async with client.stream(f"question {number}") as stream:
                    [text async for text in stream]
            else:
                await client.chat(f"question {number}")
            waits.append(time.perf_counter() - began)

    async with client:
        await client.chat("The first call imports the transport.")
        await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
    return waits


def measure(mode, streams, hedge_after, calls):
    """The 99th percentile in seconds, and the share of requests beyond one a call."""
    chance = random.Random(1)

    def act(_request):
        delay = MEDIAN_SECONDS * chance.lognormvariate(0, SPREAD)
        return faults.answer(delay=delay + STRAGGLER_SECONDS * (chance.random() < STRAGGLERS))

    with FaultServer(models=["a"]) as one, FaultServer(models=["a"]) as two:
        pool = [one.always(act), two.always(act)]
        container = create_container(
            settings=chain(pool, layer={"hedge-after-ms": hedge_after}, state="memory")
        )
        if mode == "sync":
            waits = blocking(container, calls, streams)
        else:
            waits = asyncio.run(concurrent(container, calls, streams))
        return quantiles(waits, n=100)[98], (len(one.requests) + len(two.requests)) / (calls + 1) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1500)
    calls = parser.parse_args().calls
    print("| client | answer | p99, off | p99, `auto` | shorter by | more requests |")
    print("| --- | --- | --- | --- | --- | --- |")
    for mode in ("sync", "async"):
        for streams in (False, True):
            (plain, _), (hedged, extra) = (measure(mode, streams, after, calls) for after in ("off", "auto"))
            cells = f"{plain:.2f} s", f"{hedged:.2f} s", f"{plain / hedged:.1f}x", f"{extra:.1%}"
            print(f"| {mode} | {'streamed' if streams else 'whole'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
