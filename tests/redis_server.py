"""A real Redis server on a free loopback port."""

import os
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import redis

from tests.ports import keep_port, reserved_port

PROGRAM = os.environ.get("MODELREG_TEST_REDIS_SERVER", "redis-server")
"""Name `valkey-server` here to run the same tests on Valkey."""


class RedisServer:
    """It has an append-only file, as budgets need, unless `options` say otherwise."""

    _ready = b"Ready to accept connections"

    def __init__(self, folder, *options):
        self._folder = folder
        self._options = options
        self.process = None
        self.port = reserved_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        self._earlier_threads = set(threading.enumerate())
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        # A ledger's thread keeps trying, and would write its calls into the next Redis on this port.
        keep_port(self.port, set(threading.enumerate()) - self._earlier_threads)

    def start(self):
        log = self._folder / "redis.log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(self._command(), cwd=self._folder, stdout=output)
        deadline = time.monotonic() + 30
        while self._ready not in log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.005)

    def _command(self):
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        return [*command, "--appendonly", "yes", "--appendfsync", "no", *self._options]

    def stop(self):
        """As a crash does."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self, *options):
        """New `options` replace the old."""
        self.stop()
        self._options = options or self._options
        self.start()

    def command(self, *words):
        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*words)


class Sentinel(RedisServer):
    """Its options are the lines of its configuration."""

    _ready = b"+monitor"

    def _command(self):
        lines = "bind 127.0.0.1", f"port {self.port}", *self._options
        (self._folder / "sentinel.conf").write_text("\n".join(lines))
        return [PROGRAM, "sentinel.conf", "--sentinel"]


class WatchedPair:
    """A primary, its replica, and a Sentinel that fails over within a second or two."""

    def __init__(self, primary, stack, folders):
        self.primary = primary
        primary.command("CONFIG", "SET", "repl-diskless-sync-delay", "0")
        follow = "--replicaof", "127.0.0.1", str(primary.port)
        self.replica = stack.enter_context(RedisServer(folders.mktemp("replica"), *follow))
        while self.replica.command("INFO")["master_link_status"] != "up":
            time.sleep(0.01)
        # After the first copy, writes flow only once the replica has acknowledged it, up to a second later.
        primary.command("SET", "replicated", "1")
        while not self.replica.command("EXISTS", "replicated"):
            time.sleep(0.01)
        primary.command("DEL", "replicated")
        watch = (
            f"sentinel monitor ward 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds ward 1000",
        )
        self.sentinel = stack.enter_context(Sentinel(folders.mktemp("sentinel"), *watch))
        while [each["master-link-status"] for each in self.sentinel.command("SENTINEL SLAVES", "ward")] != [
            "ok"
        ]:
            time.sleep(0.01)
        self.url = f"redis+sentinel://127.0.0.1:{reserved_port()},127.0.0.1:{self.sentinel.port}/ward"

    def is_promoted(self):
        with suppress(redis.ConnectionError):  # Sentinel drops a replica's clients as it promotes it.
            return self.replica.command("INFO")["role"] == "master"
        return False


@pytest.fixture
def watched_pair(redis_server, tmp_path_factory):
    with ExitStack() as stack:
        yield WatchedPair(redis_server, stack, tmp_path_factory)


@pytest.fixture
def redis_server(tmp_path_factory):
    if not shutil.which(PROGRAM):
        pytest.skip("needs a real server: redis-server is not installed")
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server
