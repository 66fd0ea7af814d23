"""Keeps one subject warm. For each number of seconds on stdin, it calls for that long and prints the cost."""

import asyncio
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from clients import SUBJECTS


class Worker:
    def __init__(self, subject, config, urls, method, at_once, expected):
        self.subject = SUBJECTS[subject](config, urls)
        self.call = getattr(self.subject, method)
        self.blocking = method == "chat"
        self.at_once, self.expected = at_once, expected
        self.calls = 0
        self.threads = ThreadPoolExecutor(at_once)
        # The standard loop for all, whatever a library installs as its policy.
        self.loop = asyncio.SelectorEventLoop()

    def round(self, seconds):
        first = self.calls
        self._work(0)  # Reopens the connections that timed out while other subjects ran.
        calls, start = self.calls, time.process_time()
        self._work(seconds)
        cpu = time.process_time() - start
        self.subject.audit(self.calls)
        return {"cpu": cpu, "calls": self.calls - calls, "sent": self.calls - first}

    def _work(self, seconds):
        deadline = time.monotonic() + seconds
        if self.blocking:
            self.calls += sum(self.threads.map(self._call_in_turn, [deadline] * self.at_once))
        else:
            self.calls += sum(self.loop.run_until_complete(self._call_together(deadline)))
        self.subject.flush()
        self.loop.run_until_complete(_until_idle())

    def _call_in_turn(self, deadline):
        calls = 1
        while self._check(self.call()) < deadline:
            calls += 1
        return calls

    async def _call_together(self, deadline):
        async def caller():
            calls = 1
            while self._check(await self.call()) < deadline:
                calls += 1
            return calls

        return await asyncio.gather(*(caller() for _ in range(self.at_once)))

    def _check(self, text):
        assert text == self.expected, f"wrong answer: {text!r:.80}"
        return time.monotonic()


async def _until_idle():
    """Lets background tasks and threads finish what the calls gave them."""
    for _ in range(100):
        start = time.process_time()
        await asyncio.sleep(0.01)
        if time.process_time() - start < 0.001:
            return


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints goes to the log.
    # Until a process has freed one large block, glibc maps fresh memory for each of asyncio's reads.
    bytearray(2**20)
    worker = Worker(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(worker.round(float(line))), file=results, flush=True)
