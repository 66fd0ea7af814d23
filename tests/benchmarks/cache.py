"""The CPU that a hit and a miss take, beside a call with no cache.

python -m tests.benchmarks.cache [REDIS_URL]

The model is a stub in another process, so only the caller's own CPU counts.
"""

import asyncio
import sys
import time
from contextlib import closing
from itertools import count

from registry import create_container
from tests.benchmarks import replies
from tests.benchmarks.processes import Bench

CALLS, AT_ONCE, ROUNDS = 320, 32, 5
PROMPTS = {"20 bytes": "What is a good dose?", "20 kB": "What is a good dose?" * 1000}
_numbers = count()


def microseconds(container, mode, prompt, repeats):
    # As many different prompts as run at once, so that hits come from the store and not from each other.
    prompts = [f"{row % AT_ONCE if repeats else next(_numbers)} {prompt}" for row in range(CALLS)]

    async def ask(client, prompts):
        if mode == "sync":
            for each in prompts:
                container.client().chat(each)
        else:
            step = 1 if mode == "async" else AT_ONCE
            for start in range(0, len(prompts), step):
                await asyncio.gather(*map(client.chat, prompts[start : start + step]))
        container.flush()

    async def run():
        async with container.async_client() as client:
            await ask(client, prompts[:AT_ONCE] if repeats else ["Warm up"] * AT_ONCE)
            started = time.process_time()
            await ask(client, prompts)
            return (time.process_time() - started) / CALLS * 10**6

    return asyncio.run(run())


def main():
    print("| client | prompt | no cache | hit | miss |\n| --- | --- | --- | --- | --- |")
    with closing(Bench()) as bench:
        file = bench.configure([bench.stub.add(replies.answer())])
        settings = {"state": sys.argv[1]} if sys.argv[1:] else {}
        plain = create_container(file, settings=settings)
        cached = create_container(file, settings=settings | {"cache": {"ttl-ms": 600_000}})
        cases = ((plain, True), (cached, True), (cached, False))
        for mode in ("sync", "async", f"async, {AT_ONCE} at once"):
            for size, prompt in PROMPTS.items():
                rounds = [
                    [microseconds(c, mode, prompt, repeats) for c, repeats in cases] for _ in range(ROUNDS)
                ]
                best = [f"{min(column):.0f} µs" for column in zip(*rounds, strict=True)]
                print(f"| {mode} | {size} | {' | '.join(best)} |", flush=True)


if __name__ == "__main__":
    main()
