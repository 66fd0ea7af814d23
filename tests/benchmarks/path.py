"""Counts what one warm async call runs: our files, our Python calls, and the processor's instructions.

Instructions are counted by valgrind's cachegrind, as the difference between a short run and a long one.
Run it on an idle machine: on a busy one, timed work falls on fewer calls and the figure rises.
"""

import argparse
import asyncio
import gc
import inspect
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from registry.usage import writer
from tests.benchmarks import replies
from tests.benchmarks.processes import ROOT, Bench
from tests.benchmarks.scripts.clients import ANSWER, SUBJECTS

AT_ONCE = 64
SHORT, LONG = 4, 24
"""Calls for each caller."""
SLOWDOWN = 50
"""Under valgrind. The ledger's timer is slowed alike, so that its batches are as large as in a real run."""


async def call_together(subject, calls_each):
    async def caller():
        for _ in range(calls_each):
            assert await subject.chat_async() == ANSWER

    await subject.chat_async()
    # One full collection of all that was imported, in the long run alone, would add a tenth to each call.
    gc.collect()
    gc.freeze()
    await asyncio.gather(*[caller() for _ in range(AT_ONCE)])
    subject.flush()


async def entered_functions(subject):
    """Each function of ours that a call enters. A coroutine counts once, however often it resumes."""
    entered, resumable, source = [], set(), str(ROOT / "registry")

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(source) and frame not in resumable:
            entered.append((code.co_filename.removeprefix(source)[1:], code.co_qualname))
            if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
                resumable.add(frame)

    for _ in range(20):
        await subject.chat_async()
    sys.setprofile(note)
    await subject.chat_async()
    sys.setprofile(None)
    await subject.async_client.aclose()
    return entered


def instructions(name, config, urls):
    def counted(calls_each):
        tool = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
        work = ["-m", __spec__.name, "--work", name, str(calls_each), str(config), *urls]
        same_hashes = os.environ | {"PYTHONHASHSEED": "0"}
        ran = subprocess.run([*tool, sys.executable, *work], env=same_hashes, capture_output=True, check=True)
        return int(re.search(r"I +refs: +([\d,]+)", ran.stderr.decode())[1].replace(",", ""))

    return (counted(LONG) - counted(SHORT)) / (LONG - SHORT) / AT_ONCE


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.path", description=__doc__)
    parser.add_argument("--list", action="store_true", help="show each call, and count no instructions")
    parser.add_argument("--failover", action="store_true", help="the first model fails each time")
    parser.add_argument("--work", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        name, calls_each, config, *urls = arguments.work
        writer.FLUSH_SECONDS *= SLOWDOWN
        return asyncio.run(call_together(SUBJECTS[name](Path(config), urls), int(calls_each)))
    with closing(Bench()) as bench:
        routes = [*[replies.failure()] * arguments.failover, replies.answer()]
        urls = [bench.stub.add(route) for route in routes]
        config = bench.configure(urls, breaker={"failure-threshold": 10**9})
        entered = asyncio.run(entered_functions(SUBJECTS["modelreg"](config, urls)))
        if arguments.list:
            print(*[f"{file:36} {function}" for file, function in entered], sep="\n")
        print(f"{len(entered)} Python calls in {len(Counter(file for file, _ in entered))} files")
        if not arguments.list and shutil.which("valgrind"):
            ours, floor = (instructions(name, config, urls) for name in ("modelreg", "aiohttp"))
            print(f"{(ours - floor) / 1000:.0f}k instructions above bare aiohttp's {floor / 1000:.0f}k")
    return None


if __name__ == "__main__":
    main()
