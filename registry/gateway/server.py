"""Runs the gateway under uvicorn, in one process or several."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory

import uvicorn
from uvicorn.supervisors import Multiprocess

from registry.container import create_container
from registry.core.errors import ConfigError
from registry.core.hosts import is_loopback
from registry.gateway.access import callers_by_digest
from registry.gateway.app import Gateway, create_app
from registry.gateway.metrics import SHARED_FOLDER_VARIABLE
from registry.gateway.protocol import HttpProtocol
from registry.settings.schema import Settings

DRAIN_SECONDS = 300
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep a connection, so that it is they who close it."""
_OPEN_FILES = (65_536, 10_240)
"""A stream takes two. macOS may refuse more than the second figure."""
_BACKLOG = 4096


def listen(settings: Settings, host: str, port: int, workers: int) -> socket.socket:
    """Refuses a way of serving that would leave the gateway open, or its budgets unshared."""
    state = settings.state.get_secret_value() if settings.state else ""
    if workers > 1 and state == "memory":
        raise ConfigError("With `state: memory` each worker would have its own budget. Use a file or Redis.")
    if (settings.gateway.keys or not is_loopback(host)) and not callers_by_digest(settings.gateway):
        why = (
            "Every key is empty or shared" if settings.gateway.keys else f"Listening on '{host}' needs a key"
        )
        raise ConfigError(f"{why}. Set gateway.keys.NAME.key to a long random secret.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise OSError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
    # Connections inherit it. Without it, asyncio's own loop would hold each reply's body for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(
    listener: socket.socket, workers: int, config_file: str | None, profiles: Sequence[str], has_keys: bool
) -> None:
    _raise_open_file_limit()
    config = uvicorn.Config(
        partial(_worker_app, config_file, profiles, has_keys),
        factory=True,
        workers=workers,
        backlog=_BACKLOG,
        lifespan="on",
        http=HttpProtocol,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        timeout_worker_healthcheck=60,
    )
    if workers == 1:
        # uvicorn raises the signal again once it has drained, which would make a clean stop a failure.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        uvicorn.Server(config).run([listener])
        return
    with TemporaryDirectory(prefix="modelreg-metrics-") as folder:
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        supervisor = _Supervisor(config, [listener])
        supervisor.run()
    if any(worker.exitcode == uvicorn.config.STARTUP_FAILURE for worker in supervisor.processes):
        raise ConfigError("A worker could not start.")


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        # Or new connections would queue, unanswered, for as long as streams drain.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def _worker_app(config_file: str | None, profiles: Sequence[str], has_keys: bool) -> Gateway:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelreg").setLevel(logging.INFO)
    app = create_app(create_container(config_file, profiles=profiles), keys_required=has_keys)
    # What start-up made lives for good, and a request's objects die without the collector's help.
    gc.freeze()
    gc.set_threshold(20_000)
    return app


def _raise_open_file_limit() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in _OPEN_FILES:
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            with suppress(ValueError, OSError):
                if 0 <= soft < allowed:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return
