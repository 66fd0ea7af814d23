"""The gateway as one worker process of `modelreg serve`."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing import parent_process
from queue import SimpleQueue
from threading import Thread
from types import FrameType

from registry.container import RegistryContainer
from registry.gateway.access_log import LineWriter
from registry.gateway.app import Gateway
from registry.models.snapshot import Snapshot
from registry.settings.configuration import Configuration

LINGER_SECONDS = 3
"""After the last call of a worker that is stopping, for its response to leave."""


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelreg").setLevel(logging.INFO)


@dataclass
class WorkerLoader:
    """Builds the gateway in a new worker process, which gets a copy of this object as it is by then."""

    config_file: str | None
    profiles: Sequence[str]
    has_keys: bool
    last_good: Configuration | None = None
    """A crash is no restart: the replacement must refuse the edits that its predecessor refused."""

    def __call__(self) -> Worker:
        start_logging()
        container = RegistryContainer(config_file=self.config_file, profiles=self.profiles)
        if self.last_good:
            container.source().inherit(self.last_good)
        worker = Worker(container, self.has_keys)
        _load_ahead(container.registry().snapshot())
        # What start-up made lives for good, and a request's objects die without the collector's help.
        gc.freeze()
        gc.set_threshold(20_000)
        return worker


def _load_ahead(snapshot: Snapshot) -> None:
    """Loads what the first call would, since that would hold up all the worker's callers."""
    import aiohttp  # noqa: F401

    tiers = snapshot.tiers.values()
    for model_id in {model_id for tier in tiers for model_id in tier.chain}:
        _ = snapshot.entries[model_id].capabilities  # A cloud model's come from the table of prices.
    rules = snapshot.settings, *(tier.settings for tier in tiers)
    if any(each.identifiers not in (None, "off") for each in rules):
        import registry.privacy.identifiers.masker  # noqa: F401


class Worker(Gateway):
    """Logs to stdout, stops with its supervisor, and lets no half-sent request delay a stop."""

    def __init__(self, container: RegistryContainer, keys_required: bool) -> None:
        self._lines = LineWriter(sys.stdout.fileno())
        self._signals: SimpleQueue[int] = SimpleQueue()  # Unlike a lock, it is safe in a signal handler.
        super().__init__(container, keys_required, self._lines.add)

    def open(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, partial(self._note_signal, signal.getsignal(number)))
        Thread(target=_stop_with_supervisor, daemon=True).start()
        Thread(target=self._exit_when_idle, args=(asyncio.get_running_loop(),), daemon=True).start()

    async def close(self) -> None:
        await super().close()
        self._lines.close()

    def _note_signal(
        self, servers_handler: Callable[..., object] | int | None, number: int, frame: FrameType | None
    ) -> None:
        self._signals.put(number)
        if callable(servers_handler):
            servers_handler(number, frame)

    def _exit_when_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        """The server would also wait for each connection that has sent part of a request."""
        self._signals.get()
        idle_seconds = 0
        while idle_seconds <= LINGER_SECONDS:
            time.sleep(1)
            idle_seconds = 0 if self.calls_in_flight else idle_seconds + 1
        try:
            asyncio.run_coroutine_threadsafe(self.close(), loop).result()
        finally:
            os._exit(0)


def _stop_with_supervisor() -> None:
    """One that is killed cannot stop its workers, which would go on holding the port."""
    if supervisor := parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)
