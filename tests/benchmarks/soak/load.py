"""Paced calls from threads and event loops that come and go, while the configuration is rewritten."""

import asyncio
import itertools
import json
import logging
import random
import time
from contextlib import contextmanager
from threading import Thread

import yaml

from registry import ExecutionContext, RegistryError
from tests.benchmarks.soak import calls
from tests.benchmarks.soak.stub import PLANTED

PRICE = {"input": 1, "output": 2}
THREADS, LOOPS, TASKS = 6, 2, 6
SHIFT_SECONDS = 5
USERS = ["ann", "bob", "cy", "di"]
_PAUSE_SECONDS = 0.07


def configure(file, urls, edition, user_usd):
    """Each edition changes the layers and a runtime, and every fifth is invalid."""
    cloud = {
        "provider": "openai",
        "api-key": f"sk-{PLANTED}-0123456789",
        "headers": {"x-edition": str(edition)},
    }
    order = ["paid", "capped"] if edition % 2 else ["capped", "paid"]
    content = {
        "layer1": {"model": "free", "backups": order, "canary": {"model": order[1], "percent": 20}},
        "layer2": {"model": order[0], "backups": [order[1], "free"], "hedge-after-ms": 100},
        "tiers": {
            "cached": {"model": order[0], "backup": "free", "cache": {"ttl-ms": 20_000}},
            "cascade": {
                "model": "free",
                "backups": order,
                "escalate": {"to": "layer2", "below-confidence": 0.4},
            },
        },
        "identifiers": "mask",
        "per-user": {"daily-usd": float(user_usd)},
        "timeout-ms": "soon" if edition % 5 == 4 else 1000,
        "stream-recovery": "continue",
        "options": {"max-tokens": 30},
        "health-interval-ms": 2000,
        "breaker": {"recovery-timeout-ms": 1000},
        "runtimes": {
            "pool": {"provider": "ollama", "base-url": urls[:2]},
            "east": {**cloud, "base-url": urls[2], "rate-limit": {"concurrent-calls": 4}},
            "west": {**cloud, "base-url": urls[3]},
        },
        "models": {
            "free": {"runtime": "pool"},
            "paid": {"runtime": "east", "price": PRICE},
            "capped": {"runtime": "west", "price": PRICE, "daily-usd": 1000},
            "vectors": {"runtime": "west", "price": PRICE, "type": "embedding", "primary": True},
        },
    }
    draft = file.with_suffix(".draft")
    draft.write_text(yaml.safe_dump(content))
    draft.replace(file)


class Load:
    """Outcomes go to a file, so that keeping them takes no memory."""

    def __init__(self, container, allowance, sink):
        self._container = container
        self._allowance = allowance
        self._sink = sink
        self._numbers = itertools.count()

    def start_shift(self):
        end = time.monotonic() + SHIFT_SECONDS
        workers = [Thread(target=self._work, args=(end,)) for _ in range(THREADS)]
        workers += [Thread(target=asyncio.run, args=(self._run_tasks(end),)) for _ in range(LOOPS)]
        for worker in workers:
            worker.start()
        return workers

    def _work(self, end):
        while time.monotonic() < end:
            call = random.choice(calls.SYNC)
            with self._recorded(call) as (context, results):
                results.append(call(self._container.client(), context))
            time.sleep(_PAUSE_SECONDS)

    async def _run_tasks(self, end):
        await asyncio.gather(*(self._task(end) for _ in range(TASKS)))

    async def _task(self, end):
        while time.monotonic() < end:
            call = random.choice(calls.ASYNC)
            with self._recorded(call) as (context, results):
                results.append(await call(self._container.async_client(), context))
            await asyncio.sleep(_PAUSE_SECONDS)

    @contextmanager
    def _recorded(self, call):
        context = ExecutionContext(
            request_id=f"call-{next(self._numbers)}",
            tier=random.choice([1, 2, "cached", "cascade"]),
            user_id=random.choice(USERS) if random.random() < 0.2 else None,
            allowance=self._allowance if random.random() < 0.2 else None,
        )
        results = []
        try:
            yield context, results
            outcome = {True: "answered", False: "wrong", None: "left"}[results[0]]
        except RegistryError:
            logging.exception("%s failed", context.request_id)  # So that errors are searched with the log.
            outcome = "failed"
        except Exception as error:
            outcome = f"{call.__name__} raised {error!r}"
        self._sink.write(json.dumps([context.request_id, outcome]).encode() + b"\n")
