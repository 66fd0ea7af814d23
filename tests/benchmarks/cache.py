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

CALLS, ROUNDS = 300, 5
PROMPTS = {"20 bytes": "What is a good dose?", "20 kB": "What is a good dose?" * 1000}
_numbers = count()


def microseconds(container, mode, prompt, repeats):
    prompts = [prompt if repeats else f"{next(_numbers)} {prompt}" for _ in range(CALLS + 1)]

    async def timed(chat):
        await chat(prompts[0])
        started = time.process_time()
        for each in prompts[1:]:
            await chat(each)
        container.flush()
        return (time.process_time() - started) / CALLS * 10**6

    async def blocking_chat(each):
        container.client().chat(each)

    async def run():
        async with container.async_client() as client:
            return await timed(blocking_chat if mode == "sync" else client.chat)

    return asyncio.run(run())


def main():
    print("| client | prompt | no cache | hit | miss |\n| --- | --- | --- | --- | --- |")
    with closing(Bench()) as bench:
        file = bench.configure([bench.stub.add(replies.answer())])
        settings = {"state": sys.argv[1]} if sys.argv[1:] else {}
        plain = create_container(file, settings=settings)
        cached = create_container(file, settings=settings | {"cache": {"ttl-ms": 600_000}})
        cases = ((plain, True), (cached, True), (cached, False))
        for mode in ("sync", "async"):
            for size, prompt in PROMPTS.items():
                rounds = [
                    [microseconds(c, mode, prompt, repeats) for c, repeats in cases] for _ in range(ROUNDS)
                ]
                best = [f"{min(column):.0f} µs" for column in zip(*rounds, strict=True)]
                print(f"| {mode} | {size} | {' | '.join(best)} |", flush=True)


if __name__ == "__main__":
    main()
